"""Error-free transformations of floats, from which sums in extra precision are built."""

import jax
import jax.numpy as jnp
from jax import Array


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's TwoSum: `a + b` as it rounds, and exactly what the rounding dropped."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def leading_bits(x: Array, bits: int) -> Array:
    """`x` rounded to so many bits after the leading one. What is left, `x` less that, is exact."""
    return jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, bits)
