"""Several sums in one pass over the samples, arranged for the hardware."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from relent._kernels.axis import Axis
from relent._kernels.cpu import CACHE_BLOCK, EVEN_SPLIT, FOLD, LONG_ROW, SHORT_ROW, tuned_for_cpu
from relent._kernels.fusion import sum_together

Terms = Callable[..., Sequence[Array]]


class Rows:
    """Arrays of shape `(..., n)`, reduced along each row. Results have the leading shape.

    XLA runs one reduction per kernel, and would store the exponentials between them. With `fold`, all
    the terms are first summed over `FOLD` samples by one variadic reduction, which keeps them in
    registers. That reshapes the sample axis, so it is for data on one device. Arrays that are `stored`
    anyway may also be transposed or cut into blocks, which would force others into memory.
    """

    def __init__(self, arrays: Sequence[Array], axis: Axis, fold: bool, stored: bool = True) -> None:
        self.arrays, self.axis, self.fold = arrays, axis, fold
        self.shape, self.length = arrays[0].shape[:-1], arrays[0].shape[-1]
        self.transposed = fold and stored and self.length <= SHORT_ROW and math.prod(self.shape) >= 4 * FOLD
        # Terms that come ready-made are long to compute, and LLVM unrolls fewer of them.
        self.width = FOLD if stored else FOLD // 2
        self.blocks = self.length // CACHE_BLOCK if stored and self.length >= 4 * CACHE_BLOCK else 1
        self.arranged = [x.reshape(-1, self.length).T for x in arrays] if self.transposed else arrays

    def max(self, term: Callable[..., Array], *scalars: Array) -> Array:
        """The largest `term(*arrays, *scalars)` in each row."""
        return self.axis.max_across(jnp.max(term(*self.arrays, *(x[..., None] for x in scalars)), axis=-1))

    def min(self, term: Callable[..., Array]) -> Array:
        """The least `term(*arrays)` in each row."""
        return -self.axis.max_across(-jnp.min(term(*self.arrays), axis=-1))

    def sums(self, terms: Terms, *scalars: Array) -> list[Array]:
        """The sum in each row of each of `terms(*arrays, *scalars)`."""
        if not self.fold:
            return [
                self.axis.across(x.sum(-1)) for x in terms(*self.arrays, *(x[..., None] for x in scalars))
            ]
        folded = functools.partial(self._folded, terms, [jnp.broadcast_to(x, self.shape) for x in scalars])
        blocks = self.blocks
        multiple = self.width * (EVEN_SPLIT if self.length >= LONG_ROW // 8 else 1)
        size = self.length // (blocks * multiple) * multiple
        parts = [folded(0, size, self.width)] if blocks == 1 and size else []
        if blocks > 1:
            each = jax.lax.map(lambda block: folded(block * size, size, self.width), jnp.arange(blocks))
            parts.append([x.sum(0) for x in each])
        if rest := self.length - blocks * size:
            parts.append(folded(blocks * size, rest, rest))
        return [functools.reduce(jnp.add, pieces).reshape(self.shape) for pieces in zip(*parts, strict=True)]

    def _folded(
        self, terms: Terms, scalars: list[Array], start: Array | int, size: int, fold: int
    ) -> list[Array]:
        """The sums over `size` samples from `start`."""
        along = 0 if self.transposed else len(self.shape)

        def cut(x: Array) -> Array:
            part = jax.lax.dynamic_slice_in_dim(x, start, size, along)
            return part.reshape(*x.shape[:along], fold, size // fold, *x.shape[along + 1 :])

        per_row = (x.reshape(1, 1, -1) if self.transposed else x[..., None, None] for x in scalars)
        partial = sum_together(terms(*map(cut, self.arranged), *per_row), along)
        if size // fold <= SHORT_ROW // FOLD:
            return sum_together(partial, along)
        return [x.sum(along) for x in partial]


def sum_each(axis: Axis, *terms: Array) -> list[Array]:
    """`axis.sum` of each of `terms`, in one pass that stores none of them."""

    def sums(fold: bool) -> list[Array]:
        return [x[..., None] for x in Rows(terms, axis, fold, stored=False).sums(lambda *terms: terms)]

    if terms[0].shape[-1] <= 2 * SHORT_ROW:
        return sums(False)
    return tuned_for_cpu(lambda: sums(axis.name is None), lambda: sums(False), terms[0])
