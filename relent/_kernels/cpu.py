"""Every choice that depends on the hardware or on how the samples are spread over it."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from relent._base import matmul

T = TypeVar("T")

# Rows summed by one fused kernel on CPU. With more, LLVM stops unrolling and vectorizing it.
FOLD = 8
# Batches of rows up to this length are stored with the batch innermost, to fill the vector lanes.
SHORT_ROW = 128
# LLVM unrolls loops over rows this short and vectorizes them badly; XLA's softmax kernel does not.
UNROLLED_ROW = 40
# XLA splits a long loop between the cores, and vectorizes it only if the parts are equal.
# With very many cores, the remainder would cost more than that gains.
EVEN_SPLIT = split if (split := math.lcm(16, os.cpu_count() or 1)) <= 192 else 64
LONG_ROW = 2**16
# Elements that one block of a long computation handles, so that its temporaries stay in cache.
CACHE_BLOCK = 2**19


def ready_to_share(x: Any, dtype: Any = None) -> Any:
    """A large NumPy array in a buffer that the CPU device can use in place.

    JAX would copy it into fresh small pages, which takes up to five times as long as NumPy's own copy.
    """
    if type(x) is not np.ndarray or x.nbytes < 2**25 or jax.default_backend() != "cpu":
        return x
    dtype = np.dtype(dtype or jax.dtypes.canonicalize_dtype(x.dtype))
    memory = np.empty(x.size * dtype.itemsize + 64, np.uint8)
    aligned = np.ndarray(x.shape, dtype, memory.data, offset=-memory.ctypes.data % 64)
    aligned[...] = x
    return aligned


def float64_device() -> Any:
    """Where to compute in float64, which a TPU lacks."""
    on_tpu = jax.default_backend() == "tpu"
    return jax.local_devices(backend="cpu")[0] if on_tpu else jax.config.jax_default_device  # type: ignore[attr-defined]


def on_one_device(x: jax.Array) -> bool:
    """Whether `x` belongs to no mesh, so that slicing or reshaping it moves nothing between devices."""
    return jax.typeof(x).sharding.mesh.empty and jax.sharding.get_abstract_mesh().empty


def tuned_for_cpu(tuned: Callable[[], T], plain: Callable[[], T], x: jax.Array) -> T:
    """`tuned()` where `x` is on one CPU device, else `plain()`. The choice is made at lowering."""
    return jax.lax.platform_dependent(cpu=tuned, default=plain) if on_one_device(x) else plain()


def along_row(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """An elementwise `function(x)`, with the end of a long row that does not split evenly done apart."""
    even = x.size // EVEN_SPLIT * EVEN_SPLIT
    if x.ndim > 1 or x.size < LONG_ROW:
        return function(x)

    def in_two() -> jax.Array:
        if even == x.size:
            return function(x)
        return jax.lax.dynamic_update_slice(jnp.pad(function(x[even:]), (even, 0)), function(x[:even]), (0,))

    return tuned_for_cpu(in_two, lambda: function(x), x)


def sum_over_blocks(function: Callable[..., T], matrix: jax.Array, *vectors: jax.Array) -> T:
    """`function(matrix, *vectors)`, a sum over rows, taken on CPU in blocks that stay in cache."""
    rows, columns = matrix.shape
    size = max(CACHE_BLOCK // columns, 2 * columns)
    if rows < 2 * size:
        return function(matrix, *vectors)
    size += EVEN_SPLIT - size % EVEN_SPLIT

    def block(start: jax.Array | int, size: int) -> T:
        return function(*(jax.lax.dynamic_slice_in_dim(x, start, size) for x in (matrix, *vectors)))

    def in_blocks() -> T:
        def add(index: jax.Array, total: T) -> T:
            return jax.tree.map(jnp.add, total, block(index * size, size))

        return jax.lax.fori_loop(0, rows // size, add, block(rows - rows % size, rows % size))

    return tuned_for_cpu(in_blocks, lambda: function(matrix, *vectors), matrix)


def weighted_column_sums(weights: jax.Array, matrix: jax.Array) -> jax.Array:
    """`weights @ matrix`. For a wide matrix on CPU, a batch of short products is twice as fast as one."""
    rows, columns = matrix.shape
    # A divisor of the length, since a slice of the matrix would be copied.
    size = max(size for size in range(1, 2048) if rows % size == 0)

    def batched() -> jax.Array:
        return jax.vmap(matmul)(weights.reshape(-1, size), matrix.reshape(-1, size, columns)).sum(0)

    def plain() -> jax.Array:
        return jnp.sum(weights[:, None] * matrix, axis=0)

    return tuned_for_cpu(batched, plain, matrix) if size >= 64 and columns >= 32 else plain()


def batches_itself(function: Callable[..., T]) -> Callable[..., T]:
    """Let `vmap` hand whole batches to `function`, which takes any leading axes on every array."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, batched: Any, *args: Any) -> tuple[T, Any]:
        def stack(has_axis: bool, x: jax.Array) -> jax.Array:
            return x if has_axis else jax.lax.broadcast(x, (size,))

        result = wrapped(*jax.tree.map(stack, tuple(batched), args))
        return result, jax.tree.map(lambda _: True, result)

    @functools.wraps(function)
    def call(first: jax.Array, *rest: Any) -> T:
        return (wrapped if on_one_device(first) else function)(first, *rest)

    return call
