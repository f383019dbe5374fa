"""A whole search as one compiled loop."""

import functools
import numbers
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from relent._base import pytree
from relent._data import count_parameters, owned
from relent._failure import Status, is_ok
from relent._search.derivatives import drop_overflow
from relent._search.episodes import RewardFn, run_episodes
from relent._search.more import More
from relent._search.parameters import read_mean
from relent._search.progress import show_progress
from relent._search.reps import Reps
from relent._search.state import Info, State
from relent._search.step import count_episodes

# Beyond these a generation's own cost passes a few milliseconds; see docs/benchmarks-search.md.
_MOST_FOR_A_MODEL = 100
_MOST_FOR_FULL_COVARIANCE = 500


@pytree
class Result:
    """The end of a search.

    Attributes:
        state: The strategy's last state, from which `ask` and `tell` can go on.
        history: An `Info` whose attributes have a leading axis of generations.
    """

    state: State
    history: Info

    @property
    def mean(self) -> Any:
        """The answer, shaped like the `mean` given to `run`."""
        return self.state.mean

    @property
    def status(self) -> Array:
        """The worst `relent.Status` of any generation's reweighting, in the order of that enum."""
        return jnp.max(self.history.status, axis=-1, initial=Status.SOLVED.value)

    @property
    def ok(self) -> Array:
        """Whether every generation was reweighted. It does not say that the search has converged."""
        return is_ok(self.status)


def default_strategy(dimension: int, population: int | None = None) -> Reps:
    """The strategy that needs the fewest episodes at a moderate cost of its own.

    That is `More` up to 100 parameters, `Reps` up to 500, and beyond that `Reps` with a diagonal covariance.
    """
    _check_count(dimension, "dimension")
    if dimension <= _MOST_FOR_A_MODEL:
        return More(population)
    return Reps(population, covariance="full" if dimension <= _MOST_FOR_FULL_COVARIANCE else "diagonal")


def run(
    key: Array,
    reward_fn: RewardFn,
    mean: Any,
    std: Any,
    generations: int = 200,
    strategy: Reps | None = None,
    episodes: int = 1,
    progress: bool = False,
) -> Result:
    """Maximize the expectation of `reward_fn(key, params)`, the reward of one episode.

    The search is one `lax.scan`, compiled once for each `reward_fn`; wrap that in
    `jax.tree_util.Partial` to change its data without compiling again. It works under `jit`, `vmap`
    and `grad`, with `mean`, `std`, the strategy's radius and whatever `reward_fn` captures traced.
    Derivatives are always finite: a part that is NaN or overflows, as in a long chaotic search, is dropped.

    Args:
        key: Decides the candidates and the episodes.
        reward_fn: A JAX function. An episode that gives NaN or `−inf` counts as the generation's worst.
        mean: The parameters to start from: an array or any pytree.
        std: Their first deviation: one number, or shaped like `mean`.
        generations: How many times to ask and tell.
        strategy: By default `default_strategy` for the number of parameters.
        episodes: How many to average for each candidate. A generation's candidates share their keys.
        progress: Whether to draw a bar on standard error. This needs a host callback.

    >>> result = run(jax.random.key(0), lambda key, x: -jnp.sum((x - 2) ** 2), [0, 0, 0], 1, generations=20)
    >>> result.mean.round(4).tolist()
    [2.0, 2.0, 2.0]
    """
    _check_count(generations, "generations", least=0)
    _check_count(episodes, "episodes")
    if strategy is None:
        strategy = default_strategy(count_parameters(read_mean(mean)))
    if not isinstance(strategy, Reps):
        raise TypeError(
            f"strategy must be an instance of Reps or More, not {strategy!r}. ContextualReps needs contexts, "
            "so it runs through ask and tell."
        )
    if not isinstance(reward_fn, Partial):
        reward_fn = Partial(reward_fn if isinstance(reward_fn, Hashable) else reward_fn.__call__)
    return _run(*owned((key, reward_fn, strategy)), strategy.init(mean, std), generations, episodes, progress)


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _run(
    key: Array,
    reward_fn: RewardFn,
    strategy: Reps,
    state: State,
    generations: int,
    episodes: int,
    progress: bool,
) -> Result:
    ranks = strategy._rank_weights(state)

    def generation(state: State, drawn: tuple[Array, Array]) -> tuple[State, Info]:
        index, keys = drawn
        state = drop_overflow(state)
        samples = strategy.ask(keys[0], state)
        rewards, failures = run_episodes(reward_fn, keys[1:], samples, state.factor.dtype)
        options, weights = drop_overflow((strategy, ranks))
        state, info = options._tell_with(weights, state, samples, rewards, as_drawn=True)
        if progress:
            show_progress(index + 1, generations)
        info = replace(info, failures=failures, episodes=count_episodes(info.episodes, episodes))
        return drop_overflow((state, info))

    # Keys depend on the generation alone, so a longer run begins as a shorter one does.
    indices = jnp.arange(generations)
    keys = jax.vmap(lambda index: jax.random.split(jax.random.fold_in(key, index), 1 + episodes))(indices)
    state, history = jax.lax.scan(generation, state, (indices, keys))
    return Result(state=state, history=history)


def _check_count(count: object, argument: str, least: int = 1) -> None:
    if not isinstance(count, numbers.Integral) or int(count) < least:
        raise ValueError(f"{argument} must be a Python integer of at least {least}, not {count!r}.")
