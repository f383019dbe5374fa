"""Points and pytrees of parameters as flat vectors, and back."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import DTypeLike

from relent._data.arrays import as_array
from relent._data.dtypes import as_float, is_weak, working_dtype
from relent._data.precision import owned

_HOST = np.ndarray, np.generic


def as_coordinates(data: Any, argument: str) -> Any:
    """`as_array`, except that half precision stays so: it tells how far rounding may have moved a point."""
    array = as_array(data, argument)
    if isinstance(data, _HOST) and data.itemsize == 2 and data.dtype.name in ("float16", "bfloat16"):
        return np.asarray(array).astype(data.dtype.name)
    return array


def as_vector(data: Any, argument: str) -> Any:
    """`as_coordinates` for one point, `(d,)`. A number is a point with one coordinate."""
    vector = as_coordinates(data, argument)
    if np.ndim(vector) == 0:
        return vector[None] if isinstance(vector, Array) else np.array([vector])
    if vector.ndim > 1 or vector.size == 0:
        raise ValueError(
            f"{argument} must have shape (d,), with at least one entry, not {vector.shape}. "
            "Batch with jax.vmap, or ravel a matrix that is one point."
        )
    return vector


def as_floats(**arguments: Any) -> list[Array]:
    """Copies of the arguments in one `working_dtype`. Lists and integers follow the arrays of floats."""
    arrays = [owned(as_array(data, name)) for name, data in arguments.items()]
    typed = [
        as_float(array)
        for array, data in zip(arrays, arguments.values(), strict=True)
        if hasattr(data, "dtype") and jnp.issubdtype(data.dtype, jnp.floating) and not is_weak(data)
    ]
    dtype = working_dtype(*(typed or arrays))
    return [as_float(array, dtype) for array in arrays]


def is_list_of_numbers(node: Any, is_number: Callable[[Any], bool] = np.isscalar) -> bool:
    """Whether a node of a pytree spells one array: lists or plain tuples of numbers, nested evenly."""
    if type(node) not in (list, tuple) or not node:
        return False
    if all(map(is_number, node)):
        return True
    return all(is_list_of_numbers(row, is_number) for row in node) and len(set(map(len, node))) == 1


def count_parameters(tree: Any) -> int:
    """The length of `flatten(tree)`."""
    return sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(tree))


def flatten(tree: Any, dtype: DTypeLike | None = None) -> Array:
    """The leaves end to end, `(d,)`, in `dtype` or else in their `working_dtype`."""
    leaves = jax.tree.leaves(tree)
    dtype = working_dtype(*leaves) if dtype is None else dtype
    return ravel_pytree([as_float(leaf, dtype) for leaf in leaves])[0]


def unflatten(vectors: Array, like: Any) -> Any:
    """The last axis of `vectors` cut into the shapes of the leaves of `like`. Its other axes come first.

    Unlike the inverse that `ravel_pytree` returns, this takes a batch, and needs only the shapes of `like`.
    """
    leaves, structure = jax.tree.flatten(like)
    shapes = [np.shape(leaf) for leaf in leaves]
    parts = jnp.split(vectors, list(itertools.accumulate(map(math.prod, shapes[:-1]))), axis=-1)
    parts = [part.reshape(vectors.shape[:-1] + shape) for part, shape in zip(parts, shapes, strict=True)]
    return jax.tree.unflatten(structure, parts)
