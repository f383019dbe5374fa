"""Model-based relative entropy search."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import epsilon, finite_or_zero, gram, pytree
from relent._data import as_float
from relent._gaussian import Gaussian, Quadratic, factors, maximize_roughly, substitute
from relent._search import adaptation as _adaptation
from relent._search import model as _model
from relent._search import parameters as _parameters
from relent._search import strategy as _strategy
from relent._search.adaptation import Move
from relent._search.repair import Repair
from relent._search.reps import Reps
from relent._search.state import Info, State
from relent._search.told import Told
from relent._search.weights import Weights

# The fit factors a matrix of side 8d: here 0.5 GiB in float64, and seconds a generation.
LARGEST_MODEL = 1024
# Trust rises smoothly from 0 to 1 between these accuracies: 26% and 88% of the variance predicted.
_DISTRUSTED, _TRUSTED = 0.3, 2.1
# The scale is steered so that the model's step is this many deviations in each coordinate.
_STRIDE = 1.4
# The model's peak may lie beyond a constraint, so it is ignored for this many generations after one is met.
_WAIT = 10


@pytree
class MoreState(State):
    """A `State` with a model.

    Attributes:
        memory: The recent episodes.
        model: The last fit, in coordinates where the search distribution is `N(0, I)`.
        accuracy: A moving average of `−log` of the share of variance that it failed to predict. After
            a repair it is negative, and counts the generations until the model is used again.
    """

    memory: _model.Memory
    model: Quadratic
    accuracy: Array


@pytree
class More(Reps):
    """Fit a quadratic to recent episodes, and tilt the Gaussian exactly with `gaussian.maximize`.

    Each model is tested on the next generation, which it has not seen. The better it predicts, the
    more of the step it decides and the larger its radius; one that predicts nothing leaves `Reps`.
    A generation costs `O(d³)`. The options are those of `Reps`, with a full covariance.

    Attributes:
        population: By default that of `Reps` up to 20 parameters, rising to 64 at 41. Policies that
            large tend to have rugged returns, and the fit is then paid for less often.
        radius: As in `Reps`. The model's radius is this times `1.3·d`, and more if it is accurate.
        max_entropy_loss: The most entropy that one generation may lose, in nats per parameter.
    """

    max_entropy_loss: Any = dataclasses.field(default=1.5, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.covariance != "full":
            raise ValueError(
                "More needs covariance='full'. For a diagonal one use Reps(covariance='diagonal')."
            )
        vars(self)["max_entropy_loss"] = _strategy.read_bound(self.max_entropy_loss, "max_entropy_loss")

    def population_size(self, dimension: int) -> int:
        """The number of candidates that `ask` gives for so many parameters."""
        grown = min(64, 2 * round(1.3 * (dimension - 16)))
        return self.population or max(_adaptation.base_population(dimension), grown)

    def init(self, mean: Any, std: Any) -> MoreState:
        """Start at `mean` with deviation `std`, as `Reps.init` does."""
        dimension = len(_parameters.read_start(mean, std)[1])
        if dimension > LARGEST_MODEL:
            raise ValueError(
                f"More's quadratic model takes at most {LARGEST_MODEL:,} parameters, not {dimension:,}. "
                "Use Reps(covariance='diagonal')."
            )
        state = self._start(mean, std)
        memory = _model.empty_memory(_parameters.flatten(state.mean), self.population_size(dimension))
        model = Quadratic(jnp.zeros_like(state.factor))
        accuracy = jnp.zeros_like(state.best_reward)
        return jax.tree.map(jnp.copy, MoreState(**vars(state), memory=memory, model=model, accuracy=accuracy))

    def _update(
        self, state: MoreState, told: Told, repair: Repair, weights: Weights, move: Move
    ) -> tuple[MoreState, Info]:
        rows, rewards, mean = told.rows, told.rewards.centred, _parameters.flatten(state.mean)[None]
        # The model is judged mostly on the good candidates: steep walls are easy to predict.
        judged = 0.7 * weights.toward + 0.3 / len(rows)
        error = _model.unexplained(state.model, _adaptation.whitened(state, rows - mean), rewards, judged)
        accuracy = 0.6 * state.accuracy - 0.4 * jnp.log(error + 100 * epsilon(error))
        waiting = jnp.where(repair.found, -_WAIT, state.accuracy + 1)
        accuracy = jnp.where(waiting <= 0, 0, accuracy)
        memory = _model.remember(state.memory, rows, rewards)
        remembered = factors.whiten(state.factor, memory.rows.reshape(-1, mean.size) - mean)
        model = jax.tree.map(finite_or_zero, _model.fit(remembered, memory, state.model, accuracy))

        move, trust = _follow_model(move, model, accuracy, as_float(self._radius(len(rows)), rows.dtype))
        least = -as_float(self.max_entropy_loss, rows.dtype) - factors.log_determinant(move.shape) / mean.size
        move = move._replace(log_scale=jnp.maximum(move.log_scale, least))
        move = _strategy.settle(state, move, weights, told)
        model = substitute(model, move.step, move.shape * jnp.exp(move.log_scale))
        accuracy = jnp.where(waiting <= 0, waiting, accuracy)
        state = _strategy.advance(state, move, told, repair, memory=memory, model=model, accuracy=accuracy)
        return state, _strategy.report(state, told, weights, trust)


def _follow_model(move: Move, model: Quadratic, accuracy: Array, radius: Array) -> tuple[Move, Array]:
    """`move`, drawn toward the model's tilt as far as the model is trusted; and that trust."""
    dimension, confidence = len(move.step), jnp.exp(0.3 * accuracy)
    standard = Gaussian(jnp.zeros_like(move.step), jnp.ones_like(move.step))
    # At the peak the divergence grows only as log λ, so a larger radius would overflow the multiplier.
    radius = dimension * jnp.minimum(1.3 * radius * confidence, 15)
    tilted = maximize_roughly(standard, model, radius)
    merit = jnp.clip((accuracy - _DISTRUSTED) / (_TRUSTED - _DISTRUSTED), 0, 1)
    trust = jnp.where(tilted.multiplier > 0, merit**2 * (3 - 2 * merit), 0)
    step = tilted.policy.mean

    # The shape goes part of the way to the tilt's, at constant volume, so no direction is lost at once.
    identity = factors.identity(model.matrix)
    precision = identity - tilted.multiplier * (model.matrix + model.matrix.T)
    share = 4 / dimension * trust * confidence
    precision = identity + share * precision / jnp.mean(jnp.diagonal(precision))
    shape = factors.cholesky(gram(factors.inverse(factors.cholesky(precision))))
    shape /= jnp.exp(factors.log_determinant(shape) / dimension)

    # The volume follows the distance left to the model's peak.
    log_scale = jnp.log(jnp.mean(step**2) / _STRIDE**2 + epsilon(step) ** 2) / 4
    log_scale = jnp.clip(log_scale, -0.3 - 0.09 * accuracy, 0.2 * trust)
    return move._replace(
        step=move.step + trust * (step - move.step),
        shape=factors.product(shape, move.shape),
        log_scale=move.log_scale + trust * log_scale,
    ), trust
