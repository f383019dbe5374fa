"""A whole search as one compiled loop."""

import functools
import numbers
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.tree_util import Partial

from relent._base import Portable, is_tracer, record
from relent._data import count_parameters, owned
from relent._failure import Status, is_ok
from relent._search.derivatives import drop_overflow
from relent._search.episodes import RewardFn, run_episodes
from relent._search.more import More
from relent._search.parameters import read_mean
from relent._search.progress import show_progress
from relent._search.reps import Reps
from relent._search.restarts import Restarts, RestartsState
from relent._search.smoothing import Gradient, is_smoothed
from relent._search.state import Info, State
from relent._search.step import count_episodes

# Beyond these a generation's own cost passes a few milliseconds; see docs/benchmarks-search.md.
_MOST_FOR_A_MODEL = 100
_MOST_FOR_FULL_COVARIANCE = 500


@record
class Result(Portable):
    """The end of a search.

    Attributes:
        state: The strategy's last state, from which `run`, or `ask` and `tell`, can go on.
        history: An `Info` whose attributes have a leading axis of generations.
        aux: With `has_aux`, what every episode gave beside its reward, with the leading axes
            `(generations, population, episodes)`. Otherwise None.
    """

    state: State | RestartsState
    history: Info
    aux: Any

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
    mean: Any = None,
    std: Any = None,
    generations: int = 200,
    strategy: Reps | Restarts | None = None,
    episodes: int = 1,
    progress: bool = False,
    *,
    bounds: Any = None,
    covariance: Any = None,
    state: State | RestartsState | None = None,
    has_aux: bool = False,
    gradient: Gradient = "exact",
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
        bounds: `(lower, upper)`, each like `std`, or None. Every candidate and every mean lies within them.
        covariance: Instead of `std`, a `(d, d)` matrix over the flattened parameters.
        state: An earlier `result.state` to go on from, in place of `mean` and `std`. With the same `key`,
            `strategy` and `episodes`, 20 generations and then 10 are the same search as 30.
        has_aux: Whether `reward_fn` returns `(reward, aux)`, for any pytree `aux` to keep in the result.
        gradient: What JAX's derivatives of the result mean; its values are the same. `"exact"` is the
            derivative of this program, simulator included. `"smoothed"` estimates that of the expected
            result from the rewards alone. `reward_fn` is then never differentiated in the candidates, only
            in what it captures, so `aux` has no derivative through them. The bounds count as constants.

    >>> result = run(jax.random.key(0), lambda key, x: -jnp.sum((x - 2) ** 2), [0, 0, 0], 1, generations=20)
    >>> result.mean.round(4).tolist()
    [2.0, 2.0, 2.0]
    """
    _check_count(generations, "generations", least=0)
    _check_count(episodes, "episodes")
    smoothed = is_smoothed(gradient)
    if smoothed:
        # The estimate takes the clipped reward for a fixed landscape, which a moving bound would change.
        bounds = jax.tree.map(lambda x: stop_gradient(x) if is_tracer(x) else x, bounds)
    strategy, state = _begin(strategy, mean, std, bounds, covariance, state)
    if not isinstance(reward_fn, Partial):
        reward_fn = Partial(reward_fn if isinstance(reward_fn, Hashable) else reward_fn.__call__)
    return _run(*owned((key, reward_fn, strategy, state)), generations, episodes, progress, has_aux, smoothed)


def _begin(
    strategy: Reps | Restarts | None, mean: Any, std: Any, bounds: Any, covariance: Any, state: Any
) -> tuple[Reps | Restarts, State | RestartsState]:
    """The strategy and its first state, from the arguments of `run`."""
    if state is None and (mean is None or (std is None and covariance is None)):
        raise TypeError("run needs both mean and std to start from, or the state of an earlier search.")
    if state is not None and any(x is not None for x in (mean, std, bounds, covariance)):
        raise TypeError(
            "Give mean and std to start a search, or state to go on with one, not both. A state holds "
            "its own bounds."
        )
    if state is not None and not isinstance(state, State | RestartsState):
        raise TypeError(f"state must be a search's state, such as result.state, not {type(state).__name__}.")
    if strategy is None:
        strategy = default_strategy(count_parameters(read_mean(mean) if state is None else state.mean))
    if not isinstance(strategy, Reps | Restarts):
        raise TypeError(
            f"strategy must be an instance of Reps, More or Restarts, not {strategy!r}. ContextualReps needs "
            "contexts, so it runs through ask and tell."
        )
    if state is None:
        return strategy, strategy.init(mean, std, bounds, covariance=covariance)
    strategy._check(state)
    return strategy, state


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7, 8))
def _run(
    key: Array,
    reward_fn: RewardFn,
    strategy: Reps | Restarts,
    state: Any,
    generations: int,
    episodes: int,
    progress: bool,
    has_aux: bool,
    smoothed: bool,
) -> Result:
    ranks = strategy._rank_weights(state)

    def generation(state: Any, drawn: tuple[Array, Array]) -> tuple[Any, Any]:
        index, keys = drawn
        state = drop_overflow(state)
        samples = strategy.ask(keys[0], state)
        played = stop_gradient(samples) if smoothed else samples
        rewards, failures, aux = run_episodes(reward_fn, keys[1:], played, state.factor.dtype, has_aux)
        options, weights = drop_overflow((strategy, ranks))
        state, info = options._tell_with(weights, state, samples, rewards, as_drawn=True, smoothed=smoothed)
        if progress:
            show_progress(index + 1, generations)
        info = replace(info, failures=failures, episodes=count_episodes(info.episodes, episodes))
        return drop_overflow((state, (info, aux)))

    # Keys depend on the generation alone, so a longer run begins as a shorter one does, and can be resumed.
    indices = jnp.arange(generations, dtype=jnp.int32)
    keys = jax.vmap(lambda index: jax.random.split(jax.random.fold_in(key, index), 1 + episodes))(
        state.generation + indices
    )
    state, (history, aux) = jax.lax.scan(generation, state, (indices, keys))
    return Result(state=state, history=history, aux=aux)


def _check_count(count: object, argument: str, least: int = 1) -> None:
    if not isinstance(count, numbers.Integral) or int(count) < least:
        raise ValueError(f"{argument} must be a Python integer of at least {least}, not {count!r}.")
