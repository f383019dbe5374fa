"""What is known of a KL problem with one multiplier before the search: its range and its limits."""

import math

import jax.numpy as jnp
from jax import Array

from relent._base import epsilon, huge, record, tiny
from relent._dual.options import Noise
from relent._dual.scalar.taylor import Groups
from relent._kernels import Samples


@record
class Extent:
    """The first five fields are per group.

    Attributes:
        low: The least value.
        high: The largest.
        log_base_mass: `log Σ μ`, with `μ` as the passes see it: 1 for each sample if all are equal.
        centre: Where to take the first moments.
        depth: `−log μ` of the best samples, which bounds `λ·(high − mean)`.
        greedy_divergence: The divergence of the greedy weights.
        edge: The sign of `λ` if the answer is the greedy weights or the target lies beyond them, else 0.
        beyond: Whether it does.
    """

    low: Array
    high: Array
    log_base_mass: Array
    centre: Array
    depth: Array
    greedy_divergence: Array
    edge: Array
    beyond: Array


def extent_for_mean(samples: Samples, target: Array, noise: Noise) -> Extent:
    (low, high), rows = samples.extremes(), samples.rows
    zero = jnp.zeros_like(high)
    log_count = zero if samples.kind != "uniform" else zero + math.log(rows.axis.count(rows.length))
    nearest = jnp.clip(target, low, high)
    beyond = jnp.abs(target - nearest) > noise.past(nearest, high - low)
    met = (low == high) & ~beyond
    edge = jnp.where(met, 0, (target >= high).astype(high.dtype) - (target <= low).astype(high.dtype))
    return Extent(
        low=low,
        high=high,
        log_base_mass=log_count,
        centre=nearest,
        depth=zero,
        greedy_divergence=zero,
        edge=edge,
        beyond=beyond,
    )


def extent_for_divergence(samples: Samples, groups: Groups, radius: Array) -> Extent:
    low, high = samples.extremes()
    span = jnp.clip(high - low, tiny(high), huge(high))
    log_mass, depth, gap = samples.base_sums(high, 1 / span)
    depth = jnp.where(low == high, 0, depth)
    limit, mean = groups.mean(depth), high + gap * span
    edge = (radius > 0) & (radius >= limit * (1 - 4 * epsilon(high)))
    return Extent(
        low=low,
        high=high,
        log_base_mass=log_mass,
        centre=mean,
        depth=depth,
        greedy_divergence=limit,
        edge=edge.astype(high.dtype),
        beyond=edge & False,
    )
