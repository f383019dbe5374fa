"""The effective sample size is given."""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp
from jax import Array

from relent._base import divide, log_of_mass, pytree, when
from relent._dual.goal import Response
from relent._dual.linearization import Linearization
from relent._dual.options import Options
from relent._dual.primal import Primal, move_linearly
from relent._dual.scalar import (
    DualPoint,
    Equation,
    Evaluation,
    KLEquation,
    Moments,
    PooledRenyiEquation,
    Ray,
    Residual,
)


@pytree
class Size(Equation):
    """`1 / Σ μ ξ² = fraction`, solved as `log(1 + Σ μ (ξ − 1)²) = −log(fraction)`, which does not cancel.

    With groups, the sums are averaged over them.
    """

    fraction: Array

    @property
    def is_valid(self) -> Array:
        return (self.fraction >= 0) & (self.fraction <= 1)

    def fault(self) -> str:
        return f"fraction is {self.fraction}. It is the effective size over n, so pass a number from 0 to 1."

    def terms(self, ray: Ray, primal: Primal, x: Array) -> list[Array]:
        gain, h = jnp.where(ray.measure.support, primal.density - 1, 0), primal.hessian_weights
        return [(primal.weights - ray.measure.weights) * gain, h * gain, h * x * gain]

    def residual(self, sums: list[Array], moments: Moments) -> Residual:
        pearson, level = moments.average(sums[0]), -log_of_mass(self.fraction)
        slope = 2 * moments.average(sums[2] - moments.mean * sums[1]) / (1 + pearson)
        return Residual(excess=jnp.log1p(pearson) - level, scale=level + jnp.sqrt(level), slope=slope)

    def linearize(self, change: Self, at: Linearization) -> Response:
        """`d Σ μ ξ² = Σ ξ (2 dπ − ξ dμ)` must equal `d(1 / fraction)`."""
        measure, density = at.problem.measure, at.point.density
        by_base = at.partial.weights - measure.weights * at.partial.density
        at_fixed_multiplier = measure.total(
            density * (2 * at.with_unit_mass(at.partial.score).weights - by_base)
        )
        at_fixed_multiplier += at.by_shares(lambda: (at.point.weights - measure.weights) * (density - 1))
        slope = 2 * at.centred.sums(at.hessian_weights * jnp.where(measure.support, density, 0))
        miss = -change.fraction / self.fraction**2 - at_fixed_multiplier
        return Response(move=divide(miss, jnp.where(at.outcome.free, slope, 0)))

    def under_kl(self) -> KLEquation:
        return PooledRenyiEquation(-log_of_mass(self.fraction))

    def extremes(self, first: Evaluation) -> tuple[Array, Array]:
        return self.fraction == 1, self.fraction == 0

    def first_guess(self, ray: Ray, first: Evaluation, rise: Array) -> Array:
        return jnp.sqrt(
            rise / first.variance * (1 / ray.generator.unclipped.inverse_curvature(jnp.ones_like(rise)))
        )

    def finish(
        self, ray: Ray, at: DualPoint, primal: Primal, here: Evaluation, options: Options
    ) -> tuple[Primal, Array, Array]:
        stuck = ray.has_pole & ~here.meets(options)
        primal, here = when(stuck, lambda: self._adjust_best(ray, at, options), (primal, here))
        return super().finish(ray, at, primal, here, options)

    def _adjust_best(self, ray: Ray, at: DualPoint, options: Options) -> tuple[Primal, Evaluation]:
        """Meet the size by the density of the best samples, where that is nearer to a pole than `λ` resolves.

        With a tiny base weight, they can set the size while their weights are lost in the mass.
        """
        generator, measure, near = ray.generator, ray.measure, ray.primal(at)
        best = measure.support & (ray.raw_scores(at) == at.nu.reference) & (generator.limits[1] == jnp.inf)
        others = measure.total(jnp.where(best, 0, near.weights * near.density))
        share = measure.total(jnp.where(best, measure.weights, 0))
        density = jnp.sqrt(1 / self.fraction - others) / jnp.sqrt(share)
        score = generator.score(density)
        moved = best & (jnp.abs(score - at.nu.score) <= options.tolerance)
        near = replace(
            near, score=jnp.where(moved, score, near.score), density=jnp.where(moved, density, near.density)
        )
        primal = move_linearly(generator, measure, near, jnp.zeros_like(density))
        return primal, ray.goal_residual(self, at, primal, jnp.zeros_like(at.reference))
