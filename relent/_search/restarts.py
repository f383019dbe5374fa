"""Starting a search again once it has nothing more to find.

As in BIPOP-CMA-ES (Hansen, 2009), two kinds of start share the episodes. Departures: shapes must not
change under `jit`, so a larger population is several generations that are pooled; and those starts begin at
the best answer so far.
"""

from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import Portable, pytree, record, select
from relent._data import flatten, owned, unflatten
from relent._gaussian import Gaussian, matvec
from relent._search.repair import bounds_of
from relent._search.reps import Reps
from relent._search.state import Info, Noise, State
from relent._search.step import count_episodes
from relent._search.weights import RankWeights

# A start's level is the median of so many generations' median rewards. One lucky generation does not move it.
_WINDOW = 5
# The rest is tuned. A start has stalled if for so many generations, and so many episodes for each parameter,
# its level has set no record and its deviations have not halved.
_PATIENCE, _PATIENCE_PER_PARAMETER, _HALVED = 30, 10, 0.7
# It is beaten if log σ has fallen by the first number, and it trails an earlier start by the second times
# the spread of its own rewards.
_NARROWED, _BEATEN = 3, 30
# A pooled start begins from this share of the first spread.
_POOLED_SPREAD = 0.5
# A model that predicts well has found a single peak, so the pooling then falls by up to this share a
# generation.
_POOLING_DECAY = 0.3


@record
class Progress(Portable):
    """How the current start is doing.

    Attributes:
        medians: Its last generations' median rewards, newest first.
        record: Its highest level.
        entropy: Its entropy when its deviations last halved.
        idle: The generations since either changed.
    """

    medians: Array
    record: Array
    entropy: Array
    idle: Array

    @property
    def level(self) -> Array:
        """The reward that is typical of it now."""
        return jnp.sort(self.medians)[_WINDOW // 2]


@record
class RestartsState(Portable):
    """The state of `Restarts`. Its `std`, `factor` and `policy` are those of the current start.

    Attributes:
        mean: The best answer over all starts: the mean of the one whose candidates typically did best.
        best: The candidate with the highest reward of all.
        best_reward: Its reward.
        generation: The number of generations told, over all starts.
        restarts: The number of starts that have ended.
        current: The strategy's own state.
        first: That state before the first generation.
        progress: How the current start is doing.
        answer: The best mean of the starts that have ended.
        answer_level: The typical reward of that start, or the lowest float.
        pooling: That with which the last pooled start began.
        is_pooled: Whether the current start is of that kind. The first one counts as such.
        lead: How many more generations those have had than their share.
    """

    mean: Any
    best: Any
    best_reward: Array
    generation: Array
    restarts: Array
    current: State
    first: State
    progress: Progress
    answer: Any
    answer_level: Array
    pooling: Array
    is_pooled: Array
    lead: Array

    @property
    def factor(self) -> Array:
        return self.current.factor

    @property
    def policy(self) -> Gaussian:
        return self.current.policy

    @property
    def std(self) -> Any:
        return self.current.std


@pytree
class Restarts:
    """Run `strategy` again and again, for rewards with many local maxima. It has the same methods.

    A start ends when it has converged, has stalled, or has narrowed onto a peak that an earlier start beat.
    Some starts are at random points, drawn from the first distribution. The others are at the best answer,
    and each acts as two to four times the population of the last. `ask` always gives the same number of
    candidates, so it all works under `jit` and `vmap`.

    Attributes:
        strategy: A `Reps` or a `More`.

    >>> from relent.search import More, run
    >>> def rastrigin(key, x):
    ...     return jnp.sum(10 * jnp.cos(2 * jnp.pi * x) - x**2)
    >>> result = run(jax.random.key(0), rastrigin, [3, -3], 2, generations=1500, strategy=Restarts(More()))
    >>> bool(jnp.abs(result.mean).max() < 0.01)
    True
    """

    strategy: Reps

    def __post_init__(self) -> None:
        if not isinstance(self.strategy, Reps):
            raise TypeError(f"Restarts takes an instance of Reps or More, not {self.strategy!r}.")

    def population_size(self, dimension: int) -> int:
        """The number of candidates that `ask` gives for so many parameters."""
        return self.strategy.population_size(dimension)

    def init(
        self, mean: Any, std: Any = None, bounds: Any = None, *, covariance: Any = None
    ) -> RestartsState:
        """The state before the first generation, as in `Reps.init`."""
        first = self.strategy.init(mean, std, bounds, covariance=covariance)
        state = RestartsState(
            mean=first.mean,
            best=first.mean,
            best_reward=first.best_reward,
            generation=first.generation,
            restarts=first.generation,
            current=first,
            first=first,
            progress=_no_progress(first),
            answer=first.mean,
            answer_level=jnp.nan_to_num(first.best_reward),
            pooling=first.pooling,
            is_pooled=jnp.array(True),
            lead=first.generation,
        )
        return jax.tree.map(jnp.copy, state)

    def ask(self, key: Array, state: RestartsState) -> Any:
        """The current start's candidates."""
        self._check(state)
        return self.strategy.ask(key, state.current)

    def tell(
        self, state: RestartsState, samples: Any, rewards: Any, valid: Any = None
    ) -> tuple[RestartsState, Info]:
        """Learn as in `Reps.tell`, and start again if it is time. `info.converged` is never true."""
        self._check(state)
        state = owned(state)
        return _follow(state, *self.strategy.tell(state.current, samples, rewards, valid))

    def _check(self, state: Any) -> None:
        if not isinstance(state, RestartsState):
            raise ValueError(
                f"state is a {type(state).__name__}, but Restarts takes the state that its own init gives."
            )
        self.strategy._check(state.current)

    def _rank_weights(self, state: RestartsState) -> RankWeights | None:
        return self.strategy._rank_weights(state.current)

    def _tell_with(
        self,
        ranks: RankWeights | None,
        state: RestartsState,
        samples: Any,
        rewards: Any,
        as_drawn: bool,
        smoothed: bool,
    ) -> tuple[RestartsState, Info]:
        return _follow(
            state, *self.strategy._tell_with(ranks, state.current, samples, rewards, as_drawn, smoothed)
        )


def _growth(start: State) -> int:
    """Each pooled start pools this many times more than the last, and random starts get one share in so many.

    In more dimensions starts take longer, so there are fewer of them, and one at random is less likely to
    help.
    """
    return min(max(len(start.factor) // 5, 2), 4)


def _no_progress(start: State) -> Progress:
    never = jnp.nan_to_num(start.best_reward)
    return Progress(
        medians=jnp.full(_WINDOW, never), record=never, entropy=start.peak_entropy, idle=start.generation
    )


@jax.jit
def _follow(state: RestartsState, current: State, info: Info) -> tuple[RestartsState, Info]:
    """The state once the current start has been told a generation, and the record of it."""
    progress, has_ended = _judge(state, *stop_gradient((current, info)))
    improved = current.best_reward > state.best_reward
    state = replace(
        state,
        mean=select(progress.level >= state.answer_level, current.mean, state.answer),
        best=select(improved, current.best, state.best),
        best_reward=jnp.where(improved, current.best_reward, state.best_reward),
        generation=state.generation + 1,
        current=replace(current, pooling=1 + (current.pooling - 1) * (1 - _POOLING_DECAY * info.trust)),
        progress=progress,
        lead=jnp.where(state.is_pooled, state.lead + 1, state.lead - (_growth(current) - 1)),
    )
    state = jax.lax.cond(has_ended, _restart, lambda state: state, state)
    episodes = count_episodes(state.generation, len(info.rewards))
    return state, replace(info, mean=state.mean, std=state.std, episodes=episodes, converged=jnp.array(False))


def _judge(state: RestartsState, current: State, info: Info) -> tuple[Progress, Array]:
    """The start's progress after this generation, and whether it should end."""
    last, n, d = state.progress, len(info.rewards), len(current.factor)
    counted = jnp.sum(info.rewards > -jnp.inf, dtype=jnp.int32) + info.failures
    median = jnp.nan_to_num(jnp.sort(info.rewards)[n - 1 - counted // 2])
    progress = replace(last, medians=jnp.append(median, last.medians[:-1]))
    halved = info.entropy < last.entropy - d * _HALVED
    # Under noise, averaging goes on gaining long after the rewards can show it.
    is_active = (progress.level > last.record) | halved | (info.averaging > 1)
    progress = replace(
        progress,
        record=jnp.maximum(progress.level, last.record),
        entropy=jnp.where(halved, info.entropy, last.entropy),
        idle=jnp.where(is_active, 0, last.idle + 1),
    )
    patience = (_PATIENCE + _PATIENCE_PER_PARAMETER * d / n) * current.pooling
    is_beaten = (current.peak_entropy - info.entropy > d * _NARROWED) & (
        _BEATEN * (info.best_reward - median) < state.answer_level - info.best_reward
    )
    has_ended = info.converged | is_beaten | (progress.idle.astype(patience.dtype) > patience)
    # A probe's rewards say nothing of the spread.
    is_regular = (cast(Noise, current.noise).countdown >= 0) & (counted > 1)
    return select(is_regular, progress, last), is_regular & has_ended


def _restart(state: RestartsState) -> RestartsState:
    """Keep the answer, and begin the kind of start that is behind its share."""
    first, is_pooled = state.first, (state.lead <= 0) | (state.restarts == 0)
    # `tell` has no key, but where a start has ended depends on all the keys of `ask`.
    bits = jax.lax.bitcast_convert_type(stop_gradient(state.current.factor), jnp.uint32)
    key = jax.random.fold_in(jax.random.key(state.generation), jnp.sum(bits, dtype=jnp.uint32))
    drawn = matvec(first.factor, jax.random.normal(key, (len(first.factor),), first.factor.dtype))
    drawn = unflatten(jnp.clip(flatten(first.mean) + drawn, *bounds_of(first)), first.mean)
    pooling = jnp.where(is_pooled, _growth(first) * state.pooling, state.pooling)
    start = replace(
        first,
        mean=select(is_pooled, state.mean, drawn),
        factor=jnp.where(is_pooled, _POOLED_SPREAD * first.factor, first.factor),
        pooling=jnp.where(is_pooled, pooling, 1),
        # What the probes have shown holds for every start.
        noise=replace(cast(Noise, first.noise), interval=cast(Noise, state.current.noise).interval),
    )
    return replace(
        state,
        restarts=state.restarts + 1,
        current=start,
        progress=_no_progress(start),
        answer=state.mean,
        answer_level=jnp.maximum(state.progress.level, state.answer_level),
        pooling=pooling,
        is_pooled=is_pooled,
    )
