"""The generator of Euclidean distance."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from relent._base import pytree
from relent._divergences.base import Divergence


@pytree
class Square(Divergence):
    """`f(x) = x²/2` on the whole line. It serves projections, whose coordinates may be negative."""

    @property
    def limits(self) -> tuple[float, float]:
        return -jnp.inf, jnp.inf

    def forbids_zero(self, like: Array) -> ArrayLike:
        return False

    def value(self, density: Array) -> Array:
        return density**2 / 2

    def slope(self, density: Array) -> Array:
        return density

    def inverse_curvature(self, density: Array) -> Array:
        return jnp.ones_like(density)

    def density(self, score: Array) -> Array:
        return score
