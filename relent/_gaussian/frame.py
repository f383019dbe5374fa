"""Coordinates in which the policy is nearly `N(origin, I)` and the reward's matrix nearly diagonal.

An eigensolver finds small curvatures only to the rounding of the largest, and a reward expanded about
a distant point cancels. So a frame is only a guess: the problem is read in it to twice the precision,
and what that reading shows to be off the diagonal corrects the frame. None of this is differentiated.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, iterate, matmul
from relent._gaussian import doubled as _doubled
from relent._gaussian import factors
from relent._gaussian.distribution import Gaussian
from relent._gaussian.doubled import Pair
from relent._gaussian.quadratic import Quadratic, substitute
from relent._gaussian.spectrum import Spectrum

_MOST_SWEEPS = 10


class Frame(NamedTuple):
    """The coordinates `z` of `x = centre + axes·z`. `duals` is the inverse of the transpose of `axes`."""

    centre: Array
    axes: Array
    duals: Array


class Reading(NamedTuple):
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
    duals = factors.inverse(factor).T
    if factor.ndim == 1:
        return Frame(mean, factor, duals)
    turn = jnp.linalg.eigh(factors.congruent(matrix / 2 + matrix.T / 2, factor))[1]
    return Frame(mean, matmul(factor, turn), matmul(duals, turn))


def read(policy: Gaussian, reward: Quadratic, frame: Frame) -> Reading:
    """The problem in `frame`."""
    centre, axes, duals = frame
    # One loop for two products halves what they cost to compile.
    both = jax.vmap(_doubled.product)(jnp.stack([axes, reward.matrix]), jnp.stack([-axes.T, axes]))
    square, bent = map(Pair, *both)
    excess = factors.congruent(_doubled.add(policy.covariance, square).high, duals)
    half = _doubled.product(axes.T, bent)
    curvature = _doubled.add(half, half.transposed()).scaled(-1)
    level, gradient = expand(reward, centre)

    offset = _doubled.add(policy.mean, -centre)
    pull = factors.apply(duals, factors.apply(duals.T, offset.high))
    missed = _doubled.add(offset, _doubled.apply(policy.covariance, -pull)).high
    origin = _doubled.apply(axes.T, pull).high + factors.apply(duals.T, missed)

    # An axis that is too short by a rounding understates its curvature, which shows near the pole.
    along, fine = map(factors.diagonal, curvature)
    fine += along * factors.diagonal(excess)
    spectrum = Spectrum(along, fine, _doubled.apply(axes.T, gradient).high, origin, level)
    return Reading(spectrum, excess, curvature.high)


def skim(reward: Quadratic, frame: Frame) -> Reading:
    """`read` in ordinary precision, for a first frame that is taken to be right."""
    white, zeros = substitute(reward, frame.centre, frame.axes), jnp.zeros_like(frame.centre)
    curvature = -2 * white.matrix
    spectrum = Spectrum(factors.diagonal(curvature), zeros, white.vector, zeros, _doubled.add(white.constant))
    return Reading(spectrum, jnp.zeros_like(curvature), curvature)


def expand(reward: Quadratic, x: Array) -> tuple[Pair, Pair]:
    """The reward and its gradient at `x`."""
    half = _doubled.add(reward.vector, _doubled.apply(reward.matrix, x))
    value = _doubled.add(reward.constant, _doubled.dot(x, half))
    return value, _doubled.add(half, _doubled.apply(reward.matrix.T, x))


def straighten(frame: Frame, reading: Reading) -> Frame:
    """`frame` turned to the axes that its `reading` shows."""
    # With the stiffest axes first, a triangular correction mixes none of them into a softer one.
    order = jnp.argsort(-jnp.abs(reading.spectrum.curvature))
    excess, curvature = (x[order][:, order] for x in (reading.excess, reading.curvature))
    factor = factors.cholesky(factors.identity(excess) + excess)
    axes = matmul(frame.axes[:, order], factor)
    duals = matmul(frame.duals[:, order], factors.inverse(factor).T)
    turn = _jacobi(factors.congruent(curvature, factor))
    return Frame(frame.centre, matmul(axes, turn), matmul(duals, turn))


def _jacobi(matrix: Array) -> Array:
    """The eigenvectors of a nearly diagonal matrix by Jacobi's method, which spares small eigenvalues."""
    size = len(matrix)
    index = jnp.arange(size, dtype=jnp.int32)

    def rotate(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, matrix, turn = state
        # Disjoint pairs turn at once, and `size` such rounds meet every pair.
        partner = (count - index) % size
        side = jnp.sign(partner - index).astype(matrix.dtype)
        link = matrix[jnp.minimum(index, partner), jnp.maximum(index, partner)] * side**2
        gap = (jnp.diagonal(matrix) - jnp.diagonal(matrix)[partner]) / 2
        tangent = divide(link * jnp.where(gap == 0, side, jnp.sign(gap)), jnp.abs(gap) + jnp.hypot(gap, link))

        def mix(x: Array) -> Array:
            return (x + x[:, partner] * tangent[None]) / jnp.sqrt(1 + tangent**2)[None]

        cleared = (index[None] == partner[:, None]) & (side != 0)[None]
        return count + 1, jnp.where(cleared, 0, mix(mix(matrix).T)), mix(turn)

    def going(state: tuple[Array, Array, Array]) -> Array:
        count, matrix, _ = state
        root = jnp.sqrt(jnp.abs(jnp.diagonal(matrix)))
        coupled = jnp.abs(factors.off_diagonal(matrix)) > 4 * epsilon(matrix) * jnp.outer(root, root)
        return jnp.any(coupled) & (count < _MOST_SWEEPS * size)

    return iterate(going, rotate, (jnp.int32(0), matrix, factors.identity(matrix)))[2]
