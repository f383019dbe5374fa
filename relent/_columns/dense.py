"""A table that stores every entry."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import finite_or_zero, gram, matmul, pytree
from relent._columns.compensated import precise_products
from relent._columns.protocol import Columns, RoughMoments
from relent._kernels import sum_over_blocks


@pytree
class Dense(Columns):
    """An `(n, k)` array. XLA fuses a `map` into the sum that uses it, and stores it for a product."""

    array: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def map(self, function: Callable[..., Array], *per_column: Array) -> Self:
        return replace(self, array=function(self.array, *(x[None] for x in per_column)))

    def scores(self, multiplier: Array) -> Array:
        return matmul(self.array, multiplier)

    def sums(self, weights: Array) -> Array:
        if weights.ndim > 1:
            return self.axis.across(matmul(weights.T, self.array)).T
        return self.axis.weigh(weights, self.array)

    def any_in_row(self, test: Callable[..., Array], *per_column: Array) -> Array:
        return jnp.any(self.map(test, *per_column).array, axis=1)

    def by_column(self) -> Array:
        return self.array.T

    def extremes(self, kept: Array) -> tuple[Array, Array]:
        low = jnp.min(jnp.where(kept[:, None], self.array, jnp.inf), axis=0)
        high = jnp.max(jnp.where(kept[:, None], self.array, -jnp.inf), axis=0)
        return -self.axis.max_across(-low), self.axis.max_across(high)

    def gram(self, weights: Array, anchor: Array, centre: Array, scale: Array, basis: Array | None) -> Array:
        def block(values: Array, root: Array) -> Array:
            rows = root[:, None] * ((values - anchor[None]) - centre[None]) * scale[None]
            return gram(rows if basis is None else matmul(rows, basis))

        return self.axis.across(sum_over_blocks(block, self.array, jnp.sqrt(weights)))

    def precise_scores(self, multiplier: Array, anchor: Array, remainder: Array | float) -> Array:
        def total(x: Array) -> Array:
            return jnp.sum(x, axis=1, keepdims=True)

        return precise_products(self.array, remainder, anchor[None], multiplier[None], total)[:, 0]

    def precise_sums(self, weights: Array, anchor: Array, remainder: Array | float) -> Array:
        def total(x: Array) -> Array:
            return self.axis.across(jnp.sum(x, axis=0, keepdims=True))

        return precise_products(self.array, remainder, anchor[None], weights[:, None], total)[0]

    def every(self, stride: int) -> Self:
        return replace(self, array=self.array[::stride])

    def after(self, column: Array) -> Self:
        return replace(self, array=jnp.concatenate([column[:, None], self.array], axis=1))

    def moments(self, weights: Array) -> tuple[Array, Array]:
        terms = weights[:, None] * self.array
        return self.axis.across(jnp.sum(terms, axis=0)), self.axis.across(jnp.sum(jnp.abs(terms), axis=0))

    def rough_moments(
        self, weights: Array, hessian_weights: Array | None, mean: Array, unit: Array
    ) -> RoughMoments:
        def block(values: Array, weights: Array, curved: Array) -> RoughMoments:
            centred = ((finite_or_zero(values) - mean[None]) * (1 / unit)[None]).astype(jnp.float32)
            root = jnp.sqrt(curved.astype(jnp.float32))
            rows = root[:, None] * centred
            if hessian_weights is None:
                first, sizes = jnp.zeros(unit.shape, jnp.float32), root[:, None] * jnp.abs(rows)
            else:
                first, sizes = matmul(root, rows), weights.astype(jnp.float32)[:, None] * jnp.abs(centred)
            moments = RoughMoments(second=gram(rows), first=first, spread=jnp.sum(sizes, axis=0))
            return jax.tree.map(lambda x: x.astype(unit.dtype), moments)

        curved = weights if hessian_weights is None else hessian_weights
        return jax.tree.map(self.axis.across, sum_over_blocks(block, self.array, weights, curved))
