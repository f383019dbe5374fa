"""The one derivative rule: the implicit function theorem at the solution.

`linearization` gives what the data do at a fixed multiplier, and the goal says how the multiplier must move
to make up for that. The rule is written in terms of the solution, so differentiating it again gives higher
derivatives.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax.lax import stop_gradient

from relent._base import dense, epsilon, finite_or_zero, with_derivative
from relent._columns import Values
from relent._dual.goal import Goal
from relent._dual.goals import Target
from relent._dual.linearization import linearize
from relent._dual.problem import Outcome, Point, Problem

_Inputs = tuple[Problem[Values, Goal], Outcome]


def differentiable(problem: Problem[Values, Goal], point: Point, outcome: Outcome) -> Point:
    """`point`, which solves `problem`, as a differentiable function of it."""
    if isinstance(problem.goal, Target) and problem.goal.soft is not None:
        # A soft column keeps a scale when the weights gather on one of its values.
        least = epsilon(outcome.unit) * jnp.sqrt(stop_gradient(problem.goal.soft))
        outcome = replace(outcome, unit=jnp.maximum(outcome.unit, least))
    return with_derivative(_tangent, (problem.joint, outcome), point)


def _tangent(inputs: _Inputs, point: Point, tangents: _Inputs) -> Point:
    (problem, outcome), change = inputs, tangents[0]
    at = linearize(problem, change, point, outcome)
    response, measure = problem.goal.linearize(dense(change.goal), at), problem.measure

    by_multiplier = at.centred.scores(response.move)
    d = at.with_unit_mass(at.partial.score, by_multiplier)
    d_mean = at.mean_at_fixed_multiplier + at.unit * at.centred.sums(at.hessian_weights * by_multiplier)
    d_wanted = d_mean
    if response.held is not None and response.mean is not None:
        d_wanted = jnp.where(response.held, response.mean, d_mean)

    # The envelope theorem: d Σ μ f(ξ) = ∂ + Σ y dπ, and Σ y dπ = λ·Σ R dπ + Σ θ dπ.
    d_divergence = at.partial.divergence + jnp.sum(point.multiplier * (d_wanted - at.partial.mean))
    if problem.offset is not None:
        d_divergence += measure.total(finite_or_zero(problem.offset) * d.weights)
    if response.at_vertex is not None:
        # There `point.multiplier` is 0 in place of infinity, so Σ y dπ is summed as it stands.
        scores = finite_or_zero(stop_gradient(at.point.score))
        d_divergence += jnp.where(response.at_vertex, measure.total(scores * d.weights), 0)

    d_multiplier = response.move / at.unit
    by_centre = d_multiplier * at.centre
    by_shares = at.by_shares(
        lambda: problem.values.finite().scores(jnp.ones_like(point.mean)) * point.weights
    )
    return Point(
        multiplier=d_multiplier,
        normalizer=d.normalizer + (jnp.sum(by_centre) if problem.has_columns else by_centre),
        score=jnp.where(at.point.score > -jnp.inf, at.partial.score + by_multiplier - d.normalizer, 0),
        density=d.density,
        weights=d.weights,
        # Redundant columns cannot follow targets that move apart, so theirs is the change that is achieved.
        mean=d_mean if problem.has_columns else d_wanted + by_shares,
        divergence=d_divergence,
    )
