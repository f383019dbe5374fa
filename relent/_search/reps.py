"""Relative entropy policy search that keeps exploring."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import matmul, pytree
from relent._data import flatten, owned, unflatten
from relent._gaussian import matvec
from relent._search.adaptation import Move, adapt, base_population, normalized_step
from relent._search.generation import Generation, clean_generation, read_generation
from relent._search.repair import Repair, detect_repair, no_repair
from relent._search.sampling import mirrored_noise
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
        population: Candidates per generation. By default about `4 + 3·log(d)`, and even. Noisy or
            rugged rewards want more.
        radius: The weights' divergence from uniform. By default `log(population)² / 8`, within
            0.5 and 1.6.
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
        return self.population or base_population(dimension)

    def init(self, mean: Any, std: Any) -> State:
        """Start at `mean`, an array or any pytree of parameters, whose dtype the search keeps.

        `std` is one number, or has the structure of `mean`. About a quarter of the range in which the
        answer may lie is right.
        """
        return jax.tree.map(jnp.copy, self._start(mean, std))

    def ask(self, key: Array, state: State) -> Any:
        """Draw candidates, in mirrored pairs: `state.mean` with a leading axis of the population."""
        return _ask(self, *owned((key, state)))

    def tell(self, state: State, samples: Any, rewards: Any) -> tuple[State, Info]:
        """Learn from the candidates and their `(population,)` rewards, where higher is better.

        A reward of NaN or `−inf` counts as the worst. If all are equal or all failed, the mean stays and
        the search widens, up to the highest entropy it has had. The candidates must be in the order of
        `ask`, and may have been clipped or projected onto a convex set.
        """
        state = owned(state)
        return self._tell_with(self._rank_weights(state), state, samples, rewards, as_drawn=False)

    def _rank_weights(self, state: State) -> RankWeights | None:
        if self.shaping != "rank":
            return None
        population = self.population_size(len(state.factor))
        return rank_weights(population, state.factor.dtype, self._radius(population), self.divergence)

    def _tell_with(
        self,
        ranks: RankWeights | None,
        state: State,
        samples: Any,
        rewards: Any,
        as_drawn: bool,
        smoothed: bool = False,
    ) -> tuple[State, Info]:
        population = self.population_size(len(state.factor))
        return _tell(
            as_drawn, smoothed, self, ranks, state, *read_generation(state, samples, rewards, population)
        )

    def _update(
        self, state: State, generation: Generation, repair: Repair, weights: Weights, move: Move
    ) -> tuple[State, Info]:
        state = advance(state, informed_move(state, move, weights, generation), generation, repair)
        return state, describe(state, generation, weights)


@jax.jit
def _ask(strategy: Reps, key: Array, state: State) -> Any:
    mean = flatten(state.mean)
    noise = mirrored_noise(key, strategy.population_size(len(mean)), state.factor)
    return unflatten(mean[None] + matvec(state.factor, noise), state.mean)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _tell(
    as_drawn: bool,
    smoothed: bool,
    strategy: Reps,
    ranks: RankWeights | None,
    state: State,
    parts: list[Array],
    rewards: Array,
) -> tuple[State, Info]:
    generation = clean_generation(state, parts, rewards)
    if ranks is None:
        radius = strategy._radius(len(generation.rows))
        weights = weights_by_score(unit_scores(generation.centred, radius), radius, strategy.divergence)
    else:
        weights = weights_by_rank(ranks, generation.order, strategy.divergence)
    if smoothed:
        generation, weights = smooth_generation(state, generation, weights, ranked=ranks is not None)
    mean = flatten(state.mean)[None]

    def recombine(repair: Repair) -> tuple[Repair, Array]:
        return repair, repair.confine(state, mean, matmul(repair.shares, repair.targets)[None])[0]

    if as_drawn:
        repair, step = recombine(no_repair(state, generation, mean, weights))
    else:
        repair, step = detect_repair(state, generation, mean, weights, recombine)
    direction = normalized_step(step, repair.drawn, weights)
    move = adapt(state, repair.drawn, weights, step=step, direction=direction, narrowing=repair.narrowing)
    return strategy._update(state, generation, repair, weights, move)
