"""The one derivative rule: the implicit function theorem at the solution.

`linearization` gives what the data do at a fixed multiplier, and the goal says how the multiplier must move
to make up for that. The rule is written in terms of the solution, so differentiating it again gives higher
derivatives.
"""

import jax.numpy as jnp
from jax.lax import stop_gradient

from relent._base import dense, finite_or_zero, with_derivative
from relent._columns import Values
from relent._dual.goal import Goal
from relent._dual.linearization import linearize
from relent._dual.problem import Outcome, Point, Problem

_Inputs = tuple[Problem[Values, Goal], Outcome]


def differentiable(problem: Problem[Values, Goal], point: Point, outcome: Outcome) -> Point:
    """`point`, which solves `problem`, as a differentiable function of it."""
    return with_derivative(_tangent, (problem.joint, outcome), point)


def _tangent(inputs: _Inputs, point: Point, tangents: _Inputs) -> Point:
    (problem, outcome), change = inputs, tangents[0]
    at = linearize(problem, change, point, outcome)
    response, measure = problem.goal.linearize(dense(change.goal), at), problem.measure

    by_multiplier = at.centred.scores(response.move)
    shift, density, weights = at.normalized(at.partial.score + by_multiplier)
    mean = at.mean_at_fixed_multiplier + at.unit * at.centred.sums(at.hessian_weights * by_multiplier)
    exact = (
        mean
        if response.held is None or response.mean is None
        else jnp.where(response.held, response.mean, mean)
    )

    # The envelope theorem: d Σ μ f(ξ) = ∂ + Σ y dπ, and Σ y dπ = λ·Σ R dπ + Σ θ dπ.
    divergence = at.partial.divergence + jnp.sum(point.multiplier * (exact - at.partial.mean))
    if problem.offset is not None:
        divergence += measure.total(finite_or_zero(problem.offset) * weights)
    if response.at_vertex is not None:
        # There the multipliers are left out, and the scores act as an offset.
        offset = finite_or_zero(stop_gradient(at.point.score))
        divergence += jnp.where(response.at_vertex, measure.total(offset * weights), 0)

    multiplier = response.move / at.unit
    by_centre = multiplier * at.centre
    return Point(
        multiplier=multiplier,
        normalizer=shift + (jnp.sum(by_centre) if problem.has_columns else by_centre),
        score=jnp.where(at.point.score > -jnp.inf, at.partial.score + by_multiplier - shift, 0),
        density=density,
        weights=weights,
        mean=mean if problem.has_columns else exact,
        divergence=divergence,
    )
