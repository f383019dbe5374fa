"""The α-divergences and their four named members."""

import numbers

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from relent._base import huge, log, log_or_minus_inf, pytree, static
from relent._data import as_number
from relent._divergences.base import Divergence

_NAMES = {1.0: "KL", 0.0: "ReverseKL", 2.0: "ChiSquared", 0.5: "Hellinger"}
# Closer to KL than this, the limit of f' is so far away that scores measured from it lose digits.
_NEAR_KL = 0.1


@pytree
class Alpha(Divergence):
    """The α-divergence, `f(x) = (x^a − 1 − a(x − 1)) / (a(a − 1))`, for any real `a`.

    `a > 1` can give zero weights, and `a ≤ 0` never does. The numbers 1, 0, 2 and ½ select the code
    of the named members. Any other `a` is traced: changing it does not recompile, and it has derivatives.
    """

    exponent: Array | float | None
    member: float | None = static()

    def __init__(self, a: ArrayLike) -> None:
        named = isinstance(a, numbers.Real) and float(a) in _NAMES
        a = as_number(a, "a")
        vars(self).update(exponent=None if named else a, member=a if named else None)

    @property
    def a(self) -> Array | float:
        """The exponent."""
        return self.exponent if self.member is None else self.member  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"Alpha({self.a})" if self.member is None else f"{_NAMES[self.member]}()"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Alpha) and bool(self.a == other.a)

    def __hash__(self) -> int:
        return hash(self.a)

    @property
    def is_kl(self) -> bool:
        return self.member == 1

    @property
    def may_be_steep(self) -> bool:
        return self.member is None

    def is_valid(self, like: Array) -> ArrayLike:
        return self.member is not None or jnp.isfinite(self.a)

    @property
    def origin(self) -> Array | float:
        if self.member is not None:
            return 0.0 if self.is_kl else 1 / (1 - self.member)
        return jnp.where(self._is_near_kl, 0, 1 / (1 - jnp.where(self._is_near_kl, 0, self.a)))

    @property
    def _is_near_kl(self) -> ArrayLike:
        return (self.a > 1 - _NEAR_KL) & (self.a < 1 + _NEAR_KL)

    def forbids_zero(self, like: Array) -> ArrayLike:
        return self.a <= 0

    def value(self, density: Array) -> Array:
        return self.cost(jnp.ones_like(density), density)

    def cost(self, base: Array, density: Array) -> Array:
        # The base weight goes in first: where it is tiny, f of the density alone can overflow.
        a = self.a
        if self.member == 2:
            return base * (density - 1) * (density - 1) / 2
        x = jnp.where(density == 0, 1, density)
        if self.member == 0.5:
            return base * jnp.where(density == 0, 2, 2 * ((x - 1) / (jnp.sqrt(x) + 1)) ** 2)
        # Two arrangements of f, each free of the other's division by zero.
        high = a >= 0.5
        power = _box_cox(log(x), a - _either(high, 1, 0))
        inside = (base * _either(high, x, 1) * power - base * (x - 1)) / (a - _either(high, 0, 1))
        at_zero = _either(a > 0, 1 / _either(a > 0, a, 1), jnp.inf)
        return jnp.where(density == 0, base * at_zero, inside)

    def slope(self, density: Array) -> Array:
        return density - 1 if self.member == 2 else _box_cox(log(density), self.a - 1)

    def inverse_curvature(self, density: Array) -> Array:
        # Capped before the power, so that neither it nor its derivative overflows.
        cap = huge(density) ** (1 / _either(self.a < 1, 2.25 - self.a, 1))
        return _power(jnp.minimum(density, jax.lax.stop_gradient(cap)), 2 - self.a)

    def score(self, density: Array) -> Array:
        if self.is_kl:
            return log_or_minus_inf(density)
        return _either(self._is_near_kl, self.slope(density), _power(density, self.a - 1) / (self.a - 1))

    def density(self, score: Array) -> Array:
        if self.is_kl:
            return jnp.exp(score)
        b = self.a - 1
        scaled = b * score
        if self.member is not None:
            return _power(jnp.maximum(scaled, 0), 1 / b)
        log_base = jnp.where(
            self._is_near_kl, jnp.log1p(jnp.maximum(scaled, -1)), log(jnp.maximum(scaled, 0))
        )
        return jnp.exp(jnp.where(b == 0, score, log_base / b))

    def conjugate(self, slope: Array) -> Array:
        return jnp.expm1(slope) if self.is_kl else super().conjugate(slope)


@pytree
class KL(Alpha):
    """Relative entropy `Σ π log(π/μ)`, which is `Alpha(1)`: exponential tilting, raking."""

    def __init__(self) -> None:
        Alpha.__init__(self, 1)


@pytree
class ReverseKL(Alpha):
    """`Σ μ log(μ/π)`, which is `Alpha(0)`: empirical likelihood. No weight can be zero."""

    def __init__(self) -> None:
        Alpha.__init__(self, 0)


@pytree
class ChiSquared(Alpha):
    """Half of Pearson's `Σ (π − μ)²/μ`, which is `Alpha(2)`: linear calibration, cut off at zero."""

    def __init__(self) -> None:
        Alpha.__init__(self, 2)


@pytree
class Hellinger(Alpha):
    """`2 Σ (√π − √μ)²`, which is `Alpha(0.5)`."""

    def __init__(self) -> None:
        Alpha.__init__(self, 0.5)


def _either(condition: ArrayLike, chosen: ArrayLike, otherwise: ArrayLike) -> Array:
    """`jnp.where` that costs nothing when the condition is known while tracing."""
    if isinstance(condition, bool):
        return chosen if condition else otherwise  # type: ignore[return-value]
    return jnp.where(condition, chosen, otherwise)


def _box_cox(log_x: Array, power: Array | float) -> Array:
    """`(x^p − 1) / p`, with its series at `p = 0` so that derivatives in `p` hold there too."""
    if isinstance(power, float) and power == 0:
        return log_x
    z = power * log_x
    flat = power == 0
    return _either(flat, log_x * (1 + z / 2 + z**2 / 6), jnp.expm1(z) / _either(flat, 1, power))


def _power(x: Array, power: Array | float) -> Array:
    if isinstance(power, float) and (2 * power).is_integer():
        whole = jax.lax.integer_pow(x, int(power // 1))
        return whole * jnp.sqrt(x) if power % 1 else whole
    return jnp.exp(power * log(x))
