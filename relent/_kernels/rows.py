"""Several sums in one pass over the samples, arranged for the hardware."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._kernels.axis import Axis
from relent._kernels.cpu import CACHE_BLOCK, FOLD, PADDED_ROW, SHORT_ROW, tuned_for_cpu, vector_multiple
from relent._kernels.fusion import combine, inside_loop, reduce_together, stored

T = TypeVar("T")
Terms = Callable[..., Sequence[Array]]

# Longer rows have a subsample of every `_STRIDE`-th sample. A prime, to miss periods in the data.
_SUBSAMPLE_FROM, _STRIDE = 2**17, 31
# Fewer rows than this say too little about the others.
_LEAST_SUBSAMPLE = 128
# For fewer elements, a cheap pass that spares a dear one saves less than it costs to compile.
_LARGE = 2**13
# With fewer blocks, the partial sums of a whole row are small enough.
_LEAST_BLOCKS = 4
# One in so many members of a batch may be left to finish by themselves.
_STRAGGLERS = 16


class Rows:
    """Arrays of shape `(..., n)`, reduced along each row. Results have the leading shape.

    `fillers` are the entries of a sample whose terms are all zero, if there is such a sample.
    """

    def __init__(self, arrays: Sequence[Array], axis: Axis, fillers: Sequence[float] | None = None) -> None:
        self.arrays, self.axis, self.fillers = arrays, axis, fillers
        self.shape, self.length = arrays[0].shape[:-1], arrays[0].shape[-1]

    def orders(self, is_long: bool) -> tuple[int, int]:
        """How many moments a pass should sum at `λ = 0`, which takes no `exp`, and at any other `λ`.

        Both are even, so that the last moment bounds a remainder. `is_long` says that later passes are dear.
        """
        return 10, 8

    @property
    def is_large(self) -> bool:
        """Whether a pass takes long enough to be worth sparing."""
        return True

    def stragglers(self, problems: int) -> int:
        """How many of a batch of `problems` are better solved by themselves than by a pass over all."""
        return 0

    def map(self, function: Callable[[Array], Array]) -> Self:
        """The rows that `function` makes of each array."""
        return type(self)([function(x) for x in self.arrays], self.axis, self.fillers)

    def subsample(self, axis: int = -1) -> Self | None:
        """A small share of each row, or of the rows along another `axis`. None if that would gain nothing."""
        return None

    def maxima(self, terms: Terms, *scalars: Array) -> list[Array]:
        """The largest of each of `terms(*arrays, *scalars)` in each row."""
        return [self.axis.max_across(x.max(-1)) for x in self._whole(terms, scalars)]

    def sums(self, terms: Terms, *scalars: Array, maxima: int = 0, is_long: bool = False) -> list[Array]:
        """The sum in each row of each of `terms(*arrays, *scalars)`, but the largest of the first `maxima`.

        `is_long` says that the terms take much code.
        """
        whole, axis = self._whole(terms, scalars), self.axis
        largest = [axis.max_across(x.max(-1)) for x in whole[:maxima]]
        return largest + [axis.across(x.sum(-1)) for x in whole[maxima:]]

    def _whole(self, terms: Terms, scalars: Sequence[Array]) -> Sequence[Array]:
        return terms(*self.arrays, *(x[..., None] for x in scalars))


class FoldedRows(Rows):
    """`Rows` on one CPU device.

    XLA runs one reduction per kernel, and would store the exponentials between them. Here a row is cut into
    at most `FOLD` parts of whole vectors, and one kernel adds up the parts of all the terms in registers.
    """

    def orders(self, is_long: bool) -> tuple[int, int]:
        if not is_long:
            return 6, 6
        return 10, 8 if self.arrays[0].dtype != jnp.float32 else 6 if self.length > SHORT_ROW else 4

    @property
    def is_large(self) -> bool:
        return self.arrays[0].size >= _LARGE

    def subsample(self, axis: int = -1) -> Self | None:
        shape = self.arrays[0].shape[axis:]
        if math.prod(shape) < _SUBSAMPLE_FROM or shape[0] < _LEAST_SUBSAMPLE * _STRIDE:
            return None
        return self.map(lambda x: jax.lax.slice_in_dim(x, 0, None, _STRIDE, axis))

    def stragglers(self, problems: int) -> int:
        # Short rows are the least predictable. For others, a second search would not repay its compiling.
        is_worthwhile = self.length <= SHORT_ROW and self.arrays[0].size >= _SUBSAMPLE_FROM
        return problems // _STRAGGLERS if is_worthwhile and problems >= _LEAST_SUBSAMPLE else 0

    def maxima(self, terms: Terms, *scalars: Array) -> list[Array]:
        whole = self._whole(terms, scalars)
        return reduce_together(whole, len(self.shape), maxima=len(whole))

    def sums(self, terms: Terms, *scalars: Array, maxima: int = 0, is_long: bool = False) -> list[Array]:
        if not scalars and self.length <= 2 * SHORT_ROW:
            return super().sums(terms, maxima=maxima)
        multiple = vector_multiple(self.arrays[0])
        # Terms that come ready-made are long to compute, and blocks would force them into memory.
        stride = multiple * (FOLD // 2 if is_long or not scalars else FOLD)
        blocks = self.length // CACHE_BLOCK if scalars and self.length >= _LEAST_BLOCKS * CACHE_BLOCK else 1
        is_padded = self.fillers is not None and self.length < PADDED_ROW
        size = 0 if is_padded else self.length // (blocks * stride) * stride

        def part(start: Array | int, size: int, lanes: int) -> list[Array]:
            arrays = [jax.lax.dynamic_slice_in_dim(x, start, size, -1) for x in self.arrays]
            return self._folded(terms, arrays, scalars, lanes, maxima)

        lanes, rest = size // stride * multiple, self.length - blocks * size
        parts = [part(0, size, lanes)] if blocks == 1 and size else []
        if blocks > 1:
            each = jax.lax.map(lambda block: part(block * size, size, lanes), jnp.arange(blocks))
            parts.append(reduce_together(each, 0, maxima))
        if rest:
            parts.append(
                part(blocks * size, rest, 1 if self.fillers is None else -(-rest // stride) * multiple)
            )
        return functools.reduce(functools.partial(combine, maxima), parts)

    def _folded(
        self, terms: Terms, arrays: list[Array], scalars: Sequence[Array], lanes: int, maxima: int
    ) -> list[Array]:
        along, extra = len(self.shape), -arrays[0].shape[-1] % lanes
        if extra and self.fillers is not None:
            fillers = [np.array(x, arrays[0].dtype) for x in self.fillers]
            if scalars and self.is_large:
                # Else XLA stores a padded copy ahead of a loop, or makes the kernel too long to vectorize.
                fillers = stored([inside_loop(x, scalars[0].ravel()[0]) for x in fillers])
            widths = [(0, 0, 0)] * along + [(0, extra, 0)]
            arrays = [jax.lax.pad(x, filler, widths) for x, filler in zip(arrays, fillers, strict=True)]
        per_row = (jnp.broadcast_to(x, self.shape)[..., None, None] for x in scalars)
        parts = (x.reshape(*self.shape, -1, lanes) for x in arrays)
        partial = reduce_together(terms(*parts, *per_row), along, maxima)
        if lanes > SHORT_ROW // FOLD:
            return [x.max(along) if index < maxima else x.sum(along) for index, x in enumerate(partial)]
        if len(partial) == 1 or not self.is_large:
            return reduce_together(partial, along, maxima)
        # A loop without one of the library's reductions is compiled into a single kernel, for a single core.
        return [*reduce_together(partial[:-1], along, maxima), partial[-1].sum(along)]


def over_rows(
    function: Callable[[Rows], T], arrays: Sequence[Array], axis: Axis, fillers: Sequence[float] | None = None
) -> T:
    """`function(rows)`, with the `arrays` arranged for the platform."""

    def plain() -> T:
        return function(Rows(arrays, axis))

    if axis.name is not None:
        return plain()
    return tuned_for_cpu(lambda: function(FoldedRows(arrays, axis, fillers)), plain, arrays[0])


def sum_each(axis: Axis, *terms: Array) -> list[Array]:
    """`axis.sum` of each of `terms`, in one pass that stores none of them."""

    def sums(rows: Rows) -> list[Array]:
        return [x[..., None] for x in rows.sums(lambda *terms: terms)]

    return over_rows(sums, terms, axis)


def max_each(axis: Axis, *terms: Array) -> list[Array]:
    """`axis.max` of each of `terms`, in one pass that stores none of them."""
    return [x[..., None] for x in over_rows(lambda rows: rows.maxima(lambda *terms: terms), terms, axis)]
