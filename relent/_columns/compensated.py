"""Sums of products that cancel, with about half as many digits again as the dtype has."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import epsilon, leading_bits, tiny, two_sum


def precise_products(
    values: Array, remainder: Array | float, anchor: Array, factor: Array, total: Callable[[Array], Array]
) -> Array:
    """`total((values + remainder − anchor) · factor)`, where `total` is a sum that keeps its axis.

    Every product that has to be exact is of numbers short enough for that, so it does not matter whether
    XLA fuses it into an addition.
    """
    high, low = two_sum(values, -anchor)
    low += remainder
    half = jnp.finfo(factor.dtype).nmant // 2 - 1
    ours, theirs = leading_bits(high, half), leading_bits(factor, half)
    main = ours * theirs
    rest = ours * (factor - theirs) + ((high - ours) + low) * factor
    # Multiples of this grid add up without rounding, in any order.
    grid = jnp.maximum(4 * epsilon(main) * leading_bits(total(jnp.abs(main)), 0), tiny(main))
    coarse = jnp.round(main / grid) * grid
    return total(coarse) + total((main - coarse) + rest)


def precise_dot(constant: Array, x: Array) -> Array:
    """`constant·x` for two vectors, as precisely. It is differentiable in `x`."""
    fixed = stop_gradient(x)
    value = precise_products(constant, 0.0, jnp.zeros_like(fixed), fixed, lambda y: jnp.sum(y, keepdims=True))
    return value[0] + jnp.sum(constant * (x - fixed))
