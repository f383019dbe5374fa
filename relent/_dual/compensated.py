"""Sums over a table whose terms cancel, with about half as many digits again as the dtype has.

Every product that has to be exact is of numbers short enough for that, so it does not matter whether XLA
fuses it into an addition.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import epsilon, tiny
from relent._kernels import Axis


class Deviations(NamedTuple):
    """`values − anchor`, as its rounded value and what rounding dropped."""

    high: Array
    low: Array

    def scores(self, multiplier: Array) -> Array:
        """`λ·(R_i − anchor)` for each sample."""
        return self._sum(multiplier[None], lambda x: jnp.sum(x, axis=1, keepdims=True))[:, 0]

    def mean(self, axis: Axis, weights: Array) -> Array:
        """`Σ π_i (R_i − anchor)` for each column."""
        return self._sum(weights[:, None], lambda x: axis.across(jnp.sum(x, axis=0, keepdims=True)))[0]

    def _sum(self, factor: Array, total: Callable[[Array], Array]) -> Array:
        half = jnp.finfo(factor.dtype).nmant // 2 - 1
        ours, theirs = _leading(self.high, half), _leading(factor, half)
        main = ours * theirs
        rest = ours * (factor - theirs) + ((self.high - ours) + self.low) * factor
        # Multiples of this grid add up without rounding, in any order.
        grid = jnp.maximum(4 * epsilon(main) * _leading(total(jnp.abs(main)), 0), tiny(main))
        coarse = jnp.round(main / grid) * grid
        return total(coarse) + total((main - coarse) + rest)


def deviations(values: Array, anchor: Array, remainder: Array | float = 0.0) -> Deviations:
    """`values + remainder − anchor`, by Knuth's error-free sum."""
    high = values - anchor[None]
    taken = high - values
    return Deviations(high, ((values - (high - taken)) - (anchor[None] + taken)) + remainder)


def _leading(x: Array, bits: int) -> Array:
    """`x` rounded to so many bits after the leading one."""
    return jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, bits)
