"""Where a search for several multipliers stands, and how far that is from optimal."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, finite_or_zero, matmul
from relent._divergences import Square
from relent._dual.hessian import Design
from relent._dual.model import Need
from relent._dual.problem import Problem, Target
from relent._dual.weighing import Weighing, normalize, stiff_mean, weigh


class Iterate(NamedTuple):
    """Multipliers, with their weights and moments.

    Scores are carried from step to step, not made anew from `λ·R − ν`. Their rounding then stays
    fixed, as a tiny change in the data would, and Newton's method converges below it.

    Attributes:
        multiplier: `λ`.
        normalizer: `ν`.
        weighing: The scores and weights.
        anchor: A point near the mean, from which moments are taken.
        drift: `Σ π (R − anchor)`.
        spread: `Σ |π (R − anchor)|`, which makes residuals relative.
    """

    multiplier: Array
    normalizer: Array
    weighing: Weighing
    anchor: Array
    drift: Array
    spread: Array

    @property
    def mean(self) -> Array:
        return self.anchor + self.drift

    def need(self, target: Target, active: Array) -> Need:
        """How the means must move. Columns that are not `active` need nothing."""
        taken = self.drift + target.give * self.multiplier
        least = (target.lower - self.anchor) - taken
        if target.upper is None:
            return Need(jnp.where(active, least, 0), None)
        return Need(
            jnp.where(active, least, -jnp.inf),
            jnp.where(active, (target.upper - self.anchor) - taken, jnp.inf),
        )

    def size(self, target: Target) -> Array:
        """The magnitude of the terms that cancel in each column's residual."""
        return self.spread + jnp.abs(target.give * self.multiplier)

    def error(self, target: Target, miss: Array) -> Array:
        """The largest relative `miss`."""
        return jnp.max(jnp.where(miss == 0, 0, jnp.abs(miss) / self.size(target)))


class Result(NamedTuple):
    """How a search ended.

    Attributes:
        iterate: The last one.
        error: Its largest relative residual.
        converged: Whether that is within the tolerance.
        certificate: Zero, unless it proves the target infeasible.
        steps: The number taken.
        bound: A cheap bound on the weights' error, which is infinite if the Hessian is nearly singular.
    """

    iterate: Iterate
    error: Array
    converged: Array
    certificate: Array
    steps: Array
    bound: Array


def rounding(mean: Array, spread: Array) -> Array:
    """How far arithmetic alone can put a residual from a combination of other columns' residuals."""
    return 2 * epsilon(mean) * (jnp.minimum(jnp.abs(mean), 8 * spread) + 2 * spread)


def reweigh(problem: Problem, raw: Array) -> Weighing:
    """The weights of `raw` scores, normalized if the problem asks for it."""
    return (normalize if problem.normalized else weigh)(problem.generator, problem.measure, raw)


def observe(
    problem: Problem, multiplier: Array, normalizer: Array, weighing: Weighing, near: Array
) -> Iterate:
    """Take the moments of `weighing`: about the target if it is an equality, else about `near`."""
    target, measure = problem.goal, problem.measure
    assert isinstance(target, Target)
    lower, upper = target.limits
    anchor = jnp.where((lower == upper) & (target.give == 0), lower, near) if problem.normalized else 0 * near
    terms = weighing.weights[:, None] * (problem.values - anchor[None])
    drift, spread = (measure.across(jnp.sum(x, axis=0)) for x in (terms, jnp.abs(terms)))
    if not problem.normalized:
        spread += _least_spread(problem, target, weighing.weights)
    return Iterate(multiplier, normalizer, weighing, anchor, drift, spread)


def _least_spread(problem: Problem, target: Target, weights: Array) -> Array:
    """A scale for the columns whose terms may all vanish at the answer, as those of `x_1 ≥ 0` do."""
    lower, upper = target.limits
    size = (epsilon(weights) ** 0.5 * jnp.sum(jnp.abs(weights)) + least_mass(problem)) / len(weights)
    may_vanish = _is_signed(problem) | (lower == 0) | (upper == 0)
    return jnp.where(may_vanish, size * jnp.sum(jnp.abs(problem.values), axis=0), 0)


def least_mass(problem: Problem) -> Array | float:
    """The total size of weights that are zero but for rounding. Only signed ones can all vanish."""
    if problem.normalized or problem.offset is None or not _is_signed(problem):
        return 0.0
    return epsilon(problem.offset) * jnp.sum(jnp.abs(problem.offset))


def _is_signed(problem: Problem) -> bool:
    return isinstance(problem.generator.unclipped, Square)


def begin(problem: Problem, start: Array | None, active: Array) -> Iterate:
    """The iterate at `start`, less any entries whose sign the target does not allow."""
    target, measure, generator = problem.goal, problem.measure, problem.generator
    assert isinstance(target, Target)
    near = target.lower
    if target.upper is not None or target.softness is not None:
        near = measure.weigh(measure.weights / measure.sum(measure.weights), problem.values)
    near = near if problem.normalized else jnp.zeros_like(near)
    raw = jnp.zeros_like(measure.weights) - generator.origin
    raw = raw if problem.offset is None else raw + problem.offset
    multiplier = jnp.zeros_like(near)
    if start is not None:
        multiplier = jnp.where(active & jnp.isfinite(target.binding(start)), finite_or_zero(start), 0)
        raw += matmul(problem.values - near[None], multiplier)
    weighing = reweigh(problem, raw)
    return observe(problem, multiplier, weighing.shift + jnp.sum(multiplier * near), weighing, near)


def design_at(problem: Problem, here: Iterate, active: Array) -> Design:
    """The Hessian's design matrix, in units of each column's spread."""
    values, measure, weighing = problem.values, problem.measure, here.weighing
    anchor, centre = here.anchor, here.drift
    if not problem.normalized:
        centre = jnp.zeros_like(centre)
    elif not problem.generator.is_kl:
        anchor += stiff_mean(measure, weighing, values - anchor[None])
        centre = stiff_mean(measure, weighing, values - anchor[None])
    assert isinstance(problem.goal, Target)
    # A soft column keeps a scale when the weights gather on one of its values.
    unit = jnp.maximum(here.spread, epsilon(values) * jnp.sqrt(problem.goal.give))
    unit = jnp.where(unit > 0, unit, 1)
    return Design(
        values, weighing.stiffness, anchor, centre, divide(active.astype(unit.dtype), unit), measure
    )


def softened(problem: Problem, weighing: Weighing, miss: Array) -> Array:
    """The stiffness, with a secant in place of the zero of each density that rests on a limit.

    With few densities free the Hessian is singular, and Newton's steps would free the others one at a time.
    The secant spans a tenth of the move that would cancel `miss`, so it fades as the search converges.
    """
    generator, density = problem.generator, weighing.density
    lower, upper = generator.limits
    move = 0.1 * jnp.max(divide(jnp.abs(miss), jnp.sum(jnp.abs(problem.values), axis=0)))
    inner = jnp.clip(jnp.where(density <= lower, density + move, density - move), lower, upper)
    secant = finite_or_zero(divide(inner - density, generator.score(inner) - weighing.score))
    return jnp.where(
        generator.is_free(density), weighing.stiffness, problem.measure.weights * jnp.maximum(secant, 0)
    )
