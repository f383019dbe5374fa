"""Keeping the derivatives of a long search finite."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import huge, with_derivative
from relent._failure import mask_tangent

T = TypeVar("T")

# A derivative counts as overflowing at this share of the largest float, so that a million can be added.
_HEADROOM = 1e-6


def drop_overflow(tree: T) -> T:
    """`tree` unchanged, but a derivative that passes through is zeroed if it is NaN or about to overflow."""
    return _on_floats(lambda x: with_derivative(lambda _, __, tangent: _bounded(tangent), x, x), tree)


def drop_failed(episode: Callable[..., Array]) -> Callable[..., Array]:
    """`episode`, with zero derivatives where its value or they are not finite."""
    guarded = jax.custom_jvp(episode)

    @guarded.defjvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        finite = jnp.isfinite(episode(*_on_floats(stop_gradient, primals)))

        # The inputs themselves are gated, not only their tangents, for the sake of higher derivatives.
        def gate(tree: T) -> T:
            return drop_overflow(_on_floats(lambda x: jnp.where(finite, x, stop_gradient(x)), tree))

        return jax.jvp(lambda *inputs: gate(episode(*gate(inputs))), primals, tangents)

    return guarded


def _on_floats(function: Callable[[Array], Array], tree: T) -> T:
    return jax.tree.map(
        lambda x: function(x) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x, tree
    )


def _bounded(tangent: Array) -> Array:
    return mask_tangent(lambda x: jnp.where(jnp.abs(x) < huge(x) * _HEADROOM, x, 0), tangent)
