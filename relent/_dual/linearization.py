"""The optimality conditions that hold for every goal, linearized at a solution.

    π = μ·f*'(θ + λ·R − ν)    gives    dπ = ∂π + h·(∂y − ∂f' + dλ·R − dν)
    Σ π = 1                   gives    Σ dπ = 0, which fixes dν

Here `h = μ f*''`, and `∂` is what the data do directly, with `λ`, `ν` and the scores held fixed. With `R`
centred under `h`, `dν` drops out of the mean, and what is left is one solve with the dual's Hessian:

    d(mean) = (the change at fixed λ) + Σ h (R − R̄)(R − R̄)ᵀ dλ
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import dense, divide, finite_or_zero, huge, is_zero, partial_jvp, record, tiny
from relent._columns import Columns, Values
from relent._dual.hessian import solve_hessian
from relent._dual.measure import Measure
from relent._dual.problem import Outcome, Point, Problem

# As powers of the largest float: where values are clipped, since so far out they only multiply a zero
# weight; and where the one-sided derivatives of a sample of zero base weight would overflow.
_CLIPPED, _OVERFLOWING = 0.45, 0.25


@record
class Partials:
    """What a change in the data does directly.

    Attributes:
        score: `∂y = dθ + λ·dR`.
        slope: `∂f'` at the free densities, as the divergence's parameters change.
        density: `∂ξ`, of the densities that follow a limit.
        weights: `∂π`, through those and the base weights.
        mean: `Σ π dR`.
        divergence: The partial derivative of the Lagrangian `Σ μ f(ξ) − Σ y π`.
    """

    score: Array
    slope: Array
    density: Array
    weights: Array
    mean: Array
    divergence: Array


@record
class Changes:
    """`dν`, `dξ` and `dπ`."""

    normalizer: Array
    density: Array
    weights: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Linearization:
    """A solution, and what a change in its data does before the multiplier moves.

    Attributes:
        base_change: `dμ`.
        share_change: That of the groups' shares, or None if they do not move.
        density_slope: `f*''`.
        hessian_weights: `h`.
        unit: The scale of each column. Moves are in `λ·unit`.
        centre: `R̄`, the mean under `h`.
        centred: `(R − R̄) / unit`.
    """

    problem: Problem[Values, object]
    point: Point
    outcome: Outcome
    base_change: Array
    share_change: Array | None
    partial: Partials
    density_slope: Array
    hessian_weights: Array
    unit: Array
    centre: Array
    centred: Values

    @functools.cached_property
    def mean_at_fixed_multiplier(self) -> Array:
        """The change of the mean if `λ` stays."""
        weights = self.partial.weights + self.hessian_weights * (self.partial.score - self.partial.slope)
        # Reverse mode turns a plain sum into a broadcast, which fuses.
        plain = replace(self.centred, axis=self.problem.measure.axis())
        return self.partial.mean + self.unit * plain.sums(weights)

    def by_shares(self, terms: Callable[[], Array]) -> Array | float:
        """What the change in the groups' shares adds to the total of `terms()`."""
        return _by_shares(self.problem.measure, self.share_change, terms)

    def with_unit_mass(self, score: Array, centred: Array | None = None) -> Changes:
        """What follows if the scores change by `score + centred`, and `ν` then restores the mass to 1.

        The mean of `centred` under `h` is 0 but for rounding.
        """
        measure, axis, is_kl = self.problem.measure, self.centred.axis, self.problem.generator.is_kl
        h, shift, left = (
            self.hessian_weights,
            jnp.zeros_like(self.point.normalizer),
            score - self.partial.slope,
        )
        density, weights = self.partial.density + self.density_slope * left, self.partial.weights + h * left
        if self.problem.normalized and is_kl:
            # Leaving `centred` out of this sum spares reverse mode a stored array.
            shift = measure.sum(weights)
            density, weights = density - self.density_slope * shift, weights - h * axis.spread(shift, h)
        if centred is not None:
            density, weights = density + self.density_slope * centred, weights + h * centred
        # Twice, since one sample can have so much of `h` that the first correction cancels in it.
        for _ in range(2 if self.problem.normalized and not is_kl else 0):
            excess = divide(measure.sum(weights), axis.sum(h))
            density = density - self.density_slope * excess
            weights = weights - h * axis.spread(excess, h)
            shift = shift + excess
        return Changes(normalizer=shift, density=density, weights=weights)

    def move_for_mean(self, mean: Array, softness: Array) -> Array:
        """The move of the free multipliers at which `d(mean) + softness·dλ = mean`."""
        free, unit = self.outcome.free, self.unit
        right = jnp.where(free, (mean - self.mean_at_fixed_multiplier) / unit, 0)
        ridge = jnp.where(
            free & (softness > 0), (jnp.sqrt(jnp.where(softness > 0, softness, 1)) / unit) ** 2, 0
        )
        if not isinstance(self.centred, Columns):
            return divide(right, self.centred.map(jnp.square).sums(self.hessian_weights) + ridge)
        # With a margin, so that no direction that the solver left out comes back in.
        noise = jnp.zeros_like(ridge) if self.outcome.noise is None else 2 * self.outcome.noise / unit
        known = None if self.outcome.inverse is None else unit[:, None] * self.outcome.inverse * unit[None]
        return solve_hessian(
            self.centred, self.problem.measure, self.hessian_weights, free, ridge, noise, known, right
        )


def linearize(
    problem: Problem[Values, object], change: Problem[Values, object], point: Point, outcome: Outcome
) -> Linearization:
    """The linearization at `point`, for the tangents in `change`."""
    measure, generator, unit = problem.measure, problem.generator, _unit(outcome)
    point = _without_far_padding(problem, point, outcome)
    if generator.is_kl:
        slope, h = point.density, point.weights
    else:
        slope = jnp.where(point.score > -jnp.inf, generator.density_slope(point.density), 0)
        h = measure.weights * slope
    bound, centre = huge(unit) ** _CLIPPED, outcome.centre
    gaps = replace(problem.values, axis=measure.axis(fuses=True)).finite().centred(centre)
    rest = jnp.zeros_like(centre)
    if problem.normalized:
        # The solver's centre is rough, and in two parts it has the digits that a dominant sample needs.
        rest = gaps.group_sums(h if generator.is_kl else divide(h, measure.sum(h)))
    centred = gaps.centred(rest).map(lambda x, by: jnp.clip(x * by, -bound, bound), 1 / unit)
    return Linearization(
        problem=problem,
        point=point,
        outcome=outcome,
        base_change=dense(change.measure.weights),
        share_change=_share_change(change),
        partial=_partials(problem, change, point),
        density_slope=slope,
        hessian_weights=h,
        unit=unit,
        centre=centre + rest,
        centred=centred,
    )


def partials(
    problem: Problem[Values, object], change: Problem[Values, object], point: Point, outcome: Outcome
) -> Partials:
    """The `partial` of `linearize`, without the rest."""
    return _partials(problem, change, _without_far_padding(problem, point, outcome))


def _unit(outcome: Outcome) -> Array:
    return jnp.where(outcome.unit > tiny(outcome.unit), outcome.unit, 1)


def _without_far_padding(problem: Problem[Values, object], point: Point, outcome: Outcome) -> Point:
    if problem.measure.kind != "linear":
        return point
    centre, unit = outcome.centre, _unit(outcome)
    bound = huge(unit) ** _OVERFLOWING
    far = problem.values.centred(centre).any_in_row(lambda x, limit: jnp.abs(x) > limit, bound * unit)
    far = ~problem.measure.support & (far | (point.density > bound))
    return replace(
        point, density=jnp.where(far, 0, point.density), score=jnp.where(far, -jnp.inf, point.score)
    )


def _partials(problem: Problem[Values, object], change: Problem[Values, object], point: Point) -> Partials:
    """Terms of inputs that do not move are left out, so that they cost nothing."""
    measure, generator = problem.measure, problem.generator
    score = slope = density = weights = jnp.zeros_like(point.weights)
    mean, cost = jnp.zeros_like(point.mean), jnp.zeros_like(point.divergence)
    if problem.offset is not None and _moves(change.offset):
        score = jnp.where(jnp.isfinite(problem.offset), dense(change.offset), 0)
    if _moves(change.values):
        values = partial_jvp(lambda values: values.finite(), problem.values, change.values)[1]
        score += values.scores(point.multiplier)
        mean = replace(values, axis=measure.axis()).sums(point.weights)
    if _moves(change.generator):
        parameters, present = dense(change.generator), jnp.where(measure.support, point.density, 1)
        density, slope = generator.parameter_jvp(parameters, point.density)
        density = jnp.where(point.score > -jnp.inf, density, 0)
        weights = measure.weights * density
        costs = jax.jvp(lambda f: f.value(f.pin(present)), (generator,), (parameters,))[1]
        cost = measure.total(measure.weights * costs)
    cost += _by_shares(measure, _share_change(change), lambda: _costs(problem, point))
    if _moves((change.measure.weights, change.measure.log_weights)):
        d_base, d_log_base = dense((change.measure.weights, change.measure.log_weights))
        by_base = point.weights * d_log_base if measure.kind == "log" else point.density * d_base
        weights = weights + by_base
        if generator.is_kl:
            # f(ξ) − y·ξ is 1 − ξ, and the base weights keep their sum.
            return Partials(
                score=score,
                slope=slope,
                density=density,
                weights=weights,
                mean=mean,
                divergence=cost - measure.total(by_base),
            )
        cost += measure.total(d_base * finite_or_zero(generator.value(point.density)))
    cost -= measure.total(finite_or_zero(point.score) * weights)
    return Partials(score=score, slope=slope, density=density, weights=weights, mean=mean, divergence=cost)


def _share_change(change: Problem[Values, object]) -> Array | None:
    return change.measure.shares if _moves(change.measure.shares) else None


def _by_shares(measure: Measure, change: Array | None, terms: Callable[[], Array]) -> Array | float:
    if change is None:
        return 0.0
    return jnp.sum(change * finite_or_zero(measure.sum(jnp.where(measure.support, terms(), 0))[:, 0]))


def _costs(problem: Problem[Values, object], point: Point) -> Array:
    """Each sample's `μ f(ξ)`."""
    measure, generator = problem.measure, problem.generator
    if generator.is_kl:
        # A density can overflow where its weight does not.
        return point.weights * (finite_or_zero(point.score) - 1) + measure.weights
    return generator.unclipped.cost(measure.weights, jnp.where(measure.support, point.density, 1))


def _moves(tangent: object) -> bool:
    return not all(map(is_zero, jax.tree.leaves(tangent)))
