"""What the strategies share: their options, their start, and the bookkeeping of a generation."""

import dataclasses
import math
import numbers
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from relent._inputs import as_float, as_number
from relent._pytree import pytree, select, static
from relent.gaussian import factors
from relent.gaussian.distribution import entropy_of
from relent.generators import KL, Divergence
from relent.reweight import maximize
from relent.search import _adaptation, _parameters, _shaping
from relent.search._adaptation import Generation, Move
from relent.search._told import Told
from relent.search.state import Info, State
from relent.solution import Solution

S = TypeVar("S", bound=State)

# On a plateau each generation widens the search by this much, in the logarithm of the deviation.
_PLATEAU_GROWTH = 0.2


@pytree
class Strategy:
    """The options of `Reps`, which the other strategies inherit."""

    population: int | None = static(default=None)
    radius: Any = None
    _: dataclasses.KW_ONLY
    divergence: Divergence = dataclasses.field(default_factory=KL)
    covariance: Literal["full", "diagonal"] = static(default="full")
    shaping: Literal["rank", "linear"] = static(default="rank")

    def __post_init__(self) -> None:
        population = self.population
        if population is not None and (not isinstance(population, numbers.Integral) or population < 2):
            raise ValueError(f"population must be an integer of at least 2, not {population!r}.")
        for name, choices in (("covariance", ("full", "diagonal")), ("shaping", tuple(_shaping.SHAPINGS))):
            if not isinstance(getattr(self, name), str) or getattr(self, name) not in choices:
                raise ValueError(
                    f"{name} must be {choices[0]!r} or {choices[1]!r}, not {getattr(self, name)!r}."
                )
        if self.radius is not None:
            vars(self)["radius"] = read_bound(self.radius, "radius")

    def _radius(self, population: int, like: Array) -> Array:
        return as_float(
            min(1.6, math.log(population) ** 2 / 8) if self.radius is None else self.radius, like.dtype
        )

    def _start(self, mean: Any, std: Any, path_rows: int = 1) -> State:
        mean, std = _parameters.read_start(mean, std)
        if self.covariance == "full":
            factors.check_full_size(len(std), "Use Reps(covariance='diagonal').")
        path = jnp.zeros((path_rows, len(std)), std.dtype)
        factor = jnp.diag(std) if self.covariance == "full" else std
        return State(
            mean, mean, as_float(-jnp.inf, std.dtype), jnp.int32(0), factor, path, path, entropy_of(std)
        )

    def _weigh(self, points: Array, scores: Array, **constraints: Any) -> tuple[Generation, Solution]:
        """Reweight toward high scores and, by as much, toward low ones."""
        radius = self._radius(len(scores), scores)

        def reweight(scores: Array) -> Solution:
            return maximize(scores, radius, divergence=self.divergence, on_failure="base", **constraints)

        both = jax.vmap(reweight)(jnp.stack([scores, -scores]))
        solution = jax.tree.map(lambda x: x[0], both)
        informative = solution.ok & (radius > 0) & (jnp.max(scores) > jnp.min(scores))
        return Generation(
            _adaptation.shorten(points), both.weights[0], both.weights[1], informative
        ), solution


def read_bound(bound: Any, argument: str) -> Any:
    """One number, which must not be negative if it is known."""
    bound = as_number(bound, argument)
    if not isinstance(bound, jax.core.Tracer) and not bound >= 0:
        raise ValueError(f"{argument} must be at least 0, not {bound}.")
    return bound


def settle(state: State, move: Move, generation: Generation, told: Told) -> Move:
    """`move` if the generation was informative. If it was not, stay; and on a plateau, widen."""
    room = (state.first_entropy - entropy_of(state.factor)) / len(state.factor)
    plateau = jnp.all(jnp.isfinite(told.centred)) & (jnp.max(told.centred) == jnp.min(told.centred))
    growth = jnp.where(plateau & (room > 0), jnp.minimum(room, _PLATEAU_GROWTH), 0)
    stay = Move(
        jnp.zeros_like(move.step), factors.identity(move.shape), growth, state.scale_path, state.shape_path
    )
    return select(generation.informative, move, stay)


def advance(state: S, move: Move, told: Told, **others: Any) -> S:
    """The state after `move`, with the best of these candidates noted."""
    mean = _parameters.flatten(state.mean) + factors.apply(state.factor, move.step)
    factor = factors.product(state.factor, move.shape * jnp.exp(move.log_scale))
    winner = jnp.argmax(told.centred)
    improved = (told.rewards[winner] >= state.best_reward) & (told.rewards[winner] > -jnp.inf)
    return dataclasses.replace(
        state,
        mean=_parameters.unflatten(mean, state.mean),
        best=select(improved, _parameters.unflatten(told.rows[winner], state.mean), state.best),
        best_reward=jnp.where(improved, told.rewards[winner], state.best_reward),
        generation=state.generation + 1,
        factor=_adaptation.keep_representable(factor, mean),
        scale_path=move.scale_path,
        shape_path=move.shape_path,
        **others,
    )


def report(state: State, rewards: Array, solution: Solution, trust: Array | float = 0.0) -> Info:
    """The record of the generation that led to `state`."""
    succeeded = rewards > -jnp.inf
    successes = jnp.sum(succeeded, dtype=jnp.int32)
    mean_reward = jnp.sum(jnp.where(succeeded, rewards, 0) / jnp.maximum(successes, 1).astype(rewards.dtype))
    return Info(
        rewards=rewards,
        mean_reward=jnp.where(successes > 0, mean_reward, -jnp.inf),
        best_reward=jnp.max(rewards),
        failures=len(rewards) - successes,
        episodes=len(rewards) * state.generation,
        divergence=solution.divergence,
        effective_size=solution.effective_size,
        entropy=entropy_of(state.factor),
        trust=as_float(trust, rewards.dtype),
        status=solution.status,
    )
