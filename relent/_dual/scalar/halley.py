"""The goals under KL, as equations in `ψ`, and a step of Halley's method for each.

A step is in `t = λ / scale`. It is taken on a transform of the equation that is nearly linear however far
the root is, and then polished by Newton's method on the Taylor polynomial of `ψ`.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from relent._base import epsilon, pytree, record
from relent._dual.options import Noise
from relent._dual.scalar.extent import Extent, extent_for_divergence, extent_for_mean
from relent._dual.scalar.taylor import Expansion, Groups
from relent._kernels import Samples, inside_loop

# Halley's correction may change Newton's step by at most this factor.
_MOST_CORRECTION = 2
# Halley's step leaves a few digits, and each of these doubles them.
_POLISHING_STEPS = {"float32": 1, "float64": 2}
# Below this, the difference of the means at `λ` and `2λ` has lost too many digits to give a curvature.
_RESOLVED_DIFFERENCE = 1e-4


@record
class Position:
    """Where `ψ` was expanded, and what is known there.

    Attributes:
        multiplier: `λ`.
        t: `λ / scale`.
        low: The least `x`.
        high: The largest.
        divergence: `λψ'(λ) − ψ(λ)`.
        rounding: Its error.
        tolerance: The relative residual that counts as solved.
    """

    multiplier: Array
    t: Array
    low: Array
    high: Array
    divergence: Array
    rounding: Array
    tolerance: Array

    @property
    def reach(self) -> Array:
        """The largest `|x|`."""
        return jnp.maximum(self.high, -self.low)


@record
class Step:
    """How far a quantity is above its goal, a move in `t`, and the relative errors before and after it."""

    excess: Array
    move: Array
    error: Array
    error_after: Array


@pytree
class KLEquation(abc.ABC):
    """`quantity(λ) = level`, for a quantity that increases with `λ`."""

    level: Array
    # Whether `λ ≥ 0`, so that a value of `−inf` removes its sample.
    one_sided: ClassVar[bool]
    doubles: ClassVar[bool] = False

    @property
    def is_valid(self) -> Array:
        return self.level >= 0 if self.one_sided else jnp.isfinite(self.level)

    @property
    def is_met_at_zero(self) -> Array:
        return (self.level == 0) & self.one_sided

    @abc.abstractmethod
    def extent(self, samples: Samples, groups: Groups, noise: Noise) -> Extent:
        """The range of the values, and whether the answer is at an end of it."""

    @abc.abstractmethod
    def centre(self, extent: Extent, multiplier: Array, last_mean: Array) -> Array:
        """A point near the mean at `multiplier`, from which to take moments."""

    @abc.abstractmethod
    def halley_step(
        self, here: Expansion, doubled: Expansion, groups: Groups, extent: Extent, at: Position
    ) -> Step:
        """The step from the expansion `here`. If the equation `doubles`, it also has that at `2λ`."""


@pytree
class MeanEquation(KLEquation):
    """`ψ'(λ) = c`. Moments are taken about `c`, so the mean of `x` must be 0."""

    one_sided = False

    def extent(self, samples: Samples, groups: Groups, noise: Noise) -> Extent:
        return extent_for_mean(samples, self.level, noise)

    def centre(self, extent: Extent, multiplier: Array, last_mean: Array) -> Array:
        return inside_loop(extent.centre, multiplier)

    def halley_step(
        self, here: Expansion, doubled: Expansion, groups: Groups, extent: Extent, at: Position
    ) -> Step:
        """Solve for `u = log((mean − low) / (high − mean))`, which is linear in `t` far out.

        As the mean's derivatives are the variance and the third cumulant, with `a = 1/(high − mean)` and
        `b = 1/(mean − low)`: `u' = variance·(a + b)` and `u''/u' = skew/variance + variance·(a − b)`.
        """
        mean, variance = here.mean, here.variance
        b, a = 1 / (mean - at.low), 1 / (at.high - mean)
        newton = -jnp.log1p(mean * a * (1 - at.high / at.low)) / (variance * (b + a))
        second_order = here.skew / variance + variance * (a - b)
        move = rough = _corrected(newton, newton * second_order / 2)
        for _ in range(_POLISHING_STEPS[move.dtype.name]):
            growth, first, second = here.generating_function(move)
            move -= first * (1 + growth) / (second * (1 + growth) - first**2)
        move = jnp.where(here.is_trusted(move, rough), move, rough)
        error = jnp.abs(here.generating_function(move)[1]) + here.remainder(move, at.reach)
        return Step(
            excess=mean, move=move, error=jnp.abs(mean) / here.spread, error_after=error / here.spread
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Growth:
    """A quantity `q` that starts like `κ·t²/2` and saturates, near one multiplier.

    Attributes:
        value: `q`.
        rounding: Its error.
        curvature: `κ = q'/t`.
        curvature_rate: `κ'/κ`.
        after: The gain in `q`, `q'`, and a bound on the gain's error, after a move.
    """

    value: Array
    rounding: Array
    curvature: Array
    curvature_rate: Array
    after: Callable[[Array], tuple[Array, Array, Array]]


@pytree
class DivergenceEquation(KLEquation):
    """`λψ'(λ) − ψ(λ) = radius`, averaged over groups."""

    one_sided = True

    def extent(self, samples: Samples, groups: Groups, noise: Noise) -> Extent:
        return extent_for_divergence(samples, groups, self.level)

    def centre(self, extent: Extent, multiplier: Array, last_mean: Array) -> Array:
        return jnp.fmax(last_mean, extent.high - extent.depth / multiplier)

    def halley_step(
        self, here: Expansion, doubled: Expansion, groups: Groups, extent: Extent, at: Position
    ) -> Step:
        """Solve for `u = −log(limit − q)` as a function of `t²`, where `limit` is the greedy weights' `q`.

        Since `du/d(t²) = κ / (2(limit − q))`, Newton's method gives the rise in `t²`. The correction is the
        mean relative change of that slope over the step, through `κ` and through `limit − q`.
        """
        q, t, limit = self._growth(here, doubled, groups, extent, at), at.t, extent.greedy_divergence
        excess, left = q.value - self.level, limit - q.value
        rise = 2 * left * jnp.log1p(-excess / (limit - self.level)) / q.curvature
        move = rise / (jnp.sqrt(t**2 + rise) + t)
        rate = (
            q.curvature_rate * (t / 2 + move / 3) / (t + move / 2) + q.curvature * (t + move / 2) / left / 2
        )
        rise = _corrected(rise, move * rate)
        move = rough = rise / (jnp.sqrt(t**2 + rise) + t)
        for _ in range(_POLISHING_STEPS[move.dtype.name]):
            gain, slope, _ = q.after(move)
            move -= (excess + gain) / slope
        move = jnp.where(groups.all(here.is_trusted(groups.each(move), groups.each(rough))), move, rough)
        gain, _, truncation = q.after(move)
        size = self.level + jnp.where(at.multiplier == 0, 0, q.rounding / at.tolerance)
        return Step(
            excess=excess,
            move=move,
            error=jnp.abs(excess) / size,
            error_after=(jnp.abs(excess + gain) + truncation) / size,
        )

    def _growth(
        self, here: Expansion, doubled: Expansion, groups: Groups, extent: Extent, at: Position
    ) -> _Growth:
        """The divergence has `q' = t·variance`."""

        def after(move: Array) -> tuple[Array, Array, Array]:
            there = here.moved(groups.each(at.t), groups.each(move))
            error = groups.error(here.remainder(groups.each(move), at.reach)) * (at.t + 2 * jnp.abs(move))
            return groups.mean(there.divergence_gain), (at.t + move) * groups.mean(there.variance), error

        variance = groups.mean(here.variance)
        return _Growth(
            value=at.divergence,
            rounding=at.rounding,
            curvature=variance,
            curvature_rate=groups.mean(here.skew) / variance,
            after=after,
        )


@pytree
class RenyiEquation(DivergenceEquation):
    """`log Σ μ ξ² = ψ(2λ) − 2ψ(λ) = level`: a radius in Rényi's divergence of order 2."""

    doubles = True

    def _growth(
        self, here: Expansion, doubled: Expansion, groups: Groups, extent: Extent, at: Position
    ) -> _Growth:
        """`q'` is twice the rise of the mean from `λ` to `2λ`."""
        t = at.t

        def after(move: Array) -> tuple[Array, Array, Array]:
            near, far = here.moved(t, move), doubled.moved(t, 2 * move)
            error = (
                2 * jnp.abs(move) * (here.remainder(move, at.reach) + doubled.remainder(2 * move, at.reach))
            )
            return far.psi_gain - 2 * near.psi_gain, 2 * (far.mean - near.mean), error

        value = jnp.where(t == 0, 0, doubled.log_mass - 2 * here.log_mass + extent.log_base_mass)
        rise = doubled.mean - here.mean
        curvature = jnp.where(t * rise > _RESOLVED_DIFFERENCE, 2 * rise / t, here.variance + doubled.variance)
        rounding = at.rounding + 4 * epsilon(t) * extent.log_base_mass
        return _Growth(
            value=value,
            rounding=rounding,
            curvature=curvature,
            curvature_rate=jnp.where(t == 0, 3 * here.skew / curvature, 0),
            after=after,
        )


def _corrected(newton: Array, correction: Array) -> Array:
    return newton / jnp.clip(1 + correction, 1 / _MOST_CORRECTION, _MOST_CORRECTION)
