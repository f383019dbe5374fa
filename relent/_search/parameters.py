"""Reading the mean and the deviations from which a search starts."""

import copy
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._base import is_tracer
from relent._data import as_array, as_float, as_floats, flatten, is_list_of_numbers, is_weak, owned


def read_start(mean: Any, std: Any) -> tuple[Any, Array]:
    """`mean` as a pytree of arrays of one float dtype, and `std` as a flat vector."""
    leaves, structure = jax.tree.flatten(mean, is_leaf=_is_array)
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
        deviations = jax.tree.map(spread, std, mean, is_leaf=_is_array)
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


def _is_on_host(leaf: Any) -> bool:
    return hasattr(leaf, "__array__") and not isinstance(leaf, Array)


def _is_array(node: Any) -> bool:
    # A list of numbers stays one array under `jit`, which makes them weakly typed scalars.
    return is_list_of_numbers(
        node, lambda x: isinstance(x, numbers.Number | np.bool_) or (is_weak(x) and not x.ndim)
    )


def _holds(condition: Array) -> bool:
    """False only if `condition` is known to be."""
    return is_tracer(condition) or bool(condition)
