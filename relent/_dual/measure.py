"""The base weights."""

import math
from dataclasses import replace
from typing import Self

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import finite_or_zero, log_of_mass, log_or_minus_inf, record, static, tiny
from relent._kernels import Axis, Kind, max_each


@record
class GroupedAxis(Axis):
    """An `Axis` whose groups count by their `shares`: `(groups,)`, summing to 1, or None if all are equal."""

    shares: Array | None = None

    def average(self, x: Array) -> Array:
        """The average of one number for each group."""
        return jnp.mean(x) if self.shares is None else weighted_mean(self.shares, x.reshape(-1))

    def total(self, x: Array) -> Array:
        """The average of the groups' sums. It is linear, for derivative rules, so all must be finite."""
        return super().total(x) if self.shares is None else jnp.sum(self.shares * self.sum(x)[:, 0])


def weighted_mean(shares: Array, x: Array) -> Array:
    """`Σ share·x` along the last axis. Where a share is zero, `x` need not be finite."""
    return jnp.sum(shares * jnp.where((shares > 0) | jnp.isfinite(x), x, 0), axis=-1)


@record
class Measure(GroupedAxis):
    """The base weights `μ`, and sums over their samples.

    Attributes:
        weights: `μ`, zero for removed samples.
        log_weights: `log μ`, exact even where `μ` underflows.
        valid: Whether the user's weights were finite, non-negative and not all zero in any group.
        kind: How they were given.
        may_remove: False if it is known while tracing that every sample takes part.
    """

    weights: Array
    log_weights: Array
    valid: Array | bool = True
    kind: Kind = static(default="linear")
    may_remove: bool = static(default=True)

    @property
    def support(self) -> Array:
        """Which samples take part."""
        # Either would do, but a logarithm is dear.
        return self.log_weights > -jnp.inf if self.kind == "log" else self.weights > 0

    def axis(self, fuses: bool = False) -> GroupedAxis:
        """The sums without the weights."""
        return GroupedAxis(self.name, fuses, shares=self.shares)

    def on(self, kept: Array) -> Self:
        """The measure without the other samples. It is not normalized again."""
        logs = jnp.where(kept, self.log_weights, -jnp.inf)
        return replace(self, weights=jnp.where(kept, self.weights, 0), log_weights=logs, may_remove=True)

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
        directly = top[0] + log_of_mass(jnp.where(inside > 0, inside, 1))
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
        logs = ones * -math.log(count)
        return Measure(axis.name, weights=ones / count, log_weights=logs, kind="uniform", may_remove=False)
    kept = replace(axis, fuses=True).sum(keep.astype(like.dtype))
    valid = jnp.all(kept > 0)
    keep, kept = keep | ~valid, jnp.where(valid, kept, axis.across(jnp.full_like(kept, like.shape[-1])))
    weights, logs = jnp.where(keep, 1 / kept, 0), jnp.where(keep, -log_of_mass(kept), -jnp.inf)
    return Measure(axis.name, weights=weights, log_weights=logs, valid=valid, kind="uniform")


def _from_logs(raw: Array, keep: Array | None, axis: Axis) -> Measure:
    valid = ~axis.any(~(raw < jnp.inf))
    raw = raw if keep is None else jnp.where(keep, raw, -jnp.inf)
    top = axis.max(stop_gradient(raw))
    valid &= jnp.all(top > -jnp.inf)
    raw = jnp.where(valid, raw - top, 0)
    logs = raw - log_of_mass(axis.sum(jnp.exp(raw)))
    # Some divergences can move real mass to a sample however small its weight, so none may vanish.
    floored = jnp.where(logs > -jnp.inf, jnp.maximum(jnp.exp(logs), 16 * tiny(raw)), 0)
    return Measure(axis.name, weights=floored, log_weights=logs, valid=valid, kind="log")


def _from_weights(raw: Array, keep: Array | None, axis: Axis) -> Measure:
    given, raw = raw, raw if keep is None else jnp.where(keep | jnp.isnan(raw), raw, 0)
    negated_least, largest, top = max_each(axis, *stop_gradient((-given, given, raw)))
    # Scaled by the root of the largest, so that the sum neither overflows nor underflows.
    shrink = jnp.where((top > 0) & (top < jnp.inf), 1 / jnp.sqrt(top), 1)
    total = axis.sum(raw * shrink)
    # A maximum across devices can lose a NaN, which a sum keeps.
    valid = jnp.all((negated_least <= 0) & (largest < jnp.inf) & (total > 0))
    shrink, total = jnp.where(valid, shrink, 1), jnp.where(valid, total, axis.count(raw.shape[-1]))
    scaled = jnp.where(valid, raw, 1) * shrink / total
    return Measure(axis.name, weights=scaled, log_weights=log_or_minus_inf(scaled), valid=valid)
