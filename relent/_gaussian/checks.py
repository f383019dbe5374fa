"""Converting and checking what users give to a Gaussian or a quadratic."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._data import as_array, as_float, owned


def as_floats(**arguments: Any) -> list[Array]:
    """The arguments in one float dtype: the widest among those given as arrays of floats."""
    arrays = [owned(as_array(data, name)) for name, data in arguments.items()]
    typed = [
        as_float(array).dtype
        for array, data in zip(arrays, arguments.values(), strict=True)
        if hasattr(data, "dtype") and jnp.issubdtype(data.dtype, jnp.floating) and not is_weak(data)
    ]
    dtype = max(typed, key=lambda dtype: dtype.itemsize, default=None)
    return [as_float(array, dtype) for array in arrays]


def is_weak(x: Any) -> bool:
    """Whether `x` is a Python number that was traced, and so has no dtype of its own."""
    return isinstance(x, Array) and bool(x.weak_type)  # type: ignore[attr-defined]


def as_square(matrix: Array, dimension: int, argument: str) -> Array:
    """`matrix` as `(d, d)` or as a diagonal `(d,)`. One number is a multiple of the identity."""
    if matrix.shape not in ((), (dimension,), (dimension, dimension)):
        raise ValueError(
            f"{argument} must have shape {(dimension, dimension)}, or {(dimension,)} for a diagonal, "
            f"not {matrix.shape}."
        )
    return matrix if matrix.ndim else matrix.repeat(dimension)


def as_vector(vector: Array, argument: str) -> Array:
    """`vector` as `(d,)`. One number has one dimension."""
    if vector.ndim > 1 or not vector.size:
        raise ValueError(f"{argument} must have shape (d,), not {vector.shape}. Batch with jax.vmap.")
    return vector if vector.ndim else vector[None]


def as_points(x: Any, dimension: int) -> Any:
    """`x`, whose last axis must hold the coordinates."""
    x = as_array(x, "x")
    if np.shape(x)[-1:] != (dimension,):
        raise ValueError(f"x must have shape (..., {dimension}), not {np.shape(x)}.")
    return x
