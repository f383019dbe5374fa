"""The least value of a linear function over a domain."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import default_tolerance, divide, epsilon, iterate
from relent._bregman.arrays import all_finite, norm
from relent._bregman.domains import Ball, Polytope, Simplex
from relent._bregman.geometry import Geometry, default_options
from relent._bregman.image import Limits, unless
from relent._bregman.polytope import image_of, solve_euclidean, typical_size
from relent._bregman.powers import Power
from relent._dual import Outcome, Point
from relent._failure import Status, is_ok


class _Descent(NamedTuple):
    point: Point
    outcome: Outcome
    length: Array
    steps: Array
    done: Array


def minimize_linear(geometry: Geometry, cost: Array, inside: Array) -> tuple[Array, Array]:
    """A minimizer of `cost·x` and a status, which is `INVALID_INPUT` if there is no least value.

    The domain is cut to the closure of a separable regularizer's own. `inside` is any point of it.
    """
    domain, (lower, upper) = geometry.domain, geometry.limits(cost)
    if isinstance(domain, Polytope):
        positive = isinstance(geometry.regularizer, Power)
        polytope = Polytope(domain.matrix, domain.lower, domain.upper, (lower, upper)) if positive else domain
        return _on_polytope(
            polytope, (lower, upper), jax.lax.stop_gradient(cost), jax.lax.stop_gradient(inside)
        )
    if isinstance(domain, Ball):
        descent = jnp.maximum(-cost, lower)
        x = jnp.where(descent == 0, 0, domain.radius * divide(descent, norm(descent)))
    elif isinstance(domain, Simplex):
        x = _on_simplex(domain, (lower, upper), cost, inside)
    else:
        x = jnp.where(cost > 0, lower, jnp.where(cost < 0, upper, inside))
    return x, unless(all_finite(x), Status.INVALID_INPUT)


def _on_simplex(simplex: Simplex, limits: Limits, cost: Array, inside: Array) -> Array:
    if simplex.is_plain:
        return jnp.zeros_like(cost).at[jnp.argmin(cost)].set(simplex.total)
    # Each coordinate gets what is left when the cheaper ones are full and the dearer ones empty.
    order = jnp.argsort(cost)
    lower, upper = (limit[order] for limit in limits)
    cheaper, dearer = jnp.cumsum(jnp.pad(upper[:-1], (1, 0))), jnp.cumsum(jnp.pad(lower[:0:-1], (1, 0)))[::-1]
    x = jnp.zeros_like(cost).at[order].set(jnp.clip(simplex.total - cheaper - dearer, lower, upper))
    return jnp.where(jnp.all(cost == cost[0]), inside, x)


def _on_polytope(polytope: Polytope, limits: Limits, cost: Array, inside: Array) -> tuple[Array, Array]:
    """Projected steps of growing length. On a polytope they reach a minimizer after finitely many."""
    fixed, fixed_limits = jax.lax.stop_gradient((polytope, limits))
    direction, tolerance = divide(cost, norm(cost)), default_tolerance(cost)
    size = jnp.maximum(norm(inside), typical_size(fixed, fixed_limits))
    size = jnp.where(size > 0, size, 1)

    def project(x: Array, length: Array, start: Array) -> tuple[Point, Outcome]:
        return solve_euclidean(fixed, fixed_limits, x - length * direction, default_options(cost, start))

    def descend(last: _Descent) -> _Descent:
        point, outcome = project(last.point.density, last.length, 4 * last.point.multiplier)
        # What a step moves, per unit of its length, is the part of the cost that no constraint explains.
        moved = norm(point.density - last.point.density)
        done = (moved <= tolerance * last.length) & (last.length >= norm(point.density) / 16)
        return _Descent(point, outcome, 4 * last.length, last.steps + 1, done)

    def going(last: _Descent) -> Array:
        return ~last.done & is_ok(last.outcome.status) & (last.length * epsilon(cost) < 16 * size)

    point, outcome = jax.tree.map(jnp.zeros_like, jax.eval_shape(project, inside, size, fixed.row_limits[0]))
    last = iterate(
        going, descend, _Descent(point._replace(density=inside), outcome, size, jnp.int32(0), size < 0)
    )
    status = jnp.where(
        is_ok(last.outcome.status), unless(last.done, Status.INVALID_INPUT), last.outcome.status
    )
    outcome = last.outcome._replace(status=status)
    return image_of(None, polytope, limits, last.point.density, last.point, outcome).point, status
