"""Orabona and Pál's AdaFTRL: `1/η` is the sum of the gaps so far, over the span of the regularizer.

A round's gap is `max_x ℓ·(x_t − x) − D(x, x_t)/η` over the domain. The regret is at most
`D(x, x_1)/η` plus the sum of the gaps, and this step keeps the two in balance. Scaling the losses
scales `1/η` alike, so the iterates do not depend on their units.
"""

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import divide
from relent._bregman import Geometry, Simplex
from relent._failure import is_ok, isolate
from relent._online.state import Tuning

# The span is measured this share of the way to a far point: short of the edge, where a barrier is infinite.
_SHORT_OF_EDGE = 0.99


def begin_tuning(geometry: Geometry, first: Array) -> Tuning:
    """The tuning before any loss."""

    def span(geometry: Geometry, first: Array) -> Array:
        far = first + _SHORT_OF_EDGE * (geometry.far_from(first) - first)
        return geometry.regularizer.divergence(far, first)

    estimate = span(*jax.lax.stop_gradient((geometry, first)))
    usable, zero = (estimate > 0) & (estimate < jnp.inf), jnp.zeros_like(estimate)
    estimate = jnp.where(usable, span(*isolate(usable, (geometry, first))), 1)
    return Tuning(first=first, span=estimate, gaps=zero, inverse_step=zero)


def tune(
    geometry: Geometry, tuning: Tuning, x: Array, score: Array, loss: Array
) -> tuple[Tuning, Array, Array]:
    """The tuning after playing `x` against `loss`, and that round's `1/η` and gap."""
    varying = loss - jnp.mean(loss) if isinstance(geometry.domain, Simplex) else loss
    size = geometry.regularizer.dual_norm(tuning.first, varying) * jnp.sqrt(2 * tuning.span)
    # Until a loss is seen the iterate does not depend on the step, so the first step may suit the first loss.
    inverse_step = jnp.where(tuning.inverse_step > 0, tuning.inverse_step, size / (2 * tuning.span))
    found = geometry.mirror(score - divide(loss, inverse_step), x)
    exists = is_ok(found.status)
    ahead = jnp.where(exists, found.point, x)
    gap = jnp.sum(loss * (x - ahead)) - inverse_step * geometry.regularizer.divergence(ahead, x, score)
    gap = jnp.where(exists, jnp.maximum(gap, 0), jnp.inf)
    # On an unbounded domain one surprise can make any gap, which would stop the learner for good.
    gaps = tuning.gaps + jnp.minimum(gap, 2 * size)
    tuned = tuning._replace(gaps=gaps, inverse_step=jnp.maximum(inverse_step, gaps / tuning.span))
    return tuned, inverse_step, gap
