"""The least value of a linear function over a domain."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import default_tolerance, divide, epsilon, iterate, record
from relent._bregman.arrays import norm, zeros_returned_by
from relent._bregman.domains import Ball, Domain, Polytope, Simplex
from relent._bregman.dual import DualAnswer
from relent._bregman.extent import typical_size
from relent._bregman.minimizer import Limits, effort_for
from relent._bregman.polytope import minimizer_of, solve_euclidean
from relent._failure import first_failure, is_ok, verdict
from relent._kernels import all_finite

# Each projected step is this many times as long as the last, and its multipliers as many times as large.
_GROWTH = 4
# A step this many times shorter than the point moves it too little to show anything, and so does a
# domain this many times smaller than the step's rounding.
_RESOLUTION = 16


@record
class _Descent:
    answer: DualAnswer
    length: Array
    done: Array


def linear_minimizer(
    domain: Domain | None, limits: Limits, positive: bool, cost: Array, inside: Array
) -> tuple[Array, Array]:
    """A minimizer of `cost·x` within `limits`, and a status. `positive` says that they cut the domain."""
    lower, upper = limits
    if isinstance(domain, Polytope):
        polytope = Polytope(domain.matrix, domain.lower, domain.upper, box=limits) if positive else domain
        answer = _on_polytope(*jax.lax.stop_gradient((polytope, limits, cost, inside)))
        return minimizer_of(None, polytope, limits, answer.point, answer).point, answer.status
    if isinstance(domain, Ball):
        descent = jnp.maximum(-cost, lower)
        x = jnp.where(descent == 0, 0, domain.radius * divide(descent, norm(descent)))
    elif isinstance(domain, Simplex):
        x = _on_simplex(domain, limits, cost, inside)
    else:
        x = jnp.where(cost > 0, lower, jnp.where(cost < 0, upper, inside))
    return x, verdict(valid=all_finite(x))


def _on_simplex(simplex: Simplex, limits: Limits, cost: Array, inside: Array) -> Array:
    """Dantzig's greedy rule: a coordinate gets what is left with the cheaper full and the dearer empty."""
    if simplex.is_plain:
        return jnp.zeros_like(cost).at[jnp.argmin(cost)].set(simplex.total)
    order = jnp.argsort(cost)
    lower, upper = (limit[order] for limit in limits)
    cheaper, dearer = jnp.cumsum(jnp.pad(upper[:-1], (1, 0))), jnp.cumsum(jnp.pad(lower[:0:-1], (1, 0)))[::-1]
    x = jnp.zeros_like(cost).at[order].set(jnp.clip(simplex.total - cheaper - dearer, lower, upper))
    return jnp.where(jnp.all(cost == cost[0]), inside, x)


def _on_polytope(polytope: Polytope, limits: Limits, cost: Array, inside: Array) -> DualAnswer:
    """The proximal point method with growing steps, which on a polytope ends after finitely many."""
    direction = divide(cost, norm(cost))
    size = jnp.maximum(norm(inside), typical_size(polytope, limits))
    size = jnp.where(size > 0, size, 1)

    def project(x: Array, length: Array, start: Array) -> DualAnswer:
        return solve_euclidean(
            polytope, limits, x - length * direction, replace(effort_for(cost), start=start)
        )

    def descend(last: _Descent) -> _Descent:
        answer = project(last.answer.point, last.length, _GROWTH * last.answer.multiplier)
        # What a step moves, per unit of its length, is the part of the cost that no constraint explains.
        still = norm(answer.point - last.answer.point) <= default_tolerance(cost) * last.length
        telling = last.length >= norm(answer.point) / _RESOLUTION
        return _Descent(answer=answer, length=_GROWTH * last.length, done=still & telling)

    def going(last: _Descent) -> Array:
        return ~last.done & is_ok(last.answer.status) & (last.length * epsilon(cost) < _RESOLUTION * size)

    answer = zeros_returned_by(project, inside, size, polytope.row_limits[0]).with_point(inside)
    last = iterate(going, descend, _Descent(answer=answer, length=size, done=size < 0))
    return last.answer.with_status(first_failure(last.answer.status, verdict(valid=last.done)))
