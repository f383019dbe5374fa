"""Proofs that a target cannot be met, by Farkas's lemma: a direction that separates it from every mean."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import epsilon, huge
from relent._dual.goals import Target
from relent._dual.greedy import greedy
from relent._dual.newton.iterate import TableProblem, column_lengths

# A sample falls clearly short of a level if it does so by this many roundings.
_CLEARLY = 1e3
# Entries of a direction that count for less than this share of the largest are stray.
_STRAY = 1e-3


def largest_mean(problem: TableProblem, scores: Array) -> Array:
    """The largest `Σ π_i scores_i` over all the weights that the generator admits."""
    measure, generator = problem.measure, problem.generator
    if not problem.normalized:
        lower, upper = (jnp.asarray(limit, scores.dtype) for limit in generator.limits)
        density = jnp.where(measure.support & (scores != 0), jnp.where(scores > 0, upper, lower), 0)
        return measure.total(measure.weights * density * scores)
    if not generator.is_bounded:
        return measure.max(jnp.where(measure.support, scores, -jnp.inf))[0]
    return measure.total(greedy(generator, measure, scores)[0].weights * scores)


def shortfall(problem: TableProblem, anchor: Array, direction: Array) -> Array:
    """The least `y·c` over the target, less the largest `y·E[R]`, for the `direction` `y`."""
    scores = problem.values.centred(anchor).scores(direction)
    return problem.goal.least(direction, anchor) - largest_mean(problem, scores)


def find_certificate(problem: TableProblem, anchor: Array, noise: Array, candidates: Array) -> Array:
    """The first row `y` of `candidates` that proves the target infeasible, or zeros.

    The largest `y·E[R]` must fall short of the least `y·c` by more than rounding explains, where
    `noise` is that of each column's target. If no weight may vanish, reaching it is enough,
    provided that some sample falls clearly short.
    """
    target, measure, centred = problem.goal, problem.measure, problem.values.centred(anchor)

    def test(direction: Array) -> Array:
        direction = on_hard_limits(target, direction)
        direction /= jnp.max(jnp.abs(direction))
        scores = centred.scores(direction)
        rounding = 4 * epsilon(scores) * centred.absolute().scores(jnp.abs(direction))
        goal, slack = target.least(direction, anchor), jnp.sum(jnp.abs(direction) * noise)
        if problem.normalized:
            proved = largest_mean(problem, scores + rounding) < goal - slack
        else:
            # Against an infinite limit, a score that is zero but for rounding must count as zero.
            scores = jnp.where(jnp.abs(scores) <= rounding * epsilon(scores) ** -0.25, 0, scores)
            proved = largest_mean(problem, scores) < goal - slack
            rounding = jnp.zeros_like(rounding)
        forbids_zero = problem.generator.forbids_zero(scores)
        if forbids_zero is not False:
            level = goal if problem.normalized else 0
            short = measure.any(measure.support & (scores + _CLEARLY * (rounding + slack) < level))
            proved |= forbids_zero & short & (largest_mean(problem, scores - rounding) <= goal + slack)
        return jnp.where(proved, direction, 0)

    if not problem.normalized:
        candidates = jnp.concatenate([candidates, _simpler(problem, candidates)])
    found = jax.vmap(test)(candidates)
    return found[jnp.argmax(jnp.any(found != 0, axis=1))]


def on_hard_limits(target: Target, direction: Array) -> Array:
    """`direction` without the entries that press on a soft or an infinite limit."""
    return jnp.where((target.softness == 0) & jnp.isfinite(target.binding(direction)), direction, 0)


def _simpler(problem: TableProblem, candidates: Array) -> Array:
    """The candidates without their stray entries, and the one column that is most out of reach by itself.

    Where densities have no limit, the smallest stray entry in a direction makes its largest mean infinite.
    """
    lengths = column_lengths(problem)
    lengths = jnp.where(lengths > 0, lengths, 1)
    sizes = jnp.abs(candidates) * lengths[None]
    pruned = jnp.where(sizes > _STRAY * jnp.max(sizes, axis=1, keepdims=True), candidates, 0)
    # Finite limits keep 0·inf out of the sums.
    floor, cap = (
        problem.measure.weights * jnp.clip(limit, -huge(sizes), huge(sizes))
        for limit in problem.generator.limits
    )
    positive, negative = (
        problem.values.map(functools.partial(part, 0)) for part in (jnp.maximum, jnp.minimum)
    )
    lower, upper = problem.goal.limits
    short = lower - (positive.sums(cap) + negative.sums(floor))
    over = (positive.sums(floor) + negative.sums(cap)) - upper
    worst = jnp.argmax(jnp.fmax(short, over) / lengths)
    alone = jnp.zeros_like(lengths).at[worst].set(jnp.sign(short[worst] - over[worst]))
    return jnp.concatenate([pruned, alone[None]])
