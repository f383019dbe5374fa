"""Sums over samples that may be spread over devices."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import pytree, static
from relent._kernels.linear import fused_spread, fused_sum


@pytree
class Axis:
    """Reductions over the samples, which lie along the last axis and along the mapped axis `name`.

    Results keep a last axis of length 1. A leading axis, if any, holds groups. An axis that `fuses`
    has sums that store none of their terms, and take longer to compile.
    """

    name: Hashable | None = static(default=None)
    fuses: bool = static(default=False)

    def count(self, length: int) -> int:
        """The number of samples in a row, of which each shard has `length`."""
        return length * (1 if self.name is None else jax.lax.axis_size(self.name))

    def across(self, x: Array) -> Array:
        """Complete a sum that each shard has made of its own samples."""
        return x if self.name is None else jax.lax.psum(x, self.name)

    def max_across(self, x: Array) -> Array:
        """Complete a maximum that each shard has taken of its own samples."""
        return x if self.name is None else jax.lax.pmax(x, self.name)

    def sum(self, x: Array) -> Array:
        return self.across(fused_sum(x) if self.fuses else jnp.sum(x, axis=-1, keepdims=True))

    def spread(self, number: Array, like: Array) -> Array:
        """`number` for each sample of `like`, or as it is if it broadcasts so: the transpose of `sum`."""
        return fused_spread(number, like) if self.fuses else number

    def max(self, x: Array) -> Array:
        return self.max_across(jnp.max(x, axis=-1, keepdims=True))

    def min(self, x: Array) -> Array:
        return -self.max_across(-jnp.min(x, axis=-1, keepdims=True))

    def any(self, x: Array) -> Array:
        """Whether any sample of any group is true, as a scalar."""
        if self.fuses:
            return jnp.any(self.sum(x.astype(jnp.float32)) > 0)
        return self.across(jnp.any(x).astype(jnp.int32)) > 0

    def total(self, x: Array) -> Array:
        """The sum over samples, averaged over groups, as a scalar."""
        return jnp.mean(self.sum(x))

    def weigh(self, weights: Array, matrix: Array) -> Array:
        """`Σ weights_i · matrix_i` over the rows of a matrix."""
        return self.across(jnp.sum(weights[:, None] * matrix, axis=0))
