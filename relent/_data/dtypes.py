"""The float dtype in which a problem is worked, and casts to it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


def working_dtype(*arrays: Any) -> np.dtype:
    """The widest dtype among the floats in `arrays`, and at least float32. Only dtypes are read.

    As in JAX's promotion, integers and Python numbers, traced or not, follow the arrays of floats beside
    them. With no floats at all it is JAX's default.
    """
    floats = [x for x in arrays if hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)]
    deciding = [x for x in floats if not is_weak(x)] or floats
    is_wide = not deciding or any(x.dtype.itemsize > 4 for x in deciding)
    return jax.dtypes.canonicalize_dtype(np.float64 if is_wide else np.float32)


def is_weak(x: Any) -> bool:
    """Whether `x` is a Python number that JAX has made an array, and so has no dtype of its own."""
    return bool(getattr(x, "weak_type", False))


def as_float(x: Any, dtype: DTypeLike | None = None) -> Array:
    """`x` as a JAX array of `dtype`, or else of its own `working_dtype`."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise ValueError("Complex numbers cannot be used here. Pass real and imaginary parts as columns.")
    dtype = working_dtype(x) if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    return jax.lax.convert_element_type(x, dtype)


def cast_floats(tree: Any, like: Array) -> Any:
    """A user's own tree with its floats in the dtype of `like`. Integers may be indices, and stay so."""

    def cast(x: Any) -> Any:
        return as_float(x, like.dtype) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x

    return jax.tree.map(cast, tree)
