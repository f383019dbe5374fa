"""Keeping the derivatives of a long search finite."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from relent._linalg import huge

T = TypeVar("T")


def drop_overflow(tree: T) -> T:
    """`tree` unchanged, but a derivative that passes through is zeroed if it is NaN or about to overflow."""
    return jax.tree.map(lambda x: _drop_overflow(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


def drop_failed(episode: Callable[..., Array]) -> Callable[..., Array]:
    """`episode`, with zero derivatives where its value or they are not finite."""
    guarded = jax.custom_jvp(episode)

    @guarded.defjvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        value, linear = jax.linearize(episode, *primals)

        def mask(tangent: Array) -> Array:
            if tangent.dtype == jax.dtypes.float0:
                return tangent
            return _bounded(jnp.where(jnp.isfinite(value), tangent, 0))

        return value, mask(linear(*jax.tree.map(mask, tangents)))

    return guarded


@jax.custom_jvp
def _drop_overflow(x: Array) -> Array:
    return x


_drop_overflow.defjvp(lambda primals, tangents: (_drop_overflow(*primals), _bounded(*tangents)))


def _bounded(tangent: Array) -> Array:
    # Room is left to add up a million of them. Declaring a linear solve lets JAX transpose the test.
    limit = huge(tangent) * 1e-6
    return jax.lax.custom_linear_solve(
        lambda x: x, tangent, lambda _, x: jnp.where(jnp.abs(x) < limit, x, 0), symmetric=True
    )
