"""One multiplier, any divergence: a search along `λ > 0` for a mean, a divergence or an effective size."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from relent._linalg import epsilon, finite_or_zero, huge, tiny
from relent._pytree import select
from relent._root import Probe, find_root
from relent.dual.greedy import greedy
from relent.dual.problem import Options, Outcome, Point, Problem, Radius, Size, Target, Tilt, verdict
from relent.dual.weighing import Weighing, divergence_of, normalize, point_of, stiff_mean, weigh


class _Reading(NamedTuple):
    """A quantity that grows with `λ`, less its goal; its derivative; and what makes it relative."""

    excess: Array
    slope: Array
    scale: Array


class _Memo(NamedTuple):
    length: Array
    best: Array
    best_rate: Array
    residual: Array


def solve_ray(problem: Problem, options: Options) -> tuple[Point, Outcome]:
    """Solve a problem with `(n,)` or `(groups, n)` values and any goal but a range."""
    measure, generator, goal = problem.measure, problem.generator, problem.goal
    values = finite_or_zero(problem.values)
    sign = _direction(problem, values)
    anchor = goal.lower if isinstance(goal, Target) else 0.0
    signed = sign * values
    limit, threshold = greedy(generator, measure, signed)
    # Measured from the threshold, the gaps that matter stay exact as λ grows.
    gap = jnp.maximum(signed - threshold, -huge(values))
    span = jnp.clip(jnp.max(measure.max(jnp.where(measure.support, jnp.abs(gap), 0))), tiny(gap), huge(gap))
    base = weigh(generator, measure, generator.score(jnp.ones((), gap.dtype)) + jnp.zeros_like(gap))
    base = base._replace(density=jnp.ones_like(gap), weights=measure.weights, shift=base.shift + generator.origin)
    valid = problem.is_valid & _is_valid(goal)

    def at(length: Array, best: Array | None) -> Weighing:
        return normalize(generator, measure, jnp.maximum(length * gap, -huge(gap)), best)

    if isinstance(goal, Tilt):
        length, steps, residual = jnp.abs(goal.multiplier), jnp.int32(0), jnp.zeros_like(span)
        at_base, at_limit, infeasible, converged, best = length == 0, length == jnp.inf, False, True, None
    else:

        def read(weighing: Weighing, length: Array, unit: Array) -> tuple[_Reading, Array]:
            stiff = weighing.stiffness
            centre = stiff_mean(measure, weighing, gap)
            lever = jnp.where(stiff > 0, (gap - centre) / unit, 0)
            return _read(problem, weighing, sign * (values - anchor), lever, length * unit, unit), centre

        first, last = read(base, 0 * span, span)[0], read(limit, 0 * span, span)[0]
        slack = options.tolerance * (1 if generator.is_bounded else 0) * last.scale
        if isinstance(goal, Target):
            at_base = first.excess >= -jnp.where(span > tiny(gap), 0, 4 * epsilon(gap) * jnp.abs(anchor))
            at_limit = ~at_base & (last.excess <= slack)
            infeasible = at_limit & ((last.excess < -slack) | generator.forbids_zero(gap) & _has_zero(problem, limit))
        else:
            at_base, infeasible = (goal[0] == 0 if isinstance(goal, Radius) else goal[0] == 1), False
            at_limit = ~at_base & ~(last.excess > 4 * epsilon(gap) * jnp.where(span > tiny(gap), last.scale, 1))
            at_limit &= jnp.isfinite(last.excess) | (goal[0] == jnp.inf)

        def probe(length: Array, memo: _Memo) -> Probe:
            weighing = at(length, memo.best + (length - memo.length) * memo.best_rate)
            unit = jnp.minimum(1 / length, span)
            reading, centre = read(weighing, length, unit)
            residual = jnp.abs(reading.excess) / reading.scale
            best = measure.max(jnp.where(measure.support, weighing.score, -jnp.inf))
            rate = measure.max(jnp.where(measure.support, gap, -jnp.inf)) - centre
            move = _approach(reading.excess, last.excess) / reading.slope
            # A divergence grows like λ² at first, so its steps are taken in λ².
            square = jnp.sqrt(length) * jnp.sqrt(length + 2 * move * unit**-1)
            proposal = length + move / unit if isinstance(goal, Target) else square
            done = (residual <= options.tolerance) & weighing.converged
            return Probe(reading.excess, proposal, done, _Memo(length, best, rate, residual))

        guess = _first_guess(problem, first, last, base, gap / span) / span
        guess = jnp.where((guess > 0) & (guess < jnp.inf), guess, 1 / span)
        if options.start is not None:
            guess = jnp.where((sign * options.start > 0) & jnp.isfinite(options.start), sign * options.start, guess)
        memo = _Memo(guess, measure.max(base.score), jnp.zeros_like(threshold), jnp.zeros_like(span))
        wanted = valid & ~at_base & ~at_limit
        root = find_root(probe, guess, memo, lower=0.0, max_steps=options.max_steps, wanted=wanted)
        length, steps, residual, best = root.point, root.steps, root.memo.residual, root.memo.best
        converged = root.converged | ~wanted

    inside = ~at_base & ~at_limit
    length = jnp.where(inside & valid, length, 0)
    weighing = select(at_base, base, select(at_limit, limit, at(length, best)))
    normalizer = weighing.shift + length * threshold - generator.origin
    mean = anchor + measure.total(weighing.weights * (values - anchor))
    centre = sign * (threshold + stiff_mean(measure, weighing, gap))
    unit = measure.total(weighing.weights * jnp.abs(values - centre))
    free = inside | (at_base & isinstance(goal, Target | Tilt))
    status = verdict(valid, infeasible, at_limit, converged & weighing.converged)
    edge = jnp.where(at_limit, sign, 0)
    point = point_of(problem, weighing, problem.finite_rows, (sign * length, normalizer), mean, status)
    return point, Outcome(status, steps, residual, free, edge, jnp.where(infeasible, sign, 0), centre, unit)


def _is_valid(goal: Target | Radius | Size | Tilt) -> Array:
    if isinstance(goal, Target):
        return goal.is_valid
    if isinstance(goal, Tilt):
        return ~jnp.isnan(goal.multiplier)
    return goal.radius >= 0 if isinstance(goal, Radius) else (goal.fraction >= 0) & (goal.fraction <= 1)


def _direction(problem: Problem, values: Array) -> Array:
    """The sign of the multiplier."""
    goal, one = problem.goal, jnp.ones((), values.dtype)
    if isinstance(goal, Target):
        return jnp.where(problem.measure.total(problem.measure.weights * (values - goal.lower)) > 0, -one, one)
    return jnp.where(goal.multiplier < 0, -one, one) if isinstance(goal, Tilt) else one


def _has_zero(problem: Problem, weighing: Weighing) -> Array:
    return problem.measure.any(problem.measure.support & (weighing.density == 0))


def _read(problem: Problem, weighing: Weighing, miss: Array, lever: Array, length: Array, unit: Array) -> _Reading:
    """The goal's quantity, with its derivative in `length = λ·unit`. Scores move by `lever` per length."""
    measure, goal = problem.measure, problem.goal
    pull = weighing.stiffness * lever
    variance = measure.total(pull * lever)
    if isinstance(goal, Target):
        moved = weighing.weights * miss
        return _Reading(measure.total(moved), variance * unit, measure.total(jnp.abs(moved)))
    if isinstance(goal, Radius):
        divergence = divergence_of(problem.generator, measure, weighing)
        # Rounding each density moves a small divergence by about ε·√radius.
        return _Reading(divergence - goal.radius, length * variance, goal.radius + jnp.sqrt(goal.radius))
    assert isinstance(goal, Size)
    density = jnp.where(measure.support, weighing.density, 0)
    pearson = measure.total((weighing.weights - measure.weights) * (density - 1))
    wanted = -jnp.log(goal.fraction)
    slope = 2 * measure.total(pull * density) / (1 + pearson)
    return _Reading(jnp.log1p(pearson) - wanted, slope, wanted + jnp.sqrt(wanted))


def _approach(excess: Array, at_limit: Array) -> Array:
    """What Newton's method should remove, if the distance left to the limit decays exponentially."""
    left = at_limit - excess
    return jnp.where(jnp.isfinite(at_limit) & (left > 0), left * jnp.log1p(-excess / at_limit), -excess)


def _first_guess(problem: Problem, first: _Reading, last: _Reading, base: Weighing, gap: Array) -> Array:
    """`λ·span` from the expansion about the base weights."""
    measure, needed = problem.measure, _approach(first.excess, last.excess)
    lever = jnp.where(measure.support, gap - measure.sum(measure.weights * gap), 0)
    if isinstance(problem.goal, Target):
        return needed / first.slope
    variance = measure.total(base.stiffness * lever**2)
    if isinstance(problem.goal, Radius):
        return jnp.sqrt(2 * needed / variance)
    return jnp.sqrt(needed / (variance * measure.total(base.stiffness)))
