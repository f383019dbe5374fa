"""The candidates' weights, from `relent.maximize`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from relent._data import as_float
from relent._divergences import Divergence
from relent._reweighting import maximize
from relent._search.shaping import normal_quantile, rank_range


class Weights(NamedTuple):
    """Weights toward high rewards and, by as much, toward low ones.

    They are informative if the solve succeeded and they prefer some candidates to others.
    """

    toward: Array
    away: Array
    divergence: Array
    status: Array
    informative: Array


def by_score(scores: Array, radius: Any, divergence: Divergence, **constraints: Any) -> Weights:
    """Reweight the scores and their negatives."""

    def reweight(scores: Array) -> Any:
        return maximize(scores, radius, divergence=divergence, on_failure="base", **constraints)

    both = jax.vmap(reweight)(jnp.stack([scores, -scores]))
    informative = both.ok[0] & (radius > 0) & (jnp.max(scores) > jnp.min(scores))
    return Weights(both.weights[0], both.weights[1], both.divergence[0], both.status[0], informative)


class Ladder(NamedTuple):
    """The `(n + 1,)` running total of the weights of the ranks, from the worst up."""

    totals: Array
    status: Array
    informative: Array


def make_ladder(population: int, dtype: DTypeLike, radius: Any, divergence: Divergence) -> Ladder:
    """Reweight the ranks. That needs no rewards, so for options that are plain numbers it is done once."""
    numbers, structure = jax.tree.flatten((radius, divergence))
    if all(isinstance(number, int | float) for number in numbers):
        return _constant_ladder(population, jnp.dtype(dtype), structure, *numbers)
    return _ladder(population, dtype, radius, divergence)


def by_rank(ladder: Ladder, rewards: Array, divergence: Divergence) -> Weights:
    """Give each candidate the weight of its rank. Tied ones share theirs equally."""
    n, (low, high) = len(rewards), rank_range(rewards)
    ties = as_float(high - low, rewards.dtype)
    toward = jnp.maximum(ladder.totals[high] - ladder.totals[low], 0) / ties
    away = jnp.maximum(ladder.totals[n - low] - ladder.totals[n - high], 0) / ties
    generator = jax.tree.map(lambda parameter: as_float(parameter, rewards.dtype), divergence).unclipped
    informative = ladder.informative & (jnp.max(low) > 0)
    return Weights(toward, away, jnp.mean(generator.value(n * toward)), ladder.status, informative)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _ladder(population: int, dtype: DTypeLike, radius: Any, divergence: Divergence) -> Ladder:
    ranks = jnp.arange(population, dtype=dtype)
    solution = maximize(normal_quantile(ranks, population), radius, divergence=divergence, on_failure="base")
    return Ladder(jnp.pad(jnp.cumsum(solution.weights), (1, 0)), solution.status, solution.ok & (radius > 0))


@functools.lru_cache(maxsize=64)
def _constant_ladder(population: int, dtype: DTypeLike, structure: Any, *numbers: float) -> Ladder:
    with jax.core.eval_context():
        return jax.device_get(_ladder(population, dtype, *structure.unflatten(numbers)))
