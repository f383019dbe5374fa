"""From rewards, some of which may have failed, to the finite scores that are reweighted."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._linalg import divide

# Sorting is slower than comparing all pairs up to about this population.
_MOST_COMPARED = 512


def rank_range(rewards: Array) -> tuple[Array, Array]:
    """For each reward, how many are lower, and how many are not higher. These differ by 1 without ties."""
    n, rewards = len(rewards), stop_gradient(rewards)
    if n > _MOST_COMPARED:
        ordered = jnp.sort(rewards)
        low, high = jnp.searchsorted(ordered, rewards, "left"), jnp.searchsorted(ordered, rewards, "right")
    else:
        beats = rewards[:, None] > rewards[None]
        low, high = jnp.sum(beats, axis=1, dtype=jnp.int32), n - jnp.sum(beats, axis=0, dtype=jnp.int32)
    # XLA may compute a reward twice with different rounding, and find it unequal to itself.
    high = jnp.maximum(high, 1)
    return jnp.minimum(low, high - 1), high


def normal_quantile(rank: Array, population: int) -> Array:
    """About the expected value of the standard normal draw that has this rank, counted from 0."""
    return math.sqrt(2) * jax.lax.erf_inv((2 * rank + 1 - population) / (population + 0.25))


def normal_scores(rewards: Array) -> Array:
    """The normal quantile at each reward's rank. Ties share their middle rank."""
    low, high = rank_range(rewards)
    return normal_quantile((low + high - 1).astype(rewards.dtype) / 2, len(rewards))


def unit_scores(rewards: Array) -> Array:
    """Finite rewards mapped linearly onto `[−1, 0]`; `−inf` gives −2 and `+inf` gives 1."""
    finite = jnp.isfinite(rewards)
    gaps = gaps_to_best(rewards, finite)
    # The weights do not depend on this scale, so neither do their derivatives.
    scores = divide(gaps, stop_gradient(jnp.max(-gaps)))
    lowest = jnp.min(scores)
    span = jnp.where(lowest < 0, -lowest, 1)
    return jnp.where(finite, scores, jnp.where(rewards > 0, span, -2 * span))


def gaps_to_best(rewards: Array, used: Array) -> Array:
    """Half of each used reward's gap to the best, which cannot overflow, and 0 for the rest."""
    best = jnp.max(jnp.where(used, rewards, -jnp.inf))
    return jnp.where(used, jnp.where(used, rewards, 0) / 2 - jnp.where(used, best, 0) / 2, 0)


SHAPINGS = {"rank": normal_scores, "linear": unit_scores}
