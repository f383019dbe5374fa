"""What a kind of values must offer. Each kind is a pytree, and sums run over all shards of its `axis`."""

import abc
import operator
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from jax import Array

from relent._base import finite_or_zero, pytree, record
from relent._kernels import Axis


@pytree
class Values(abc.ABC):
    """`R`: one column or several."""

    axis: Axis

    @abc.abstractmethod
    def map(self, function: Callable[..., Array], *per_column: Array) -> Self:
        """`function(entry, *numbers)` of each entry, with its column's numbers.

        Equal entries of a column stay equal, so a sparse kind need only keep one fill value for each.
        """

    @abc.abstractmethod
    def scores(self, multiplier: Array) -> Array:
        """`λ·R_i` for each sample. Several columns also take `(k, m)` multipliers, and give `(n, m)`."""

    @abc.abstractmethod
    def sums(self, weights: Array) -> Array:
        """`Σ w_i R_i`. Several columns also take `(n, m)` weights, and give `(k, m)`."""

    @abc.abstractmethod
    def any_in_row(self, test: Callable[..., Array], *per_column: Array) -> Array:
        """Whether `test(entry, *numbers)` holds for any entry of each sample."""

    def by_column(self) -> Array | None:
        """The values as a `(k, n)` array, if they are dense and not in groups."""
        return None

    def group_sums(self, weights: Array) -> Array:
        """`sums`, but not averaged over groups, so that it can centre the values."""
        return self.sums(weights)

    def centred(self, anchor: Array) -> Self:
        """`R − anchor`."""
        return self.map(operator.sub, anchor)

    def absolute(self) -> Self:
        """`|R|`."""
        return self.map(jnp.abs)

    def finite(self) -> Self:
        """`R` with 0 in place of NaN and infinities."""
        return self.map(finite_or_zero)


@record
class RoughMoments:
    """Of `x = (R − mean) / unit`, under the Hessian's weights `h` and the weights `π`.

    Attributes:
        second: `Σ h x xᵀ`.
        first: `Σ h x`.
        spread: `Σ π |x|`.
    """

    second: Array
    first: Array
    spread: Array


@pytree
class Columns(Values):
    """An `(n, k)` table, however it is stored. The methods that have a body are there to be made faster."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """`(n, k)`, where `n` counts this shard's samples."""

    @abc.abstractmethod
    def extremes(self, kept: Array) -> tuple[Array, Array]:
        """Each column's least and largest entry among the `kept` samples."""

    @abc.abstractmethod
    def gram(self, weights: Array, anchor: Array, centre: Array, scale: Array, basis: Array | None) -> Array:
        """`AᵀA` for `A = √w · ((R − anchor) − centre) · scale`, or for `A · basis`.

        The centre comes in two parts because one sample can have so much weight that its distance from
        a rounded centre would dominate.
        """

    @abc.abstractmethod
    def precise_scores(self, multiplier: Array, anchor: Array, remainder: Array | float) -> Array:
        """`λ·(R_i + remainder_i − anchor)`, with half as many digits again as the dtype has."""

    @abc.abstractmethod
    def precise_sums(self, weights: Array, anchor: Array, remainder: Array | float) -> Array:
        """`Σ w_i (R_i + remainder_i − anchor)`, as precisely."""

    @abc.abstractmethod
    def every(self, stride: int) -> Self:
        """Every `stride`-th sample."""

    @abc.abstractmethod
    def after(self, column: Array) -> "Columns":
        """The table with an `(n,)` column put first."""

    def moments(self, weights: Array) -> tuple[Array, Array]:
        """`Σ w_i R_i` and `Σ |w_i R_i|`."""
        return self.sums(weights), self.absolute().sums(jnp.abs(weights))

    def rough_moments(
        self, weights: Array, hessian_weights: Array | None, mean: Array, unit: Array
    ) -> RoughMoments:
        """Moments of the `finite` table that need only float32's digits. None stands for the `weights`."""
        h, values = weights if hessian_weights is None else hessian_weights, self.finite()
        return RoughMoments(
            second=values.gram(h, mean, jnp.zeros_like(mean), 1 / unit, None),
            first=values.centred(mean).sums(h) / unit,
            spread=values.centred(mean).absolute().sums(weights) / unit,
        )
