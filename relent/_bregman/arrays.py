"""Small array helpers for regularizers, domains and their solvers."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from relent._base import divide, epsilon
from relent._data import as_array, as_float

T = TypeVar("T")

# The side of the largest square matrix that a solver will form: 2 GiB in float64.
DENSE_LIMIT = 16384
_HOST = np.ndarray, np.generic


def as_coordinates(data: Any, argument: str) -> Any:
    """`as_array`, except that half precision stays so: it tells how far rounding may have moved a point."""
    array = as_array(data, argument)
    if isinstance(data, _HOST) and data.itemsize == 2 and data.dtype.name in ("float16", "bfloat16"):
        return np.asarray(array).astype(data.dtype.name)
    return array


def as_vector(data: Any, argument: str) -> Any:
    """`as_coordinates` for one point. A number is a point with one coordinate."""
    vector = as_coordinates(data, argument)
    if np.ndim(vector) == 0:
        return vector[None] if isinstance(vector, Array) else np.array([vector])
    if vector.ndim > 1 or vector.size == 0:
        raise ValueError(
            f"{argument} must be a vector with at least one entry, not shape {vector.shape}. "
            "Batch with jax.vmap, or ravel a matrix that is one point."
        )
    return vector


def cast(tree: T, like: Array) -> T:
    """`tree` with every leaf in the dtype of `like`."""
    return jax.tree.map(lambda x: as_float(x, like.dtype), tree)


def norm(x: Array) -> Array:
    """The Euclidean norm, without overflow or underflow, and with derivative 0 at the origin."""
    unit = jax.lax.stop_gradient(jnp.max(jnp.abs(x)))
    squares = jnp.sum(divide(x, unit) ** 2)
    return jnp.where(jnp.isfinite(unit), unit * jnp.sqrt(jnp.where(unit > 0, squares, 1)), unit)


def all_finite(x: Array) -> Array:
    """Whether every entry is finite. A sum vectorizes far better than a reduction of booleans."""
    return jnp.sum(jnp.where(jnp.abs(x) < jnp.inf, 0, jnp.ones_like(x))) == 0


def clip(x: Array, lower: Any, upper: Any) -> Array:
    """`jnp.clip` whose derivative on a limit is that of `x`, not the average of two."""
    return jnp.where(x < lower, lower, jnp.where(x > upper, upper, x))


def slack(size: Array, dtype: DTypeLike | None = None) -> Array:
    """How far rounding, to its own dtype or to `dtype`, can move a sum whose terms total `size`."""
    rounding = epsilon(size) if dtype is None else float(jnp.finfo(dtype).eps)
    return 8 * rounding * jnp.where(jnp.isfinite(size), size, 0)


def fits_float32(tree: Any) -> Array:
    """Whether every float in `tree` is still finite in float32."""
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.all(jnp.stack([all_finite(x.astype(jnp.float32)) for x in floats]))
