"""One column, perhaps in groups."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

from jax import Array

from relent._base import pytree
from relent._columns.protocol import Values


@pytree
class Vector(Values):
    """`(n,)` or `(groups, n)` values, with one multiplier. Sums are averaged over the groups."""

    array: Array

    def map(self, function: Callable[..., Array], *per_column: Array) -> Self:
        return replace(self, array=function(self.array, *per_column))

    def scores(self, multiplier: Array) -> Array:
        return self.array * self.axis.spread(multiplier, self.array)

    def sums(self, weights: Array) -> Array:
        return self.axis.total(weights * self.array)

    def any_in_row(self, test: Callable[..., Array], *per_column: Array) -> Array:
        return test(self.array, *per_column)

    def by_column(self) -> Array | None:
        return self.array[None] if self.array.ndim == 1 else None

    def group_sums(self, weights: Array) -> Array:
        return self.axis.sum(weights * self.array)
