"""The tilt of a diagonal problem, and its multiplier. None of this is differentiated.

In the right axes μ is `N(u, I)` and the reward is `level + Σ (g z − h z² / 2)`. The tilt then has
precisions `p = 1 + λh` and means `(u + λg) / p`, so a trial of λ costs `O(d)`.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from relent._base import Probe, default_tolerance, divide, epsilon, find_root, record
from relent._gaussian.doubled import Pair, pair_sum, pair_times

# An axis is measured from its peak once its precision passes this: its mean is then over halfway there.
_NEAR_PEAK = 2


@record
class Spectrum:
    """The diagonal part of a problem in a frame.

    Attributes:
        curvature: `h`, `(d,)`.
        curvature_low: What its rounding drops.
        slope: `g`, `(d,)`.
        origin: `u`, `(d,)`.
        level: The reward at `z = 0`.
    """

    curvature: Array
    curvature_low: Array
    slope: Array
    origin: Array
    level: Pair

    @property
    def base_slope(self) -> Array:
        """The reward's slope at the mean of μ."""
        return self.slope - self.curvature * self.origin


@record
class DiagonalTilt:
    """λ, the precisions, and the error of λ as a share of the change that would matter."""

    multiplier: Array
    precision: Array
    error: Array

    def mean(self, spectrum: Spectrum) -> Array:
        """The tilt's mean."""
        return spectrum.origin / self.precision + self.multiplier / self.precision * spectrum.slope

    def shift(self, spectrum: Spectrum) -> Array:
        """The tilt's mean less that of μ."""
        return self.multiplier / self.precision * spectrum.base_slope

    def growth(self, spectrum: Spectrum) -> Array:
        """`λψ''(λ)`: the derivative of the expected reward in `log λ`, along each axis."""
        slope, curvature = spectrum.base_slope / self.precision, spectrum.curvature / self.precision
        return self.shift(spectrum) * slope / self.precision + self.multiplier * curvature * curvature / 2

    def divergence(self, spectrum: Spectrum) -> Array:
        """The KL divergence from μ, to full relative precision however small it is."""
        share = self.multiplier * spectrum.curvature / self.precision
        return jnp.sum(self.shift(spectrum) ** 2 + variance_cost(share, self._log_precision(spectrum))) / 2

    def reward(self, spectrum: Spectrum) -> Array:
        """The expected reward."""
        return self._reward_at_mean(spectrum) - jnp.sum(spectrum.curvature / self.precision) / 2

    def reward_error(self, spectrum: Spectrum) -> Array:
        """The rounding of `reward`, relative to its size and to how it varies over the tilt and its shift."""
        z, slope = jnp.abs(self.mean(spectrum)), jnp.abs(spectrum.base_slope / self.precision)
        curvature, reach = jnp.abs(spectrum.curvature), self.precision**-0.5 + jnp.abs(self.shift(spectrum))
        terms = jnp.sum(z * (jnp.abs(spectrum.slope) + curvature * z / 2))
        size = jnp.abs(self.reward(spectrum)) + jnp.sum(slope * reach + curvature / self.precision)
        return epsilon(z) * divide(terms, size)

    def log_partition(self, spectrum: Spectrum) -> Array:
        """`ψ(λ)`."""
        cost = jnp.sum(self.shift(spectrum) ** 2 + self._log_precision(spectrum)) / 2
        return self.multiplier * self._reward_at_mean(spectrum) - cost

    def _reward_at_mean(self, spectrum: Spectrum) -> Array:
        z = self.mean(spectrum)
        return spectrum.level.high + jnp.sum(z * (spectrum.slope - spectrum.curvature * z / 2))

    def _log_precision(self, spectrum: Spectrum) -> Array:
        """`log p`, to full relative precision."""
        added = self.multiplier * spectrum.curvature
        return jnp.where(added > -0.5, jnp.log1p(added), jnp.log(self.precision))


def variance_cost(share: Array, log_precision: Array) -> Array:
    """`log p + 1/p − 1`, twice the divergence of a variance `1/p = 1 − share` from a variance of 1."""
    # It is the series of −log(1 − share) without its first term. Eight terms reach the dtype's
    # precision where the eighth power of `share` is below it.
    series = jnp.zeros_like(share)
    for power in range(9, 1, -1):
        series = series * share + 1 / power
    return jnp.where(jnp.abs(share) < epsilon(share) ** 0.125, share**2 * series, log_precision - share)


def at_multiplier(spectrum: Spectrum, multiplier: Array) -> DiagonalTilt:
    """The tilt with this λ. It has a precision that is not positive if it cannot be normalized."""
    added = pair_times(multiplier, Pair(spectrum.curvature, spectrum.curvature_low))
    return DiagonalTilt(
        multiplier=multiplier, precision=(1 + added.high) + added.low, error=jnp.zeros_like(multiplier)
    )


def for_radius(spectrum: Spectrum, radius: Array, wanted: Array) -> DiagonalTilt:
    """The tilt with λ ≥ 0 whose divergence is `radius`, or with λ = 0 if not `wanted`."""

    def measure(tilt: DiagonalTilt) -> tuple[Array, Array, Array]:
        reached = tilt.divergence(spectrum)
        elasticity = tilt.multiplier * jnp.sum(tilt.growth(spectrum)) / reached
        return jnp.log(reached / radius), elasticity, 2 * epsilon(radius) + jnp.zeros_like(radius)

    start = jnp.sqrt(2 * radius) / _deviation(spectrum)
    return _find(measure, spectrum, jnp.ones_like(radius), start, wanted)


def for_target(spectrum: Spectrum, target: Array, gain: Array, wanted: Array) -> DiagonalTilt:
    """The tilt whose expected reward is `target`, which is `gain` more than under μ."""
    curvature, slope, origin = spectrum.curvature, spectrum.slope, spectrum.origin
    base_slope, sign = spectrum.base_slope, jnp.where(gain < 0, -1, jnp.ones_like(gain))
    needed = pair_sum(target, spectrum.level.scaled(-1)).high

    def measure(tilt: DiagonalTilt) -> tuple[Array, Array, Array]:
        # An axis is measured from its peak once it is nearer that than its start, so that nothing cancels.
        variance, shift, near_peak = 1 / tilt.precision, tilt.shift(spectrum), tilt.precision > _NEAR_PEAK
        share, slope_left = tilt.multiplier * variance * curvature, base_slope * variance
        gained = sign * (shift * base_slope * (1 + variance) + share * curvature) / 2
        left = sign * (slope_left * divide(slope_left, curvature) + curvature * variance) / 2
        at_peak = slope * divide(slope, 2 * curvature)
        at_start = origin * (slope + base_slope) / 2 - curvature / 2
        baselines = jnp.where(near_peak, at_peak, at_start)
        rest = sign * jnp.where(jnp.any(near_peak), needed - jnp.sum(baselines), gain)
        size = jnp.where(jnp.any(near_peak), jnp.abs(needed) + jnp.sum(jnp.abs(baselines)), jnp.abs(gain))
        noise = 2 * epsilon(size) * size
        # A gap that is lost in rounding must leave a root, so that the next frame is centred near it.
        rest = jnp.where(jnp.abs(rest) < noise, -noise, rest)
        over = jnp.sum(jnp.where(near_peak, 0, gained)) + jnp.maximum(-rest, 0)
        under = jnp.sum(jnp.where(near_peak, left, 0)) + jnp.maximum(rest, 0)
        elasticity = sign * jnp.sum(tilt.growth(spectrum) / jnp.where(near_peak, under, over))
        return jnp.log(over / under), elasticity, 2 * noise / jnp.maximum(over, under)

    deviation = _deviation(spectrum)
    return _find(measure, spectrum, sign, jnp.abs(gain) / deviation / deviation, wanted)


def _deviation(spectrum: Spectrum) -> Array:
    """The size of the reward's variation under μ."""
    return jnp.max(jnp.maximum(jnp.abs(spectrum.curvature), jnp.abs(spectrum.base_slope)))


def _find(
    measure: Callable[[DiagonalTilt], tuple[Array, Array, Array]],
    spectrum: Spectrum,
    sign: Array,
    start: Array,
    wanted: Array,
) -> DiagonalTilt:
    """Newton's method for a λ of this `sign`.

    `measure` gives a logarithmic miss, its derivative in `log λ` and its rounding. The unknown is
    `log t`, where `|λ| = t / (1 + t/pole)`: it has no bound, and the precisions follow without cancelling.
    """
    curvature, low = sign * spectrum.curvature, sign * spectrum.curvature_low
    lowest = jnp.minimum(jnp.min(curvature), 0)
    above = (curvature - lowest) + low
    above -= jnp.where(lowest < 0, jnp.min(above), 0)

    def tilt_at(t: Array, error: Array) -> DiagonalTilt:
        return DiagonalTilt(
            multiplier=sign * t / (1 - t * lowest), precision=(1 + t * above) / (1 - t * lowest), error=error
        )

    def probe(t: Array, _: tuple[Array, Array]) -> Probe:
        miss, elasticity, noise = measure(tilt_at(t, t))
        elasticity /= 1 - t * lowest
        proposal, done = t * jnp.exp(-miss / elasticity), jnp.abs(miss) <= default_tolerance(t)
        error = (jnp.where(done, 0, jnp.abs(miss)) + noise) / elasticity
        return Probe(excess=miss, proposal=proposal, done=done, memo=(jnp.where(done, proposal, t), error))

    zero = jnp.zeros_like(start)
    start = jnp.where((start > 0) & (start < jnp.inf), start, 1)
    return tilt_at(*find_root(probe, start, (zero, zero), lower=0.0, wanted=wanted).memo)
