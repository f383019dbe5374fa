"""Passes over a dense `(n, k)` table."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from relent._kernels.cpu import CACHE_BLOCK, EVEN_SPLIT, tuned_for_cpu

T = TypeVar("T")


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


def where_subsamples_pay(from_subsample: Callable[[], T], from_whole: Callable[[], T], x: Array) -> T:
    """`from_subsample()` on CPU. An accelerator has cheap Hessians, and waits for its host at each step."""
    return tuned_for_cpu(from_subsample, from_whole, x)
