"""The multiplier is given."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from relent._base import pytree
from relent._dual.goal import Goal, Response
from relent._dual.linearization import Linearization


@pytree
class Tilt(Goal):
    """`λ = multiplier`. A single one may be infinite."""

    multiplier: Array
    is_two_sided = True

    @property
    def is_valid(self) -> Array:
        return jnp.all(jnp.isfinite(self.multiplier)) if self.multiplier.ndim else ~jnp.isnan(self.multiplier)

    def fault(self) -> str:
        return "multiplier is nan. Pass a number."

    @property
    def removes_minus_inf(self) -> Array | bool:
        return not self.multiplier.ndim and self.multiplier > 0

    def linearize(self, change: Self, at: Linearization) -> Response:
        return Response(move=jnp.where(at.outcome.free, change.multiplier, 0) * at.unit)
