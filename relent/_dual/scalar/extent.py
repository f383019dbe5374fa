"""What is known of a KL problem with one multiplier before the search: its range and its limits."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import epsilon, huge, record, tiny
from relent._dual.options import Noise
from relent._dual.scalar.taylor import Groups
from relent._kernels import Rows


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


def extent_for_mean(rows: Rows, target: Array, noise: Noise) -> Extent:
    high, low = rows.max(lambda values, *_: values), rows.min(lambda values, *_: values)
    zero = jnp.zeros_like(high)
    log_count = zero if len(rows.arrays) > 1 else zero + math.log(rows.axis.count(rows.length))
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


def extent_for_divergence(rows: Rows, groups: Groups, radius: Array) -> Extent:
    high, lowest = rows.max(lambda values, *_: values), rows.min(lambda values, *_: values)
    # Masking stores a copy of the values, so it waits until some are removed.
    low = jax.lax.cond(
        jnp.any(lowest == -jnp.inf),
        lambda: rows.min(lambda values, *_: jnp.where(values == -jnp.inf, jnp.inf, values)),
        lambda: lowest,
    )
    span = jnp.clip(high - low, tiny(high), huge(high))
    weighted = len(rows.arrays) > 1
    shift = jnp.zeros_like(high)
    if weighted:
        shift = rows.max(lambda values, logs, high: jnp.where(values == high, logs, -jnp.inf), high)

    def terms(values: Array, *rest: Array) -> list[Array]:
        *logs, high, scale, shift = rest
        mass = jnp.exp(logs[0]) if weighted else (values != -jnp.inf).astype(values.dtype)
        best = jnp.where(values == high, jnp.exp(logs[0] - shift) if weighted else mass, 0)
        return [mass, best, jnp.where(mass > 0, mass * ((values - high) * scale), 0)]

    mass, best, gap = rows.sums(terms, high, 1 / span, shift)
    depth = jnp.where(low == high, 0, jnp.log(mass / best) - shift)
    limit, mean = groups.mean(depth), high + gap / mass * span
    edge = (radius > 0) & (radius >= limit * (1 - 4 * epsilon(high)))
    return Extent(
        low=low,
        high=high,
        log_base_mass=jnp.log(mass),
        centre=mean,
        depth=depth,
        greedy_divergence=limit,
        edge=edge.astype(high.dtype),
        beyond=edge & False,
    )
