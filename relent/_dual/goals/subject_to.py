"""The divergence is given, and the mean reward is as large as that and a target for other columns allow."""

from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from jax import Array

from relent._base import divide, pytree
from relent._dual.goal import Goal, Response
from relent._dual.goals.target import Target
from relent._dual.linearization import Linearization


@pytree
class SubjectTo(Goal):
    """`Σ μ f(ξ) = radius` and a hard `target`. The reward's multiplier comes first."""

    radius: Array
    target: Target

    @property
    def is_valid(self) -> Array:
        return self.target.is_valid & (self.radius >= 0) & jnp.all(self.target.softness == 0)

    def linearize(self, change: Self, at: Linearization) -> Response:
        """The divergence changes by `λ·Σ R dπ`, and the target fixes all of that but the reward's part."""
        multiplier, partial = at.point.multiplier, at.partial
        others = change.target.binding((multiplier + at.outcome.edge)[1:])
        left = change.radius - partial.divergence - jnp.sum(multiplier[1:] * (others - partial.mean[1:]))
        mean = jnp.concatenate([partial.mean[:1] + divide(left, multiplier[:1]), others])
        move = at.move_for_mean(mean, jnp.zeros_like(mean))
        return Response(move=move, held=at.outcome.free, mean=mean, at_vertex=at.outcome.edge[0] != 0)


def target_of(goal: Goal) -> Target | None:
    """The target that `goal` is or has, if any."""
    return goal if isinstance(goal, Target) else goal.target if isinstance(goal, SubjectTo) else None


def map_target(goal: Goal, function: Callable[[Target], Target]) -> Goal:
    """`goal` with `function` applied to any target that it is or has."""
    if isinstance(goal, SubjectTo):
        return SubjectTo(goal.radius, function(goal.target))
    return function(goal) if isinstance(goal, Target) else goal
