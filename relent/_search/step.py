"""Applying a move to the state, and reporting the generation."""

import math
from dataclasses import replace
from typing import TypeVar

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import epsilon, huge, select, tiny
from relent._data import as_float, flatten, unflatten
from relent._gaussian import entropy_of, identity_like, matrix_product, matvec
from relent._search.adaptation import SQUARABLE, Move
from relent._search.generation import Generation
from relent._search.noise import follow_noise
from relent._search.repair import Repair
from relent._search.state import Info, State
from relent._search.weights import Weights

S = TypeVar("S", bound=State)

# On a plateau each generation widens the search by this much, in the logarithm of the deviation.
_PLATEAU_GROWTH = 0.2
# A deviation of this share of the mean's resolution is too small to change any candidate.
_NEGLIGIBLE = 1 / 16
# A deviation is at most this share of the distance between its bounds.
_WIDEST = 0.5
# A search has converged if its deviations are within this many roundings of the mean.
_RESOLVED = 4
# It also has if its rewards were flat when it was this many times narrower than at its widest, and since then
# it has neither gained nor widened by the second factor. A wider search on a plateau may yet find a slope.
_LEAST_NARROWING, _REWIDENING = 10, 4


def informed_move(state: State, move: Move, weights: Weights, generation: Generation) -> Move:
    """`move`, with its share of a pooled or averaged step, if the generation was informative.

    If it was not, stay; and widen if all rewards tie or fail.
    """
    room = _room(state)
    lowest = jnp.min(generation.order, where=generation.valid, initial=jnp.inf)
    plateau = (jnp.max(generation.order) == lowest) & (jnp.sum(generation.counted) > 1) & ~generation.is_probe
    stay = Move(
        step=jnp.zeros_like(move.step),
        shape=identity_like(move.shape),
        log_sigma=jnp.where(plateau & (room > 0), jnp.minimum(room, _PLATEAU_GROWTH), 0),
        p_sigma=state.scale_path,
        p_c=state.shape_path,
    )
    move = replace(move, step=move.step / (state.pooling * state.averaging))
    return select(weights.informative & ~generation.is_probe, move, stay)


def advance(state: S, move: Move, generation: Generation, repair: Repair | None) -> S:
    """The state after `move`, within the bounds of any `repair`, with the best of these candidates noted."""
    mean, step = flatten(state.mean), matvec(state.factor, move.step)
    mean = mean + step if repair is None else repair.clip(repair.clip(mean) + step)
    noise, log_sigma = state.noise, move.log_sigma
    if noise is not None:
        noise, log_sigma = follow_noise(noise, generation, log_sigma, _room(state), has_converged(state))
    factor = matrix_product(state.factor, move.shape * jnp.exp(log_sigma))
    factor = _keep_representable(within_widths(factor, state.bounds), mean, state.generation == 0)
    winner = jnp.argmax(generation.order)
    reward = generation.rewards[winner]
    improved = (reward >= state.best_reward) & (reward > -jnp.inf)
    has_gained = reward - _RESOLVED * epsilon(reward) * jnp.abs(reward) > state.best_reward
    flat_entropy = jnp.where(has_gained, jnp.finfo(reward.dtype).min, state.flat_entropy)
    return replace(
        state,
        mean=unflatten(mean, state.mean),
        best=select(improved, unflatten(generation.rows[winner], state.mean), state.best),
        best_reward=jnp.where(improved, reward, state.best_reward),
        generation=state.generation + 1,
        factor=factor,
        peak_entropy=jnp.maximum(state.peak_entropy, entropy_of(factor)),
        flat_entropy=jnp.where(generation.flat, entropy_of(factor), flat_entropy),
        noise=noise,
        scale_path=move.p_sigma,
        shape_path=move.p_c,
    )


def _room(state: State) -> Array:
    """How far `log σ` is below its highest so far."""
    return (state.peak_entropy - entropy_of(state.factor)) / len(state.factor)


def within_widths(factor: Array, bounds: Array | None) -> Array:
    """`factor`, with no deviation so large that nearly all candidates would be clipped."""
    if bounds is None:
        return factor
    std = stop_gradient(factor if factor.ndim == 1 else jnp.linalg.norm(factor, axis=1))
    widest = _WIDEST * stop_gradient(bounds[1] - bounds[0])
    shrink = jnp.where((widest > 0) & (widest < std), widest / std, 1)
    return factor * (shrink if factor.ndim == 1 else shrink[:, None])


def _keep_representable(factor: Array, mean: Array, first: Array) -> Array:
    """`factor`, kept near the resolution of `mean` or above it, and far from overflow.

    After the `first` generation a whole parameter may narrow until it no longer changes. Otherwise its last
    bit, at a bound or a steep wall, could cost more reward than the others have left to gain.
    """
    widths = stop_gradient(factor if factor.ndim == 1 else jnp.max(jnp.abs(factor), axis=1))
    resolution = epsilon(factor) * jnp.abs(stop_gradient(mean))
    floor = jnp.where(first, resolution, jnp.clip(widths, _NEGLIGIBLE * resolution, resolution))
    floor = jnp.maximum(floor, jnp.maximum(epsilon(factor) * widths, tiny(factor) ** SQUARABLE))
    ceiling = huge(factor) ** SQUARABLE
    if factor.ndim == 1:
        return jnp.maximum(jnp.minimum(factor, ceiling), floor)
    factor = factor * jnp.minimum(1, ceiling / widths)[:, None]
    return jnp.where(jnp.eye(len(factor), dtype=bool), jnp.maximum(factor, floor[:, None]), factor)


def has_converged(state: State) -> Array:
    """Whether more generations would change nothing."""
    d, std, entropy = len(state.factor), flatten(state.std), entropy_of(state.factor)
    flat = state.flat_entropy
    is_flat = (entropy <= flat + d * math.log(_REWIDENING)) & (
        flat < state.peak_entropy - d * math.log(_LEAST_NARROWING)
    )
    # A mean of zero has no resolution, so the widest deviation that the search has had stands in for it.
    widest = jnp.exp((state.peak_entropy - entropy_of(jnp.ones_like(std))) / d)
    scale = jnp.where(jnp.abs(flatten(state.mean)) > 4 * std, jnp.abs(flatten(state.mean)), widest)
    return (is_flat & (state.averaging == 1)) | jnp.all(std <= _RESOLVED * epsilon(std) * scale)


def count_episodes(count: Array, each: int) -> Array:
    """`count · each`, which stops at the largest int32."""
    largest = jnp.iinfo(jnp.int32).max
    return jnp.where(count > largest // each, largest, count * each)


def describe(state: State, generation: Generation, weights: Weights, trust: Array | float = 0.0) -> Info:
    """The record of the generation that led to `state`."""
    rewards = generation.rewards
    succeeded = rewards > -jnp.inf
    successes = jnp.sum(succeeded, dtype=jnp.int32)
    mean_reward = jnp.sum(jnp.where(succeeded, rewards, 0) / jnp.maximum(successes, 1).astype(rewards.dtype))
    # The mean of the lowest floats may round to −inf, which would say that all failed.
    mean_reward = jnp.maximum(mean_reward, jnp.finfo(rewards.dtype).min)
    return Info(
        rewards=rewards,
        mean_reward=jnp.where(successes > 0, mean_reward, -jnp.inf),
        best_reward=jnp.max(rewards),
        failures=jnp.sum(generation.counted, dtype=jnp.int32) - successes,
        episodes=count_episodes(state.generation, len(rewards)),
        divergence=weights.divergence,
        effective_size=1 / jnp.sum(weights.positive**2),
        mean=state.mean,
        std=state.std,
        entropy=entropy_of(state.factor),
        converged=has_converged(state),
        averaging=state.averaging,
        trust=as_float(trust, rewards.dtype),
        status=weights.status,
    )
