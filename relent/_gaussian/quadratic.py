"""Quadratic rewards."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import matmul, pytree
from relent._data import as_float, as_vector
from relent._gaussian.factors import as_full, congruent, matvec
from relent._gaussian.shapes import as_points, as_square
from relent._gaussian.unrounded import call_unrounded, set_fields


@pytree
class Quadratic:
    """The reward `R(x) = x·matrix·x + vector·x + constant`, as a pytree. Call it on `(..., d)` points.

    Attributes:
        matrix: Shape `(d, d)`, of which only the symmetric part matters, or `(d,)` for a diagonal.
            It need not be definite.
        vector: Shape `(d,)`; zero by default.
        constant: One number.

    >>> Quadratic([-1, -2], [1, 0], 3)([[0, 0], [1, 1]]).tolist()
    [3.0, 1.0]
    """

    matrix: Array
    vector: Array
    constant: Array

    def __init__(self, matrix: Any, vector: Any = 0.0, constant: Any = 0.0) -> None:
        set_fields(self, _shaped, matrix=matrix, vector=vector, constant=constant)

    def __call__(self, x: Any) -> Array:
        return call_unrounded(_evaluate, self, as_points(x, len(self.vector)))


def _shaped(matrix: Any, vector: Any, constant: Any) -> tuple[Any, Any, Any]:
    if constant.ndim:
        raise ValueError(f"constant must be one number, not shape {constant.shape}.")
    if matrix.ndim and not vector.ndim:
        vector = vector.repeat(len(matrix))
    vector = as_vector(vector, "vector")
    return as_square(matrix, len(vector), "matrix"), vector, constant


@jax.jit
def _evaluate(reward: Quadratic, x: Array) -> Array:
    points = as_float(x, reward.vector.dtype).reshape(-1, len(reward.vector))
    slopes = matvec(reward.matrix, points) + reward.vector[None]
    return jnp.sum(slopes * points, axis=1).reshape(x.shape[:-1]) + reward.constant


def substitute(reward: Quadratic, shift: Array, factor: Array) -> Quadratic:
    """The quadratic `z ↦ R(shift + factor·z)`, with a symmetric matrix. It is diagonal if both are."""
    matrix = (reward.matrix + reward.matrix.T) / 2
    if matrix.ndim != factor.ndim:
        matrix, factor = as_full(matrix), as_full(factor)
    half_slope = matvec(matrix, shift)
    return Quadratic(
        congruent(matrix, factor),
        matvec(factor.T, reward.vector + 2 * half_slope),
        matmul(shift, reward.vector + half_slope) + reward.constant,
    )
