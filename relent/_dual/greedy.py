"""The limit of the weights as the multiplier grows without bound."""

import jax.numpy as jnp
from jax import Array

from relent._base import Probe, divide, epsilon, find_root, iterate
from relent._divergences import Divergence
from relent._dual.measure import Measure
from relent._dual.primal import Primal, weights_of


def greedy(generator: Divergence, measure: Measure, values: Array) -> tuple[Primal, Array]:
    """The admissible weights with the largest mean of `values`, and the value at their threshold.

    Densities are at their upper limit above the threshold and at the lower one below it. Samples on it
    share one density, as far as their limits allow. Without an upper limit, these are the base weights
    restricted to the best samples. For constant values, they are the weights of least divergence.
    """
    lower, upper = generator.limits
    threshold = measure.max(jnp.where(measure.support, values, -jnp.inf))
    if generator.is_bounded:
        threshold = _threshold(generator, measure, values, threshold)
    tied = values == threshold
    outer = jnp.where(values > threshold, upper, lower).astype(values.dtype)
    taken = measure.sum(jnp.where(measure.support & ~tied, measure.weights * outer, 0))
    shared = _fill(generator, measure, jnp.where(tied & measure.support, measure.weights, 0), 1 - taken)
    density = jnp.where(tied, jnp.clip(shared, lower, upper), outer)
    weights, hessian_weights = weights_of(generator, measure, density)
    free = generator.is_free(density)
    scores = jnp.where(free & measure.support, generator.score(jnp.where(free, density, 1)), -jnp.inf)
    score = jnp.where(measure.max(scores) > -jnp.inf, measure.max(scores), -generator.origin)
    primal = Primal(
        score=score * jnp.ones_like(values),
        density=density,
        weights=weights,
        hessian_weights=hessian_weights,
        shift=-score,
        converged=jnp.array(True),
    )
    return primal, threshold


def _fill(generator: Divergence, measure: Measure, base: Array, mass: Array) -> Array:
    """The density that, clipped to each sample's limits, gives `base` weights this `mass`."""
    even = divide(mass, measure.sum(base))
    if not generator.is_per_sample:
        return even

    def probe(density: Array, _: Array) -> Probe:
        excess = measure.sum(jnp.where(base > 0, base * jnp.clip(density, *generator.limits), 0)) - mass
        proposal = density - excess / measure.sum(jnp.where(generator.is_free(density), base, 0))
        return Probe(
            excess=excess, proposal=proposal, done=jnp.abs(excess) <= 8 * epsilon(mass), memo=density
        )

    return find_root(probe, even, even, lower=0.0, wanted=even > 0).memo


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
