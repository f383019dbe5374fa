"""Whether a target lies beyond every value of a reward. The policy has no part in that."""

import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, iterate
from relent._gaussian.doubled import pair_sum
from relent._gaussian.factors import diagonal_of, matvec
from relent._gaussian.frame import value_and_gradient
from relent._gaussian.quadratic import Quadratic

# One step of Newton's method finds a quadratic's peak. The others take out its rounding.
_NEWTON_STEPS = 5
# A curvature or a slope is zero if it is within this many roundings of the terms that were added up in it.
_FLAT_ROUNDINGS, _LEVEL_ROUNDINGS = 4, 8


def is_beyond_peak(reward: Quadratic, target: Array, rounding: float) -> Array:
    """Whether `target` is at or above the reward's maximum.

    A direction is flat if its curvature and slope are within the relative `rounding` of the entries.
    """
    hessian = -(reward.matrix + reward.matrix.T)
    # In units where each coordinate has curvature 1, their scales hide nothing from the eigensolver.
    units = divide(1, jnp.sqrt(jnp.abs(diagonal_of(hessian))))
    used = matvec(jnp.abs(hessian), jnp.ones_like(units)) + jnp.abs(reward.vector) > 0
    if hessian.ndim == 1:
        curvature, axes = jnp.sign(hessian), units
    else:
        curvature, rotation = jnp.linalg.eigh(hessian * units[None] * units[:, None])
        axes = units[:, None] * rotation
    flat = jnp.abs(curvature) <= _FLAT_ROUNDINGS * rounding * jnp.max(jnp.abs(curvature))
    inverse_curvature = divide(1, jnp.where(flat, 0, curvature))

    x, slope, excess = _find_peak(reward, target, axes, inverse_curvature)
    terms = jnp.abs(reward.vector) + matvec(jnp.abs(hessian), jnp.abs(x))
    level = jnp.abs(slope) <= _LEVEL_ROUNDINGS * rounding * matvec(jnp.abs(axes.T), terms)
    bounded = jnp.all(jnp.where(flat, level, curvature > 0)) & ~jnp.any(used & (units == 0))

    # The Newton decrement is at most what a rounding of `x` leaves, unless the method was slow.
    decrement = jnp.sum(slope * inverse_curvature * slope)
    noise = 4 * epsilon(x) ** 2 * jnp.sum(jnp.abs(x) * terms)
    return bounded & (excess >= jnp.where((decrement > 0) & (decrement <= noise), -noise, 2 * decrement))


def _find_peak(
    reward: Quadratic, target: Array, axes: Array, inverse_curvature: Array
) -> tuple[Array, Array, Array]:
    """Newton's last point, and before its last step the slope along `axes` and `target` less the reward."""

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, *_ = state
        value, gradient = value_and_gradient(reward, x)
        slope, excess = matvec(axes.T, gradient.high), pair_sum(target, value.scaled(-1)).high
        return count + 1, x + matvec(axes, inverse_curvature * slope), slope, excess

    zeros = jnp.zeros_like(inverse_curvature)
    first: tuple[Array, ...] = jnp.int32(0), zeros, zeros, target
    _, x, slope, excess = iterate(lambda state: state[0] < _NEWTON_STEPS, step, first)
    return x, slope, excess
