"""Model-based relative entropy search."""

import dataclasses
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import epsilon, finite_or_zero, pytree, record, select
from relent._data import as_float, count_parameters, flatten
from relent._gaussian import (
    Gaussian,
    Quadratic,
    covariance_factor,
    identity_like,
    log_determinant,
    matrix_product,
    maximize_roughly,
    substitute,
    whiten,
)
from relent._search.adaptation import Move, base_population, whitened
from relent._search.box import within_bounds
from relent._search.generation import Generation
from relent._search.model import Memory, empty_memory, fit_model, remember, unexplained
from relent._search.parameters import read_mean
from relent._search.repair import Repair
from relent._search.reps import Reps
from relent._search.state import Info, State
from relent._search.step import advance, describe, informed_move
from relent._search.strategy import read_bound
from relent._search.weights import Weights

# The fit factors a matrix of side 8d: here 0.5 GiB in float64, and seconds a generation.
LARGEST_MODEL = 1024
# Large policies tend to have rugged returns, so beyond a small dimension the default population grows.
_PAIRS_PER_PARAMETER, _SMALL_DIMENSION, _MOST_POPULATION = 1.3, 16, 64
# The model's peak may lie beyond a constraint that the state does not hold, so the model is ignored for this
# many generations after one is met.
_WAIT = 10

# The numbers below are tuned. An accuracy is `−log` of the share of variance that models failed to predict.
# Steep walls are easy to predict, so a model is judged by the weights, with only this share spread evenly.
_EVEN_SHARE = 0.3
# The newest generation's part in the accuracy: one lucky prediction should not earn full trust.
_ACCURACY_RATE = 0.35
# An unexplained share below this many roundings is noise, which bounds the accuracy.
_ERROR_ROUNDINGS = 100
# Trust rises smoothly from 0 to 1 between these accuracies: 26% and 82% of the variance predicted.
_DISTRUSTED, _TRUSTED = 0.3, 1.7
# A better model holds further out, so its radius and its rate of reshaping grow as exp(this · accuracy).
_CONFIDENCE_RATE = 0.4
# The model's radius for each parameter, over the weights' radius; and the most. At the peak the divergence
# grows only as log λ, so a larger one would overflow the multiplier.
_RADIUS_FACTOR, _MOST_RADIUS = 1.0, 15
# The tilt's precision is mixed in at this rate over `d`, so that no direction is lost at once.
_SHAPE_RATE = 5
# The step size is steered so that the model's step is this many deviations in each coordinate.
_STRIDE = 1.4
# Limits on that change of log σ: it may fall faster the more accurate the model, and rises only slowly.
_MOST_SHRINK, _SHRINK_PER_ACCURACY, _MOST_GROWTH = 0.3, 0.09, 0.2


@record
class MoreState(State):
    """A `State` with a model.

    Attributes:
        memory: The recent episodes.
        coefficients: The matrix, vector and constant of `model`.
        accuracy: A moving average of `−log` of the share of variance that it failed to predict. After
            a repair it is negative, and counts the generations until the model is used again.
    """

    memory: Memory
    coefficients: tuple[Array, Array, Array]
    accuracy: Array

    @property
    def model(self) -> Quadratic:
        """The last fit, in coordinates where the search distribution is `N(0, I)`."""
        return Quadratic(*self.coefficients)


@pytree
class More(Reps):
    """Fit a quadratic to recent episodes, and tilt the Gaussian exactly with `gaussian.maximize`.

    That is the step of MORE (Abdolmaleki and others, 2015). Here each model is also tested on the next
    generation, which it has not seen. The better it predicts, the more of the step it decides and the larger
    its radius; one that predicts nothing leaves `Reps`. A generation costs `O(d³)`. The options are those of
    `Reps`, with a full covariance.

    Attributes:
        population: By default that of `Reps` up to 20 parameters, rising to 64 at 41. Policies that
            large tend to have rugged returns, and the fit is then paid for less often.
        radius: As in `Reps`. The model's radius is this times `d`, and more if it is accurate.
        max_entropy_loss: The most entropy that one generation may lose, in nats per parameter. Bounds and
            probes of the noise may take more.
    """

    max_entropy_loss: float | Array = dataclasses.field(default=1.5, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.covariance != "full":
            raise ValueError(
                "More needs covariance='full'. For a diagonal one use Reps(covariance='diagonal')."
            )
        vars(self)["max_entropy_loss"] = read_bound(self.max_entropy_loss, "max_entropy_loss")

    def _default_population(self, dimension: int) -> int:
        grown = min(_MOST_POPULATION, 2 * round(_PAIRS_PER_PARAMETER * (dimension - _SMALL_DIMENSION)))
        return max(base_population(dimension), grown)

    def _check(self, state: Any, kind: type[State] = MoreState) -> None:
        super()._check(state, kind)

    def init(self, mean: Any, std: Any = None, bounds: Any = None, *, covariance: Any = None) -> MoreState:
        """The state before the first generation, as in `Reps.init`."""
        mean = read_mean(mean)
        dimension = count_parameters(mean)
        if dimension > LARGEST_MODEL:
            raise ValueError(
                f"More's quadratic model takes at most {LARGEST_MODEL:,} parameters, not {dimension:,}. "
                "Use Reps(covariance='diagonal')."
            )
        state = self._start(mean, std, bounds, covariance, self.population_size(dimension))
        memory = empty_memory(flatten(state.mean), self.population_size(dimension))
        zeros = jax.tree.map(jnp.zeros_like, (state.factor, state.factor[0], state.best_reward))
        return jax.tree.map(
            jnp.copy, MoreState(**vars(state), memory=memory, coefficients=zeros, accuracy=zeros[2])
        )

    def _update(
        self, state: State, generation: Generation, repair: Repair, weights: Weights, move: Move
    ) -> tuple[MoreState, Info]:
        state = cast(MoreState, state)
        rows, mean = generation.measured, flatten(state.mean)[None]
        waiting = jnp.where(repair.foreign, -_WAIT, state.accuracy + 1)
        accuracy = jnp.where(waiting <= 0, 0, _accuracy(state, generation, mean, weights))
        memory = remember(state.memory, rows, generation.centred)
        remembered = whiten(state.factor, memory.rows.reshape(-1, mean.size) - mean)
        model = jax.tree.map(finite_or_zero, fit_model(remembered, memory, state.model, accuracy))

        move, trust = _follow_model(
            state, move, model, accuracy, as_float(self._radius(*rows.shape), rows.dtype)
        )
        # Departure from MORE, whose bound on the entropy is a constraint of the tilt: σ is raised to meet it.
        least = -as_float(self.max_entropy_loss, rows.dtype) - log_determinant(move.shape) / mean.size
        move = informed_move(
            state, replace(move, log_sigma=jnp.maximum(move.log_sigma, least)), weights, generation
        )
        model = substitute(model, move.step, move.shape * jnp.exp(move.log_sigma))
        learned = (
            memory,
            (model.matrix, model.vector, model.constant),
            jnp.where(waiting <= 0, waiting, accuracy),
        )
        skipped = generation.is_probe | (jnp.sum(generation.counted) < 2)
        memory, coefficients, accuracy = select(
            skipped, (state.memory, state.coefficients, state.accuracy), learned
        )
        state = advance(state, move, generation, repair)
        state = replace(state, memory=memory, coefficients=coefficients, accuracy=accuracy)
        return state, describe(state, generation, weights, trust)


def _accuracy(state: MoreState, generation: Generation, mean: Array, weights: Weights) -> Array:
    """The state's accuracy, once its model has been tested on this generation."""
    judged = (1 - _EVEN_SHARE) * weights.positive + _EVEN_SHARE / len(generation.rows)
    error = unexplained(
        state.model, whitened(state, generation.measured - mean), generation.centred, judged, generation.valid
    )
    error += _ERROR_ROUNDINGS * epsilon(error)
    return (1 - _ACCURACY_RATE) * state.accuracy - _ACCURACY_RATE * jnp.log(error)


def _follow_model(
    state: State, move: Move, model: Quadratic, accuracy: Array, radius: Array
) -> tuple[Move, Array]:
    """`move`, drawn toward the model's tilt as far as the model is trusted; and that trust.

    Departure from MORE, which takes the tilt whole: its mean, shape and volume are followed separately.
    """
    d, confidence = len(move.step), jnp.exp(_CONFIDENCE_RATE * accuracy)
    standard = Gaussian(jnp.zeros_like(move.step), jnp.ones_like(move.step))
    radius = d * jnp.minimum(_RADIUS_FACTOR * radius * confidence, _MOST_RADIUS)
    tilted = maximize_roughly(standard, model, radius)
    bounded = None if state.bounds is None else within_bounds(state, model, tilted)
    step = tilted.policy.mean if bounded is None else bounded.step
    merit = jnp.clip((accuracy - _DISTRUSTED) / (_TRUSTED - _DISTRUSTED), 0, 1)
    smoothstep = merit**2 * (3 - 2 * merit)
    trust = jnp.where(tilted.multiplier > 0, smoothstep, 0)
    slowness = state.pooling * state.averaging

    # The shape goes part of the way to the tilt's, at constant volume.
    identity = identity_like(model.matrix)
    precision = identity - tilted.multiplier * (model.matrix + model.matrix.T)
    share = _SHAPE_RATE / d * trust * confidence / slowness
    precision = identity + share * precision / jnp.mean(jnp.diagonal(precision))
    shape = covariance_factor(precision)
    shape /= jnp.exp(log_determinant(shape) / d)
    shape = shape if bounded is None else bounded.narrow(shape, trust)

    # The volume follows the distance left to the model's peak: log σ goes half of the way to the stride.
    mean_square = jnp.mean(step**2) if bounded is None else bounded.mean_square
    log_sigma = jnp.log(mean_square / _STRIDE**2 + epsilon(step) ** 2) / 4
    log_sigma = jnp.clip(log_sigma, -_MOST_SHRINK - _SHRINK_PER_ACCURACY * accuracy, _MOST_GROWTH * trust)
    followed = replace(
        move,
        step=move.step + trust * (step - move.step),
        shape=matrix_product(shape, move.shape),
        log_sigma=move.log_sigma + trust * log_sigma / slowness,
    )
    return followed, trust
