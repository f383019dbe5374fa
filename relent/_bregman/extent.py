"""How far a domain reaches, roughly."""

import jax.numpy as jnp
from jax import Array

from relent._base import divide, finite_or_zero
from relent._bregman.arrays import norm
from relent._bregman.domains import Ball, Domain, Polytope, Simplex
from relent._bregman.minimizer import Limits

# On an unbounded domain of positive coordinates, a point this many times `x` counts as far from it.
_FAR_RATIO = 4


def typical_size(polytope: Polytope, limits: Limits) -> Array:
    """A size of coordinates that the limits suggest, or 0 if they suggest none."""
    lower, upper = (jnp.abs(finite_or_zero(limit)) for limit in polytope.row_limits)
    rows = divide(jnp.maximum(lower, upper), jnp.max(jnp.abs(polytope.matrix), axis=1))
    return jnp.maximum(jnp.max(rows), jnp.max(jnp.abs(finite_or_zero(limits[0]))))


def far_point(domain: Domain | None, limits: Limits, positive: bool, x: Array) -> Array:
    """A point of the domain far from `x`, or one that is a typical distance away if none is known."""
    (lower, upper), size = limits, norm(x)
    least = jnp.zeros_like(x).at[jnp.argmin(x)].set(1)
    if isinstance(domain, Polytope):
        size = jnp.maximum(size, typical_size(domain, limits))
    usual = _FAR_RATIO * x if positive else x + jnp.where(size > 0, size, 1) / len(x) ** 0.5
    if isinstance(domain, Ball):
        far = domain.radius * (least if positive else jnp.where(size > 0, -divide(x, size), least))
    elif isinstance(domain, Simplex):
        far = lower + jnp.where(least > 0, domain.total - jnp.sum(lower), 0)
    else:
        far = jnp.where(upper - x > x - lower, upper, lower)
        # Rows may confine the point to a small part of its box.
        far = jnp.where(jnp.abs(far - x) > size, usual, far) if isinstance(domain, Polytope) else far
    return jnp.where(jnp.isfinite(far), far, usual)
