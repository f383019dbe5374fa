"""Relative entropy policy search that keeps exploring."""

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import matmul, pytree
from relent._data import count_parameters, flatten, owned
from relent._search.adaptation import Move, adapt, normalized_step
from relent._search.generation import Generation, clean_generation, read_generation
from relent._search.parameters import read_mean
from relent._search.repair import Repair, detect_repair, no_repair
from relent._search.sampling import candidates
from relent._search.shaping import unit_scores
from relent._search.smoothing import smooth_generation
from relent._search.state import Info, State
from relent._search.step import advance, describe, informed_move
from relent._search.strategy import Strategy
from relent._search.weights import RankWeights, Weights, rank_weights, weights_by_rank, weights_by_score


@pytree
class Reps(Strategy):
    """Move a Gaussian to the mean of its candidates as weighted by `relent.maximize`.

    The weights are those of episodic REPS (Peters, Mülling and Altun, 2010). The rest follows CMA-ES
    (Hansen, 2016): the covariance widens toward good candidates and narrows away from bad ones, about the
    old mean, and evolution paths stretch it and set its scale, so it shrinks only once steps stop agreeing.
    A strategy is a pytree: `radius` may be traced, and changed between generations.

    Attributes:
        population: Candidates per generation. By default about `4 + 3·log(d)`, and even. Rugged
            rewards want more.
        radius: The weights' divergence from uniform. By default `log(n)² / 8` within 0.5 and 1.6,
            where `n` is the population, or the default one if that is smaller.
        divergence: Any that `relent.maximize` takes.
        covariance: `"full"`, or `"diagonal"`, whose time and memory are linear in `d`.
        shaping: `"rank"` reweights the normal quantiles of the rewards' ranks: any increasing function
            of the rewards gives the same search, whose derivative in them is zero. `"linear"`
            reweights the rewards themselves, and is differentiable in them.

    >>> strategy = Reps()
    >>> state = strategy.init([3.0, -2.0], std=1.0)
    >>> for key in jax.random.split(jax.random.key(0), 80):
    ...     samples = strategy.ask(key, state)
    ...     state, info = strategy.tell(state, samples, -((samples - 1) ** 2).sum(axis=1))
    >>> state.mean.round(3).tolist()
    [1.0, 1.0]
    """

    def population_size(self, dimension: int) -> int:
        """The number of candidates that `ask` gives for so many parameters."""
        return self.population or self._default_population(dimension)

    def init(self, mean: Any, std: Any = None, bounds: Any = None, *, covariance: Any = None) -> State:
        """The state before the first generation.

        Args:
            mean: An array or any pytree of parameters, whose dtype the search keeps.
            std: One number, or with the structure of `mean`. About a quarter of the range in which the
                answer may lie is right.
            bounds: `(lower, upper)`, each like `std`, or None. Every candidate and every mean lies within
                them, and a `mean` outside is moved to the nearest point inside.
            covariance: Instead of `std`, a `(d, d)` matrix over the flattened parameters.
        """
        mean = read_mean(mean)
        state = self._start(mean, std, bounds, covariance, self.population_size(count_parameters(mean)))
        return jax.tree.map(jnp.copy, state)

    def ask(self, key: Array, state: State) -> Any:
        """Draw candidates, in mirrored pairs: `state.mean` with a leading axis of the population.

        When a search has stalled, one generation lies almost at the mean, to measure the noise.
        """
        self._check(state)
        return _ask(*owned((key, state)))

    def tell(self, state: State, samples: Any, rewards: Any, valid: Any = None) -> tuple[State, Info]:
        """Learn from the candidates and their `(population,)` rewards, where higher is better.

        A reward of NaN or `−inf` counts as the worst. If all are equal or all failed, the mean stays and
        the search widens, up to the highest entropy it has had. The candidates must be in the order of
        `ask`, and may have been clipped or projected onto a convex set. Those that the mask `valid` marks
        false, such as late episodes, are left out whatever they hold.
        """
        self._check(state)
        state = owned(state)
        return self._tell_with(
            self._rank_weights(state), state, samples, rewards, as_drawn=False, valid=valid
        )

    def _check(self, state: Any, kind: type[State] = State) -> None:
        """Refuse the state of another strategy or population."""
        self._check_state(state, kind)
        if state.population != (population := self.population_size(len(state.factor))):
            raise ValueError(
                f"state was started with a population of {state.population}, but this strategy's is "
                f"{population}. To change it, start again with "
                "init(state.mean, covariance=state.policy.covariance)."
            )

    def _rank_weights(self, state: State) -> RankWeights | None:
        if self.shaping != "rank":
            return None
        population, d = self.population_size(len(state.factor)), len(state.factor)
        return rank_weights(population, state.factor.dtype, self._radius(population, d), self.divergence)

    def _tell_with(
        self,
        ranks: RankWeights | None,
        state: State,
        samples: Any,
        rewards: Any,
        as_drawn: bool,
        smoothed: bool = False,
        valid: Any = None,
    ) -> tuple[State, Info]:
        told = read_generation(state, samples, rewards, valid, self.population_size(len(state.factor)))
        return _tell(as_drawn and state.bounds is None, smoothed, self, ranks, state, *told)

    def _update(
        self, state: State, generation: Generation, repair: Repair, weights: Weights, move: Move
    ) -> tuple[State, Info]:
        state = advance(state, informed_move(state, move, weights, generation), generation, repair)
        return state, describe(state, generation, weights)


@jax.jit
def _ask(key: Array, state: State) -> Any:
    return candidates(key, state, flatten(state.mean)[None], cast(int, state.population))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _tell(
    as_drawn: bool,
    smoothed: bool,
    strategy: Reps,
    ranks: RankWeights | None,
    state: State,
    parts: list[Array],
    rewards: Array,
    valid: Array | None,
) -> tuple[State, Info]:
    generation = clean_generation(state, parts, rewards, valid)
    valid = generation.valid
    if ranks is None:
        radius = strategy._radius(*generation.rows.shape)
        weights = weights_by_score(
            unit_scores(generation.centred, radius), radius, strategy.divergence, valid
        )
    else:
        weights = weights_by_rank(ranks, generation.order, strategy.divergence, valid)
    mean = flatten(state.mean)[None]
    if smoothed:
        # Clipping is part of the reward, as a function of the candidates that were drawn.
        read = no_repair if as_drawn else functools.partial(detect_repair, use=lambda repair: repair)
        drawn = read(*stop_gradient((state, generation, mean, weights))).drawn
        generation, weights = smooth_generation(state, drawn, generation, weights, ranked=ranks is not None)

    def recombine(repair: Repair) -> tuple[Repair, Array]:
        return repair, repair.confine(state, mean, matmul(repair.shares, repair.targets)[None])[0]

    if as_drawn:
        repair, step = recombine(no_repair(state, generation, mean, weights))
    else:
        repair, step = detect_repair(state, generation, mean, weights, recombine)
    direction = normalized_step(step, repair.drawn, weights, valid)
    move = adapt(state, repair.drawn, weights, step=step, direction=direction, narrowing=repair.narrowing)
    return strategy._update(state, generation, repair, weights, move)
