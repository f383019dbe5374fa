"""A separable regularizer in the dual's terms. Here and in its solvers, `power=None` stands for `‖x‖²/2`."""

import jax
import jax.numpy as jnp
from jax import Array

from relent._bregman.arrays import clip
from relent._bregman.minimizer import Limits
from relent._bregman.powers import Power
from relent._divergences import Bounded, Divergence, Square


def generator_of(power: Power | None, limits: Limits | None) -> Divergence:
    """The generator `f` of `power`, kept within `limits`."""
    generator = Square() if power is None else power.generator
    return generator if limits is None else Bounded(generator, *limits)


def slope_of(power: Power | None, score: Array) -> Array:
    """`f'`, in which the dual's derivative rule takes its offset."""
    return score if power is None else score + power.generator.origin


def clipped_score(power: Power | None, point: Array, score: Array, limits: Limits) -> Array:
    """The score of `point`, from an unclipped `score` that has the derivatives of `f'`."""
    if power is None:
        return point
    origin = power.generator.origin
    return clip(score - (origin - jax.lax.stop_gradient(origin)), *score_limits(power, limits))


def score_limits(power: Power, limits: Limits) -> Limits:
    """The scores of the coordinate limits."""
    lower, upper = limits
    capped = upper < jnp.inf
    return power.score(lower), jnp.where(capped, power.score(jnp.where(capped, upper, 1)), jnp.inf)
