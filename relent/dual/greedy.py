"""The limit of the weights as the multiplier grows without bound."""

import jax.numpy as jnp
from jax import Array

from relent._loops import iterate
from relent.dual.measure import Measure
from relent.dual.weighing import Weighing
from relent.generators import Divergence


def greedy(generator: Divergence, measure: Measure, values: Array) -> tuple[Weighing, Array]:
    """The admissible weights with the largest mean of `values`, and the value at their threshold.

    Densities are at their upper limit above the threshold and at the lower one below it. Samples on it
    share one density. Without an upper limit, these are the base weights restricted to the best samples.
    """
    lower, upper = generator.limits
    threshold = measure.max(jnp.where(measure.support, values, -jnp.inf))
    if generator.is_bounded:
        threshold = _threshold(generator, measure, values, threshold)
    tied = values == threshold
    outer = jnp.where(values > threshold, upper, lower).astype(values.dtype)
    taken = measure.sum(jnp.where(measure.support & ~tied, measure.weights * outer, 0))
    # Limits may differ between samples, so ties start from their lower ones and share by their room.
    room = jnp.where(jnp.isfinite(upper - lower), upper - lower, 1)
    floor, space = (measure.sum(jnp.where(tied, measure.weights * x, 0)) for x in (lower, room))
    portion = jnp.where(space > 0, (1 - taken - floor) / space, 0)
    density = jnp.where(tied, jnp.clip(lower + portion * room, lower, upper), outer)
    weights = jnp.where(measure.support, measure.weights * density, 0)
    free = generator.is_free(density)
    level = measure.max(
        jnp.where(free & measure.support, generator.score(jnp.where(free, density, 1)), -jnp.inf)
    )
    level = jnp.where(level > -jnp.inf, level, -generator.origin)
    stiffness = measure.weights * generator.curvature(density)
    return Weighing(
        level * jnp.ones_like(values), density, weights, stiffness, -level, jnp.array(True)
    ), threshold


def _threshold(generator: Divergence, measure: Measure, values: Array, top: Array) -> Array:
    """The least value such that filling every sample above it leaves the mass at most 1.

    This is a weighted quantile. Bisection that snaps to the data needs no sort, and only sums cross devices.
    """
    lower, upper = generator.limits

    def narrow(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = low / 2 + high / 2
        above = values > jnp.where(middle < high, middle, low)
        mass = measure.sum(jnp.where(measure.support, measure.weights * jnp.where(above, upper, lower), 0))
        next_up = measure.min(jnp.where(measure.support & above, values, jnp.inf))
        next_down = measure.max(jnp.where(measure.support & ~above, values, -jnp.inf))
        open_ = low < high
        return jnp.where(open_ & (mass > 1), next_up, low), jnp.where(open_ & ~(mass > 1), next_down, high)

    bottom = measure.min(jnp.where(measure.support, values, jnp.inf))
    finite = jnp.isfinite(bottom) & jnp.isfinite(top)
    bracket = jnp.where(finite, bottom, top), top
    return iterate(lambda bracket: jnp.any(bracket[0] < bracket[1]), narrow, bracket)[1]
