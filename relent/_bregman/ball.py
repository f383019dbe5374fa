"""The ball: `∇R(x) + μ·x = θ`, with the least `μ ≥ 0` that brings `x` inside."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from relent._base import Probe, default_tolerance, divide, epsilon, find_root, finite_or_zero
from relent._bregman.arrays import norm
from relent._bregman.fixed_point import follow
from relent._bregman.image import Image, unless
from relent._bregman.powers import Power
from relent._failure import Status, is_ok, isolate

Solve = Callable[[Array], Array]


def euclidean_onto_ball(radius: Array, y: Array) -> Image:
    """`y`, shortened to `radius` if it is longer."""
    length = norm(y)
    outside = length > radius
    x = jnp.where(outside, y / jnp.where(outside, length, 1) * jnp.where(outside, radius, 0), y)
    return Image(x, x, unless(length < jnp.inf, Status.INVALID_INPUT))


def power_onto_ball(power: Power, radius: Array, score: Array) -> Image:
    """A search for `μ`, around a search for each coordinate."""
    (moved, pull), status = _search_power(*jax.lax.stop_gradient((power, radius, score)))
    data = isolate(is_ok(status), (power, radius, score))
    moved, _ = follow(_power_step, data, (moved, pull), None)
    moved = jnp.maximum(moved, data[0].score(jnp.zeros_like(moved)))
    return Image(data[0].point(moved), moved, status)


def quadratic_onto_ball(matrix: Array, radius: Array, vector: Array) -> tuple[Array, Array, Array]:
    """The minimizer of `x·matrix·x/2 − vector·x`, its `μ` and the status. They have no derivatives."""

    def at(pull: Array, _: Array) -> tuple[Array, Array, Array]:
        solve = shifted_solver(matrix, pull)
        x = solve(vector)
        return x, solve(x), x

    x, pull, status = _search(at, radius, jnp.zeros_like(radius), vector, radius > 0)
    length = norm(x)
    x = jnp.where(radius > 0, x * jnp.where((pull > 0) | (length > radius), radius / length, 1), 0)
    return x, jnp.where(radius > 0, pull, 1), status


def shifted_solver(matrix: Array, pull: Array) -> Solve:
    """The map `(matrix + μI)⁻¹`."""
    factor = jnp.linalg.cholesky(matrix + pull * jnp.eye(len(matrix), dtype=matrix.dtype))
    return lambda right: cho_solve((factor, True), right)


def newton_on_sphere(solve: Solve, x: Array, pull: Array, radius: Array, residual: Array) -> Array:
    """The change of `μ` in a Newton step, where `solve` applies `(∇²R + μI)⁻¹`. It is 0 inside the ball."""
    length = norm(x)
    direction = divide(x, length)
    miss = length - jnp.where(pull > 0, radius, length) + jnp.sum(direction * solve(residual))
    return jnp.where(pull > 0, divide(miss, jnp.sum(direction * solve(x))), 0)


def _search(
    at: Callable[[Array, Array], tuple[Array, Array, Array]],
    radius: Array,
    start: Array,
    memo: Array,
    wanted: Array,
) -> tuple[Array, Array, Array]:
    """Newton's method on `1/‖x(μ)‖`, which is nearly linear. `at(μ, memo)` gives `x`, `−dx/dμ` and a memo."""

    def probe(pull: Array, last: tuple[Array, Array]) -> Probe:
        x, retreat, memo = at(pull, last[0])
        length = norm(x)
        miss = length / radius - 1
        move = miss * length / jnp.sum(x / length * retreat)
        error = jnp.where(pull == 0, jnp.maximum(miss, 0), jnp.abs(miss))
        return Probe(
            excess=jnp.where(miss <= 0, 1, -1),
            proposal=pull + move,
            done=error <= 8 * epsilon(x),
            memo=(memo, error),
        )

    root = find_root(probe, start, (memo, jnp.zeros_like(start)), lower=0.0, wanted=wanted)
    # An ill-conditioned system leaves noise in the length, which no `μ` removes.
    return (
        root.memo[0],
        root.point,
        unless(root.memo[1] <= default_tolerance(start) ** 0.6, Status.NOT_CONVERGED),
    )


def _search_power(power: Power, radius: Array, score: Array) -> tuple[tuple[Array, Array], Array]:
    generator, present = power.generator, score > power.score(jnp.zeros_like(score))
    outside = ~(norm(generator.density(score)) <= radius) & (radius > 0)

    def at(pull: Array, start: Array) -> tuple[Array, Array, Array]:
        def probe(moved: Array, _: None) -> Probe:
            x = generator.density(moved)
            excess, curvature = moved + pull * x - score, generator.curvature(x)
            step = -excess / (1 + pull * curvature)
            # Where the pull dominates, the equation is nearly linear in x, not in its score.
            nearer = x + curvature * step
            bent = (pull * curvature > 1) & (nearer > 0) & (jnp.abs(nearer - x) > 1e-3 * x)
            proposal = jnp.where(bent, generator.score(nearer), moved + step)
            noise = 2 * epsilon(x) * (jnp.abs(moved) + (jnp.abs(score) + pull * x) / (1 + pull * curvature))
            return Probe(
                excess=excess, proposal=proposal, done=jnp.isfinite(x) & (jnp.abs(step) <= noise), memo=None
            )

        moved = find_root(probe, start, None, wanted=present).point
        x = generator.density(moved)
        curvature = generator.curvature(x)
        return x, x * curvature / (1 + pull * curvature), moved

    even = generator.score(radius / len(score) ** 0.5)
    start = norm(jnp.maximum(score - even, 0)) / radius
    moved, pull, status = _search(at, radius, start, jnp.minimum(score, generator.score(radius)), outside)
    moved = jnp.where(outside, moved, jnp.where(radius > 0, score, -jnp.inf))
    return (moved, jnp.where(outside, pull, 0)), status


def _power_step(data: Any, solution: tuple[Array, Array], _: None) -> tuple[Array, Array]:
    (power, radius, score), (moved, pull) = data, solution
    x = power.point(moved)
    curvature = power.generator.curvature(x)
    damping = 1 / (1 + pull * curvature)
    residual = finite_or_zero(score - moved) - pull * x
    change = newton_on_sphere(lambda right: curvature * damping * right, x, pull, radius, residual)
    return moved + damping * (residual - change * x), pull + change
