"""Regularizers that are sums of one α-generator over non-negative coordinates."""

import abc

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from relent._base import alpha_series, finite_or_zero, log_or_minus_inf, pytree, tiny
from relent._bregman.arrays import norm
from relent._bregman.fixed_point import fixed_point
from relent._bregman.regularizers import Regularizer
from relent._divergences import KL, Alpha, ReverseKL
from relent._kernels import all_finite

# The series replaces the closed form where `|log(x/y)|·(1 + |a|)` is less than this. So many of its terms
# then reach the precision of float32, and of float64.
_SERIES_REACH = 0.2
_SINGLE_TERMS, _DOUBLE_TERMS = 6, 11
# The expanded form of a divergence divides by `a − 1`, and cancels unless `y` is much less than `x`.
_EXPANDED_ABOVE, _EXPANDED_RATIO = 1.05, 1e-3


class Power(Regularizer):
    """`Σ f(x_i)` for the `f` of `Alpha(a)`, give or take a linear term. It shares that generator's scores."""

    @property
    @abc.abstractmethod
    def generator(self) -> Alpha:
        """The generator `f`."""

    def admits(self, y: Array) -> Array:
        inside = (y > 0) | ((y == 0) & (self.generator.a > 0))
        return all_finite(jnp.where(inside, y, jnp.nan))

    def score(self, x: Array) -> Array:
        generator, positive = self.generator, jnp.where(x > 0, x, 1)
        if generator.member is None:
            # The formula that is not chosen must still have finite derivatives.
            near_kl = generator.origin == 0
            score = jnp.where(
                near_kl, generator.slope(positive), Alpha(jnp.where(near_kl, 2, generator.a)).score(positive)
            )
        else:
            score = generator.score(positive)
        at_zero = jnp.where(generator.a > 1, 1 / (1 - jnp.where(generator.a > 1, generator.a, 2)), -jnp.inf)
        return jnp.where(
            x > 0, score, jnp.where(x == 0, (at_zero - generator.origin).astype(x.dtype), jnp.nan)
        )

    def point(self, score: Array) -> Array:
        """The inverse of `score`: 0 below its range and `inf` above."""
        if self.generator.is_kl:
            return jnp.exp(score)
        generator, fixed = jax.lax.stop_gradient((self.generator, score))
        return fixed_point(_invert, (self, score), generator.density(fixed))

    def divergence(self, x: Array, y: Array, score: Array | None = None) -> Array:
        a, both = self.generator.a, (x > 0) & (y > 0) & (y < jnp.inf)
        inner_x, inner_y = jnp.where(both, x, 1), jnp.where(both, y, 1)
        close = jnp.abs(inner_x - inner_y) < inner_y / 2
        change = jnp.where(close, inner_x - inner_y, 0) / jnp.where(close, inner_y, 1)
        log_ratio = jnp.where(close, jnp.log1p(change), jnp.log(inner_x) - jnp.log(inner_y))
        if self.generator.is_kl:
            far = log_or_minus_inf(x) - (log_or_minus_inf(y) if score is None else score)
            terms = _entropy_terms(x, y, jnp.where(both, log_ratio, far))
        else:
            near = jnp.abs(log_ratio) * (1 + jnp.abs(a)) < _SERIES_REACH
            series = inner_y**a * _series(jnp.where(near, log_ratio, 0), a)
            terms = jnp.where(both & near, series, _power_terms(self.generator, x, y))
            if score is not None:
                # For a > 1 every score below that of zero stands for zero.
                terms += x * finite_or_zero(jnp.maximum(self.score(jnp.zeros_like(x)) - score, 0))
        return jnp.sum(jnp.where((x < 0) | (x == jnp.inf) | (y == jnp.inf), jnp.inf, terms))

    def stability(self, x: Array, score: Array, shift: Array) -> Array:
        """`D(x, y)`, where `x` has the score `score` and `y` has `score − shift`."""
        if self.generator.is_kl:
            return jnp.sum(_entropy_terms(x, jnp.exp(score - shift), shift))
        return self.divergence(x, self.point(score - shift), score - shift)

    def dual_norm(self, x: Array, loss: Array) -> Array:
        # For a > 2 the curvature vanishes at zero, so no coordinate counts as smaller than a typical one.
        size = jnp.where(self.generator.a > 1, jnp.maximum(x, jnp.mean(x)), x)
        return norm(jnp.where(size > 0, size, 1) ** (1 - self.generator.a / 2) * loss)


@pytree
class NegativeEntropy(Power):
    """`R(x) = Σ x log x` on `x ≥ 0`. Its divergence is `Σ x log(x/y) − x + y`, the generalized KL."""

    @property
    def generator(self) -> Alpha:
        return KL()

    @property
    def origin(self) -> ArrayLike:
        return 1.0

    def evaluate(self, x: Array) -> Array:
        return jnp.sum(jnp.where(x < 0, jnp.inf, x * jnp.log(jnp.where(x > 0, x, 1))))


@pytree
class LogBarrier(Power):
    """`R(x) = −Σ log x` on `x > 0`. Its divergence is `Σ x/y − log(x/y) − 1`, that of Itakura and Saito."""

    @property
    def generator(self) -> Alpha:
        return ReverseKL()

    def evaluate(self, x: Array) -> Array:
        return -jnp.sum(jnp.log(jnp.maximum(x, 0)))


@pytree
class Tsallis(Power):
    """`R(x) = Σ (x^q − 1 − q(x − 1)) / (q(q − 1))` on `x ≥ 0`, for any real `q`.

    `q = 1` has the geometry of `NegativeEntropy` and `q = 0` that of `LogBarrier`. `q = ½` is the usual
    choice for bandits, and `q > 1` gives sparse projections. `q` is traced as `Alpha`'s exponent is.
    """

    alpha: Alpha

    def __init__(self, q: ArrayLike) -> None:
        vars(self).update(alpha=Alpha(q))

    def __repr__(self) -> str:
        return f"Tsallis({self.q})"

    @property
    def q(self) -> Array | float:
        """The exponent."""
        return self.alpha.a

    @property
    def generator(self) -> Alpha:
        return self.alpha

    @property
    def origin(self) -> ArrayLike:
        return self.alpha.origin

    def is_valid(self) -> ArrayLike:
        return jnp.isfinite(self.q)

    def evaluate(self, x: Array) -> Array:
        return self.divergence(x, jnp.ones_like(x))


def _invert(data: tuple[Power, Array], x: Array, _: None) -> Array:
    """One Newton step toward the point that has the score."""
    regularizer, score = data
    free = regularizer.generator.is_free(x)
    inner = jnp.where(free, x, 1)
    return x + regularizer.generator.inverse_curvature(inner) * jnp.where(
        free, score - regularizer.score(inner), 0
    )


def _series(t: Array, a: Array | float) -> Array:
    """`f(eᵗ)` for small `t`."""
    return alpha_series(t, a, _DOUBLE_TERMS if t.dtype == jnp.float64 else _SINGLE_TERMS) * t * t


def _entropy_terms(x: Array, y: Array, log_ratio: Array) -> Array:
    """`x·log(x/y) − x + y`."""
    near, finite = jnp.abs(log_ratio) < _SERIES_REACH / 2, jnp.isfinite(log_ratio)
    far = jnp.where(finite | (x == 0), x * finite_or_zero(log_ratio) + (y - x), x + jnp.inf)
    return jnp.where(near, y * _series(jnp.where(near, log_ratio, 0), 1.0), far)


def _power_terms(generator: Alpha, x: Array, y: Array) -> Array:
    """`yᵃ f(x/y)`, expanded where `a` is well above 1 and that form would overflow or divide by zero."""
    a, steep = generator.a, generator.a > _EXPANDED_ABOVE
    expand = steep & ((y < _EXPANDED_RATIO * x) | (x == 0)) | (a > 1) & (y == 0)
    b = jnp.where(a > 1, a, 2).astype(x.dtype)

    def power(z: Array, exponent: Array) -> Array:
        return jnp.where(z > 0, jnp.where(z > 0, z, 1) ** exponent, 0)

    expanded = power(x, b) / (b * (b - 1)) + power(y, b) / b - x * power(y, b - 1) / (b - 1)
    usual = ~expand & (y > 0) & (y < jnp.inf) & ~(x < 0)
    inner = jnp.where(usual, y, 1)
    ratio = jnp.where(usual, x, 1) / inner
    scaled = inner**a * generator.value(jnp.where(x > 0, jnp.maximum(ratio, tiny(x)), ratio))
    return jnp.where(expand, expanded, jnp.where(usual, scaled, jnp.where(x == 0, 0, x + jnp.inf)))
