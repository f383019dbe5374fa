"""What the strategies share: their options, their start, and the bookkeeping of a generation."""

import dataclasses
import math
import numbers
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import pytree, select, static
from relent._data import as_float, as_number
from relent._divergences import KL, Divergence
from relent._gaussian import entropy_of, factors
from relent._search import adaptation as _adaptation
from relent._search import parameters as _parameters
from relent._search import repair as _repair
from relent._search.adaptation import Move
from relent._search.repair import Repair
from relent._search.state import Info, State
from relent._search.told import Told
from relent._search.weights import Weights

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
        for name, choices in (("covariance", ("full", "diagonal")), ("shaping", ("rank", "linear"))):
            if not isinstance(getattr(self, name), str) or getattr(self, name) not in choices:
                raise ValueError(
                    f"{name} must be {choices[0]!r} or {choices[1]!r}, not {getattr(self, name)!r}."
                )
        if not isinstance(self.divergence, Divergence):
            raise TypeError(f"divergence must be an instance such as relent.KL(), not {self.divergence!r}.")
        if self.radius is not None:
            vars(self)["radius"] = read_bound(self.radius, "radius")

    def _radius(self, population: int) -> Any:
        return min(1.6, max(0.5, math.log(population) ** 2 / 8)) if self.radius is None else self.radius

    def _start(self, mean: Any, std: Any, path_rows: int = 1) -> State:
        mean, std = _parameters.read_start(mean, std)
        if self.covariance == "full":
            factors.check_full_size(len(std), "Use Reps(covariance='diagonal').")
        path = jnp.zeros((path_rows, len(std)), std.dtype)
        factor = jnp.diag(std) if self.covariance == "full" else std
        no_reward = as_float(-jnp.inf, std.dtype)
        return State(mean, mean, no_reward, jnp.int32(0), factor, path, path, entropy_of(std))


def read_bound(bound: Any, argument: str) -> Any:
    """One number, which must not be negative if it is known."""
    bound = as_number(bound, argument)
    if not isinstance(bound, jax.core.Tracer) and not bound >= 0:
        raise ValueError(f"{argument} must be at least 0, not {bound}.")
    return bound


def settle(state: State, move: Move, weights: Weights, told: Told) -> Move:
    """`move` if the generation was informative. If it was not, stay; and widen if all rewards tie or fail."""
    room = (state.peak_entropy - entropy_of(state.factor)) / len(state.factor)
    plateau = jnp.max(told.rewards.order) == jnp.min(told.rewards.order)
    growth = jnp.where(plateau & (room > 0), jnp.minimum(room, _PLATEAU_GROWTH), 0)
    stay = Move(
        jnp.zeros_like(move.step), factors.identity(move.shape), growth, state.scale_path, state.shape_path
    )
    return select(weights.informative, move, stay)


def advance(state: S, move: Move, told: Told, repair: Repair | None, **others: Any) -> S:
    """The state after `move`, with the best of these candidates noted."""
    mean, step = _parameters.flatten(state.mean), factors.apply(state.factor, move.step)
    mean = mean + step if repair is None else _repair.clip(repair, _repair.clip(repair, mean) + step)
    factor = factors.product(state.factor, move.shape * jnp.exp(move.log_scale))
    factor = _adaptation.keep_representable(factor, mean, state.generation == 0)
    winner = jnp.argmax(told.rewards.order)
    reward = told.rewards.values[winner]
    improved = (reward >= state.best_reward) & (reward > -jnp.inf)
    return dataclasses.replace(
        state,
        mean=_parameters.unflatten(mean, state.mean),
        best=select(improved, _parameters.unflatten(told.rows[winner], state.mean), state.best),
        best_reward=jnp.where(improved, reward, state.best_reward),
        generation=state.generation + 1,
        factor=factor,
        peak_entropy=jnp.maximum(state.peak_entropy, entropy_of(factor)),
        scale_path=move.scale_path,
        shape_path=move.shape_path,
        **others,
    )


def count_episodes(count: Array, each: int) -> Array:
    """`count · each`, which stops at the largest int32."""
    largest = jnp.iinfo(jnp.int32).max
    return jnp.where(count > largest // each, largest, count * each)


def report(state: State, told: Told, weights: Weights, trust: Array | float = 0.0) -> Info:
    """The record of the generation that led to `state`."""
    rewards = told.rewards.values
    succeeded = rewards > -jnp.inf
    successes = jnp.sum(succeeded, dtype=jnp.int32)
    mean_reward = jnp.sum(jnp.where(succeeded, rewards, 0) / jnp.maximum(successes, 1).astype(rewards.dtype))
    # The mean of the lowest floats may round to −inf, which would say that all failed.
    mean_reward = jnp.maximum(mean_reward, jnp.finfo(rewards.dtype).min)
    return Info(
        rewards=rewards,
        mean_reward=jnp.where(successes > 0, mean_reward, -jnp.inf),
        best_reward=jnp.max(rewards),
        failures=len(rewards) - successes,
        episodes=count_episodes(state.generation, len(rewards)),
        divergence=weights.divergence,
        effective_size=1 / jnp.sum(weights.toward**2),
        entropy=entropy_of(state.factor),
        trust=as_float(trust, rewards.dtype),
        status=weights.status,
    )
