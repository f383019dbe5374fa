"""Several sums in one pass over the samples, arranged for the hardware."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from relent._kernels.axis import Axis
from relent._kernels.cpu import CACHE_BLOCK, EVEN_SPLIT, FOLD, LONG_ROW, SHORT_ROW, tuned_for_cpu
from relent._kernels.fusion import sum_together
from relent._kernels.placement import on_one_device

T = TypeVar("T")
Terms = Callable[..., Sequence[Array]]

# Longer rows have a subsample of every `_STRIDE`-th sample. A prime, to miss periods in the data.
_SUBSAMPLE_FROM, _STRIDE = 2**17, 31
# For fewer elements, a cheap pass that spares a dear one saves less than it costs to compile.
_LARGE = 2**13


class Rows:
    """Arrays of shape `(..., n)`, reduced along each row. Results have the leading shape."""

    # The samples in a subsample are a multiple of this.
    _multiple = 1

    def __init__(self, arrays: Sequence[Array], axis: Axis) -> None:
        self.arrays, self.axis = arrays, axis
        self.shape, self.length = arrays[0].shape[:-1], arrays[0].shape[-1]

    @property
    def order(self) -> int:
        """How many moments a pass should sum. It is even, so that the last one bounds a remainder."""
        return 6

    @property
    def is_large(self) -> bool:
        """Whether a pass takes long enough to be worth sparing."""
        return self.arrays[0].size >= _LARGE

    def subsample(self) -> Self | None:
        """A small share of each row, or None if the rows are short or are spread over devices."""
        if self.length < _SUBSAMPLE_FROM or not on_one_device(self.arrays[0]) or self.axis.name is not None:
            return None
        end = self.length - self.length % self._multiple
        return type(self)([jax.lax.slice_in_dim(x, 0, end, _STRIDE, axis=-1) for x in self.arrays], self.axis)

    def max(self, term: Callable[..., Array], *scalars: Array) -> Array:
        """The largest `term(*arrays, *scalars)` in each row."""
        return self.axis.max_across(jnp.max(term(*self.arrays, *(x[..., None] for x in scalars)), axis=-1))

    def min(self, term: Callable[..., Array]) -> Array:
        """The least `term(*arrays)` in each row."""
        return -self.axis.max_across(-jnp.min(term(*self.arrays), axis=-1))

    def sums(self, terms: Terms, *scalars: Array) -> list[Array]:
        """The sum in each row of each of `terms(*arrays, *scalars)`."""
        return [self.axis.across(x.sum(-1)) for x in terms(*self.arrays, *(x[..., None] for x in scalars))]


class FoldedRows(Rows):
    """`Rows` on one CPU device.

    XLA runs one reduction per kernel, and would store the exponentials between them. Here all the terms
    are first summed over `FOLD` samples by one variadic reduction, which keeps them in registers. Arrays
    that are `stored` anyway may also be transposed or cut into blocks, which would force others into memory.
    """

    _multiple = _STRIDE * FOLD * EVEN_SPLIT

    def __init__(self, arrays: Sequence[Array], axis: Axis, stored: bool = True) -> None:
        super().__init__(arrays, axis)
        self._transposed = stored and self.length <= SHORT_ROW and math.prod(self.shape) >= 4 * FOLD
        # Terms that come ready-made are long to compute, and LLVM unrolls fewer of them.
        self._width = FOLD if stored else FOLD // 2
        self._blocks = self.length // CACHE_BLOCK if stored and self.length >= 4 * CACHE_BLOCK else 1
        self._arranged = [x.reshape(-1, self.length).T for x in arrays] if self._transposed else arrays

    @property
    def order(self) -> int:
        # A batch repeats a pass if any row needs it, and short rows are the least predictable.
        return super().order if not self._transposed else 8 if self.arrays[0].dtype == jnp.float32 else 10

    def sums(self, terms: Terms, *scalars: Array) -> list[Array]:
        folded = functools.partial(self._folded, terms, [jnp.broadcast_to(x, self.shape) for x in scalars])
        blocks, width = self._blocks, self._width
        multiple = width * (EVEN_SPLIT if self.length >= LONG_ROW // FOLD else 1)
        size = self.length // (blocks * multiple) * multiple
        parts = [folded(0, size, width)] if blocks == 1 and size else []
        if blocks > 1:
            each = jax.lax.map(lambda block: folded(block * size, size, width), jnp.arange(blocks))
            parts.append([x.sum(0) for x in each])
        if rest := self.length - blocks * size:
            parts.append(folded(blocks * size, rest, rest))
        return [functools.reduce(jnp.add, pieces).reshape(self.shape) for pieces in zip(*parts, strict=True)]

    def _folded(
        self, terms: Terms, scalars: list[Array], start: Array | int, size: int, fold: int
    ) -> list[Array]:
        """The sums over `size` samples from `start`."""
        along = 0 if self._transposed else len(self.shape)

        def cut(x: Array) -> Array:
            part = jax.lax.dynamic_slice_in_dim(x, start, size, along)
            return part.reshape(*x.shape[:along], fold, size // fold, *x.shape[along + 1 :])

        per_row = (x.reshape(1, 1, -1) if self._transposed else x[..., None, None] for x in scalars)
        partial = sum_together(terms(*map(cut, self._arranged), *per_row), along)
        if size // fold <= SHORT_ROW // FOLD:
            return sum_together(partial, along)
        return [x.sum(along) for x in partial]


def over_rows(function: Callable[[Rows], T], arrays: Sequence[Array], axis: Axis, stored: bool = True) -> T:
    """`function(rows)`, with the `arrays` arranged once for the platform."""

    def plain() -> T:
        return function(Rows(arrays, axis))

    if axis.name is not None:
        return plain()
    return tuned_for_cpu(lambda: function(FoldedRows(arrays, axis, stored)), plain, arrays[0])


def sum_each(axis: Axis, *terms: Array) -> list[Array]:
    """`axis.sum` of each of `terms`, in one pass that stores none of them."""

    def sums(rows: Rows) -> list[Array]:
        return [x[..., None] for x in rows.sums(lambda *terms: terms)]

    is_short = terms[0].shape[-1] <= 2 * SHORT_ROW
    return sums(Rows(terms, axis)) if is_short else over_rows(sums, terms, axis, stored=False)
