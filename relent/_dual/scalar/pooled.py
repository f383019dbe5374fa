"""An effective size that groups keep together, under KL.

Each group has its own `q = log Σ μ ξ²`. The goal is on `Σ μ ξ²` averaged over groups, whose logarithm is
`log Σ share·exp(q)`.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from relent._base import pytree
from relent._dual.options import Noise
from relent._dual.scalar.extent import Extent
from relent._dual.scalar.halley import Position, RenyiEquation, _Growth
from relent._dual.scalar.taylor import Expansion, Groups
from relent._kernels import Samples

# Up to here, exponentials are summed as they are.
_LARGEST_EXPONENT = 30


class _InLogarithms(Groups):
    """Groups whose mean is `log Σ share·exp(x)`, for `x ≥ 0`."""

    def mean(self, x: Array) -> Array:
        top = self.max(x if self.shares is None else jnp.where(self.shares > 0, x, 0))
        shifted = top + jnp.log(super().mean(jnp.exp(x - self.each(top))))
        return jnp.where(top > _LARGEST_EXPONENT, shifted, jnp.log1p(super().mean(jnp.expm1(x))))


@pytree
class PooledRenyiEquation(RenyiEquation):
    """`RenyiEquation`, for one row or for groups."""

    def extent(self, samples: Samples, groups: Groups, noise: Noise) -> Extent:
        return super().extent(
            samples, _InLogarithms(True, groups.shares) if groups.present else groups, noise
        )

    def _growth(
        self, here: Expansion, doubled: Expansion, groups: Groups, extent: Extent, at: Position
    ) -> _Growth:
        if not groups.present:
            return super()._growth(here, doubled, groups, extent, at)
        each = groups.each
        own = super()._growth(
            here, doubled, Groups(False), extent, replace(at, t=each(at.t), rounding=each(at.rounding))
        )
        value = _InLogarithms(True, groups.shares).mean(own.value)
        # How much each group counts in a change of the logarithm.
        relative = jnp.exp(own.value - each(value))

        def after(move: Array) -> tuple[Array, Array, Array]:
            gain, slope, error = own.after(each(move))
            growth = groups.mean(relative * jnp.expm1(gain))
            slope = groups.mean(relative * jnp.exp(gain) * slope) / (1 + growth)
            return jnp.log1p(growth), slope, groups.error(jnp.maximum(relative, 1) * error)

        curvature = groups.mean(relative * own.curvature)
        bend = jnp.where(own.curvature > 0, relative * own.curvature * own.curvature_rate, 0)
        return _Growth(
            value=value,
            rounding=groups.mean(relative * own.rounding),
            curvature=curvature,
            curvature_rate=groups.mean(bend) / curvature,
            after=after,
        )
