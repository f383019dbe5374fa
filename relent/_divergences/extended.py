"""A generator whose conjugate neither has a pole nor overflows."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from relent._base import pytree
from relent._divergences.base import Divergence


@pytree
class Extended(Divergence):
    """`divergence` up to the density `knee`, and its second-order expansion beyond.

    Every score then has a finite density, so a search may start anywhere. A solution that stays below
    the knee also solves the original problem. Slopes are the scores of `divergence`.
    """

    divergence: Divergence
    knee: Array

    def forbids_zero(self, like: Array) -> ArrayLike:
        return self.divergence.forbids_zero(like)

    def value(self, density: Array) -> Array:
        inner, beyond = jnp.minimum(density, self.knee), jnp.maximum(density - self.knee, 0)
        rise = beyond * (self.divergence.slope(self.knee) + beyond / self.inverse_curvature(self.knee) / 2)
        return self.divergence.value(inner) + rise - self.divergence.origin * (density - 1)

    def slope(self, density: Array) -> Array:
        beyond = jnp.maximum(density - self.knee, 0) / self.inverse_curvature(self.knee)
        return self.divergence.score(jnp.minimum(density, self.knee)) + beyond

    def inverse_curvature(self, density: Array) -> Array:
        return self.divergence.inverse_curvature(jnp.minimum(density, self.knee))

    def density(self, score: Array) -> Array:
        bend = self.divergence.score(self.knee)
        straight = self.knee + self.inverse_curvature(self.knee) * (score - bend)
        return jnp.where(score > bend, straight, self.divergence.density(score))
