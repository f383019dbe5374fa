"""From rewards, some of which may have failed, to the finite scores that are reweighted."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from relent._base import divide
from relent._data import as_float
from relent._kernels import stored

# Sorting is slower than comparing all pairs up to about this population.
_MOST_COMPARED = 512
# A gap this many times those that set the temperature has no weight, whatever its size.
_LONGEST_GAP = 1e5
# Blom's plotting position, (rank + 5/8) / (n + 1/4), is near the expected normal order statistic.
_BLOM = 0.25


def rank_range(rewards: Array, valid: Array | None = None) -> tuple[Array, Array]:
    """For each reward, how many are lower, and how many are not higher. They must have been `stored`.

    Those that are not `valid` must be `−inf`, and are not counted.
    """
    n, rewards = len(rewards), stop_gradient(rewards)
    if n > _MOST_COMPARED:
        ordered = jnp.sort(rewards)
        low, high = jnp.searchsorted(ordered, rewards, "left"), jnp.searchsorted(ordered, rewards, "right")
    else:
        beats = rewards[:, None] > rewards[None]
        low, high = jnp.sum(beats, axis=1, dtype=jnp.int32), n - jnp.sum(beats, axis=0, dtype=jnp.int32)
    absent = 0 if valid is None else jnp.sum(~valid, dtype=low.dtype)
    return jnp.maximum(low - absent, 0), high - absent


def normal_quantile(rank: Array, population: int | Array) -> Array:
    """About the expected value of the standard normal draw that has this rank, counted from 0."""
    return math.sqrt(2) * jax.lax.erf_inv((2 * rank + 1 - population) / (population + _BLOM))


def normal_scores(rewards: Array, valid: Array | None) -> Array:
    """The normal quantile at each reward's rank among the `valid`. Ties share their middle rank."""
    low, high = rank_range(stored(rewards), valid)
    count = len(rewards) if valid is None else jnp.sum(valid, dtype=rewards.dtype)
    return normal_quantile(jnp.maximum(low + high - 1, 0).astype(rewards.dtype) / 2, count)


def unit_scores(rewards: Array, radius: ArrayLike) -> Array:
    """Finite rewards mapped linearly onto `[−1, 0]`; `−inf` gives −2 and `+inf` gives 1.

    Weights of this `radius` rest on about the best `exp(−radius)` of the candidates. A penalty that
    dwarfs their gaps is shortened, so that they can still be told apart.
    """
    finite = jnp.isfinite(rewards)
    gaps = gaps_to_best(rewards, finite)
    longest = jnp.minimum(
        jnp.max(-gaps), _LONGEST_GAP * typical_gap(gaps, jnp.exp(-as_float(radius, gaps.dtype)))
    )
    # The weights do not depend on this scale, so neither do their derivatives.
    longest = stop_gradient(longest)
    scores = divide(jnp.where(gaps < -longest, -longest, gaps), longest)
    lowest = jnp.min(scores)
    span = jnp.where(lowest < 0, -lowest, 1)
    return jnp.where(finite, scores, jnp.where(rewards > 0, span, -2 * span))


def gaps_to_best(rewards: Any, used: Any) -> Any:
    """Half of each used reward's gap to the best, which cannot overflow, and 0 for the rest.

    This and `typical_gap` also take the user's rewards as NumPy arrays, and leave them on the host.
    """
    xp = rewards.__array_namespace__()
    best = xp.where(used, rewards, -np.inf).max()
    return xp.where(used, xp.where(used, rewards, 0) / 2 - xp.where(used, best, 0) / 2, 0)


def typical_gap(gaps: Any, share: Any) -> Any:
    """The size that about this `share` of the negative `gaps` do not exceed, or 0 if there are none."""
    xp = gaps.__array_namespace__()
    count = (gaps < 0).sum(dtype=gaps.dtype)
    return -xp.sort(gaps)[xp.maximum(count - 1 - xp.floor(share * count), 0).astype(np.int32)]
