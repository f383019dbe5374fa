"""The ball: `∇R(x) + μ·x = θ`, with the least multiplier `μ ≥ 0` that brings `x` inside."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from relent._base import Probe, default_tolerance, divide, epsilon, find_root, finite_or_zero, record
from relent._bregman.arrays import norm
from relent._bregman.fixed_point import fixed_point
from relent._bregman.minimizer import Minimizer
from relent._bregman.powers import Power
from relent._divergences import Divergence
from relent._failure import is_ok, isolate, verdict

_Solve = Callable[[Array], Array]

# The search for `μ` ends when the length is within this many roundings of the radius.
_LENGTH_ROUNDINGS = 8
# An ill-conditioned system leaves noise in the length, which no `μ` removes. So the length need only meet
# this power of the default tolerance.
_ACCEPTED_POWER = 0.6
# A coordinate that changes by a smaller share than this is moved through its score, which keeps more digits.
_SMALL_CHANGE = 1e-3


@record
class OnBall:
    """The `solution`, as a point or as its scores, with its `multiplier` and `status`."""

    solution: Array
    multiplier: Array
    status: Array


@record
class _AtMultiplier:
    """`x(μ)`, its `decline` `−dx/dμ`, and the `solution` in the form that the search returns."""

    point: Array
    decline: Array
    solution: Array


def euclidean_onto_ball(radius: Array, y: Array) -> Minimizer:
    """`y`, shortened to `radius` if it is longer."""
    length = norm(y)
    outside = length > radius
    x = jnp.where(outside, y / jnp.where(outside, length, 1) * jnp.where(outside, radius, 0), y)
    return Minimizer(point=x, score=x, status=verdict(valid=length < jnp.inf))


def power_onto_ball(power: Power, radius: Array, score: Array) -> Minimizer:
    """A search for `μ`, around a search for each coordinate."""
    found = _search_power(*jax.lax.stop_gradient((power, radius, score)))
    power, radius, score = isolate(is_ok(found.status), (power, radius, score))
    score, _ = fixed_point(_power_step, (power, radius, score), (found.solution, found.multiplier))
    score = jnp.maximum(score, power.score(jnp.zeros_like(score)))
    return Minimizer(point=power.point(score), score=score, status=found.status)


def quadratic_onto_ball(matrix: Array, radius: Array, vector: Array) -> OnBall:
    """The minimizer of `x·matrix·x/2 − vector·x`: the trust-region subproblem. It has no derivatives."""

    def at(multiplier: Array, _: Array) -> _AtMultiplier:
        solve = shifted_solver(matrix, multiplier)
        x = solve(vector)
        return _AtMultiplier(point=x, decline=solve(x), solution=x)

    found = _search(at, radius, jnp.zeros_like(radius), vector, wanted=radius > 0)
    length = norm(found.solution)
    x = found.solution * jnp.where((found.multiplier > 0) | (length > radius), radius / length, 1)
    multiplier = jnp.where(radius > 0, found.multiplier, 1)
    return OnBall(solution=jnp.where(radius > 0, x, 0), multiplier=multiplier, status=found.status)


def shifted_solver(matrix: Array, multiplier: Array) -> _Solve:
    """The map `(matrix + μI)⁻¹`."""
    factor = jnp.linalg.cholesky(matrix + multiplier * jnp.eye(len(matrix), dtype=matrix.dtype))
    return lambda right: cho_solve((factor, True), right)


def newton_on_sphere(solve: _Solve, x: Array, multiplier: Array, radius: Array, residual: Array) -> Array:
    """The change of `μ` in a Newton step, where `solve` applies `(∇²R + μI)⁻¹`. It is 0 inside the ball."""
    length, binding = norm(x), multiplier > 0
    direction = divide(x, length)
    miss = length - jnp.where(binding, radius, length) + jnp.sum(direction * solve(residual))
    return jnp.where(binding, divide(miss, jnp.sum(direction * solve(x))), 0)


def _search(
    at: Callable[[Array, Array], _AtMultiplier], radius: Array, start: Array, guess: Array, wanted: Array
) -> OnBall:
    """Newton's method on the secular equation `1/‖x(μ)‖ = 1/radius`, as Moré and Sorensen solve it.

    That form is nearly linear in `μ`. `at` takes `μ` and the last solution, which at first is `guess`.
    """

    def probe(multiplier: Array, last: tuple[Array, Array]) -> Probe:
        solution, _ = last
        here = at(multiplier, solution)
        length = norm(here.point)
        miss = length / radius - 1
        error = jnp.where(multiplier == 0, jnp.maximum(miss, 0), jnp.abs(miss))
        return Probe(
            excess=jnp.where(miss <= 0, 1, -1),
            proposal=multiplier + miss * length / jnp.sum(here.point / length * here.decline),
            done=error <= _LENGTH_ROUNDINGS * epsilon(length),
            memo=(here.solution, error),
        )

    root = find_root(probe, start, (guess, jnp.zeros_like(start)), lower=0.0, wanted=wanted)
    solution, error = root.memo
    converged = error <= default_tolerance(start) ** _ACCEPTED_POWER
    return OnBall(solution=solution, multiplier=root.point, status=verdict(converged=converged))


def _search_power(power: Power, radius: Array, theta: Array) -> OnBall:
    """The scores of the minimizer. They have no derivatives."""
    generator, present = power.generator, theta > power.score(jnp.zeros_like(theta))
    outside = ~(norm(generator.density(theta)) <= radius) & (radius > 0)

    def at(multiplier: Array, start: Array) -> _AtMultiplier:
        def probe(score: Array, _: None) -> Probe:
            return _probe_coordinates(generator, theta, multiplier, score)

        score = find_root(probe, start, None, wanted=present).point
        x = generator.density(score)
        curvature = generator.density_slope(x)
        return _AtMultiplier(point=x, decline=x * curvature / (1 + multiplier * curvature), solution=score)

    even = generator.score(radius / len(theta) ** 0.5)
    start = norm(jnp.maximum(theta - even, 0)) / radius
    found = _search(at, radius, start, jnp.minimum(theta, generator.score(radius)), wanted=outside)
    score = jnp.where(outside, found.solution, jnp.where(radius > 0, theta, -jnp.inf))
    return OnBall(solution=score, multiplier=jnp.where(outside, found.multiplier, 0), status=found.status)


def _probe_coordinates(generator: Divergence, theta: Array, multiplier: Array, score: Array) -> Probe:
    """Newton's step on `score + μ·x(score) = θ`, for each coordinate by itself."""
    x = generator.density(score)
    excess, curvature = score + multiplier * x - theta, generator.density_slope(x)
    slope = 1 + multiplier * curvature
    step = -excess / slope
    # Where `μ·x` dominates, the equation is nearly linear in x, not in its score.
    nearer = x + curvature * step
    linear_in_x = (multiplier * curvature > 1) & (nearer > 0) & (jnp.abs(nearer - x) > _SMALL_CHANGE * x)
    noise = 2 * epsilon(x) * (jnp.abs(score) + (jnp.abs(theta) + multiplier * x) / slope)
    return Probe(
        excess=excess,
        proposal=jnp.where(linear_in_x, generator.score(nearer), score + step),
        done=jnp.isfinite(x) & (jnp.abs(step) <= noise),
        memo=None,
    )


def _power_step(
    data: tuple[Power, Array, Array], solution: tuple[Array, Array], _: None
) -> tuple[Array, Array]:
    """One Newton step on the scores and `μ` together."""
    (power, radius, theta), (score, multiplier) = data, solution
    x = power.point(score)
    curvature = power.generator.density_slope(x)
    damping = 1 / (1 + multiplier * curvature)
    residual = finite_or_zero(theta - score) - multiplier * x
    change = newton_on_sphere(lambda right: curvature * damping * right, x, multiplier, radius, residual)
    return score + damping * (residual - change * x), multiplier + change
