"""From rewards, some of which may have failed, to the finite scores that are reweighted."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._linalg import divide

# Sorting is slower than comparing all pairs up to about this population.
_MOST_COMPARED = 512


def normal_scores(rewards: Array) -> Array:
    """The standard normal quantile at each reward's rank. Ties share their middle rank."""
    n, rewards = len(rewards), stop_gradient(rewards)
    if n > _MOST_COMPARED:
        ordered = jnp.sort(rewards)
        lead = jnp.searchsorted(ordered, rewards, "left") + jnp.searchsorted(ordered, rewards, "right") - n
    else:
        # XLA may compute a reward twice with different rounding, so none is compared with itself.
        beats = (rewards[:, None] > rewards[None]) & ~jnp.eye(n, dtype=bool)
        lead = jnp.sum(beats.astype(jnp.int32) - beats.T.astype(jnp.int32), axis=1)
    return math.sqrt(2) * jax.lax.erf_inv(lead.astype(rewards.dtype) / (n + 0.25))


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
