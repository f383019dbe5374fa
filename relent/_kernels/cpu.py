"""What suits XLA's CPU backend, and the choice between that and the plain code for other devices."""

import math
import os
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from relent._kernels.placement import on_one_device

T = TypeVar("T")

# Rows summed by one fused kernel on CPU. With more, LLVM stops unrolling and vectorizing it.
FOLD = 8
# Shorter rows are padded to whole vectors inside the kernel. Longer ones have their end done apart.
PADDED_ROW = 1024
# The bytes in one of the vectors that XLA asks LLVM for.
VECTOR = 32
# For rows up to this length, the arithmetic on each row's sums costs about as much as its samples do.
SHORT_ROW = 128
# XLA splits a long loop between the cores, and vectorizes it only if the parts are equal.
# With very many cores, the remainder would cost more than that gains.
EVEN_SPLIT = _split if (_split := math.lcm(16, os.cpu_count() or 1)) <= 192 else 64
# Loops of this length are split between the cores.
LONG_ROW = 2**16
# Elements that one block of a long computation handles, so that its temporaries stay in cache.
CACHE_BLOCK = 2**19
# Up to this many bytes a sample, a reduction gives second moments faster than a product does.
NARROW_DESIGN = 56
# The samples in a block of a design, which stays in the nearest caches.
DESIGN_BLOCK = 2048
# Up to this order, elimination across a batch beats a call of LAPACK for each member.
SMALL_MATRIX = 24


def tuned_for_cpu(tuned: Callable[[], T], plain: Callable[[], T], x: Array) -> T:
    """`tuned()` where `x` is on one CPU device, else `plain()`. The choice is made at lowering."""
    if tuned is plain or not on_one_device(x):
        return plain()
    return jax.lax.platform_dependent(cpu=tuned, default=plain)


def vector_multiple(x: Array) -> int:
    """What the length of a loop over part of a row of `x` should be a multiple of."""
    return EVEN_SPLIT if x.shape[-1] >= LONG_ROW // FOLD else VECTOR // x.dtype.itemsize


def along_row(function: Callable[..., Array], *arrays: Array) -> Array:
    """An elementwise `function(*arrays)`, with the uneven end of a long row done apart."""
    size = arrays[0].size
    even = size // EVEN_SPLIT * EVEN_SPLIT

    def whole() -> Array:
        return function(*arrays)

    def in_two() -> Array:
        if even == size:
            return whole()
        end = jnp.pad(function(*(x[even:] for x in arrays)), (even, 0))
        return jax.lax.dynamic_update_slice(end, function(*(x[:even] for x in arrays)), (0,))

    return whole() if arrays[0].ndim > 1 or size < LONG_ROW else tuned_for_cpu(in_two, whole, arrays[0])
