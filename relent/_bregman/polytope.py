"""Separable regularizers on a polytope, through the dual."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import finite_or_zero, huge, iterate, record
from relent._bregman.arrays import zeros_returned_by
from relent._bregman.domains import Polytope
from relent._bregman.dual import DualAnswer, Separable
from relent._bregman.extent import typical_size
from relent._bregman.minimizer import Limits, Minimizer
from relent._bregman.powers import Power
from relent._bregman.scores import clipped_score, generator_of, slope_of
from relent._divergences import Bounded, Divergence, Extended
from relent._dual import Options
from relent._failure import Status, first_failure, is_ok, isolate, verdict
from relent._kernels import stored

# A knee is put this many times above the size that its coordinate is expected to have.
_HEADROOM = 4
# An unconstrained coordinate more than this many typical sizes says nothing of the answer.
_IMPLAUSIBLE = 1e3
# The most that a knee rises in one attempt. The factor squares each time, from the first to the last.
_FIRST_GROWTH, _LAST_GROWTH = 32, 1e8


@record
class _Attempt:
    """An answer, the knees for the next attempt, and where the answer lay `beyond` the last ones."""

    answer: DualAnswer
    knee: Array
    growth: Array
    beyond: Array


def onto_polytope(
    power: Power | None, polytope: Polytope, limits: Limits, score: Array, effort: Options
) -> Minimizer:
    """The point with the scores `score + λ·matrix`, clipped to `limits`, that meets the rows."""
    score = stored(score)
    fixed = jax.lax.stop_gradient((polytope, limits, score, effort))
    answer = solve_euclidean(*fixed) if power is None else _solve_power(jax.lax.stop_gradient(power), *fixed)
    return minimizer_of(power, polytope, limits, score, answer)


def minimizer_of(
    power: Power | None, polytope: Polytope, limits: Limits, score: Array, answer: DualAnswer
) -> Minimizer:
    """The dual's `answer`, as a differentiable function of the data."""
    power, polytope, limits, score = isolate(is_ok(answer.status), (power, polytope, limits, score))
    generator = generator_of(power, None if polytope.box is None else limits)
    problem = Separable(generator=generator, offset=slope_of(power, score), positive=power is not None)
    found = problem.differentiable(polytope, answer)
    return Minimizer(
        point=found.point,
        score=clipped_score(power, found.point, found.score, limits),
        status=found.status,
        multiplier=found.multiplier,
        certificate=found.certificate,
    )


def solve_euclidean(polytope: Polytope, limits: Limits, y: Array, effort: Options) -> DualAnswer:
    """The point nearest to `y`. It has no derivatives."""
    generator = generator_of(None, None if polytope.box is None else limits)
    return Separable(generator=generator, offset=y).solve(polytope, effort)


def _solve_power(
    power: Power, polytope: Polytope, limits: Limits, score: Array, effort: Options
) -> DualAnswer:
    """Solve with the generator made quadratic past a knee, and raise the knee until the answer is below it.

    The scores may start beyond a pole, or where `exp` overflows, although the answer is moderate.
    """
    generator, (lower, upper) = power.generator, limits
    knee = _first_knee(generator.density(score), typical_size(polytope, limits))
    # Both a coordinate and its inverse curvature, which is its power `2 − a`, must stay well in range.
    largest = huge(score) ** (1 / jnp.maximum(1.1, 2.25 - generator.a))

    def solve(knee: Array, start: Array) -> DualAnswer:
        extended: Divergence = Extended(generator, knee)
        extended = extended if polytope.box is None else Bounded(extended, lower, upper)
        problem = Separable(generator=extended, offset=score, positive=True)
        return problem.solve(polytope, replace(effort, start=start))

    def again(last: _Attempt) -> _Attempt:
        answer = solve(last.knee, last.answer.multiplier)
        over = answer.point > last.knee
        true = jnp.minimum(generator.density(answer.score), upper)
        wanted = jnp.maximum(_HEADROOM * answer.point, jnp.minimum(_HEADROOM * true, last.growth * last.knee))
        return _Attempt(
            answer=answer,
            knee=jnp.where(over, jnp.minimum(wanted, largest), last.knee),
            growth=jnp.minimum(last.growth**2, _LAST_GROWTH),
            beyond=over & (last.knee < largest),
        )

    start = jnp.zeros_like(polytope.row_limits[0]) if effort.start is None else effort.start
    answer = zeros_returned_by(solve, knee, start).with_multiplier(start)
    first = _Attempt(
        answer=answer, knee=knee, growth=jnp.full((), _FIRST_GROWTH, knee.dtype), beyond=knee > 0
    )
    last = iterate(lambda last: jnp.any(last.beyond) & is_ok(last.answer.status), again, first)
    return last.answer.with_status(_status(last, held_at_zero=(score == -jnp.inf) & (lower > 0)))


def _first_knee(unconstrained: Array, size: Array) -> Array:
    free = finite_or_zero(unconstrained)
    size = jnp.where(size > 0, size, jnp.where(jnp.max(free) > 0, jnp.max(free), 1))
    return _HEADROOM * jnp.maximum(size, jnp.where(free < _IMPLAUSIBLE * size, free, 0))


def _status(last: _Attempt, held_at_zero: Array) -> Array:
    """An answer above the highest knee is out of range. A coordinate held below its limit is infeasible."""
    status = last.answer.status
    infeasible = (status == Status.INFEASIBLE.value) | jnp.any(held_at_zero)
    in_range = ~jnp.any(last.answer.point > last.knee)
    return first_failure(verdict(valid=in_range | infeasible, infeasible=infeasible), status)
