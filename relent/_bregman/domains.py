"""The convex sets that points are kept in."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from relent._base import divide, finite_or_zero, matmul, pytree
from relent._bregman.arrays import DENSE_LIMIT, in_dtype_of, norm, slack
from relent._data import as_array, as_float, as_number, as_vector, call_precisely, owned
from relent._kernels import all_finite

# The defaults of `contains`. That of float64 admits points that were rounded in float32.
_SINGLE_TOLERANCE, _DOUBLE_TOLERANCE = 1e-4, 1e-6


class Domain:
    """A closed convex set. Domains are pytrees, so their parameters are traced and have derivatives."""

    def contains(self, x: Any, tolerance: ArrayLike | None = None) -> Array:
        """Whether `x` meets each constraint within `tolerance`, relative to the size of its terms.

        The default is 1e-4 in float32, and 1e-6 in float64, which admits points rounded in float32. In half
        precision it is the spacing of the floats.
        """
        x = as_vector(x, "x")
        return call_precisely(_membership(jax.dtypes.canonicalize_dtype(x.dtype)), self, x, tolerance)

    @property
    def dimension(self) -> int | None:
        """The number of coordinates, if the parameters fix it."""
        return next((np.size(limit) for limit in self.limits if np.size(limit) > 1), None)

    @property
    def limits(self) -> tuple[Any, Any]:
        """The least and the largest value allowed for each coordinate by itself."""
        return -math.inf, math.inf

    def prepare(self, like: Array) -> Self:
        """This domain for points with the shape and dtype of `like`. The methods below need that."""
        if self.dimension not in (None, len(like)):
            raise ValueError(f"The domain has {self.dimension} coordinates, but the point has {len(like)}.")
        return in_dtype_of(self, like)

    def is_valid(self) -> Array:
        """Whether the parameters are numbers."""
        return ~jnp.any(jnp.stack([jnp.any(jnp.isnan(x)) for x in jax.tree.leaves(self)]))

    def is_empty(self, lower: Array, upper: Array) -> Array:
        """Whether no point within these coordinate limits belongs to it, as far as shows without a search."""
        return _crossed(lower, upper)

    def holds(self, x: Array, tolerance: ArrayLike) -> Array:
        """`contains`, for a finite `x`."""
        return _within(x, *self.limits, tolerance * jnp.maximum(jnp.abs(x), jnp.mean(jnp.abs(x))))


@pytree
class Box(Domain):
    """`lower ≤ x ≤ upper`. Each limit is a number or one per coordinate, and may be infinite."""

    lower: Any
    upper: Any

    def __init__(self, lower: Any = -math.inf, upper: Any = math.inf) -> None:
        lower, upper = _limits(lower, upper)
        vars(self).update(lower=lower, upper=upper)

    @property
    def limits(self) -> tuple[Any, Any]:
        return self.lower, self.upper


@pytree
class Simplex(Domain):
    """`Σ x = total` with `lower ≤ x ≤ upper`. Each limit is a number or one per coordinate."""

    total: Array | float
    # The default limits are held as None, which selects the closed forms.
    floor: Any
    cap: Any

    def __init__(self, total: ArrayLike = 1.0, lower: Any = 0.0, upper: Any = math.inf) -> None:
        lower, upper = _limits(lower, upper)
        floor = None if type(lower) is float and lower == 0 else lower
        cap = None if type(upper) is float and upper == math.inf else upper
        vars(self).update(total=as_number(total, "total"), floor=floor, cap=cap)

    def __repr__(self) -> str:
        return f"Simplex(total={self.total}, lower={self.lower}, upper={self.upper})"

    @property
    def lower(self) -> Any:
        """The least value of each coordinate."""
        return 0.0 if self.floor is None else self.floor

    @property
    def upper(self) -> Any:
        """The largest value of each coordinate."""
        return math.inf if self.cap is None else self.cap

    @property
    def limits(self) -> tuple[Any, Any]:
        return self.lower, self.upper

    @property
    def is_plain(self) -> bool:
        """Whether the limits are known, while tracing, to be the defaults."""
        return self.floor is None and self.cap is None

    def is_valid(self) -> Array:
        return jnp.isfinite(self.total) if self.is_plain else super().is_valid() & jnp.isfinite(self.total)

    def is_empty(self, lower: Array, upper: Array) -> Array:
        if self.is_plain:
            return jnp.asarray(self.total < 0)
        too_high = jnp.sum(lower) > self.total + slack(jnp.sum(jnp.abs(lower)))
        too_low = jnp.sum(upper) < self.total - slack(jnp.sum(jnp.abs(upper)))
        return _crossed(lower, upper) | too_high | too_low

    def holds(self, x: Array, tolerance: ArrayLike) -> Array:
        has_total = jnp.abs(jnp.sum(x) - self.total) <= tolerance * jnp.sum(jnp.abs(x))
        return super().holds(x, tolerance) & has_total

    def shortfall(self, x: Array, dtype: DTypeLike) -> Array:
        """`total − Σ x`, or 0 with the same derivatives if a rounding of `x` to `dtype` explains it."""
        miss = self.total - jnp.sum(x)
        is_rounding = jnp.abs(miss) <= slack(jnp.sum(jnp.abs(x)), dtype)
        return miss - jax.lax.stop_gradient(jnp.where(is_rounding, miss, 0))


@pytree
class Ball(Domain):
    """`‖x‖ ≤ radius`, in the Euclidean norm."""

    radius: Array | float

    def __init__(self, radius: ArrayLike = 1.0) -> None:
        vars(self).update(radius=as_number(radius, "radius"))

    def is_empty(self, lower: Array, upper: Array) -> Array:
        return jnp.asarray(self.radius < 0)

    def holds(self, x: Array, tolerance: ArrayLike) -> Array:
        return norm(x) <= self.radius * (1 + tolerance)


@pytree
class Polytope(Domain):
    """`lower ≤ matrix·x ≤ upper`, within `box` if one is given.

    `matrix` is `(k, d)`. Each limit is a number or one per row, and may be infinite; equal limits make an
    equality, and rows may be redundant. `box` is a `Box` or a pair of limits. Bounds on single coordinates
    belong there and not in rows: they then cost nothing, while `k` rows cost `k²·d + k³` a step.
    """

    matrix: Any
    lower: Any
    upper: Any
    box: Box | None

    def __init__(self, matrix: Any, lower: Any = -math.inf, upper: Any = math.inf, box: Any = None) -> None:
        if getattr(matrix, "ndim", 0) == 2 and matrix.shape[0] > DENSE_LIMIT:
            raise ValueError(
                f"A Polytope has at most {DENSE_LIMIT} rows, not {matrix.shape[0]}: its solver factors a "
                "matrix of that side. Give bounds on single coordinates as box=, which has no limit."
            )
        matrix = as_array(matrix.toarray() if hasattr(matrix, "toarray") else matrix, "matrix")
        matrix = matrix[None] if np.ndim(matrix) == 1 else matrix
        if np.ndim(matrix) != 2 or matrix.size == 0:
            raise ValueError(f"matrix must have shape (rows, coordinates), not {np.shape(matrix)}.")
        lower, upper = _limits(lower, upper)
        for name, limit in (("lower", lower), ("upper", upper)):
            if np.size(limit) not in (1, len(matrix)):
                raise ValueError(f"{name} has {np.size(limit)} entries, but matrix has {len(matrix)} rows.")
        if not (box is None or isinstance(box, Box) or (isinstance(box, tuple | list) and len(box) == 2)):
            raise TypeError(f"box must be a Box or a pair (lower, upper), not {box!r}.")
        box = Box(*box) if isinstance(box, tuple | list) else box
        if box is not None and box.dimension not in (None, matrix.shape[1]):
            raise ValueError(
                f"box has {box.dimension} coordinates, but matrix has {matrix.shape[1]} columns."
            )
        vars(self).update(matrix=owned(matrix), lower=lower, upper=upper, box=box)

    @property
    def dimension(self) -> int:
        return self.matrix.shape[1]

    @property
    def limits(self) -> tuple[Any, Any]:
        return super().limits if self.box is None else self.box.limits

    @property
    def row_limits(self) -> tuple[Array, Array]:
        """`lower` and `upper`, one per row."""
        rows = len(self.matrix)
        return jnp.broadcast_to(self.lower, rows), jnp.broadcast_to(self.upper, rows)

    def is_valid(self) -> Array:
        numbers = [~jnp.any(jnp.isnan(x)) for x in (*self.row_limits, *self.limits)]
        return all_finite(self.matrix) & jnp.all(jnp.stack(numbers))

    def is_empty(self, lower: Array, upper: Array) -> Array:
        return _crossed(lower, upper) | _crossed(*self.row_limits)

    def holds(self, x: Array, tolerance: ArrayLike) -> Array:
        size = matmul(jnp.abs(self.matrix), jnp.maximum(jnp.abs(x), jnp.mean(jnp.abs(x))))
        meets_rows = _within(matmul(self.matrix, x), *self.row_limits, tolerance * size)
        return super().holds(x, tolerance) & meets_rows


def tolerance_for(x: Array, dtype: DTypeLike) -> ArrayLike:
    """The default tolerance of `contains`, for an `x` that was given in `dtype`."""
    form = jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.floating) else x.dtype)
    if form.bits > 16:
        return _SINGLE_TOLERANCE if form.bits == 32 else _DOUBLE_TOLERANCE
    # Subnormal numbers, which in float16 start at 6e-5, are spaced evenly.
    return float(form.eps) * jnp.maximum(1, divide(float(form.tiny), jnp.mean(jnp.abs(x))))


@functools.cache
def _membership(dtype: DTypeLike) -> Callable[[Domain, Any, ArrayLike | None], Array]:
    """`contains`, for points that were given in `dtype`."""

    def contains(domain: Domain, x: Any, tolerance: ArrayLike | None) -> Array:
        x = as_float(x)
        tolerance = tolerance_for(x, dtype) if tolerance is None else tolerance
        return all_finite(x) & domain.prepare(x).holds(x, tolerance)

    return contains


def _limits(lower: Any, upper: Any) -> tuple[Any, Any]:
    """Two limits as numbers or flat arrays. None stands for no limit."""
    lower = as_array(-math.inf if lower is None else lower, "lower")
    upper = as_array(math.inf if upper is None else upper, "upper")
    lower, upper = (x.ravel() if np.ndim(x) > 1 else x for x in (lower, upper))
    if len({np.size(lower), np.size(upper)} - {1}) > 1 or 0 in (np.size(lower), np.size(upper)):
        raise ValueError(f"lower has {np.size(lower)} entries, but upper has {np.size(upper)}.")
    return owned((lower, upper))


def _crossed(lower: Array, upper: Array) -> Array:
    return jnp.any((lower > upper) | (lower == jnp.inf) | (upper == -jnp.inf))


def _within(x: Array, lower: Any, upper: Any, margin: Any) -> Array:
    margin = finite_or_zero(margin)
    return jnp.all((x >= lower - margin) & (x <= upper + margin))
