"""A divergence from any convex function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from relent._base import Probe, epsilon, find_root, huge, pytree, tiny
from relent._divergences.base import Divergence

Scalar = Callable[[Array], Array]


@pytree
class Generator(Divergence):
    """The divergence `Σ μ_i f(ξ_i)` of a strictly convex, twice differentiable `f` on `(0, inf)`.

    `f` maps a JAX scalar to a scalar. Its tangent at 1 is subtracted, which changes no weights, so
    `x log x` serves as well as `x log x − x + 1`. Without `conjugate`, the Legendre transform of `f` as
    given, `f'` is inverted numerically for each sample, which is several times slower.

    Each new function object compiles anew. To trace or differentiate parameters of `f`, bind them with
    `jax.tree_util.Partial`. An `f` that is not convex, or a `conjugate` that is not its own, is
    `INVALID_INPUT` if spot checks show it.
    """

    f: Scalar
    f_star: Scalar | None

    def __init__(self, f: Scalar, conjugate: Scalar | None = None) -> None:
        if not callable(f) or not (conjugate is None or callable(conjugate)):
            raise TypeError("Generator needs f, and conjugate if given, to be functions of one number.")
        vars(self).update(f=_as_tree(f), f_star=conjugate and _as_tree(conjugate))

    def is_valid(self, like: Array) -> ArrayLike:
        x = jnp.asarray([0.5, 0.9, 1.0, 1.1, 2.0], like.dtype)
        slope = self.slope(x)
        convex = jnp.all(jnp.diff(slope) > 0) & jnp.all(jnp.isfinite(self.value(x)))
        if self.f_star is None:
            return convex
        return convex & jnp.all(jnp.abs(self.density(slope) - x) < 1e-3)

    def forbids_zero(self, like: Array) -> ArrayLike:
        # A finite f(0) is all but reached long before the smallest floats.
        nearer, near = self._raw(0, jnp.asarray([tiny(like) ** 0.9, tiny(like) ** 0.45], like.dtype))
        return ~(nearer - near < 0.5)

    def value(self, density: Array) -> Array:
        one = jnp.ones((), density.dtype)
        x = jnp.where(density == 0, tiny(density), density)
        value = self._raw(0, x) - self._raw(0, one) - self._raw(1, one) * (x - 1)
        return jnp.where((density == 0) & self.forbids_zero(density), jnp.inf, value)

    def slope(self, density: Array) -> Array:
        return self._raw(1, density) - self._raw(1, jnp.ones((), density.dtype))

    def inverse_curvature(self, density: Array) -> Array:
        # Derivatives of f such as 1/x² overflow at densities that are far too small to matter.
        return 1 / self._raw(2, jnp.maximum(density, tiny(density) ** 0.25))

    def density(self, score: Array) -> Array:
        ends = jnp.asarray([tiny(score) ** 0.45, huge(score) ** 0.45], score.dtype)
        least, largest = self.slope(ends)
        inside = ~(score <= least) & ~(score >= largest) & jnp.isfinite(score)
        slope = jnp.where(inside, score, 0)
        if self.f_star is None:
            density = self._invert(slope)
        else:
            density = _derivative(self.f_star, 1, slope + self._raw(1, jnp.ones((), score.dtype)))
        return jnp.where(inside, jnp.maximum(density, 0), jnp.where(score < 0, 0, score * jnp.inf))

    def _raw(self, order: int, x: Array) -> Array:
        return _derivative(self.f, order, x)

    def _invert(self, slope: Array) -> Array:
        """Solve `f'(x) = slope`, by Halley's method in `log x`."""
        resolution = 4 * epsilon(slope)

        def probe(x: Array, memo: None) -> Probe:
            excess, second = self.slope(x) - slope, self._raw(2, x)
            newton = -excess / (x * second)
            bend = 1 + x * self._raw(3, x) / second
            # The exact step if f' is a power of x, with a = bend + 1.
            z = newton * bend
            step = jnp.where(jnp.abs(z) < 1e-3, newton * (1 - z / 2), jnp.log1p(z) / bend)
            step = jnp.where(jnp.isfinite(step), step, newton)
            done = (jnp.abs(newton) <= resolution) & jnp.isfinite(second)
            return Probe(
                excess=excess,
                proposal=x * jnp.exp(step),
                done=done | (jnp.abs(excess) <= resolution * jnp.abs(slope)),
                memo=memo,
            )

        return find_root(probe, jnp.ones_like(slope), None, lower=0.0).point


def _as_tree(function: Scalar) -> Any:
    return function if isinstance(function, Partial) else Partial(function)


def _derivative(function: Scalar, order: int, x: Array) -> Array:
    for _ in range(order):
        function = jax.grad(function)
    for _ in range(x.ndim):
        function = jax.vmap(function)
    return function(x).astype(x.dtype)
