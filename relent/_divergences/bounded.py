"""Divergences that keep the density within a range."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from relent._base import log, pytree, static
from relent._data import Axes, as_kept, as_number, axes_of, shorten
from relent._divergences.alpha import KL
from relent._divergences.base import Divergence


@pytree
class Bounded(Divergence):
    """`divergence` with `lower ≤ ξ ≤ upper`: weight caps, trimmed calibration and CVaR.

    The limits bound the ratio `ξ = π/μ` of the normalized weights. Each is a number or one value per
    sample, and is traced. A Series is matched to the samples by its index. Weights exist if
    `0 ≤ lower ≤ upper` for each sample and `Σ μ·lower ≤ 1 ≤ Σ μ·upper`; otherwise the status is
    `INVALID_INPUT`. So single numbers must enclose 1, but some samples may have a cap below it.

    `maximize(losses, inf, divergence=Bounded(KL(), 0, 1/α))` has the mean of the worst fraction `α` of
    the losses as its `mean`.
    """

    divergence: Divergence
    lower: Array | float
    upper: Array | float
    # The labels of the two limits. They are static, so that they pass through the caller's `jit`.
    axes: tuple[Axes, Axes] = static(repr=False)

    def __init__(self, divergence: Divergence, lower: ArrayLike = 0.0, upper: ArrayLike = jnp.inf) -> None:
        if not isinstance(divergence, Divergence):
            raise TypeError(
                f"Bounded needs a divergence such as relent.KL() first, not {shorten(repr(divergence))}."
            )
        argument = "a limit of Bounded"
        vars(self).update(
            divergence=divergence,
            lower=as_kept(lower, argument),
            upper=as_kept(upper, argument),
            axes=(axes_of(lower, argument), axes_of(upper, argument)),
        )

    @property
    def is_bounded(self) -> bool:
        return True

    @property
    def limits(self) -> tuple[Array | float, Array | float]:
        lower, upper = self.divergence.limits
        return jnp.where(self.lower < lower, lower, self.lower), jnp.where(
            self.upper > upper, upper, self.upper
        )

    @property
    def origin(self) -> Array | float:
        return self.divergence.origin

    @property
    def unclipped(self) -> Divergence:
        return self.divergence.unclipped

    def map_limits(self, function: Callable[[Array], Array]) -> Divergence:
        limits = (function(x) if jnp.ndim(x) else x for x in (self.lower, self.upper))  # type: ignore[arg-type]
        return Bounded(self.divergence.map_limits(function), *limits)

    def is_valid(self, like: Array) -> ArrayLike:
        return jnp.all(self.lower <= self.upper) & self.divergence.is_valid(like)

    def forbids_zero(self, like: Array) -> ArrayLike:
        return jnp.all(self.lower <= 0) & self.divergence.forbids_zero(like)

    def value(self, density: Array) -> Array:
        return self.divergence.value(density)

    def slope(self, density: Array) -> Array:
        return self.divergence.slope(density)

    def inverse_curvature(self, density: Array) -> Array:
        return self.divergence.inverse_curvature(density)

    def score(self, density: Array) -> Array:
        return self.divergence.score(density)

    def density(self, score: Array) -> Array:
        return jnp.clip(self.divergence.density(score), *self.limits)


@pytree
class Logit(Divergence):
    """Deville and Särndal's logit distance, which keeps `lower < ξ < upper` smoothly.

    With `l = lower`, `u = upper` and `0 ≤ l < 1 < u < inf`,
    `f(x) = ((x − l) log((x − l)/(1 − l)) + (u − x) log((u − x)/(u − 1))) · (1 − l)(u − 1)/(u − l)`.
    """

    lower: Array | float
    upper: Array | float

    def __init__(self, lower: ArrayLike, upper: ArrayLike) -> None:
        vars(self).update(lower=as_number(lower, "lower"), upper=as_number(upper, "upper"))

    @property
    def is_bounded(self) -> bool:
        return True

    @property
    def limits(self) -> tuple[Array | float, Array | float]:
        return self.lower, self.upper

    @property
    def may_be_steep(self) -> bool:
        return False

    def is_valid(self, like: Array) -> ArrayLike:
        return (self.lower >= 0) & (self.lower < 1) & (self.upper > 1) & jnp.isfinite(self.upper)

    @property
    def _steepness(self) -> Array | float:
        return 1 / (1 - self.lower) + 1 / (self.upper - 1)

    def _rooms(self, density: Array) -> tuple[Array, Array]:
        """The distances to the two limits, in units of those of `ξ = 1`."""
        return (density - self.lower) / (1 - self.lower), (self.upper - density) / (self.upper - 1)

    def forbids_zero(self, like: Array) -> ArrayLike:
        return False

    def value(self, density: Array) -> Array:
        below, above = self._rooms(density)
        return ((1 - self.lower) * KL().value(below) + (self.upper - 1) * KL().value(above)) / self._steepness

    def slope(self, density: Array) -> Array:
        below, above = self._rooms(density)
        return log(below / above) / self._steepness

    def inverse_curvature(self, density: Array) -> Array:
        below, above = self._rooms(density)
        return below * above

    def density(self, score: Array) -> Array:
        logit = self._steepness * score + jnp.log((1 - self.lower) / (self.upper - 1))
        inset = (self.upper - self.lower) * jax.nn.sigmoid(-jnp.abs(logit))
        return jnp.where(logit < 0, self.lower + inset, self.upper - inset)
