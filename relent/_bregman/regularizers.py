"""What a regularizer offers, and the regularizers that are not powers of the coordinates."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.tree_util import Partial
from jax.typing import ArrayLike

from relent._base import epsilon, matmul, pytree
from relent._bregman.arrays import in_dtype_of, norm
from relent._data import as_array, as_float, as_number, as_vector, call_precisely, cast_floats, owned
from relent._kernels import all_finite

# A Cholesky pivot within this many roundings of its diagonal entry may as well be zero.
_PIVOT_ROUNDINGS = 4


class Regularizer(abc.ABC):
    """A strictly convex function `R` of a vector. Regularizers are pytrees, so their parameters are traced.

    `value` and `gradient` are for users. Solvers work with the *score* `∇R(x) − origin`, whose origin
    is chosen so that scores keep their relative precision.
    """

    def value(self, x: Any) -> Array:
        """`R(x)`."""
        return call_precisely(_value, self, as_vector(x, "x"))

    def gradient(self, x: Any) -> Array:
        """`∇R(x)`."""
        return call_precisely(_gradient, self, as_vector(x, "x"))

    @property
    def dimension(self) -> int | None:
        """The number of coordinates, if the parameters fix it."""
        return None

    @property
    def origin(self) -> ArrayLike:
        """The gradient at which the score is zero."""
        return 0.0

    def prepare(self, like: Array) -> Self:
        """This regularizer for points with the shape and dtype of `like`. The methods below need that."""
        return in_dtype_of(self, like)

    def is_valid(self) -> ArrayLike:
        """Whether the parameters make `R` strictly convex."""
        return True

    def admits(self, y: Array) -> Array:
        """Whether divergences to `y` are defined."""
        return all_finite(y)

    @abc.abstractmethod
    def evaluate(self, x: Array) -> Array:
        """`R(x)`."""

    @abc.abstractmethod
    def score(self, x: Array) -> Array:
        """`∇R(x) − origin`."""

    @abc.abstractmethod
    def divergence(self, x: Array, y: Array, score: Array | None = None) -> Array:
        """`D(x, y)`. The `score` of `y`, if given, makes up for coordinates of `y` that underflowed."""

    @abc.abstractmethod
    def dual_norm(self, x: Array, loss: Array) -> Array:
        """`√(loss · ∇²R(x)⁻¹ · loss)`."""


@pytree
class Euclidean(Regularizer):
    """`R(x) = scale·‖x‖²`, so `D(x, y) = scale·‖x − y‖²`. With the default, mirror descent is SGD."""

    scale: Array | float

    def __init__(self, scale: ArrayLike = 0.5) -> None:
        vars(self).update(scale=as_number(scale, "scale"))

    def is_valid(self) -> ArrayLike:
        return (self.scale > 0) & (self.scale < jnp.inf)

    def evaluate(self, x: Array) -> Array:
        return self.scale * jnp.sum(x**2)

    def score(self, x: Array) -> Array:
        return 2 * self.scale * x

    def divergence(self, x: Array, y: Array, score: Array | None = None) -> Array:
        return self.evaluate(x - y)

    def dual_norm(self, x: Array, loss: Array) -> Array:
        return norm(loss) / jnp.sqrt(2 * self.scale)


@pytree
class Mahalanobis(Regularizer):
    """`R(x) = x·matrix·x / 2`, for a `(d, d)` matrix whose symmetric part is positive definite."""

    matrix: Any
    factor: Any = dataclasses.field(repr=False)

    def __init__(self, matrix: Any) -> None:
        matrix = as_array(matrix, "matrix")
        if np.ndim(matrix) != 2 or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"Mahalanobis needs a square matrix, not shape {np.shape(matrix)}.")
        vars(self).update(matrix=owned(matrix), factor=None)

    @property
    def dimension(self) -> int:
        return len(self.matrix)

    def prepare(self, like: Array) -> Self:
        matrix = in_dtype_of(self.matrix, like)
        prepared = type(self)(matrix / 2 + matrix.T / 2)
        # Kept so that a run of many rounds factors the matrix once. Derivatives go through `matrix`.
        vars(prepared).update(factor=jnp.linalg.cholesky(jax.lax.stop_gradient(prepared.matrix)))
        return prepared

    def is_valid(self) -> ArrayLike:
        pivots = jnp.diag(self.factor) ** 2
        return jnp.all(pivots > _PIVOT_ROUNDINGS * epsilon(pivots) * jnp.diag(self.matrix))

    def evaluate(self, x: Array) -> Array:
        return jnp.sum(x * self.score(x)) / 2

    def score(self, x: Array) -> Array:
        return matmul(self.matrix, x)

    def hessian(self, x: Array) -> Array:
        """`∇²R(x)`."""
        return self.matrix

    def divergence(self, x: Array, y: Array, score: Array | None = None) -> Array:
        return self.evaluate(x - y)

    def dual_norm(self, x: Array, loss: Array) -> Array:
        return _whitened_norm(self.matrix, loss)


@pytree
class Potential(Regularizer):
    """Any strictly convex, twice differentiable `function` from a `(d,)` array to a number.

    Outside its own domain it must give NaN or `inf`, in its value or its gradient. Projections use
    Newton's method on the `(d, d)` Hessian. `interior` is any point inside that domain; it is needed only
    to find the minimum of `R` for a run with no start, and only if obvious points such as 0 lie outside.

    With x64 off the function runs in float32, whatever the point's dtype. Each new function object compiles
    anew. Bind parameters with `jax.tree_util.Partial` to avoid that.
    """

    function: Callable[[Array], Array]
    interior: Any
    wraps_function: ClassVar[bool] = True

    def __init__(self, function: Callable[[Array], Array], interior: Any = None) -> None:
        if not callable(function):
            raise TypeError(f"Potential needs a function of one vector, not {function!r}.")
        function = function if isinstance(function, Partial) else Partial(function)
        interior = None if interior is None else as_vector(interior, "interior")
        vars(self).update(function=owned(function), interior=owned(interior))

    @property
    def dimension(self) -> int | None:
        return None if self.interior is None else len(self.interior)

    def prepare(self, like: Array) -> Self:
        def one_number(x: Array) -> Array:
            value = jnp.asarray(cast_floats(self.function, like)(x))
            if value.size != 1:
                raise ValueError(f"Potential's function must return one number, not shape {value.shape}.")
            return value.reshape(()).astype(x.dtype)

        # Values that the function closes over become leaves, so that derivatives reach them.
        closed, captured = jax.closure_convert(one_number, jnp.zeros(like.shape, like.dtype))
        return type(self)(
            Partial(lambda captured, x: closed(x, *captured), captured), in_dtype_of(self.interior, like)
        )

    def admits(self, y: Array) -> Array:
        value, gradient = jax.value_and_grad(self.function)(y)
        return all_finite(y) & jnp.isfinite(value) & all_finite(gradient)

    def evaluate(self, x: Array) -> Array:
        return self.function(x)

    def score(self, x: Array) -> Array:
        return jax.grad(self.function)(x)

    def hessian(self, x: Array) -> Array:
        """`∇²R(x)`, with a finite, positive stand-in for a coordinate where it is zero or infinite."""
        hessian = jax.vmap(lambda axis: jax.jvp(self.score, (x,), (axis,))[1])(jnp.eye(len(x), dtype=x.dtype))
        diagonal = jnp.diag(hessian)
        regular = jnp.isfinite(diagonal) & (diagonal != 0)
        largest = jnp.max(jnp.where(regular, diagonal, 0))
        stand_in = jnp.where(regular, 0, jnp.where(largest > 0, largest, 1))
        keep = regular[:, None] & regular[None] & jnp.isfinite(hessian)
        return jnp.where(keep, hessian, jnp.diag(jax.lax.stop_gradient(stand_in)))

    def divergence(self, x: Array, y: Array, score: Array | None = None) -> Array:
        value, gradient = jax.value_and_grad(self.function)(y)
        excess = self.function(x) - value - jnp.sum(gradient * (x - y))
        # Rounding may leave it below zero. Its derivatives are still right.
        return excess - jax.lax.stop_gradient(jnp.minimum(excess, 0))

    def dual_norm(self, x: Array, loss: Array) -> Array:
        return _whitened_norm(self.hessian(x), loss)


def _value(regularizer: Regularizer, x: Any) -> Array:
    x = as_float(x)
    return regularizer.prepare(x).evaluate(x)


def _gradient(regularizer: Regularizer, x: Any) -> Array:
    x = as_float(x)
    prepared = regularizer.prepare(x)
    return prepared.score(x) + prepared.origin


def _whitened_norm(matrix: Array, vector: Array) -> Array:
    return norm(solve_triangular(jnp.linalg.cholesky(matrix), vector, lower=True))
