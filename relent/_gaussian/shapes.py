"""The types and shapes of what users give to a Gaussian, a quadratic or a verb."""

from typing import Any

import numpy as np
from jax import Array

from relent._data import as_array


def check_type(given: Any, wanted: type, argument: str) -> None:
    """Refuse anything but the `wanted` class."""
    if not isinstance(given, wanted):
        raise TypeError(f"{argument} must be a gaussian.{wanted.__name__}, not {type(given).__name__}.")


def as_square(matrix: Array, dimension: int, argument: str) -> Array:
    """`matrix` as `(d, d)` or as a diagonal `(d,)`. One number is a multiple of the identity."""
    if matrix.shape not in ((), (dimension,), (dimension, dimension)):
        raise ValueError(
            f"{argument} must have shape {(dimension, dimension)}, or {(dimension,)} for a diagonal, "
            f"not {matrix.shape}."
        )
    return matrix if matrix.ndim else matrix.repeat(dimension)


def as_points(x: Any, dimension: int) -> Any:
    """`x`, whose last axis must hold the coordinates."""
    x = as_array(x, "x")
    if np.shape(x)[-1:] != (dimension,):
        raise ValueError(f"x must have shape (..., {dimension}), not {np.shape(x)}.")
    return x
