"""Proofs that a target cannot be met."""

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import epsilon, matmul
from relent._dual.greedy import greedy
from relent._dual.problem import Problem, Target


def largest_mean(problem: Problem, scores: Array) -> Array:
    """The largest `Σ π_i scores_i` over all the weights that the generator admits."""
    measure, generator = problem.measure, problem.generator
    if not problem.normalized:
        lower, upper = (jnp.asarray(limit, scores.dtype) for limit in generator.limits)
        density = jnp.where(measure.support & (scores != 0), jnp.where(scores > 0, upper, lower), 0)
        return measure.total(measure.weights * density * scores)
    if not generator.is_bounded:
        return measure.max(jnp.where(measure.support, scores, -jnp.inf))[0]
    return measure.total(greedy(generator, measure, scores)[0].weights * scores)


def find_certificate(problem: Problem, anchor: Array, noise: Array, candidates: Array) -> Array:
    """The first row `y` of `candidates` that proves the target infeasible, or zeros.

    The largest `y·E[R]` must fall short of the least `y·c` by more than rounding explains, where
    `noise` is that of each column's target. If no weight may vanish, reaching it is enough,
    provided that some sample falls clearly short.
    """
    target, measure = problem.goal, problem.measure
    assert isinstance(target, Target)
    centred = problem.values - anchor[None]

    def test(direction: Array) -> Array:
        usable = (target.give == 0) & jnp.isfinite(target.binding(direction))
        direction = jnp.where(usable, direction, 0)
        direction /= jnp.max(jnp.abs(direction))
        scores = matmul(centred, direction)
        rounding = 4 * epsilon(scores) * matmul(jnp.abs(centred), jnp.abs(direction))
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
            short = measure.any(measure.support & (scores + 1e3 * (rounding + slack) < level))
            proved |= forbids_zero & short & (largest_mean(problem, scores - rounding) <= goal + slack)
        return jnp.where(proved, direction, 0)

    if not problem.normalized:
        candidates = jnp.concatenate([candidates, _simpler(problem, target, candidates)])
    found = jax.vmap(test)(candidates)
    return found[jnp.argmax(jnp.any(found != 0, axis=1))]


def shortfall(problem: Problem, anchor: Array, direction: Array) -> Array:
    """The least `y·c` over the target, less the largest `y·E[R]`, for the `direction` `y`."""
    assert isinstance(problem.goal, Target)
    scores = matmul(problem.values - anchor[None], direction)
    return problem.goal.least(direction, anchor) - largest_mean(problem, scores)


def _simpler(problem: Problem, target: Target, candidates: Array) -> Array:
    """The candidates without their small entries, and the one column that is most out of reach by itself.

    Where densities have no limit, the smallest stray entry in a direction makes its largest mean infinite.
    """
    lengths = jnp.sum(jnp.abs(problem.values), axis=0)
    lengths = jnp.where(lengths > 0, lengths, 1)
    sizes = jnp.abs(candidates) * lengths[None]
    pruned = jnp.where(sizes > 1e-3 * jnp.max(sizes, axis=1, keepdims=True), candidates, 0)
    reach = jax.vmap(lambda column: largest_mean(problem, column), 1)
    lower, upper = target.limits
    short, over = lower - reach(problem.values), -reach(-problem.values) - upper
    worst = jnp.argmax(jnp.maximum(short, over) / lengths)
    alone = jnp.zeros_like(lengths).at[worst].set(jnp.sign(short[worst] - over[worst]))
    return jnp.concatenate([pruned, alone[None]])
