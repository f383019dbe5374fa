"""Whether a target lies beyond every value of a reward. The policy has no part in that."""

import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, iterate
from relent._gaussian import doubled as _doubled
from relent._gaussian import factors
from relent._gaussian.frame import expand
from relent._gaussian.quadratic import Quadratic


def is_beyond_peak(reward: Quadratic, target: Array, rounding: float) -> Array:
    """Whether `target` is at or above the reward's maximum.

    A direction is flat if its curvature and slope are within the relative `rounding` of the entries.
    """
    bend = -(reward.matrix + reward.matrix.T)
    # In units where each coordinate has curvature 1, their scales hide nothing from the eigensolver.
    units = divide(1, jnp.sqrt(jnp.abs(factors.diagonal(bend))))
    linked = factors.apply(jnp.abs(bend), jnp.ones_like(units)) + jnp.abs(reward.vector) > 0
    if bend.ndim == 1:
        curvature, axes = jnp.sign(bend), units
    else:
        curvature, turn = jnp.linalg.eigh(bend * units[None] * units[:, None])
        axes = units[:, None] * turn
    flat = jnp.abs(curvature) <= 4 * rounding * jnp.max(jnp.abs(curvature))
    compliance = divide(1, jnp.where(flat, 0, curvature))

    def climb(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, *_ = state
        value, gradient = expand(reward, x)
        slope, excess = factors.apply(axes.T, gradient.high), _doubled.add(target, value.scaled(-1)).high
        return count + 1, x + factors.apply(axes, compliance * slope), slope, excess

    zeros = jnp.zeros_like(units)
    first: tuple[Array, ...] = jnp.int32(0), zeros, zeros, target
    _, x, slope, excess = iterate(lambda state: state[0] < 5, climb, first)
    terms = jnp.abs(reward.vector) + factors.apply(jnp.abs(bend), jnp.abs(x))
    level = jnp.abs(slope) <= 8 * rounding * factors.apply(jnp.abs(axes.T), terms)
    bounded = jnp.all(jnp.where(flat, level, curvature > 0)) & ~jnp.any(linked & (units == 0))

    # What is left of the climb is at most a rounding of `x`, unless Newton's method was slow.
    left, noise = jnp.sum(slope * compliance * slope), 4 * epsilon(x) ** 2 * jnp.sum(jnp.abs(x) * terms)
    return bounded & (excess >= jnp.where((left > 0) & (left <= noise), -noise, 2 * left))
