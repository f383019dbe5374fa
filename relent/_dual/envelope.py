"""Optimal values, whose first derivatives need no Hessian, by the envelope theorem.

The rules are written in terms of a `point` that is itself differentiable, which gives the higher orders.
"""

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import dense, with_derivative
from relent._columns import Values
from relent._dual.goals import Target, Tilt
from relent._dual.linearization import partials
from relent._dual.problem import Outcome, Point, Problem
from relent._failure import is_ok, isolate

_AtTarget = tuple[Problem[Values, Target], Point, Outcome]
_AtTilt = tuple[Problem[Values, Tilt], Point, Outcome]


def least_cost(problem: Problem[Values, Target], point: Point, outcome: Outcome) -> Array:
    """`ψ*(c)`: the divergence, with the price of missing a soft target."""
    value, soft = point.divergence, problem.goal.soft
    value = value if soft is None else value + jnp.sum(soft * point.multiplier**2) / 2
    inputs = isolate(is_ok(outcome.status), (problem, point))
    return with_derivative(_cost_tangent, (*inputs, outcome), stop_gradient(value))


def log_partition_at(problem: Problem[Values, Tilt], point: Point, outcome: Outcome) -> Array:
    """`ψ(λ)`, which is the normalizer under KL."""
    inputs = isolate(is_ok(outcome.status), (problem, point))
    return with_derivative(_psi_tangent, (*inputs, outcome), stop_gradient(point.normalizer))


def _cost_tangent(inputs: _AtTarget, value: Array, tangents: _AtTarget) -> Array:
    (problem, point, outcome), change = inputs, tangents[0]
    partial, target, multiplier = (
        partials(problem, change, point, outcome),
        dense(change.goal),
        point.multiplier,
    )
    moved = target.binding(multiplier) - target.softness * multiplier / 2
    return partial.divergence + jnp.sum(multiplier * (moved - partial.mean))


def _psi_tangent(inputs: _AtTilt, value: Array, tangents: _AtTilt) -> Array:
    (problem, point, outcome), change = inputs, tangents[0]
    partial, move = partials(problem, change, point, outcome), dense(change.goal).multiplier
    by_scores = jnp.sum(point.multiplier * partial.mean + jnp.where(outcome.free, move, 0) * point.mean)
    return (by_scores - partial.divergence)[None]
