"""A pytree of parameters as one vector."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from relent._bregman import as_coordinates
from relent._data import as_float


def as_tree(data: Any, argument: str, like: Any = None) -> Any:
    """`data` as a pytree of arrays. A list or tuple of numbers is one array, unless `like` is not."""

    def is_array(node: Any) -> bool:
        numbers = isinstance(node, list | tuple) and len(node) > 0 and not hasattr(node, "_fields")
        return numbers and all(np.isscalar(x) or (isinstance(x, list) and is_array(x)) for x in node)

    if like is not None and jax.tree_util.treedef_is_leaf(jax.tree.structure(like)):
        return as_coordinates(data, argument)
    return jax.tree.map(lambda x: as_coordinates(x, argument), data, is_leaf=is_array)


def is_empty(tree: Any) -> bool:
    """Whether `tree` holds no numbers, as a group of `optax.partition` may."""
    return not any(map(np.size, jax.tree.leaves(tree)))


def flatten(tree: Any, dtype: DTypeLike | None = None) -> Array:
    """The leaves end to end, in `dtype` or else in the widest of theirs, and at least float32."""
    leaves = jax.tree.leaves(tree)
    if is_empty(leaves):
        raise ValueError("A learner needs at least one parameter.")
    if dtype is None:
        # A Python number among arrays does not widen them.
        firm = [x for x in leaves if not jax.typeof(x).weak_type] or leaves
        dtype = max((as_float(x).dtype for x in firm), key=lambda dtype: dtype.itemsize)
    return jnp.concatenate([as_float(x, dtype).ravel() for x in leaves])


def unflatten(vectors: Array, like: Any) -> Any:
    """The last axis of `vectors` cut into the shapes of the leaves of `like`."""
    leaves, structure = jax.tree.flatten(like)
    shapes = [np.shape(x) for x in leaves]
    parts = jnp.split(vectors, list(itertools.accumulate(map(math.prod, shapes[:-1]))), axis=-1)
    return jax.tree.unflatten(
        structure, [x.reshape(vectors.shape[:-1] + shape) for x, shape in zip(parts, shapes, strict=True)]
    )


def check_alike(tree: Any, like: Any, argument: str) -> None:
    """Refuse a `tree` whose structure or shapes differ from those of the learner's iterate `like`."""
    given, wanted = (jax.tree.map(np.shape, x) for x in (tree, like))
    structures: list[Any] = [jax.tree.structure(x) for x in (tree, like)]
    if structures[0] != structures[1] or given != wanted:
        raise ValueError(
            f"{argument} must be shaped like the iterate, {wanted}, not {given}. Batch with jax.vmap."
        )
