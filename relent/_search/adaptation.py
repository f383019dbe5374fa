"""How weighted candidates change the covariance and the step size.

All of it happens in whitened coordinates, where the search distribution is `N(0, I)`. The change
of covariance is then close to the identity, so its Cholesky factor is accurate however
ill-conditioned the covariance itself has become, and no eigenvalues are needed.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import divide, epsilon, huge, tiny
from relent._gaussian import factors
from relent._search.state import State
from relent._search.weights import Weights

# The candidates may change the whitened covariance by at most this, in norm. Below 1 it stays definite.
_LARGEST_CHANGE = 0.7
# A deviation of this share of the mean's resolution is too small to change any candidate.
_SILENT = 1 / 16


class Move(NamedTuple):
    """The next distribution, `N(step, exp(2·log_scale)·shape·shapeᵀ)` when whitened, and the next paths."""

    step: Array
    shape: Array
    log_scale: Array
    scale_path: Array
    shape_path: Array


def base_population(dimension: int) -> int:
    """A small population that works well, which is even."""
    return 2 * max(2, min(dimension, math.ceil(2 + int(3 * math.log(dimension)) / 2)))


def whitened(state: State, offsets: Array) -> Array:
    """Candidates' offsets from their mean, whitened. Any too far out to have been drawn is pulled in."""
    points, longest = factors.whiten(state.factor, offsets), math.sqrt(offsets.shape[1]) + 5
    points = jnp.clip(jnp.where(jnp.isnan(points), 0, points), -(huge(points) ** 0.4), huge(points) ** 0.4)
    return points * (longest / jnp.sqrt(jnp.maximum(jnp.sum(points**2, axis=1), longest**2)))[:, None]


def follow_weights(state: State, points: Array, weights: Weights, step: Array, narrowing: Array) -> Move:
    """The move whose `step` is the weighted mean of `points`, or what bounds leave of that."""
    n, dimension = points.shape
    centre = jnp.mean(points, axis=0)
    # The step's mean square if the same weights had been dealt out at random. Mirroring lowers it.
    spread = jnp.sum((points - centre[None]) ** 2) / (n - 1)
    chance = (jnp.sum(centre**2) + jnp.sum((weights.toward - 1 / n) ** 2) * spread) / dimension
    return adapt(state, points, weights, step, over_root(step, chance)[None], narrowing)


def adapt(
    state: State, points: Array, weights: Weights, step: Array, direction: Array, narrowing: Array
) -> Move:
    """The move that goes with `step`.

    `direction` is that step as rows like the paths', scaled so that its squared norm would average `d`
    if rewards were random. A path longer than chance means that steps agree, and the scale grows.
    `narrowing` is added to the candidates' own change of the whitened covariance.
    """
    n, dimension = points.shape
    mass = 1 / jnp.sum(weights.toward**2)
    diagonal = state.factor.ndim == 1

    scale_rate = (mass + 2) / (dimension + mass + 3)
    scale_path = _extend(state.scale_path, direction, scale_rate)
    length = jnp.sum(scale_path**2) / dimension
    damping = 1 + scale_rate + 2 * jnp.maximum(0, jnp.sqrt(mass / (dimension + 1)) - 1)
    # Large populations are for noisy or rugged rewards, where a hasty change of scale is costly.
    damping *= min(1.6, max(1, n / base_population(dimension)) ** 0.5)
    expected = 1 - 1 / (4 * direction.size) + 1 / (21 * direction.size**2)
    log_scale = jnp.minimum(1, scale_rate / damping * (over_root(length, length) / expected - 1))

    # While the scale is far too small, steps agree for that reason alone and say nothing of the shape.
    steady = length < 2 + 4 / (dimension + 1)
    shape_rate = (4 + mass / dimension) / (dimension + 4 + 2 * mass / dimension)
    # A diagonal has d numbers to learn rather than d²/2, so it learns them faster.
    haste = (dimension + 2) / 3 if diagonal else 1
    shape_path = _extend(state.shape_path, jnp.where(steady, direction, 0), shape_rate)
    path_rate = 2.8 * haste / ((dimension + 1.3) ** 2 + mass)
    sample_rate = jnp.minimum(1, 3.2 * haste * (mass + 1 / mass - 1.75) / ((dimension + 2.0) ** 2 + mass))

    # Widen toward good candidates and narrow away from bad ones, whose lengths are ignored.
    lengths = jnp.mean(points**2, axis=1)
    contrast = weights.toward - weights.away / jnp.maximum(lengths, epsilon(lengths))
    change = sample_rate * factors.scatter(points, contrast, state.factor) + narrowing
    squared_size = jnp.max(change**2) if diagonal else jnp.sum(change**2)
    change *= _LARGEST_CHANGE / jnp.sqrt(jnp.maximum(squared_size, _LARGEST_CHANGE**2))
    stretch = factors.scatter(shape_path, jnp.broadcast_to(path_rate, len(shape_path)), state.factor)
    shape = factors.cholesky((1 - path_rate) * (factors.identity(change) + change) + stretch)
    return Move(step, shape, log_scale, scale_path, shape_path)


def keep_representable(factor: Array, mean: Array, first: Array) -> Array:
    """`factor`, kept near the resolution of `mean` or above it, and far from overflow.

    After the `first` generation a whole parameter may narrow until it no longer changes. Otherwise its last
    bit, at a bound or a steep wall, could cost more reward than the others have left to gain.
    """
    widths = stop_gradient(factor if factor.ndim == 1 else jnp.max(jnp.abs(factor), axis=1))
    resolution = epsilon(factor) * jnp.abs(stop_gradient(mean))
    floor = jnp.where(first, resolution, jnp.clip(widths, _SILENT * resolution, resolution))
    floor = jnp.maximum(floor, jnp.maximum(epsilon(factor) * widths, tiny(factor) ** 0.4))
    ceiling = huge(factor) ** 0.4
    if factor.ndim == 1:
        return jnp.maximum(jnp.minimum(factor, ceiling), floor)
    factor = factor * jnp.minimum(1, ceiling / widths)[:, None]
    return jnp.where(jnp.eye(len(factor), dtype=bool), jnp.maximum(factor, floor[:, None]), factor)


def over_root(x: Array, square: Array) -> Array:
    """`x / √square`, or 0 with finite derivatives where `square` is negligible."""
    usable = square > epsilon(square) ** 2
    return divide(x, jnp.where(usable, jnp.sqrt(jnp.where(usable, square, 1)), 0))


def _extend(path: Array, direction: Array, rate: Array) -> Array:
    """A moving average that keeps the variance of independent directions."""
    return (1 - rate) * path + jnp.sqrt(rate * (2 - rate)) * direction
