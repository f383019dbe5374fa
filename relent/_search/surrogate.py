"""The gradient of a quadratic fitted to one generation, which stands in for the reward's own.

The fit is stagewise least squares in whitened coordinates. Each stage takes the direction that Stein's
identity gives for what is still unexplained, and finds the best multiple of it. So nothing is factored, the
fit tends to the best quadratic as the samples grow many, and with few it is near the one of least norm.
"""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import divide, matmul
from relent._gaussian import identity_like, matvec, scatter_matrix

# A stage pays this much for its coefficients' squared norm, which bounds them however the points lie.
_RIDGE = 0.2
# Slope that is left unexplained would be taken for curvature, so it is fitted this many times.
_SLOPE_STAGES = 3
# Convex curvature drives neighbouring searches apart, so if it is noise it compounds over the generations.
# Half of it is believed once there are this many samples for each entry.
_DOUBT = 2
# Beyond this dimension a diagonal covariance gets a diagonal curvature, to keep its cost linear.
_MOST_FOR_CROSS_TERMS = 64
# Under KL the values that count then span at most 7 + log n temperatures.
_NEGLIGIBLE = 1e-3


def fitted_gradients(
    points: Array, values: Array, used: Array, diagonal: bool, axis_name: Hashable | None = None
) -> Array:
    """`g + H z` at the `(n, d)` whitened `points`, for `c + g·z + ½ zᵀHz` fitted to the `used` `values`."""

    def total(part: Array) -> Array:
        return part if axis_name is None else jax.lax.psum(part, axis_name)

    def centred(x: Array) -> Array:
        return jnp.where(used, x - divide(total(jnp.sum(jnp.where(used, x, 0))), count), 0)

    def stage(residual: Array, fitted: Array, coefficients: Array) -> tuple[Array, Array]:
        fitted = centred(fitted)
        square = total(jnp.sum(fitted**2)) + _RIDGE * jnp.sum(coefficients**2)
        multiple = divide(total(jnp.sum(fitted * residual)), square)
        return residual - multiple * fitted, multiple * coefficients

    def curve(residual: Array, matrix: Array) -> tuple[Array, Array]:
        return stage(residual, jnp.sum(matvec(matrix, points) * points, axis=1) / 2, matrix)

    dimension, count = points.shape[1], total(jnp.sum(used, dtype=points.dtype))
    points, residual = jnp.where(used[:, None], points, 0), centred(values)
    # Any positive unit will do that keeps the squares in range.
    unit = divide(total(jnp.sum(jnp.abs(residual))), count)
    residual, slope = divide(residual, unit), jnp.zeros(dimension, points.dtype)
    for _ in range(_SLOPE_STAGES):
        direction = total(matmul(residual, points))
        residual, part = stage(residual, matmul(points, direction), direction)
        slope += part

    # A multiple of the identity comes first: it is one number, and all there is once a search has adapted.
    shape = (dimension,) if diagonal and dimension > _MOST_FOR_CROSS_TERMS else (dimension, dimension)
    identity = identity_like(jnp.zeros(shape, points.dtype))
    residual, isotropic = curve(residual, identity)
    scatter = total(scatter_matrix(points, residual, identity))
    _, rest = curve(residual, scatter - identity * jnp.sum(scatter * identity) / dimension)
    curvature = _flattened(isotropic + rest, count / (count + _DOUBT * identity.size))
    return unit * (slope[None] + matvec(curvature, points))


def _flattened(curvature: Array, share: Array) -> Array:
    """`curvature`, with only this `share` of its convex part."""
    if curvature.ndim == 1:
        return jnp.where(curvature > 0, share * curvature, curvature)
    values, vectors = jnp.linalg.eigh(curvature)
    return scatter_matrix(vectors.T, _flattened(values, share), curvature)


def floored(values: Array, density: Array, axis_name: Hashable | None = None) -> Array:
    """`values`, raised to the lowest of those whose weight is not negligible beside a uniform one.

    `density` is that ratio. How bad the other samples are changes no weight, and must not sway the fit.
    """
    floor = jnp.min(jnp.where(density > _NEGLIGIBLE, values, jnp.inf))
    floor = floor if axis_name is None else jax.lax.pmin(floor, axis_name)
    return jnp.where(values > floor, values, floor)
