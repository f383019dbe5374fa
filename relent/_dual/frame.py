"""What is known of a KL problem with one multiplier before the search: its range and its limits."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import epsilon, huge, tiny
from relent._dual.expansion import Groups
from relent._dual.problem import Noise
from relent._kernels import Rows


class Frame(NamedTuple):
    """What is known before the search. The first five fields are per group.

    `depth` is `−log μ` of the best samples, which bounds `λ·(high − mean)`. `edge` is the sign of `λ`
    where the answer is the greedy weights or the target lies `beyond` them, else 0.
    """

    low: Array
    high: Array
    log_base_mass: Array
    centre: Array
    depth: Array
    greedy_divergence: Array
    edge: Array
    beyond: Array

    def widest(self, groups: Groups) -> Array:
        return jnp.clip(groups.max(self.high - self.low), tiny(self.high), huge(self.high))


def target_frame(rows: Rows, target: Array, noise: Noise) -> Frame:
    high, low = rows.max(lambda values, *_: values), rows.min(lambda values, *_: values)
    count = rows.length * (1 if rows.axis.name is None else jax.lax.axis_size(rows.axis.name))
    zero = jnp.zeros_like(high)
    log_count = zero if len(rows.arrays) > 1 else zero + math.log(count)
    nearest = jnp.clip(target, low, high)
    beyond = jnp.abs(target - nearest) > noise.past(nearest, high - low)
    met = (low == high) & ~beyond
    edge = jnp.where(met, 0, (target >= high).astype(high.dtype) - (target <= low).astype(high.dtype))
    return Frame(low, high, log_count, nearest, zero, zero, edge, beyond)


def radius_frame(rows: Rows, groups: Groups, radius: Array) -> Frame:
    high = rows.max(lambda values, *_: values)
    lowest = rows.min(lambda values, *_: values)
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
    log_mass = jnp.log(mass)
    depth = jnp.where(low == high, 0, jnp.log(mass / best) - shift)
    limit = groups.mean(depth)
    edge = (radius > 0) & (radius >= limit * (1 - 4 * epsilon(high)))
    return Frame(
        low, high, log_mass, high + gap / mass * span, depth, limit, edge.astype(high.dtype), edge & False
    )
