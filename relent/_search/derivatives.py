"""Keeping the derivatives of a long search finite."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import huge, partial_jvp, with_derivative
from relent._failure import mask_tangent

T = TypeVar("T")

# A derivative counts as overflowing at this share of the largest float, so that a million can be added.
_HEADROOM = 1e-6


def drop_overflow(tree: T) -> T:
    """`tree` unchanged, but a derivative that passes through is zeroed if it is NaN or about to overflow."""
    return _on_floats(lambda x: with_derivative(lambda _, __, tangent: _bounded(tangent), x, x), tree)


def drop_failed(episode: Callable[..., tuple[Array, Any]]) -> Callable[..., tuple[Array, Any]]:
    """`episode`, which gives `(reward, aux)`, with zero derivatives where the reward or they are not finite.

    It is not differentiated in an input that does not move.
    """

    def tied(*inputs: Any) -> tuple[Array, Any]:
        # Under `vmap` the rule's aux is batched wherever the reward is, and JAX needs this one to agree.
        reward, aux = episode(*inputs)
        return reward, jax.tree.map(lambda x: jnp.where(jnp.isfinite(reward), x, x), aux)

    guarded = jax.custom_jvp(tied)

    @functools.partial(guarded.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        finite = jnp.isfinite(episode(*_on_floats(stop_gradient, primals))[0])

        # The inputs themselves are gated, not only their tangents, for the sake of higher derivatives.
        def gate(tree: T) -> T:
            return drop_overflow(_on_floats(lambda x: jnp.where(finite, x, stop_gradient(x)), tree))

        return partial_jvp(lambda inputs: gate(tied(*gate(inputs))), primals, tangents)

    return guarded


def _on_floats(function: Callable[[Array], Array], tree: T) -> T:
    return jax.tree.map(
        lambda x: function(x) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x, tree
    )


def _bounded(tangent: Array) -> Array:
    return mask_tangent(lambda x: jnp.where(jnp.abs(x) < huge(x) * _HEADROOM, x, 0), tangent)
