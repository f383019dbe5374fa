"""Small array helpers for regularizers, domains and their solvers."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from relent._base import divide, epsilon
from relent._data import as_float

T = TypeVar("T")

# The side of the largest square matrix that a solver will form: 2 GiB in float64.
DENSE_LIMIT = 16384
# The error allowed to a sum. Roundings mostly cancel, so it need not grow with the length.
_SUM_ROUNDINGS = 8


def in_dtype_of(tree: T, like: Array) -> T:
    """`tree` with every leaf in the dtype of `like`."""
    return jax.tree.map(lambda x: as_float(x, like.dtype), tree)


def zeros_returned_by(function: Callable[..., T], *arguments: Array) -> T:
    """Zeros like `function(*arguments)`, to start a loop that compiles the function only once."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))


def norm(x: Array) -> Array:
    """The Euclidean norm, without overflow or underflow, and with derivative 0 at the origin."""
    unit = jax.lax.stop_gradient(jnp.max(jnp.abs(x)))
    squares = jnp.sum(divide(x, unit) ** 2)
    return jnp.where(jnp.isfinite(unit), unit * jnp.sqrt(jnp.where(unit > 0, squares, 1)), unit)


def clip(x: Array, lower: Array, upper: Array) -> Array:
    """`jnp.clip` whose derivative on a limit is that of `x`, not the average of two."""
    return jnp.where(x < lower, lower, jnp.where(x > upper, upper, x))


def slack(size: Array, dtype: DTypeLike | None = None) -> Array:
    """How far rounding, to its own dtype or to `dtype`, can move a sum whose terms total `size`."""
    rounding = epsilon(size) if dtype is None else float(jnp.finfo(dtype).eps)
    return _SUM_ROUNDINGS * rounding * jnp.where(jnp.isfinite(size), size, 0)
