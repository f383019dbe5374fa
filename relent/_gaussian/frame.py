"""Coordinates in which the policy is nearly `N(origin, I)` and the reward's matrix nearly diagonal.

An eigensolver finds small curvatures only to the rounding of the largest, and a reward expanded about
a distant point cancels. So a frame is only a guess: the problem is restated in it to twice the precision,
and what that shows to be off the diagonal corrects the frame. None of this is differentiated.
"""

import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, iterate, matmul, record
from relent._gaussian.distribution import Gaussian
from relent._gaussian.doubled import Pair, pair_dot, pair_matmul, pair_matmuls, pair_matvec, pair_sum
from relent._gaussian.factors import (
    cholesky,
    congruent,
    diagonal_of,
    identity_like,
    invert_factor,
    matvec,
    off_diagonal,
    symmetric,
)
from relent._gaussian.quadratic import Quadratic, substitute
from relent._gaussian.spectrum import Spectrum

# Jacobi's method converges quadratically, so a nearly diagonal matrix needs far fewer sweeps than this.
_MOST_SWEEPS = 10


@record
class Frame:
    """The coordinates `z` of `x = centre + axes·z`. `duals` is the inverse of the transpose of `axes`."""

    centre: Array
    axes: Array
    duals: Array


@record
class Restated:
    """A problem in a frame.

    Attributes:
        spectrum: Its diagonal part.
        excess: The covariance less the identity.
        curvature: `−2` times the reward's matrix.
    """

    spectrum: Spectrum
    excess: Array
    curvature: Array


def first_frame(mean: Array, factor: Array, matrix: Array) -> Frame:
    """The frame at `mean` that an eigensolver gives, from the covariance's Cholesky `factor`."""
    duals = invert_factor(factor).T
    if factor.ndim == 1:
        return Frame(centre=mean, axes=factor, duals=duals)
    rotation = jnp.linalg.eigh(congruent(symmetric(matrix), factor))[1]
    return Frame(centre=mean, axes=matmul(factor, rotation), duals=matmul(duals, rotation))


def restate(policy: Gaussian, reward: Quadratic, frame: Frame) -> Restated:
    """The problem in `frame`."""
    centre, axes, duals = frame.centre, frame.axes, frame.duals
    square, matrix_axes = pair_matmuls([axes, reward.matrix], [-axes.T, axes])
    excess = congruent(pair_sum(policy.covariance, square).high, duals)
    half = pair_matmul(axes.T, matrix_axes)
    curvature = pair_sum(half, half.transposed()).scaled(-1)
    level, gradient = value_and_gradient(reward, centre)

    # The origin is axesᵀ Σ⁻¹ (mean − centre), with one step of iterative refinement for the inverse.
    offset = pair_sum(policy.mean, -centre)
    solved = matvec(duals, matvec(duals.T, offset.high))
    residual = pair_sum(offset, pair_matvec(policy.covariance, -solved)).high
    origin = pair_matvec(axes.T, solved).high + matvec(duals.T, residual)

    # An axis that is too short by a rounding understates its curvature, which shows near the pole.
    high, low = map(diagonal_of, curvature)
    low += high * diagonal_of(excess)
    slope = pair_matvec(axes.T, gradient).high
    spectrum = Spectrum(curvature=high, curvature_low=low, slope=slope, origin=origin, level=level)
    return Restated(spectrum=spectrum, excess=excess, curvature=curvature.high)


def restate_roughly(reward: Quadratic, frame: Frame) -> Restated:
    """`restate` in ordinary precision, for a first frame that is taken to be right."""
    white, zeros = substitute(reward, frame.centre, frame.axes), jnp.zeros_like(frame.centre)
    curvature, level = -2 * white.matrix, pair_sum(white.constant)
    spectrum = Spectrum(
        curvature=diagonal_of(curvature), curvature_low=zeros, slope=white.vector, origin=zeros, level=level
    )
    return Restated(spectrum=spectrum, excess=jnp.zeros_like(curvature), curvature=curvature)


def value_and_gradient(reward: Quadratic, x: Array) -> tuple[Pair, Pair]:
    """The reward and its gradient at `x`, to twice the precision."""
    half = pair_sum(reward.vector, pair_matvec(reward.matrix, x))
    value = pair_sum(reward.constant, pair_dot(x, half))
    return value, pair_sum(half, pair_matvec(reward.matrix.T, x))


def diagonalize(frame: Frame, restated: Restated) -> Frame:
    """`frame`, turned so that the problem as `restated` in it is diagonal."""
    # With the most curved axes first, a triangular correction mixes none of them into a flatter one.
    order = jnp.argsort(-jnp.abs(restated.spectrum.curvature))
    excess, curvature = (x[order][:, order] for x in (restated.excess, restated.curvature))
    factor = cholesky(identity_like(excess) + excess)
    axes = matmul(frame.axes[:, order], factor)
    duals = matmul(frame.duals[:, order], invert_factor(factor).T)
    rotation = jacobi(congruent(curvature, factor))
    return Frame(centre=frame.centre, axes=matmul(axes, rotation), duals=matmul(duals, rotation))


def jacobi(matrix: Array) -> Array:
    """The eigenvectors of a nearly diagonal matrix by Jacobi's method, which spares small eigenvalues."""
    size = len(matrix)
    index = jnp.arange(size, dtype=jnp.int32)

    def rotate(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, matrix, rotation = state
        # Disjoint pairs rotate at once, and `size` such rounds meet every pair.
        partner = (count - index) % size
        side = jnp.sign(partner - index).astype(matrix.dtype)
        entry = matrix[jnp.minimum(index, partner), jnp.maximum(index, partner)] * side**2
        gap = (jnp.diagonal(matrix) - jnp.diagonal(matrix)[partner]) / 2
        tangent = divide(
            entry * jnp.where(gap == 0, side, jnp.sign(gap)), jnp.abs(gap) + jnp.hypot(gap, entry)
        )

        def mix(x: Array) -> Array:
            return (x + x[:, partner] * tangent[None]) / jnp.sqrt(1 + tangent**2)[None]

        cleared = (index[None] == partner[:, None]) & (side != 0)[None]
        return count + 1, jnp.where(cleared, 0, mix(mix(matrix).T)), mix(rotation)

    def going(state: tuple[Array, Array, Array]) -> Array:
        count, matrix, _ = state
        root = jnp.sqrt(jnp.abs(jnp.diagonal(matrix)))
        coupled = jnp.abs(off_diagonal(matrix)) > 4 * epsilon(matrix) * jnp.outer(root, root)
        return jnp.any(coupled) & (count < _MOST_SWEEPS * size)

    return iterate(going, rotate, (jnp.int32(0), matrix, identity_like(matrix)))[2]
