"""AdaFTRL's step: `1/η` is the sum of the gaps so far, over the span of the regularizer.

A round's gap is `max_x ℓ·(x_t − x) − D(x, x_t)/η` over the domain. The regret is at most
`D(x, x_1)/η` plus the sum of the gaps, and this step keeps the two in balance. Scaling the losses
scales `1/η` alike, so the iterates do not depend on their units.
"""

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import divide
from relent._bregman import Ball, Geometry, Polytope, Power, Simplex, norm, typical_size
from relent._failure import is_ok, isolate
from relent._online.state import Tuning


def begin_tuning(geometry: Geometry, first: Array) -> Tuning:
    """The tuning before any loss."""

    def span(geometry: Geometry, first: Array) -> Array:
        # Short of the edge, where a barrier is infinite.
        return geometry.regularizer.divergence(first + 0.99 * (_far_point(geometry, first) - first), first)

    estimate = span(*jax.lax.stop_gradient((geometry, first)))
    usable, zero = (estimate > 0) & (estimate < jnp.inf), jnp.zeros_like(estimate)
    return Tuning(first, jnp.where(usable, span(*isolate(usable, (geometry, first))), 1), zero, zero)


def tune(
    geometry: Geometry, tuning: Tuning, x: Array, score: Array, loss: Array
) -> tuple[Tuning, Array, Array]:
    """The tuning after playing `x` against `loss`, and that round's `1/η` and gap."""
    varying = loss - jnp.mean(loss) if isinstance(geometry.domain, Simplex) else loss
    size = geometry.regularizer.dual_norm(tuning.first, varying) * jnp.sqrt(2 * tuning.span)
    # Until a loss is seen the iterate does not depend on the step, so the first step may suit the first loss.
    inverse_step = jnp.where(tuning.inverse_step > 0, tuning.inverse_step, size / (2 * tuning.span))
    image = geometry.mirror(score - divide(loss, inverse_step), x)
    exists = is_ok(image.status)
    ahead = jnp.where(exists, image.point, x)
    gap = jnp.sum(loss * (x - ahead)) - inverse_step * geometry.regularizer.divergence(ahead, x, score)
    gap = jnp.where(exists, jnp.maximum(gap, 0), jnp.inf)
    # On an unbounded domain one surprise can make any gap, which would stop the learner for good.
    gaps = tuning.gaps + jnp.minimum(gap, 2 * size)
    return (
        tuning._replace(gaps=gaps, inverse_step=jnp.maximum(inverse_step, gaps / tuning.span)),
        inverse_step,
        gap,
    )


def _far_point(geometry: Geometry, x: Array) -> Array:
    """A point of the domain far from `x`, or one that is a typical distance away if none is known."""
    domain, (lower, upper) = geometry.domain, geometry.limits(x)
    positive = isinstance(geometry.regularizer, Power)
    least = jnp.zeros_like(x).at[jnp.argmin(x)].set(1)
    size = norm(x)
    if isinstance(domain, Polytope):
        size = jnp.maximum(size, typical_size(domain, (lower, upper)))
    usual = 4 * x if positive else x + jnp.where(size > 0, size, 1) / len(x) ** 0.5
    if isinstance(domain, Ball):
        far = (
            domain.radius * least
            if positive
            else jnp.where(size > 0, -divide(x, size), least) * domain.radius
        )
    elif isinstance(domain, Simplex):
        far = lower + jnp.where(least > 0, domain.total - jnp.sum(lower), 0)
    else:
        far = jnp.where(upper - x > x - lower, upper, lower)
        # Rows may confine the point to a small part of its box.
        far = jnp.where(jnp.abs(far - x) > size, usual, far) if isinstance(domain, Polytope) else far
    return jnp.where(jnp.isfinite(far), far, usual)
