"""The passes of exponential tilting, `μ·exp(λ(R − top))`, for one multiplier.

`rows` holds the values and, unless they are equal, the log base weights. `top` is the value that `λ`
favours most, so nothing overflows. With `removes`, a value of `−inf` has no weight.
"""

import itertools
import operator

import jax.numpy as jnp
from jax import Array

from relent._base import huge
from relent._kernels.axis import Axis
from relent._kernels.cpu import UNROLLED_ROW, along_row
from relent._kernels.rows import Rows


def tilted_moments(
    rows: Rows, multiplier: Array, top: Array, centre: Array, scale: Array, removes: bool
) -> tuple[Array, Array, list[Array]]:
    """The log mass; and for `x = (R − centre)·scale` under the tilted weights, `E|x|` and `E x`, `E x²`, …"""
    weighted = len(rows.arrays) > 1
    shift = jnp.zeros_like(top)
    if weighted:
        shift = rows.max(lambda values, logs, *rest: exponent(values, *rest) + logs, multiplier, top)

    def terms(values: Array, *rest: Array) -> list[Array]:
        *logs, multiplier, top, centre, scale, shift = rest
        mass = jnp.exp(exponent(values, multiplier, top) + (logs[0] - shift if weighted else 0))
        mass = jnp.where(values == -jnp.inf, 0, mass) if removes else mass
        x = jnp.clip((values - centre) * scale, -huge(values), huge(values))
        powers = _powers(mass * x, x, rows.order)
        return [mass, jnp.abs(powers[0]), *powers]

    mass, *others = rows.sums(terms, multiplier, top, centre, scale, shift)
    spread, *powers = (total * (1 / mass) for total in others)
    return jnp.log(mass) + shift, spread, powers


def power_sums(rows: Rows, centre: Array, scale: Array, removes: bool) -> list[Array]:
    """`Σ x`, `Σ x²`, … for `x = (R − centre)·scale` and equal weights, which takes no `exp`."""

    def terms(values: Array, centre: Array, scale: Array) -> list[Array]:
        x = (values - centre) * scale
        x = jnp.where(values == -jnp.inf, 0, x) if removes else x
        return _powers(x, x, rows.order)

    return rows.sums(terms, centre, scale)


def equal_base_weights(
    values: Array, axis: Axis, multiplier: Array, top: Array, inverse_mass: Array, ok: Array, removes: bool
) -> Array:
    """The tilted weights for equal base weights. They are NaN unless `ok`, and so must `inverse_mass` be."""
    if values.shape[-1] <= UNROLLED_ROW:
        raw = exponent(values, multiplier, top)
        mass = jnp.exp(jnp.where(values == -jnp.inf, values, raw) if removes else raw)
        return jnp.where(ok, mass / axis.sum(mass), jnp.nan)

    def weights(values: Array) -> Array:
        mass = jnp.exp(exponent(values, multiplier, top))
        return (jnp.where(values == -jnp.inf, 0, mass) if removes else mass) * inverse_mass

    return along_row(weights, values)


def exponent(values: Array, multiplier: Array, top: Array) -> Array:
    """`λ(R − top)`."""
    return multiplier * (values - top)


def _powers(first: Array, x: Array, order: int) -> list[Array]:
    return list(itertools.accumulate([first] + [x] * (order - 1), operator.mul))
