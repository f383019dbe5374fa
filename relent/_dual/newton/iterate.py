"""Where a search for several multipliers stands, and how far that is from optimal."""

import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, finite_or_zero, record
from relent._columns import Columns
from relent._divergences import Square
from relent._dual.goals import Target
from relent._dual.hessian import Design
from relent._dual.newton.step import Gradient
from relent._dual.normalizer import normalize
from relent._dual.primal import Primal, hessian_share, point_of, primal_of
from relent._dual.problem import Point, Problem

TableProblem = Problem[Columns, Target]

# The secant at a limit spans this share of the move that would cancel the residual.
_SECANT_SPAN = 0.1


@record
class DualIterate:
    """Multipliers, with the moments of their weights.

    Attributes:
        multiplier: `λ`.
        normalizer: `ν`.
        anchor: A point near the mean, from which moments are taken.
        from_anchor: `Σ π (R − anchor)`.
        spread: `Σ |π (R − anchor)|`, which makes residuals relative.
    """

    multiplier: Array
    normalizer: Array
    anchor: Array
    from_anchor: Array
    spread: Array

    @property
    def mean(self) -> Array:
        return self.anchor + self.from_anchor

    @property
    def magnitude(self) -> Array:
        """The size of the entries that have weight."""
        return jnp.abs(self.mean) + self.spread

    @property
    def rounding(self) -> Array:
        """How far arithmetic alone can put a residual from a combination of other columns' residuals."""
        # A mean far from zero is subtracted exactly, so it counts for only a few spreads.
        return 2 * epsilon(self.spread) * (jnp.minimum(jnp.abs(self.mean), 8 * self.spread) + 2 * self.spread)

    def gradient(self, target: Target, active: Array) -> Gradient:
        """`c − Σ π R − softness·λ`. Columns that are not `active` are taken to meet their targets."""
        taken = self.from_anchor + target.softness * self.multiplier
        lower = (target.lower - self.anchor) - taken
        if target.upper is None:
            return Gradient(lower=jnp.where(active, lower, 0), upper=None)
        upper = (target.upper - self.anchor) - taken
        return Gradient(lower=jnp.where(active, lower, -jnp.inf), upper=jnp.where(active, upper, jnp.inf))

    def miss(self, target: Target, active: Array) -> Array:
        """The residual of each column's optimality condition."""
        return self.gradient(target, active).at(self.multiplier)

    def size(self, target: Target) -> Array:
        """The magnitude of the terms that cancel in each column's residual."""
        return self.spread + jnp.abs(target.softness * self.multiplier)

    def relative(self, target: Target, miss: Array) -> Array:
        """The largest relative `miss`."""
        return jnp.max(jnp.where(miss == 0, 0, jnp.abs(miss) / self.size(target)))


@record
class Iterate(DualIterate):
    """Multipliers with their weights.

    Scores are carried from step to step, not made anew from `λ·R − ν`. Their rounding then stays
    fixed, as a tiny change in the data would, and Newton's method converges below it.
    """

    primal: Primal

    def point(self, problem: Problem[Columns, object], usable: Array, status: Array) -> Point:
        duals = {"multiplier": self.multiplier, "normalizer": self.normalizer}
        return point_of(problem, self.primal, usable=usable, mean=self.mean, status=status, **duals)


@record
class Result:
    """How a search ended.

    Attributes:
        iterate: The last one.
        residual: Its largest relative miss.
        converged: Whether that is within the tolerance.
        certificate: Zero, unless it proves the target infeasible.
        steps: The number taken.
        bound: A cheap bound on the weights' error, which is infinite if the Hessian is nearly singular.
    """

    iterate: Iterate
    residual: Array
    converged: Array
    certificate: Array
    steps: Array
    bound: Array

    @property
    def is_refuted(self) -> Array:
        return jnp.any(self.certificate != 0)


def reweigh(problem: Problem[Columns, object], raw: Array) -> Primal:
    """The weights of `raw` scores, normalized if the problem asks for it."""
    return (normalize if problem.normalized else primal_of)(problem.generator, problem.measure, raw)


def iterate_at(
    problem: TableProblem, multiplier: Array, normalizer: Array, primal: Primal, near: Array
) -> Iterate:
    """Take the moments of `primal`: about the target if it is an equality, else about `near`."""
    anchor = jnp.where(problem.goal.is_equality, problem.goal.lower, near) if problem.normalized else 0 * near
    from_anchor, spread = problem.values.centred(anchor).moments(primal.weights)
    if not problem.normalized:
        spread += _least_spread(problem, primal.weights)
    return Iterate(
        multiplier=multiplier,
        normalizer=normalizer,
        anchor=anchor,
        from_anchor=from_anchor,
        spread=spread,
        primal=primal,
    )


def first_iterate(problem: TableProblem, start: Array | None, active: Array) -> Iterate:
    """The iterate at `start`, less any entries whose sign the target does not allow."""
    target, measure = problem.goal, problem.measure
    near = (
        problem.values.sums(measure.weights / measure.sum(measure.weights))
        if target.is_range
        else target.lower
    )
    near = near if problem.normalized else jnp.zeros_like(near)
    raw = jnp.zeros_like(measure.weights) - problem.generator.origin
    raw = raw if problem.offset is None else raw + problem.offset
    multiplier = jnp.zeros_like(near)
    if start is not None:
        multiplier = jnp.where(active & jnp.isfinite(target.binding(start)), finite_or_zero(start), 0)
        raw += problem.values.centred(near).scores(multiplier)
    primal = reweigh(problem, raw)
    return iterate_at(problem, multiplier, primal.shift + jnp.sum(multiplier * near), primal, near)


def design_at(problem: TableProblem, here: Iterate, active: Array) -> Design:
    """The Hessian's design matrix, in units of each column's spread."""
    values, anchor, centre = problem.values, here.anchor, here.from_anchor
    if not problem.normalized:
        centre = jnp.zeros_like(centre)
    elif not problem.generator.is_kl:
        anchor = hessian_centre(problem, here)
        centre = values.centred(anchor).sums(hessian_share(problem.measure, here.primal))
    # A soft column keeps a scale when the weights gather on one of its values.
    unit = jnp.maximum(here.spread, epsilon(anchor) * jnp.sqrt(problem.goal.softness))
    inverse_unit = divide(active.astype(unit.dtype), jnp.where(unit > 0, unit, 1))
    return Design(
        values=values,
        measure=problem.measure,
        weights=here.primal.hessian_weights,
        anchor=anchor,
        centre=centre,
        inverse_unit=inverse_unit,
    )


def hessian_centre(problem: Problem[Columns, object], here: Iterate) -> Array:
    """The mean under the Hessian's weights, or 0 if there is no normalizer to take it out."""
    if not problem.normalized:
        return jnp.zeros_like(here.anchor)
    if problem.generator.is_kl:
        return here.mean
    return here.anchor + problem.values.centred(here.anchor).sums(hessian_share(problem.measure, here.primal))


# The rest serves problems without a normalizer, whose weights have no natural size.


def column_lengths(problem: TableProblem) -> Array:
    """`Σ_i |R_i|`."""
    return problem.values.absolute().sums(jnp.ones_like(problem.measure.weights))


def least_mass(problem: TableProblem) -> Array | float:
    """The total size of weights that are zero but for rounding. Only signed ones can all vanish."""
    if problem.normalized or problem.offset is None or not _is_signed(problem):
        return 0.0
    return epsilon(problem.offset) * jnp.sum(jnp.abs(problem.offset))


def secant_hessian_weights(problem: TableProblem, primal: Primal, miss: Array) -> Array:
    """The Hessian's weights, with a secant in place of the zero of each density that rests on a limit.

    With few densities free the Hessian is singular, and Newton's steps would free the others one at a time.
    The secant's span follows `miss`, so it fades as the search converges.
    """
    generator, density = problem.generator, primal.density
    lower, upper = generator.limits
    move = _SECANT_SPAN * jnp.max(divide(jnp.abs(miss), column_lengths(problem)))
    inner = jnp.clip(jnp.where(density <= lower, density + move, density - move), lower, upper)
    secant = jnp.maximum(finite_or_zero(divide(inner - density, generator.score(inner) - primal.score)), 0)
    return jnp.where(generator.is_free(density), primal.hessian_weights, problem.measure.weights * secant)


def _least_spread(problem: TableProblem, weights: Array) -> Array:
    """A scale for the columns whose terms may all vanish at the answer, as those of `x_1 ≥ 0` do."""
    lower, upper = problem.goal.limits
    size = (epsilon(weights) ** 0.5 * jnp.sum(jnp.abs(weights)) + least_mass(problem)) / len(weights)
    return jnp.where(_is_signed(problem) | (lower == 0) | (upper == 0), size * column_lengths(problem), 0)


def _is_signed(problem: TableProblem) -> bool:
    return isinstance(problem.generator.unclipped, Square)
