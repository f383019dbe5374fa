"""The error bounds on which a tilt's status rests. None of this is differentiated.

They come from the entries off the diagonal, which the search for λ leaves out, and hold in any frame.
"""

import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, record
from relent._gaussian.distribution import Gaussian
from relent._gaussian.doubled import pair_matmul, pair_sum
from relent._gaussian.factors import (
    cholesky,
    congruent,
    diagonal_of,
    like_rows,
    matrix_product,
    matvec,
    off_diagonal,
    symmetric,
)
from relent._gaussian.frame import Frame, Restated
from relent._gaussian.quadratic import Quadratic
from relent._gaussian.settings import GoalKind, Settings
from relent._gaussian.spectrum import DiagonalTilt
from relent._kernels import stored


@record
class Attempt:
    """A tilt, found as if the problem were diagonal in a frame.

    Attributes:
        frame: That frame.
        restated: The problem in it.
        tilt: The tilt in it.
        mean: The tilt's mean, in the user's coordinates.
        coupling: The relative error of the covariance that is due to the frame's axes.
        error: That of the whole answer.
    """

    frame: Frame
    restated: Restated
    tilt: DiagonalTilt
    mean: Array
    coupling: Array
    error: Array


def accepted_error(dtype: jnp.dtype) -> float:
    """The relative error that an ok status allows."""
    return 1e-3 if dtype.itemsize < 8 else 1e-6


def assess(
    kind: GoalKind, policy: Gaussian, reward: Quadratic, frame: Frame, restated: Restated, tilt: DiagonalTilt
) -> Attempt:
    """`tilt` with its errors, to first order in what `frame` leaves off the diagonal."""
    spectrum, excess, precision = restated.spectrum, restated.excess, tilt.precision
    z, deviation, skew = tilt.mean(spectrum), precision**-0.5, jnp.max(jnp.abs(excess))
    mean, rounding = frame.centre + matvec(frame.axes, z), epsilon(z)
    left_out = off_diagonal(tilt.multiplier * restated.curvature - excess)
    coupling = jnp.max(matvec(jnp.abs(left_out), deviation) * deviation)
    coupling += skew + (skew + rounding) ** 2 / jnp.min(precision)

    z_error, multiplier_error = matvec(left_out, z) / precision - diagonal_of(excess) * z, tilt.error
    # Near the pole a small change of λ is a large one of the variance.
    pole_distance = jnp.minimum(jnp.min(precision), 1)
    if kind != "multiplier":
        miss = _goal_error(kind, reward, frame, restated, tilt, z, z_error)
        multiplier_error += divide(miss, jnp.abs(jnp.sum(tilt.growth(spectrum)))) / pole_distance

    moved = multiplier_error * pole_distance * tilt.shift(spectrum) / precision
    noise = 2 * rounding * (jnp.abs(spectrum.origin) + jnp.abs(tilt.multiplier * spectrum.slope)) / precision
    mean_error = matvec(jnp.abs(frame.axes), jnp.abs(z_error) + jnp.abs(moved) + noise)
    scale = matvec(jnp.abs(frame.axes), deviation) / len(z) ** (0.5 * (frame.axes.ndim - 1))
    scale += jnp.minimum(jnp.abs(mean), jnp.abs(mean - policy.mean))
    error = jnp.max(jnp.maximum(mean_error - rounding * jnp.abs(mean), 0) / scale) + tilt.reward_error(
        spectrum
    )
    error = coupling + multiplier_error + error
    return Attempt(frame=frame, restated=restated, tilt=tilt, mean=mean, coupling=coupling, error=error)


def _goal_error(
    kind: GoalKind,
    reward: Quadratic,
    frame: Frame,
    restated: Restated,
    tilt: DiagonalTilt,
    z: Array,
    z_error: Array,
) -> Array:
    """By how much a tilt whose mean `z` is off by `z_error` misses its goal, in units of the reward."""
    spectrum, rounding = restated.spectrum, epsilon(z)
    slope = jnp.abs(spectrum.base_slope) / tilt.precision
    miss = jnp.sum(slope * jnp.abs(z_error))
    if kind == "target":
        size = jnp.abs(frame.centre)
        terms = jnp.abs(reward.vector) + matvec(jnp.abs(reward.matrix), size)
        miss += rounding**2 * (jnp.sum(size * terms) + jnp.abs(reward.constant))
        return miss + jnp.abs(jnp.sum(z * matvec(off_diagonal(restated.curvature), z))) / 2
    skewed = matvec(restated.excess, z + spectrum.origin)
    miss += jnp.abs(jnp.sum(spectrum.base_slope / tilt.precision * skewed)) / 2
    # The divergence is a square of the origin, rounded in the frame and again in each factor.
    return miss + 2 * rounding * jnp.sum(slope * jnp.abs(spectrum.origin))


def as_returned(covariance: Array, dtype: jnp.dtype) -> tuple[Array, Array]:
    """`covariance`, made symmetric and rounded as in `dtype`, and whether it is then positive definite."""
    rounded = stored(symmetric(covariance).astype(dtype))
    return rounded.astype(covariance.dtype), jnp.all(jnp.isfinite(cholesky(rounded)))


def rounded_covariance(settings: Settings, last: Attempt, goal: Array) -> tuple[Array, Array]:
    """The covariance as it will be returned, and whether that is positive definite and meets the goal."""
    axes, precision, spectrum = last.frame.axes, last.tilt.precision, last.restated.spectrum
    root = stored(axes * like_rows(precision**-0.5, axes))
    # A narrower answer has under half the digits of an ordinary product.
    narrower = settings.answer_dtype.itemsize < root.dtype.itemsize
    exact = pair_sum(matrix_product(root, root.T)) if narrower else pair_matmul(root, root.T)
    covariance, fits = as_returned(exact.high, settings.answer_dtype)
    fits &= jnp.all(jnp.isfinite(last.mean.astype(settings.answer_dtype)))
    if settings.kind == "multiplier" or root.ndim == 1:
        return covariance, fits
    error = pair_sum(covariance, exact.scaled(-1)).high
    error = congruent(error, last.frame.duals * jnp.sqrt(precision)[None])
    accepted, curvature = accepted_error(settings.answer_dtype), spectrum.curvature / precision
    miss = jnp.abs(jnp.sum(curvature * jnp.diagonal(error))) / 2
    if settings.kind == "radius":
        miss = last.tilt.multiplier * miss + jnp.sum(error**2) / 4
        return covariance, fits & (miss <= accepted * (goal + accepted))
    slope = spectrum.base_slope / precision**1.5
    return covariance, fits & (miss <= accepted * jnp.sum(jnp.abs(curvature) / 2 + jnp.abs(slope)))
