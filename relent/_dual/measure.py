"""The base weights, and sums over samples that may be spread over devices."""

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import log_or_minus_inf, matmul, pytree, static, tiny
from relent._kernels import Axis


def combine(values: Array, multiplier: Array) -> Array:
    """`λ·R_i` for each sample."""
    return matmul(values, multiplier) if multiplier.ndim else values * multiplier


@pytree
class Measure(Axis):
    """The base weights `μ`.

    Attributes:
        weights: `μ`, zero for removed samples.
        log_weights: `log μ`, exact even where `μ` underflows.
        valid: Whether the user's weights were finite, non-negative and not all zero in any group.
        kind: How they were given: `"uniform"`, `"linear"` or `"log"`.
    """

    weights: Array = None  # type: ignore[assignment]
    log_weights: Array = None  # type: ignore[assignment]
    valid: Array | bool = True
    kind: str = static(default="linear")

    @property
    def support(self) -> Array:
        """Which samples take part."""
        return self.log_weights > -jnp.inf


def base_measure(
    like: Array, weights: Array | None, log_weights: Array | None, keep: Array | None, axis: Axis
) -> Measure:
    """Normalize the user's weights, of the shape of `like`, over the samples that `keep` marks.

    Invalid weights give the uniform measure, with `valid` false.
    """
    ones = jnp.ones_like(like)
    if log_weights is not None:
        raw = log_weights * ones
        valid = ~axis.any(~(raw < jnp.inf))
        raw = raw if keep is None else jnp.where(keep, raw, -jnp.inf)
        top = axis.max(jax.lax.stop_gradient(raw))
        valid &= jnp.all(top > -jnp.inf)
        raw = jnp.where(valid, raw - top, 0)
        logs = raw - jnp.log(axis.sum(jnp.exp(raw)))
        # Some divergences can move real mass to a sample however small its weight, so none may vanish.
        floored = jnp.where(logs > -jnp.inf, jnp.maximum(jnp.exp(logs), 16 * tiny(like)), 0)
        return Measure(axis.name, floored, logs, valid, "log")
    if weights is None:
        if keep is None:
            count = like.shape[-1] * (1 if axis.name is None else jax.lax.axis_size(axis.name))
            return Measure(axis.name, ones / count, ones * -jnp.log(float(count)), True, "uniform")
        kept = axis.sum(keep.astype(like.dtype))
        valid = jnp.all(kept > 0)
        keep, kept = keep | ~valid, jnp.where(valid, kept, axis.across(jnp.full_like(kept, like.shape[-1])))
        logs = jnp.where(keep, -jnp.log(kept), -jnp.inf)
        return Measure(axis.name, jnp.where(keep, 1 / kept, 0), logs, valid, "uniform")
    raw = weights * ones
    valid = ~axis.any(~((raw >= 0) & (raw < jnp.inf)))
    raw = raw if keep is None else jnp.where(keep, raw, 0)
    top = axis.max(jax.lax.stop_gradient(raw))
    valid &= jnp.all(top > 0)
    # Scaled by the root of the largest, so that the sum neither overflows nor underflows.
    root = jnp.where(valid, jnp.sqrt(top), 1)
    raw = jnp.where(valid, raw / root, 1)
    scaled = raw / axis.sum(raw)
    return Measure(axis.name, scaled, log_or_minus_inf(scaled), valid, "linear")
