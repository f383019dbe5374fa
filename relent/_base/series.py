"""The α-generator near 1, where its closed form cancels."""

import math

import jax.numpy as jnp
from jax import Array


def alpha_series(t: Array, a: Array | float, terms: int) -> Array:
    """`f(eᵗ) / t²` for small `t`, from `f(eᵗ) = Σ_{k≥2} (1 + a + … + aᵏ⁻²)·tᵏ / k!`. KL has `a = 1`."""
    sums: list[Array | float] = [1.0]
    for _ in range(terms - 1):
        sums.append(1 + a * sums[-1])
    # Horner's rule. `jnp.polyval` scans from zeros that are not sharded as `t` is.
    total = jnp.zeros_like(t)
    for k, coefficient in reversed(list(enumerate(sums, 2))):
        total = total * t + coefficient / math.factorial(k)
    return total
