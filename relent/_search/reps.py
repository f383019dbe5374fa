"""Relative entropy policy search that keeps exploring."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import matmul, pytree
from relent._data import owned
from relent._gaussian import factors
from relent._search import adaptation as _adaptation
from relent._search import parameters as _parameters
from relent._search import repair as _repair
from relent._search import strategy as _strategy
from relent._search import told as _told
from relent._search import weights as _weights
from relent._search.adaptation import Move
from relent._search.repair import Repair
from relent._search.sampling import mirrored_noise
from relent._search.shaping import unit_scores
from relent._search.state import Info, State
from relent._search.weights import Ladder, Weights


@pytree
class Reps(_strategy.Strategy):
    """Move a Gaussian to the mean of its candidates as weighted by `relent.maximize`.

    The covariance widens toward good candidates and narrows away from bad ones, about the old mean.
    Evolution paths stretch it and set its scale, as in CMA-ES, so it shrinks only once steps stop
    agreeing. A strategy is a pytree: `radius` may be traced, and changed between generations.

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
        return self.population or _adaptation.base_population(dimension)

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
        return self._tell_with(self._ladder(state), state, samples, rewards, as_drawn=False)

    def _ladder(self, state: State) -> Ladder | None:
        if self.shaping != "rank":
            return None
        population = self.population_size(len(state.factor))
        return _weights.make_ladder(population, state.factor.dtype, self._radius(population), self.divergence)

    def _tell_with(
        self, ladder: Ladder | None, state: State, samples: Any, rewards: Any, as_drawn: bool
    ) -> tuple[State, Info]:
        population = self.population_size(len(state.factor))
        return _tell(as_drawn, self, ladder, state, *_told.read(state, samples, rewards, population))

    def _update(
        self, state: Any, told: _told.Told, repair: Repair, weights: Weights, move: Move
    ) -> tuple[State, Info]:
        state = _strategy.advance(state, _strategy.settle(state, move, weights, told), told, repair)
        return state, _strategy.report(state, told, weights)


@jax.jit
def _ask(strategy: Reps, key: Array, state: State) -> Any:
    mean = _parameters.flatten(state.mean)
    noise = mirrored_noise(key, strategy.population_size(len(mean)), state.factor)
    return _parameters.unflatten(mean[None] + factors.apply(state.factor, noise), state.mean)


@functools.partial(jax.jit, static_argnums=0)
def _tell(
    as_drawn: bool, strategy: Reps, ladder: Ladder | None, state: State, *given: Any
) -> tuple[State, Info]:
    told = _told.clean(state, *given)
    if ladder is None:
        radius = strategy._radius(len(told.rows))
        weights = _weights.by_score(unit_scores(told.rewards.centred, radius), radius, strategy.divergence)
    else:
        weights = _weights.by_rank(ladder, told.rewards.order, strategy.divergence)
    mean = _parameters.flatten(state.mean)[None]

    def with_step(repair: Repair) -> tuple[Repair, Array]:
        return repair, _repair.confine(state, repair, mean, matmul(repair.shares, repair.targets)[None])[0]

    if as_drawn:
        repair, step = with_step(_repair.as_drawn(state, told, mean, weights))
    else:
        repair, step = _repair.detect(state, told, mean, weights, with_step)
    move = _adaptation.follow_weights(state, repair.drawn, weights, step, repair.narrowing)
    return strategy._update(state, told, repair, weights, move)
