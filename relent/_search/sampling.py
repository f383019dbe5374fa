"""Standard normal noise that covers the space more evenly than independent draws.

This is Wang, Emmerich and Bäck's mirrored orthogonal sampling. Departure: both members of a pair are
weighted, and `normalized_step` allows for their cancelling.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from relent._data import unflatten
from relent._gaussian import matvec
from relent._search.state import State

# A probe's spread, over the search's. It is not 0, so that a chaotic simulator counts as noisy.
PROBE_SPREAD = 1e-3


def _orthogonal_noise(key: Array, count: int, factor: Array) -> Array:
    """`(count, d)` draws, each `N(0, I)`. For a full `factor` they are orthogonal, in groups of up to `d`."""
    dimension = len(factor)
    if factor.ndim == 1:
        return jax.random.normal(key, (count, dimension), factor.dtype)
    group = min(count, dimension)
    draws = jax.random.normal(key, (-(-count // group), dimension, group), factor.dtype)
    directions, triangle = jnp.linalg.qr(draws)
    # QR fixes the signs by a convention; these make the directions uniform again.
    signs = jnp.sign(jnp.diagonal(triangle, axis1=1, axis2=2))
    return (directions * (signs * jnp.linalg.norm(draws, axis=1))[:, None]).mT.reshape(-1, dimension)[:count]


def mirrored_noise(key: Array, count: int, factor: Array) -> Array:
    """Such draws in neighbouring pairs `z, −z`."""
    noise = _orthogonal_noise(key, -(-count // 2), factor)
    return jnp.stack([noise, -noise], axis=1).reshape(-1, len(factor))[:count]


def candidates(key: Array, state: State, means: Array, count: int) -> Any:
    """`count` sets of parameters about `(1, d)` or `(count, d)` `means`, clipped to the state's bounds."""
    noise = mirrored_noise(key, count, state.factor)
    if state.noise is not None:
        noise = jnp.where(state.noise.countdown == 0, PROBE_SPREAD * noise, noise)
    rows = means + matvec(state.factor, noise)
    return unflatten(rows if state.bounds is None else jnp.clip(rows, *state.bounds[:, None]), state.mean)
