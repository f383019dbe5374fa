"""What the dual needs to know about a generator."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from relent._base import dense, finite_or_zero, huge, with_derivative


class Divergence(abc.ABC):
    """A convex `f` with `f(1) = f'(1) = 0`, standing for the divergence `Σ μ_i f(ξ_i)`.

    Use this class in annotations and `isinstance`. For your own `f`, use `Generator`.

    Every method acts on each element. Solvers work with the *score* `f'(ξ) − origin`. If `f'` has a finite
    limit as `ξ` grows, `f*` has a pole there. A generator then puts its `origin` at that limit, and writes
    `score` and `density` so that they do not cancel near it. Otherwise very large densities are refused.
    """

    @property
    def is_kl(self) -> bool:
        """Whether this is known, while tracing, to be KL, whose normalizer has a closed form."""
        return False

    @property
    def is_bounded(self) -> bool:
        """Whether `limits` can differ from `(0, inf)`."""
        return False

    @property
    def may_be_steep(self) -> bool:
        """Whether, for all that is known while tracing, the density may leave zero with an infinite slope."""
        return True

    @property
    def is_per_sample(self) -> bool:
        """Whether `limits` differ between samples. Only then can they exclude `ξ = 1`."""
        return any(jnp.ndim(limit) for limit in self.limits)

    @property
    def limits(self) -> tuple[Array | float, Array | float]:
        """The least and the largest density."""
        return 0.0, jnp.inf

    @property
    def origin(self) -> Array | float:
        """The slope at which the score is zero."""
        return 0.0

    @property
    def unclipped(self) -> "Divergence":
        """The same `f` without limits laid over it."""
        return self

    def map_limits(self, function: Callable[[Array], Array]) -> "Divergence":
        """The same divergence with `function` applied to its per-sample limits, and to no other array."""
        return self

    def is_valid(self, like: Array) -> ArrayLike:
        """Whether the parameters define a divergence between probability weights. `like` gives the dtype."""
        return True

    @abc.abstractmethod
    def forbids_zero(self, like: Array) -> ArrayLike:
        """Whether `f(0)` is infinite. `like` gives the dtype."""

    @abc.abstractmethod
    def value(self, density: Array) -> Array:
        """`f(ξ)`."""

    @abc.abstractmethod
    def slope(self, density: Array) -> Array:
        """`f'(ξ)`, strictly inside the limits."""

    @abc.abstractmethod
    def inverse_curvature(self, density: Array) -> Array:
        """`1 / f''(ξ)`, strictly inside the limits."""

    @abc.abstractmethod
    def density(self, score: Array) -> Array:
        """`f*'(score + origin)`, which lies within the limits and is `inf` past a pole."""

    def cost(self, base: Array, density: Array) -> Array:
        """`μ·f(ξ)`."""
        return base * self.value(density)

    def score(self, density: Array) -> Array:
        """The inverse of `density`."""
        return self.slope(density) - self.origin

    def is_free(self, density: Array) -> Array:
        """Whether the density lies strictly inside the limits."""
        lower, upper = self.limits
        return (density > lower) & (density < upper)

    def density_slope(self, density: Array) -> Array:
        """`f*''`, as a function of the density: finite, and zero on the limits."""
        free = self.is_free(density)
        slope = self.unclipped.inverse_curvature(jnp.where(free, density, 1))
        return jnp.where(free, jnp.minimum(slope, huge(density)), 0)

    def pin(self, density: Array) -> Array:
        """`density` itself, but where it lies on a limit it follows that limit's derivative."""
        lower, upper = self.limits
        return jnp.where(density <= lower, lower, jnp.where(density >= upper, upper, density))

    def parameter_jvp(self, tangent: "Divergence", density: Array) -> tuple[Array, Array]:
        """Changes of the pinned densities, and of `f'` at the free ones, as the parameters change."""
        inner = jnp.where(self.is_free(density), density, 1)
        return jax.jvp(lambda moved: (moved.pin(density), moved.slope(inner)), (self,), (tangent,))[1]

    def conjugate(self, slope: Array) -> Array:
        """`f*(y) = sup_ξ (y·ξ − f(ξ))`, which is `inf` past a pole."""
        fixed, at = jax.lax.stop_gradient((self, slope))
        density = with_derivative(_density_rule, (self, slope), fixed.density(at - fixed.origin))
        finite = jnp.isfinite(density)
        density = jnp.where(finite, density, 1)
        return jnp.where(
            finite, slope * density - self.value(density), jnp.where(jnp.isnan(slope), jnp.nan, jnp.inf)
        )


def _density_rule(inputs: tuple[Divergence, Array], density: Array, tangents: Any) -> Array:
    generator, (parameters, slope) = inputs[0], dense(tangents)
    pinned, slope_change = generator.parameter_jvp(parameters, finite_or_zero(density))
    return pinned + generator.density_slope(density) * (slope - slope_change)
