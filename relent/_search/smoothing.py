"""Derivatives of a generation that are estimated from its own rewards, not taken from the simulator.

Candidates are `x = m + L z`. When `m` and `L` move, each has the whitened velocity `v = L⁻¹(dm + dL z)`, and
a function of it changes by its gradient times `v`. The gradients come from `surrogate.py`. Everything here
is a derivative rule, so no value changes, and nothing is computed unless it is differentiated.
docs/meta-learning.md has the mathematics.
"""

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import dense, divide, finite_or_zero, is_zero, log_or_minus_inf, matmul, with_derivative
from relent._data import as_float, flatten
from relent._gaussian import invert_factor, matvec
from relent._search.generation import Generation
from relent._search.state import State
from relent._search.surrogate import fitted_gradients, floored
from relent._search.weights import Weights

Gradient = Literal["exact", "smoothed"]

# A secant leaves out one reward in so many at each end, where outliers are.
_TRIMMED = 8


def is_smoothed(gradient: Gradient) -> bool:
    """Whether a user's `gradient` asks for the estimate."""
    if not isinstance(gradient, str) or gradient not in ("exact", "smoothed"):
        raise ValueError(f"gradient must be 'exact' or 'smoothed', not {gradient!r}.")
    return gradient == "smoothed"


def smooth_generation(
    state: State, drawn: Array, generation: Generation, weights: Weights, ranked: bool
) -> tuple[Generation, Weights]:
    """A generation whose rewards were taken at fixed candidates, and its weights, with their derivatives.

    `drawn` has the whitened candidates. `ranked` says that the weights have no derivative in the rewards yet.
    """
    draws = flatten(state.mean), state.factor, drawn
    both = jnp.stack([weights.positive, weights.negative])
    scores = generation.centred if ranked else stop_gradient(generation.centred)
    both = with_derivative(_weights_rule, (draws, scores, both), both)
    rewards = with_derivative(_rewards_rule, (draws, generation.rewards), generation.rewards)
    # A model learns the landscape itself, which stays where it is when the distribution moves.
    smoothed = replace(generation, rewards=rewards, measured=stop_gradient(generation.measured))
    return smoothed, replace(weights, positive=both[0], negative=both[1])


@jax.jit
def smooth_rewards(mean: Array, factor: Array, samples: Array, rewards: Array) -> Array:
    """`rewards` of `samples` drawn from this Gaussian, with derivatives in it in place of their own."""
    points, rewards = stop_gradient((matvec(invert_factor(factor), samples - mean[None]), rewards))
    return with_derivative(_rewards_rule, ((mean, factor, points), rewards), rewards)


@functools.partial(jax.jit, static_argnames="axis_name")
def smooth_scores(
    mean: Array,
    factor: Array,
    samples: Array,
    rewards: Array,
    density: Array,
    used: Array,
    axis_name: Hashable | None,
) -> Array:
    """`rewards` to be reweighted to this `density`, with derivatives in `samples` in place of their own."""
    mean, factor, rewards, density = stop_gradient((mean, factor, rewards, density))
    points = matvec(invert_factor(factor), finite_or_zero(samples) - mean[None])
    rule = functools.partial(_scores_rule, factor.ndim == 1, axis_name)
    return with_derivative(rule, (points, density, used), rewards)


def _scores_rule(
    diagonal: bool, axis_name: Hashable | None, inputs: Any, rewards: Array, tangents: Any
) -> Array:
    (points, density, used), rewards = stop_gradient((inputs, rewards))
    values = finite_or_zero(floored(rewards, density, axis_name))
    gradients = fitted_gradients(as_float(points, values.dtype), values, used, diagonal, axis_name)
    return jnp.sum(finite_or_zero(gradients) * as_float(dense(tangents[0]), values.dtype), axis=1)


def _motion(draws: Any, tangents: Any) -> tuple[Array, Array, Array]:
    """The whitened points, their velocities, and the change of the log density at each."""
    _, factor, points = stop_gradient(draws)
    shift, stretch, _ = dense(tangents)
    points, inverse = finite_or_zero(points), invert_factor(factor)
    velocities = matvec(inverse, shift[None] + matvec(stretch, points))
    return points, velocities, jnp.sum(points * velocities, axis=1) - jnp.sum(inverse.T * stretch)


def _rewards_rule(inputs: Any, rewards: Array, tangents: Any) -> Array:
    """Each reward follows the fitted quadratic, and their mean follows the likelihood-ratio estimate."""
    (points, velocities, scores), rewards = _motion(inputs[0], tangents[0]), stop_gradient(rewards)
    used = jnp.isfinite(rewards) & jnp.all(jnp.isfinite(inputs[0][2]), axis=1)
    shares = divide(as_float(used, rewards.dtype), jnp.sum(used, dtype=rewards.dtype))
    values = jnp.where(used, rewards - matmul(shares, finite_or_zero(rewards)), 0)
    gradients = fitted_gradients(as_float(points, values.dtype), values, used, inputs[0][1].ndim == 1)
    changes = jnp.sum(finite_or_zero(gradients) * as_float(velocities, values.dtype), axis=1)
    advantages = finite_or_zero(values - _mean_of_other_pairs(values, used))
    changes += matmul(shares, advantages * as_float(scores, values.dtype) - changes)
    return jnp.where(used, changes, 0) + dense(tangents[1])


def _mean_of_other_pairs(values: Array, used: Array) -> Array:
    """A baseline for each value that does not depend on its own draw, even if neighbours are mirrored."""

    def others(x: Array) -> Array:
        pairs = jnp.sum(jnp.pad(x, (0, len(x) % 2)).reshape(-1, 2), axis=1, keepdims=True)
        return jnp.sum(x) - jnp.broadcast_to(pairs, (len(pairs), 2)).reshape(-1)[: len(x)]

    return divide(others(values), others(as_float(used, values.dtype)))


def _weights_rule(inputs: Any, both: Array, tangents: Any) -> Array:
    """The logarithms of the weights follow their fitted quadratic, at a fixed sum and divergence."""
    draws, rewards, _ = stop_gradient(inputs)
    points, velocities, _ = _motion(draws, tangents[0])

    def change(weights: Array) -> Array:
        logs = floored(log_or_minus_inf(weights), len(weights) * weights)
        gradients = fitted_gradients(points, logs, jnp.ones(len(logs), bool), draws[1].ndim == 1)
        changes = jnp.sum(gradients * velocities, axis=1)
        if not is_zero(tangents[1]):
            changes += _through_ranks(weights, logs, rewards, tangents[1])
        return weights * _unexplained(changes, logs, weights)

    return jax.vmap(change)(stop_gradient(both)) + dense(tangents[2])


def _through_ranks(weights: Array, logs: Array, rewards: Array, changes: Array) -> Array:
    """The change of `logs` as rewards overtake each other: their secant over the rewards, times `changes`."""
    finite, order = jnp.isfinite(rewards), jnp.argsort(rewards)
    lowest, highest = jnp.sum(rewards == -jnp.inf), jnp.sum(rewards < jnp.inf) - 1
    trimmed = (highest - lowest + 1) // _TRIMMED
    low, high = order[lowest + trimmed], order[highest - trimmed]
    slope = finite_or_zero((logs[high] - logs[low]) / (rewards[high] - rewards[low]))
    # Neither an offset nor a unit changes a rank.
    weights = divide(jnp.where(finite, weights, 0), jnp.sum(jnp.where(finite, weights, 0)))
    return jnp.where(finite, slope, 0) * _unexplained(changes, finite_or_zero(rewards), weights)


def _unexplained(changes: Array, values: Array, weights: Array) -> Array:
    """What is left of `changes` by their weighted regression on a constant and `values`."""
    values = values - matmul(weights, values)
    values = finite_or_zero(values / jnp.max(jnp.abs(values)))
    changes = changes - matmul(weights, changes)
    return changes - finite_or_zero(values / matmul(weights, values**2)) * matmul(weights * values, changes)
