"""A sum along the last axis and its transpose, which leave no array of samples in memory.

On CPU a reduction reads its terms from memory. Adding up slices of them first fuses with their arithmetic.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from relent._kernels.cpu import FOLD, SHORT_ROW, tuned_for_cpu, vector_multiple
from relent._kernels.fusion import apart


def fused_sum(x: Array) -> Array:
    """`jnp.sum(x, -1, keepdims=True)`."""

    def plain() -> Array:
        return jnp.sum(x, axis=-1, keepdims=True)

    def in_slices() -> Array:
        *parts, rest = jax.lax.split(x, _slices(x), x.ndim - 1)
        return jnp.sum(apart(functools.reduce(jnp.add, parts)), -1, keepdims=True) + jnp.sum(
            apart(rest), -1, keepdims=True
        )

    return tuned_for_cpu(in_slices if x.shape[-1] > SHORT_ROW else plain, plain, x)


def fused_spread(number: Array, like: Array) -> Array:
    """`number` for each sample of `like`. Reverse mode turns this into `fused_sum`."""

    def plain() -> Array:
        return number * jnp.ones_like(like)

    def in_slices() -> Array:
        *sizes, rest = _slices(like)
        part, end = (apart(jnp.broadcast_to(number, (*like.shape[:-1], size))) for size in (sizes[0], rest))
        return jax.lax.concatenate([part] * len(sizes) + [end], like.ndim - 1)

    return tuned_for_cpu(in_slices if like.shape[-1] > SHORT_ROW else plain, plain, like)


def _slices(x: Array) -> list[int]:
    """The lengths of about `FOLD` equal slices of whole vectors, and of what is left."""
    length, multiple = x.shape[-1], vector_multiple(x)
    lanes = length // (FOLD * multiple) * multiple
    return [lanes] * (length // lanes) + [length % lanes]
