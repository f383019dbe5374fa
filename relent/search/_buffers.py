"""Keeping a search's memory apart from its caller's."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")


def snapshot(tree: T) -> T:
    """`tree` with its NumPy arrays copied, in the native byte order: JAX reads them late, and as native."""
    # Most trees hold none, and rebuilding a state would be a tenth of a small generation's time.
    if not any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(tree)):
        return tree
    return jax.tree.map(
        lambda x: x.astype(x.dtype.newbyteorder("=")) if isinstance(x, np.ndarray) else x, tree
    )


def unshared(tree: T) -> T:
    """`tree` with a new buffer for every leaf, so that it can be donated."""
    return jax.tree.map(jnp.copy, tree)
