"""Passes over a dense `(n, k)` table."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import matmul
from relent._kernels.cpu import CACHE_BLOCK, EVEN_SPLIT, tuned_for_cpu

T = TypeVar("T")

# A batch of short products pays from this many columns, for lengths in this range.
_WIDE, _PRODUCT_LENGTHS = 32, range(64, 2048)


def sum_over_blocks(function: Callable[..., T], matrix: Array, *vectors: Array) -> T:
    """`function(matrix, *vectors)`, a sum over rows, taken on CPU in blocks that stay in cache."""
    rows, columns = matrix.shape
    size = max(CACHE_BLOCK // columns, 2 * columns)
    if rows < 2 * size:
        return function(matrix, *vectors)
    size += EVEN_SPLIT - size % EVEN_SPLIT

    def block(start: Array | int, size: int) -> T:
        return function(*(jax.lax.dynamic_slice_in_dim(x, start, size) for x in (matrix, *vectors)))

    def in_blocks() -> T:
        def add(index: Array, total: T) -> T:
            return jax.tree.map(jnp.add, total, block(index * size, size))

        return jax.lax.fori_loop(0, rows // size, add, block(rows - rows % size, rows % size))

    return tuned_for_cpu(in_blocks, lambda: function(matrix, *vectors), matrix)


def column_sums(weights: Array, matrix: Array) -> Array:
    """`weights @ matrix`. For a wide matrix on CPU, a batch of short products is twice as fast as one."""
    rows, columns = matrix.shape
    # A divisor of the length, since a slice of the matrix would be copied.
    size = max((size for size in _PRODUCT_LENGTHS if rows % size == 0), default=0)

    def batched() -> Array:
        return jax.vmap(matmul)(weights.reshape(-1, size), matrix.reshape(-1, size, columns)).sum(0)

    def plain() -> Array:
        return jnp.sum(weights[:, None] * matrix, axis=0)

    return tuned_for_cpu(batched, plain, matrix) if size and columns >= _WIDE else plain()
