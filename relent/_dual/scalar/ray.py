"""The weights along the ray `λ > 0` under any divergence, and goals as equations in them."""

import abc
import dataclasses
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, finite_or_zero, huge, iterate, pytree, record, tiny
from relent._divergences import Divergence
from relent._dual.goal import Goal
from relent._dual.measure import Measure
from relent._dual.normalizer import Nu, has_pole, has_unit_mass, primal_at, solve_nu
from relent._dual.options import Options
from relent._dual.primal import Primal
from relent._dual.scalar.halley import KLEquation
from relent._kernels import sum_each

# A shift larger than this would cancel in the scores, so the reference moves instead, at most so often.
_LARGEST_SHIFT, _MOST_RECENTRINGS = 8, 6
# A centre this near the best value, in units of `1/λ`, is that value.
_AT_BEST = 1e-3
# A variance must be this many roundings of the second moment to be believed.
_RESOLVED_VARIANCE = 100


@record
class DualPoint:
    """`(λ, ν)`, as the scores `λ·(values − reference) − nu`."""

    multiplier: Array
    reference: Array
    nu: Nu


@record
class Residual:
    """A quantity that grows with `λ`, less its goal.

    Attributes:
        excess: That difference.
        scale: What makes it relative.
        slope: Its derivative in `λ·unit`.
    """

    excess: Array
    scale: Array
    slope: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Moments:
    """Of `x = (R − reference − guess of the centre) / unit`, under the Hessian's weights `h`.

    Attributes:
        multiplier: `λ`.
        unit: The lesser of `1/λ` and the range.
        mean: The mean of `x` in each group.
        variance: `Σ h (x − mean)²`, averaged over groups, or NaN if it is lost to rounding.
        average: Takes a sum in each group to their average.
    """

    multiplier: Array
    unit: Array
    mean: Array
    variance: Array
    average: Callable[[Array], Array]


@record
class Evaluation(Residual):
    """A goal's residual at one multiplier.

    Attributes:
        variance: As in `Moments`.
        unit: As in `Moments`.
        centre: The mean value under the Hessian's weights, less the reference.
        movement: The rate at which weight changes hands, in `λ·unit`.
        has_unit_mass: Whether the weights sum to 1.
    """

    variance: Array
    unit: Array
    centre: Array
    movement: Array
    has_unit_mass: Array

    @property
    def relative(self) -> Array:
        relative = jnp.where(self.excess == 0, 0, jnp.abs(self.excess) / self.scale)
        return jnp.where(self.has_unit_mass, relative, jnp.inf)

    @property
    def weight_error(self) -> Array:
        """The weight that Newton's next step would move. It can be large where few densities are free."""
        return finite_or_zero(jnp.abs(self.excess / self.slope) * self.movement)

    def meets(self, options: Options) -> Array:
        return (self.relative <= options.tolerance) & (self.weight_error <= options.allowed_error / 2)


@record
class Ends:
    """Whether the answer is the weights at `λ = 0` or at `λ = inf`, and whether those still miss the goal."""

    at_base: Array
    at_limit: Array
    infeasible: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ray:
    """The samples, with `values` times the `sign` that makes `λ` positive. `span` is their range."""

    measure: Measure
    generator: Divergence
    values: Array
    sign: Array
    span: Array

    @property
    def has_pole(self) -> Array:
        return has_pole(self.generator, self.measure)

    def raw_scores(self, at: DualPoint) -> Array:
        return jnp.clip(at.multiplier * (self.values - at.reference), -huge(self.span), huge(self.span))

    def primal(self, at: DualPoint) -> Primal:
        """`ξ*(λ, ν)`."""
        return primal_at(self.generator, self.measure, self.raw_scores(at), at.nu)

    def with_unit_mass(self, guess: DualPoint) -> DualPoint:
        """The point at the multiplier of `guess` where the weights sum to 1.

        Near a pole, the reference stays at the best value. Otherwise the samples that matter most
        have scores near zero, so it moves there until the shift is too small to cancel.
        """

        def recentred(at: DualPoint) -> DualPoint:
            far = (jnp.abs(at.nu.shift) > _LARGEST_SHIFT) & ~self.has_pole
            reference = jnp.where(far, at.reference + at.nu.shift / at.multiplier, at.reference)
            shift = at.nu.shift - at.multiplier * (reference - at.reference)
            return replace(at, reference=reference, nu=Nu.of(shift))

        def again(state: tuple[DualPoint, Array]) -> Array:
            at, count = state
            return (count == 0) | (count < _MOST_RECENTRINGS) & jnp.any(
                recentred(at).reference != at.reference
            )

        def step(state: tuple[DualPoint, Array]) -> tuple[DualPoint, Array]:
            at = recentred(state[0])
            nu = solve_nu(self.generator, self.measure, self.raw_scores(at), at.nu.shift)
            return replace(at, nu=nu), state[1] + 1

        return iterate(again, step, (guess, jnp.int32(0)))[0]

    def goal_residual(self, goal: "Equation", at: DualPoint, primal: Primal, near: Array) -> Evaluation:
        """Compare `primal` with `goal` in one pass. `near` is a guess of the centre."""
        h, unit = primal.hessian_weights, jnp.minimum(1 / at.multiplier, self.span)
        # Near a pole the best sample has nearly all of `h`, and its `x` must be exactly zero.
        near = jnp.where(self.has_pole & (jnp.abs(near) < _AT_BEST * unit), 0, near)
        x = jnp.where(h > 0, (self.values - at.reference - near) * (1 / unit), 0)
        terms = primal.weights, h, h * x, h * x * x, jnp.abs(h * x), *goal.terms(self, primal, x)
        mass, total, first, second, size, *sums = sum_each(self.measure, *terms)
        movement = jnp.minimum(size + jnp.abs(first), jnp.sqrt(jnp.abs(total * second - first**2)))
        mean = divide(first, total)
        variance = self.measure.average(second - mean * first)
        variance = jnp.where(
            variance >= _RESOLVED_VARIANCE * epsilon(unit) * self.measure.average(second), variance, jnp.nan
        )
        moments = Moments(
            multiplier=at.multiplier, unit=unit, mean=mean, variance=variance, average=self.measure.average
        )
        return Evaluation(
            **vars(goal.residual(sums, moments)),
            variance=variance,
            unit=unit,
            centre=near + mean * unit,
            movement=self.measure.average(movement) / 2,
            has_unit_mass=has_unit_mass(mass),
        )


@pytree
class Equation(Goal):
    """A goal that sets one multiplier by `quantity(λ) = level`, where the quantity increases with `λ`.

    A new one needs `terms` and `residual`, and what `Goal` leaves abstract. The other methods suit a quantity
    that, like a divergence, rises from its least value at the base weights as `λ²`, for `λ ≥ 0`.
    """

    # Whether the answer is the greedy weights, whatever the data.
    is_limit: ClassVar[bool] = False

    @abc.abstractmethod
    def terms(self, ray: Ray, primal: Primal, x: Array) -> list[Array]:
        """What `residual` needs summed, for each sample.

        As `λ·unit` rises, a weight changes at the rate `h·(x − moments.mean)`. So `Σ μ φ(ξ)` has the slope
        `Σ h φ' x − mean·Σ h φ'`. This also runs at `λ = 0` and at the greedy weights, where `ξ` may be 0.
        """

    @abc.abstractmethod
    def residual(self, sums: list[Array], moments: Moments) -> Residual:
        """The residual, from the `sums` of the `terms`, which are `(1,)` or `(groups, 1)`.

        Its scale times the tolerance must exceed the quantity's rounding, or the search cannot converge.
        """

    def under_kl(self) -> KLEquation | None:
        """The same equation in terms of `ψ`, if there is one, for the faster search that KL allows."""
        return None

    @property
    def wanted_mean(self) -> Array | None:
        """The mean of the values, if that is what the goal sets."""
        return None

    def sign(self, measure: Measure, weights: Array, values: Array) -> Array:
        """The sign of `λ`, given the `weights` at zero."""
        return jnp.ones((), values.dtype)

    def extremes(self, first: Evaluation) -> tuple[Array, Array]:
        """Whether the level itself calls for the base weights, and whether for the greedy ones."""
        return first.excess >= 0, jnp.array(False)

    def ends(self, ray: Ray, first: Evaluation, last: Evaluation, greedy: Primal, options: Options) -> Ends:
        """Whether no search is needed, from the residuals at `λ = 0` and at the `greedy` weights."""
        (at_base, unlimited), infeasible = self.extremes(first), jnp.array(False)
        if ray.generator.is_per_sample:
            at_base |= first.excess >= 0
            infeasible = first.excess > options.tolerance * (first.scale + options.tolerance)
        reached = last.excess <= 4 * epsilon(ray.span) * last.scale
        return Ends(
            at_base=at_base,
            at_limit=~at_base & ((ray.span <= tiny(ray.span)) | unlimited | reached),
            infeasible=infeasible,
        )

    def first_guess(self, ray: Ray, first: Evaluation, rise: Array) -> Array:
        """`λ·span` at which the quantity has risen by so much, from its expansion about the base weights."""
        return jnp.sqrt(rise / first.variance * 2)

    def advance(self, scaled: Array, move: Array) -> Array:
        """`λ·unit` after Newton's `move`, which is taken in `λ²`."""
        return jnp.sqrt(scaled) * jnp.sqrt(scaled + 2 * move)

    def finish(
        self, ray: Ray, at: DualPoint, primal: Primal, here: Evaluation, options: Options
    ) -> tuple[Primal, Array, Array]:
        """The weights to return, their relative residual and their error, when the search has ended."""
        return primal, here.relative, here.weight_error
