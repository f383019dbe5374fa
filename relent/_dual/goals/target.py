"""The mean is given, or must lie in a range, or may miss at a price."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from relent._base import epsilon, huge, pytree, tiny
from relent._dual.goal import Response
from relent._dual.linearization import Linearization
from relent._dual.measure import Measure
from relent._dual.options import Options
from relent._dual.primal import Primal
from relent._dual.scalar import (
    DualPoint,
    Ends,
    Equation,
    Evaluation,
    KLEquation,
    MeanEquation,
    Moments,
    Ray,
    Residual,
)


@pytree
class Target(Equation):
    """`lower ≤ Σ π R ≤ upper`, where a miss of `v` costs `v² / (2·soft)`.

    `upper=None` stands for `upper = lower`, and `soft=None` for 0, known while tracing.
    """

    lower: Array
    upper: Array | None = None
    soft: Array | None = None
    is_two_sided = True

    @property
    def limits(self) -> tuple[Array, Array]:
        return self.lower, self.lower if self.upper is None else self.upper

    @property
    def softness(self) -> Array:
        return jnp.zeros_like(self.lower) if self.soft is None else self.soft

    @property
    def is_equality(self) -> Array:
        """Which columns must have exactly one mean."""
        return (self.lower == self.limits[1]) & (self.softness == 0)

    @property
    def is_range(self) -> bool:
        return self.upper is not None or self.soft is not None

    @property
    def is_valid(self) -> Array:
        lower, upper = self.limits
        ordered = (lower <= upper) & (lower < jnp.inf) & (upper > -jnp.inf)
        return jnp.all(ordered & (self.softness >= 0) & (self.softness < jnp.inf))

    def binding(self, multiplier: Array) -> Array:
        """The limit that a multiplier of this sign presses on: the one with the least `λ·c`."""
        lower, upper = self.limits
        return jnp.where(multiplier < 0, upper, lower)

    def least(self, multiplier: Array, anchor: Array | float = 0.0) -> Array:
        """The least `λ·(c − anchor)` over the target, as if it were hard."""
        limit = self.binding(multiplier) - anchor
        return jnp.sum(multiplier * jnp.where((multiplier == 0) & jnp.isinf(limit), 0, limit))

    def linearize(self, change: Self, at: Linearization) -> Response:
        """`mean + softness·λ = c` for each multiplier that is free."""
        mean = change.binding(at.point.multiplier) - change.softness * at.point.multiplier
        move = at.move_for_mean(mean, self.softness)
        return Response(move=move, held=at.outcome.free & (self.softness == 0), mean=mean)

    # The rest is the equation for one column and an equality.

    @property
    def wanted_mean(self) -> Array:
        return self.lower

    def under_kl(self) -> KLEquation:
        return MeanEquation(self.lower)

    def sign(self, measure: Measure, weights: Array, values: Array) -> Array:
        one = jnp.ones((), values.dtype)
        return jnp.where(measure.total(weights * (values - self.lower)) > 0, -one, one)

    def terms(self, ray: Ray, primal: Primal, x: Array) -> list[Array]:
        misses = primal.weights * (ray.values - ray.sign * self.lower)
        return [misses, jnp.abs(misses)]

    def residual(self, sums: list[Array], moments: Moments) -> Residual:
        return Residual(
            excess=jnp.mean(sums[0]), scale=jnp.mean(sums[1]), slope=moments.variance * moments.unit
        )

    def ends(self, ray: Ray, first: Evaluation, last: Evaluation, greedy: Primal, options: Options) -> Ends:
        measure, generator, constant = ray.measure, ray.generator, ray.span <= tiny(ray.span)
        past = options.noise.past(self.lower, jnp.where(constant, 0, last.excess - first.excess))
        at_base = first.excess >= -jnp.where(constant, past, 0)
        slack = 4 * epsilon(past) * (last.scale + jnp.abs(self.lower)) if generator.is_bounded else 0
        slack = jnp.minimum(slack, options.tolerance * last.scale)
        at_limit = ~at_base & (last.excess <= slack)
        loses_weight = generator.forbids_zero(past) & measure.any(measure.support & (greedy.density == 0))
        return Ends(
            at_base=at_base,
            at_limit=at_limit,
            infeasible=at_limit & ((last.excess < -jnp.maximum(slack, past)) | loses_weight),
        )

    def first_guess(self, ray: Ray, first: Evaluation, rise: Array) -> Array:
        return rise / first.slope

    def advance(self, scaled: Array, move: Array) -> Array:
        return scaled + move

    def finish(
        self, ray: Ray, at: DualPoint, primal: Primal, here: Evaluation, options: Options
    ) -> tuple[Primal, Array, Array]:
        # Weights that fall off like a power still move the mean where they underflow.
        lost = ray.has_pole & (at.multiplier * ray.span > huge(ray.span) * epsilon(ray.span))
        return primal, jnp.where(lost, jnp.inf, here.relative), here.weight_error
