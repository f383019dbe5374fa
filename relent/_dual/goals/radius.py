"""The divergence is given, and the mean is as large as that allows."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from relent._base import divide, pytree
from relent._dual.goal import Response
from relent._dual.linearization import Linearization
from relent._dual.primal import Primal, divergence_terms
from relent._dual.scalar import DivergenceEquation, Equation, Evaluation, KLEquation, Moments, Ray, Residual


@pytree
class Radius(Equation):
    """`Σ μ f(ξ) = radius`, averaged over groups."""

    radius: Array

    @property
    def is_valid(self) -> Array:
        return self.radius >= 0

    def fault(self) -> str:
        return f"radius is {self.radius}. It is a divergence, so pass a number that is at least 0."

    def terms(self, ray: Ray, primal: Primal, x: Array) -> list[Array]:
        return [divergence_terms(ray.generator, ray.measure, primal)]

    def residual(self, sums: list[Array], moments: Moments) -> Residual:
        # Rounding each density moves a small divergence by about ε·√radius.
        scale = self.radius + jnp.sqrt(self.radius)
        return Residual(
            excess=moments.average(sums[0]) - self.radius,
            scale=scale,
            slope=moments.multiplier * moments.unit * moments.variance,
        )

    def linearize(self, change: Self, at: Linearization) -> Response:
        """By the envelope theorem `d(divergence) = ∂ + λ·Σ R dπ`, so a radius is a target for the mean."""
        mean = at.partial.mean + divide(change.radius - at.partial.divergence, at.point.multiplier)
        return Response(move=at.move_for_mean(mean, jnp.zeros_like(mean)), held=at.outcome.free, mean=mean)

    def under_kl(self) -> KLEquation:
        return DivergenceEquation(self.radius)

    def extremes(self, first: Evaluation) -> tuple[Array, Array]:
        return self.radius == 0, self.radius == jnp.inf


@pytree
class Greedy(Radius):
    """A radius that is known while tracing to be infinite, as for CVaR, so that no search is compiled."""

    is_limit = True
