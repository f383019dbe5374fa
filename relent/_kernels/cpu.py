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
# Batches of rows up to this length are stored with the batch innermost, to fill the vector lanes.
SHORT_ROW = 128
# LLVM unrolls loops over rows this short and vectorizes them badly; XLA's softmax kernel does not.
UNROLLED_ROW = 40
# XLA splits a long loop between the cores, and vectorizes it only if the parts are equal.
# With very many cores, the remainder would cost more than that gains.
EVEN_SPLIT = _split if (_split := math.lcm(16, os.cpu_count() or 1)) <= 192 else 64
# Loops of this length are split between the cores.
LONG_ROW = 2**16
# Elements that one block of a long computation handles, so that its temporaries stay in cache.
CACHE_BLOCK = 2**19


def tuned_for_cpu(tuned: Callable[[], T], plain: Callable[[], T], x: Array) -> T:
    """`tuned()` where `x` is on one CPU device, else `plain()`. The choice is made at lowering."""
    return jax.lax.platform_dependent(cpu=tuned, default=plain) if on_one_device(x) else plain()


def along_row(function: Callable[[Array], Array], x: Array) -> Array:
    """An elementwise `function(x)`, with the end of a long row that does not split evenly done apart."""
    even = x.size // EVEN_SPLIT * EVEN_SPLIT
    if x.ndim > 1 or x.size < LONG_ROW:
        return function(x)

    def in_two() -> Array:
        if even == x.size:
            return function(x)
        return jax.lax.dynamic_update_slice(jnp.pad(function(x[even:]), (even, 0)), function(x[:even]), (0,))

    return tuned_for_cpu(in_two, lambda: function(x), x)
