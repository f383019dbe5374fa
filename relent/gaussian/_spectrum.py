"""Finding the multiplier. None of this is differentiated.

In the right axes μ is `N(0, I)` and the reward is `level + Σ (g z − h z² / 2)`. The tilt then has
precisions `p = 1 + λh` and means `λg / p`, so a trial of λ costs `O(d)`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from relent._linalg import divide, epsilon, matmul
from relent._root import Probe, default_tolerance, find_root
from relent.gaussian.quadratic import Quadratic
from relent.status import Status


class Spectrum(NamedTuple):
    """A reward under `N(0, I)`, along the axes of its matrix (`None` if that is diagonal)."""

    curvature: Array
    slope: Array
    level: Array
    axes: Array | None


class Multiplier(NamedTuple):
    """λ, a `Status`, and whether λ moves with the data."""

    value: Array
    status: Array
    free: Array


def decompose(reward: Quadratic) -> Spectrum:
    """The spectrum of a reward with a symmetric matrix."""
    if reward.matrix.ndim == 1:
        return Spectrum(-2 * reward.matrix, reward.vector, reward.constant, None)
    curvature, axes = jnp.linalg.eigh(-2 * reward.matrix)
    slope = matmul(reward.vector, axes)
    # Rounding must not turn a flat direction into one along which the reward is unbounded.
    noise = 4 * epsilon(slope)
    flat = jnp.abs(curvature) <= noise * jnp.max(jnp.abs(curvature))
    level = flat & (jnp.abs(slope) <= 4 * noise * jnp.max(jnp.abs(slope)))
    return Spectrum(jnp.where(flat, 0, curvature), jnp.where(level, 0, slope), reward.constant, axes)


def divergence(curvature: Array, slope: Array, multiplier: Array) -> Array:
    """The KL divergence of the tilt, to full relative precision however small it is."""
    bend = multiplier * curvature
    share = bend / (1 + bend)
    # log(p) + 1/p − 1 is the series of −log(1 − share) without its first term.
    series = share**2 * jnp.polyval(1 / jnp.arange(9, 1, -1, dtype=share.dtype), share)
    spread = jnp.where(jnp.abs(share) < epsilon(share) ** 0.125, series, jnp.log1p(bend) - share)
    return jnp.sum((multiplier * slope / (1 + bend)) ** 2 + spread) / 2


def at_multiplier(spectrum: Spectrum, multiplier: Array) -> Multiplier:
    """The given λ, which is invalid if the tilt cannot be normalized."""
    valid = jnp.isfinite(multiplier) & jnp.all(1 + multiplier * spectrum.curvature > 0)
    return Multiplier(multiplier, _status((~valid, Status.INVALID_INPUT)), valid)


def for_radius(spectrum: Spectrum, radius: Array) -> Multiplier:
    """The λ ≥ 0 at which the divergence is `radius`."""
    curvature, slope, scale = _normalize(spectrum)
    valid = jnp.isfinite(radius) & (radius >= 0)
    free = valid & (radius > 0) & (scale > 0)

    def measure(multiplier: Array) -> tuple[Array, Array]:
        reached = divergence(curvature, slope, multiplier)
        return jnp.log(reached / radius), multiplier * _mean_growth(curvature, slope, multiplier) / reached

    root, found = _find(measure, jnp.sqrt(2 * radius), curvature, free)
    status = _status(
        (~valid, Status.INVALID_INPUT),
        ((scale == 0) & (radius > 0), Status.BOUNDARY),
        (free & ~found, Status.NOT_CONVERGED),
    )
    return Multiplier(jnp.where(free, root / scale, 0), status, free)


def for_target(spectrum: Spectrum, target: Array) -> Multiplier:
    """The λ at which the expected reward is `target`."""
    curvature, slope, scale = _normalize(spectrum)
    change = target - spectrum.level + jnp.sum(spectrum.curvature) / 2
    # A lower target for R is a higher one for −R.
    sign = jnp.where(change < 0, -1, jnp.ones_like(change))
    curvature, gain = sign * curvature, jnp.abs(change) / scale
    bounded = jnp.all((curvature > 0) | ((curvature == 0) & (slope == 0)))
    peaks = divide(slope**2, 2 * curvature)
    gap = sign * (spectrum.level - target) / scale + jnp.sum(peaks)
    beyond = jnp.isinf(target) | (bounded & ~(gap > 8 * epsilon(gap) * jnp.sum(peaks)))
    infeasible = (change != 0) & (beyond | (scale == 0))
    # Of the gain over the base mean and the gap left to the peak, the smaller is known more precisely.
    near_peak = bounded & (gap < gain)

    def measure(multiplier: Array) -> tuple[Array, Array]:
        variance = 1 / (1 + multiplier * curvature)
        gained = jnp.sum(multiplier * variance * (slope**2 * (1 + variance) + curvature**2)) / 2
        left = jnp.sum(variance * (peaks * variance + curvature / 2))
        elasticity = _mean_growth(curvature, slope, multiplier) / jnp.where(near_peak, left, gained)
        return jnp.log(jnp.where(near_peak, gap / left, gained / gain)), elasticity

    wanted = (change != 0) & ~infeasible & ~jnp.isnan(target)
    root, found = _find(measure, gain, curvature, wanted)
    status = _status(
        (jnp.isnan(target), Status.INVALID_INPUT),
        (infeasible, Status.INFEASIBLE),
        (wanted & ~found, Status.NOT_CONVERGED),
    )
    return Multiplier(jnp.where(wanted, sign * root / scale, 0), status, scale > 0)


def _normalize(spectrum: Spectrum) -> tuple[Array, Array, Array]:
    """The curvature and slope in units of the reward's deviation under μ, and that deviation."""
    largest = jnp.maximum(jnp.max(jnp.abs(spectrum.curvature)), jnp.max(jnp.abs(spectrum.slope)))
    variance = jnp.sum(divide(spectrum.slope, largest) ** 2 + divide(spectrum.curvature, largest) ** 2 / 2)
    scale = largest * jnp.sqrt(variance)
    return divide(spectrum.curvature, scale), divide(spectrum.slope, scale), scale


def _mean_growth(curvature: Array, slope: Array, multiplier: Array) -> Array:
    """`λψ''(λ)`: the derivative of the expected reward in `log λ`."""
    variance = 1 / (1 + multiplier * curvature)
    return jnp.sum(multiplier * variance * variance * (slope**2 * variance + curvature**2 / 2))


def _find(
    measure: Callable[[Array], tuple[Array, Array]], start: Array, curvature: Array, wanted: Array
) -> tuple[Array, Array]:
    """Newton's method in `log λ`, on a `measure` that gives a logarithmic miss and its derivative."""
    pole = jnp.where(jnp.min(curvature) < 0, -1 / jnp.min(curvature), jnp.inf)
    tolerance = default_tolerance(start)

    def probe(multiplier: Array, _: Array) -> Probe:
        miss, elasticity = measure(multiplier)
        proposal = multiplier * jnp.exp(-miss / elasticity)
        # Near the pole the last bit of λ moves the miss by more than the tolerance.
        allowed = jnp.clip(2 * epsilon(miss) * elasticity, tolerance, tolerance**0.5)
        return Probe(miss, proposal, jnp.abs(miss) <= allowed, proposal)

    root = find_root(probe, jnp.minimum(start, pole / 2), start, lower=0.0, upper=pole, wanted=wanted)
    return root.memo, root.converged


def _status(*cases: tuple[Array, Status]) -> Array:
    """The status of the first case that holds, or `SOLVED`."""
    status = jnp.int32(Status.SOLVED)
    for holds, outcome in reversed(cases):
        status = jnp.where(holds, outcome.value, status)
    return status
