"""Standard normal noise that covers the space more evenly than independent draws.

This is Wang, Emmerich and Bäck's mirrored orthogonal sampling. Departure: both members of a pair are
weighted, and `normalized_step` allows for their cancelling.
"""

import jax
import jax.numpy as jnp
from jax import Array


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
