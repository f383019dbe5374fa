"""The base weights."""

from dataclasses import replace
from typing import Literal, Self

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import finite_or_zero, log_or_minus_inf, record, static, tiny
from relent._kernels import Axis


@record
class Measure(Axis):
    """The base weights `μ`, and sums over their samples.

    Attributes:
        weights: `μ`, zero for removed samples.
        log_weights: `log μ`, exact even where `μ` underflows.
        valid: Whether the user's weights were finite, non-negative and not all zero in any group.
        kind: How they were given.
    """

    weights: Array
    log_weights: Array
    valid: Array | bool = True
    kind: Literal["uniform", "linear", "log"] = static(default="linear")

    @property
    def support(self) -> Array:
        """Which samples take part."""
        return self.log_weights > -jnp.inf

    def on(self, kept: Array) -> Self:
        """The measure without the other samples. It is not normalized again."""
        logs = jnp.where(kept, self.log_weights, -jnp.inf)
        return replace(self, weights=jnp.where(kept, self.weights, 0), log_weights=logs)

    def log_share(self, kept: Array) -> Array:
        """`log Σ μ` over the `kept` samples: exactly 0 if that is all of them, and 0 if it is none."""
        outside = self.total(jnp.where(kept, 0, self.weights))
        if self.kind == "log":
            logs = jnp.where(kept, self.log_weights, -jnp.inf)
            top = finite_or_zero(self.max(stop_gradient(logs)))
            inside = self.total(jnp.exp(logs - top))
        else:
            top, inside = jnp.zeros(1, outside.dtype), self.total(jnp.where(kept, self.weights, 0))
        most = outside < 0.5
        directly = top[0] + jnp.log(jnp.where(inside > 0, inside, 1))
        return jnp.where(most, jnp.log1p(-jnp.where(most, outside, 0)), directly)


def base_measure(
    like: Array, weights: Array | None, log_weights: Array | None, keep: Array | None, axis: Axis
) -> Measure:
    """Normalize the user's weights, of the shape of `like`, over the samples that `keep` marks.

    Invalid weights give the uniform measure, with `valid` false.
    """
    if log_weights is not None:
        return _from_logs(log_weights * jnp.ones_like(like), keep, axis)
    if weights is not None:
        return _from_weights(weights * jnp.ones_like(like), keep, axis)
    if keep is None:
        ones, count = jnp.ones_like(like), axis.count(like.shape[-1])
        logs = ones * -jnp.log(float(count))
        return Measure(axis.name, weights=ones / count, log_weights=logs, kind="uniform")
    kept = axis.sum(keep.astype(like.dtype))
    valid = jnp.all(kept > 0)
    keep, kept = keep | ~valid, jnp.where(valid, kept, axis.across(jnp.full_like(kept, like.shape[-1])))
    weights, logs = jnp.where(keep, 1 / kept, 0), jnp.where(keep, -jnp.log(kept), -jnp.inf)
    return Measure(axis.name, weights=weights, log_weights=logs, valid=valid, kind="uniform")


def _from_logs(raw: Array, keep: Array | None, axis: Axis) -> Measure:
    valid = ~axis.any(~(raw < jnp.inf))
    raw = raw if keep is None else jnp.where(keep, raw, -jnp.inf)
    top = axis.max(stop_gradient(raw))
    valid &= jnp.all(top > -jnp.inf)
    raw = jnp.where(valid, raw - top, 0)
    logs = raw - jnp.log(axis.sum(jnp.exp(raw)))
    # Some divergences can move real mass to a sample however small its weight, so none may vanish.
    floored = jnp.where(logs > -jnp.inf, jnp.maximum(jnp.exp(logs), 16 * tiny(raw)), 0)
    return Measure(axis.name, weights=floored, log_weights=logs, valid=valid, kind="log")


def _from_weights(raw: Array, keep: Array | None, axis: Axis) -> Measure:
    valid = ~axis.any(~((raw >= 0) & (raw < jnp.inf)))
    raw = raw if keep is None else jnp.where(keep, raw, 0)
    top = axis.max(stop_gradient(raw))
    valid &= jnp.all(top > 0)
    # Scaled by the root of the largest, so that the sum neither overflows nor underflows.
    root = jnp.where(valid, jnp.sqrt(top), 1)
    raw = jnp.where(valid, raw / root, 1)
    scaled = raw / axis.sum(raw)
    return Measure(axis.name, weights=scaled, log_weights=log_or_minus_inf(scaled), valid=valid)
