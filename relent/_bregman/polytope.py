"""Separable regularizers on a polytope: the shared dual, with an offset and no normalizer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import divide, finite_or_zero, huge, iterate
from relent._bregman.domains import Polytope
from relent._bregman.image import Image, Limits, counting, generator_of, settled_score, slope_of, unless
from relent._bregman.powers import Power
from relent._divergences import Bounded, Divergence, Extended
from relent._dual import Options, Outcome, Point, Problem, Target, differentiable, solve_columns
from relent._failure import Status, is_ok, isolate
from relent._kernels import stored


class _Attempt(NamedTuple):
    point: Point
    outcome: Outcome
    knee: Array
    growth: Array
    beyond: Array


def onto_polytope(
    power: Power | None, polytope: Polytope, limits: Limits, score: Array, options: Options
) -> Image:
    """The point with the scores `score + λ·matrix`, clipped to `limits`, that meets the rows."""
    score = stored(score)
    fixed = jax.lax.stop_gradient((polytope, limits, score, options))
    answer = solve_euclidean(*fixed) if power is None else _solve_power(jax.lax.stop_gradient(power), *fixed)
    return image_of(power, polytope, limits, score, *answer)


def image_of(
    power: Power | None, polytope: Polytope, limits: Limits, score: Array, point: Point, outcome: Outcome
) -> Image:
    """The dual's answer, as a differentiable function of the data."""
    power, polytope, limits, score = isolate(is_ok(outcome.status), (power, polytope, limits, score))
    generator = generator_of(power, None if polytope.box is None else limits)
    found = differentiable(pose(polytope, generator, slope_of(power, score), power), point, outcome)
    score = settled_score(power, found.density, found.score, limits)
    return Image(found.density, score, outcome.status, found.multiplier, outcome.certificate)


def pose(polytope: Polytope, generator: Divergence, offset: Array, power: Power | None = None) -> Problem:
    """The dual problem whose densities are the coordinates, and whose columns are the polytope's rows."""
    return Problem(
        polytope.matrix.T, counting(offset, power), generator, Target(*polytope.row_limits), offset, False
    )


def typical_size(polytope: Polytope, limits: Limits) -> Array:
    """A size of coordinates that the limits suggest, or 0 if they suggest none."""
    lower, upper = (jnp.abs(finite_or_zero(limit)) for limit in polytope.row_limits)
    rows = divide(jnp.maximum(lower, upper), jnp.max(jnp.abs(polytope.matrix), axis=1))
    return jnp.maximum(jnp.max(rows), jnp.max(jnp.abs(finite_or_zero(limits[0]))))


def solve_euclidean(polytope: Polytope, limits: Limits, y: Array, options: Options) -> tuple[Point, Outcome]:
    """The dual's answer for the point nearest to `y`. It has no derivatives."""
    return solve_columns(
        pose(polytope, generator_of(None, None if polytope.box is None else limits), y), options
    )


def _solve_power(
    power: Power, polytope: Polytope, limits: Limits, score: Array, options: Options
) -> tuple[Point, Outcome]:
    """Solve with the generator extended past a knee, and raise the knee until the answer is below it.

    The scores may start beyond a pole, or where `exp` overflows, although the answer is moderate.
    """
    generator, size = power.generator, typical_size(polytope, limits)
    free = finite_or_zero(generator.density(score))
    size = jnp.where(size > 0, size, jnp.where(jnp.max(free) > 0, jnp.max(free), 1))
    knee = 4 * jnp.maximum(size, jnp.where(free < 1e3 * size, free, 0))
    largest = huge(score) ** (1 / jnp.maximum(1.1, 2.25 - generator.a))

    def solve(knee: Array, start: Array) -> tuple[Point, Outcome]:
        extended: Divergence = Extended(generator, knee)
        extended = extended if polytope.box is None else Bounded(extended, *limits)
        return solve_columns(pose(polytope, extended, score, power), options._replace(start=start))

    def again(last: _Attempt) -> _Attempt:
        point, outcome = solve(last.knee, last.point.multiplier)
        over = point.density > last.knee
        true = jnp.minimum(generator.density(point.score), limits[1])
        wanted = jnp.maximum(4 * point.density, jnp.minimum(4 * true, last.growth * last.knee))
        knee = jnp.where(over, jnp.minimum(wanted, largest), last.knee)
        return _Attempt(point, outcome, knee, jnp.minimum(last.growth**2, 1e8), over & (last.knee < largest))

    def going(last: _Attempt) -> Array:
        return jnp.any(last.beyond) & is_ok(last.outcome.status)

    start = jnp.zeros_like(polytope.row_limits[0]) if options.start is None else options.start
    point, outcome = jax.tree.map(jnp.zeros_like, jax.eval_shape(solve, knee, start))
    first = _Attempt(point._replace(multiplier=start), outcome, knee, jnp.full_like(size, 32), knee > 0)
    point, outcome, knee, _, _ = iterate(going, again, first)
    status = unless(~jnp.any(point.density > knee), Status.INVALID_INPUT, outcome.status)
    status = jnp.where(outcome.status == Status.INFEASIBLE.value, outcome.status, status)
    status = unless(~jnp.any((score == -jnp.inf) & (limits[0] > 0)), Status.INFEASIBLE, status)
    return point, outcome._replace(status=status)
