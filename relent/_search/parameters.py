"""Pytrees of parameters as flat vectors, and back."""

import copy
import itertools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._data import as_array, as_float, owned
from relent._gaussian import as_floats


def read_start(mean: Any, std: Any) -> tuple[Any, Array]:
    """`mean` as a pytree of arrays of one float dtype, and `std` as a flat vector."""
    leaves, structure = jax.tree.flatten(mean, is_leaf=_is_list_of_numbers)
    # A leaf may be any array-like, such as a Series, that shares its memory with the result.
    leaves = [copy.deepcopy(leaf) if _is_on_host(leaf) else leaf for leaf in leaves]
    leaves = as_floats(**{f"mean's array {index}": leaf for index, leaf in enumerate(leaves)})
    if not sum(leaf.size for leaf in leaves):
        raise ValueError("mean holds no parameters.")
    mean = jax.tree.unflatten(structure, leaves)

    def spread(deviation: Any, part: Any) -> Any:
        deviation = as_float(owned(as_array(deviation, "std")), leaves[0].dtype)
        return jax.tree.map(lambda leaf: jnp.broadcast_to(deviation, leaf.shape), part)

    try:
        deviations = jax.tree.map(spread, std, mean, is_leaf=_is_list_of_numbers)
    except ValueError as error:
        raise ValueError(
            f"std must be one number, or have the structure and shapes of mean. {error}"
        ) from None
    if not all(_holds(jnp.all(jnp.isfinite(leaf))) for leaf in leaves):
        raise ValueError("mean must be finite.")
    std = flatten(deviations)
    usable = (std > 0) & jnp.isfinite(std)
    if not _holds(jnp.all(usable)):
        raise ValueError("std must be positive and finite. To hold a parameter fixed, leave it out of mean.")
    return mean, jnp.where(usable, std, jnp.nan)


def size(parameters: Any) -> int:
    """The number of parameters."""
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(parameters))


def flatten(parameters: Any) -> Array:
    """One `(d,)` vector."""
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(parameters)])


def unflatten(flat: Array, like: Any) -> Any:
    """The pytree `like`, filled from the last axis of `flat`. Its other axes come first."""
    leaves, structure = jax.tree.flatten(like)
    ends = list(itertools.accumulate(math.prod(leaf.shape) for leaf in leaves))
    parts = jnp.split(flat, ends[:-1], axis=-1)
    return jax.tree.unflatten(
        structure,
        [part.reshape(flat.shape[:-1] + leaf.shape) for part, leaf in zip(parts, leaves, strict=True)],
    )


def _is_on_host(leaf: Any) -> bool:
    return hasattr(leaf, "__array__") and not isinstance(leaf, Array)


def _is_list_of_numbers(node: Any) -> bool:
    if type(node) not in (list, tuple) or not node:
        return False
    if all(isinstance(item, numbers.Number | np.bool_) or getattr(item, "weak_type", False) for item in node):
        return all(np.ndim(item) == 0 for item in node)
    return all(map(_is_list_of_numbers, node)) and len({len(item) for item in node}) == 1


def _holds(condition: Array) -> bool:
    """False only if `condition` is known to be."""
    return isinstance(condition, jax.core.Tracer) or bool(condition)
