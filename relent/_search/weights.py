"""The candidates' weights, as in episodic REPS: the most reward within a divergence from uniform.

Departure from CMA-ES, whose weights are a fixed logarithmic function of the rank.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from relent._base import eagerly, record
from relent._data import as_float
from relent._divergences import Divergence
from relent._reweighting import Solution, maximize
from relent._search.shaping import normal_quantile, rank_range


@record
class Weights:
    """The weights of one generation.

    Attributes:
        positive: `(n,)`, on high rewards. They sum to 1.
        negative: Likewise, on low rewards.
        divergence: That of `positive` from uniform.
        status: That of its solve.
        informative: Whether that succeeded, and prefers some candidates to others.
    """

    positive: Array
    negative: Array
    divergence: Array
    status: Array
    informative: Array


@record
class RankWeights:
    """The weights of the ranks, as an `(n + 1,)` running total from the worst up. The rest is as above."""

    cumulative: Array
    status: Array
    informative: Array


def weights_by_score(
    scores: Array,
    radius: float | Array,
    divergence: Divergence,
    valid: Array | None,
    subject_to: tuple[Array, Array] | None = None,
) -> Weights:
    """Reweight the `valid` scores and their negatives."""
    base = None if valid is None else as_float(valid | ~jnp.any(valid), scores.dtype)

    def reweight(scores: Array) -> Solution:
        return maximize(
            scores, radius, subject_to=subject_to, base_weights=base, divergence=divergence, on_failure="base"
        )

    both = jax.vmap(reweight)(jnp.stack([scores, -scores]))
    differ = jnp.max(scores, where=valid, initial=-jnp.inf) > jnp.min(scores, where=valid, initial=jnp.inf)
    return Weights(
        positive=both.weights[0],
        negative=both.weights[1],
        divergence=both.divergence[0],
        status=both.status[0],
        informative=both.ok[0] & (radius > 0) & differ,
    )


def weights_by_rank(
    ranks: RankWeights, rewards: Array, divergence: Divergence, valid: Array | None
) -> Weights:
    """Give each candidate the weight of its rank. Tied ones share theirs equally.

    If only some are `valid`, each takes the weight of its share of the quantiles.
    """
    n, dtype = len(rewards), rewards.dtype
    valid = None if valid is None else valid | ~jnp.any(valid)
    count, (low, high) = n if valid is None else jnp.sum(valid, dtype=jnp.int32), rank_range(rewards, valid)

    def between(low: Array, high: Array) -> Array:
        if valid is None:
            return jnp.maximum(ranks.cumulative[high] - ranks.cumulative[low], 0) / as_float(
                high - low, dtype
            )
        ends = as_float(jnp.stack([low, high]), dtype) * n / as_float(count, dtype)
        below, through = jnp.interp(ends, jnp.arange(n + 1, dtype=dtype), ranks.cumulative)
        return jnp.where(
            valid, jnp.maximum(through - below, 0) / as_float(jnp.maximum(high - low, 1), dtype), 0
        )

    positive = between(low, high)
    generator = jax.tree.map(lambda parameter: as_float(parameter, dtype), divergence).unclipped
    return Weights(
        positive=positive,
        negative=between(count - high, count - low),
        divergence=jnp.mean(generator.value(as_float(count, dtype) * positive), where=valid),
        status=ranks.status,
        informative=ranks.informative & (jnp.max(low) > 0),
    )


def rank_weights(
    population: int, dtype: DTypeLike, radius: float | Array, divergence: Divergence
) -> RankWeights:
    """Reweight the ranks. That needs no rewards, so for options that are plain numbers it is done once."""
    numbers, structure = jax.tree.flatten((radius, divergence))
    if all(isinstance(number, int | float) for number in numbers):
        return _cached(population, jnp.dtype(dtype), structure, *numbers)
    return _reweight_ranks(population, dtype, radius, divergence)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _reweight_ranks(population: int, dtype: DTypeLike, radius: Array, divergence: Divergence) -> RankWeights:
    ranks = jnp.arange(population, dtype=dtype)
    solution = maximize(normal_quantile(ranks, population), radius, divergence=divergence, on_failure="base")
    cumulative = jnp.pad(jnp.cumsum(solution.weights), (1, 0))
    return RankWeights(cumulative=cumulative, status=solution.status, informative=solution.ok & (radius > 0))


@functools.lru_cache(maxsize=64)
def _cached(population: int, dtype: DTypeLike, structure: PyTreeDef, *numbers: float) -> RankWeights:
    with eagerly():
        return jax.device_get(_reweight_ranks(population, dtype, *jax.tree.unflatten(structure, numbers)))
