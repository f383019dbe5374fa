"""The projection of a Gaussian onto a trust region around another: MPO's bounded fit."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from relent._base import concrete, pytree, record, select
from relent._data import as_float, as_number
from relent._failure import (
    OnFailure,
    check_on_failure,
    failure,
    is_ok,
    isolate,
    known_failure,
    spoil,
    verdict,
)
from relent._gaussian.bounded import differentiable, find_covariance
from relent._gaussian.closed_form import with_value
from relent._gaussian.distribution import Gaussian, assemble, factorize
from relent._gaussian.factors import as_full, congruent, identity_like, inverse, matvec, symmetric
from relent._gaussian.pencil import Pencil, common_axes
from relent._gaussian.shapes import check_type
from relent._gaussian.unrounded import call_unrounded, check_labels, labels_of
from relent._kernels import stored


@pytree
class Projected:
    """The result of `project`, as a pytree.

    Attributes:
        policy: The Gaussian within both bounds. Its covariance is diagonal if both given ones are.
        status: A `relent.Status`.
    """

    policy: Gaussian
    status: Array

    @property
    def ok(self) -> Array:
        """Whether this is an answer."""
        return is_ok(self.status)


@record
class _Checks:
    """What must hold for an ok status, in the order in which a failure is explained."""

    policy: Array
    anchor: Array
    mean_radius: Array
    covariance_radius: Array
    converged: Array
    fits: Array


def project(
    policy: Gaussian,
    anchor: Gaussian,
    mean_radius: ArrayLike,
    covariance_radius: ArrayLike,
    *,
    on_failure: OnFailure = "raise",
) -> Projected:
    """The Gaussian `N(m, Σ)` that fits `policy` best within two bounds on its `KL(· ‖ anchor)`.

    As in MPO, the mean and the covariance are each a maximum-likelihood fit of their own. For
    `policy = N(p, P)` and `anchor = N(a, A)`:

        minimize (m − p)ᵀ A⁻¹ (m − p)   subject to   ½ (m − a)ᵀ A⁻¹ (m − a) ≤ mean_radius
        minimize log det Σ + tr Σ⁻¹P    subject to   ½ (tr A⁻¹Σ − d − log det A⁻¹Σ) ≤ covariance_radius

    A part of `policy` that is within its bound is returned to the bit. A radius of 0 gives the anchor's
    part, and `inf` is no bound. The result has the dtype of `policy`, and is differentiable in every input.

    It is `INVALID_INPUT` if either Gaussian is not a distribution or a radius is negative, and
    `NOT_CONVERGED` if the dtype cannot hold the answer. That raises `SolveError` if the status is concrete.
    Otherwise, or with `on_failure="nan"`, it gives NaN; with `"base"`, the anchor.

    >>> project(Gaussian(3, 1), Gaussian(0, 1), 0.5, 0.01).policy.mean.tolist()
    [1.0]
    """
    check_on_failure(on_failure)
    check_type(policy, Gaussian, "policy")
    check_type(anchor, Gaussian, "anchor")
    if anchor.mean.shape != policy.mean.shape:
        raise ValueError(
            f"anchor has a mean of shape {anchor.mean.shape}, but policy has {policy.mean.shape}."
        )
    check_labels(*labels_of(policy), *labels_of(anchor))
    radii = as_number(mean_radius, "mean_radius"), as_number(covariance_radius, "covariance_radius")
    result, checks = call_unrounded(
        _compiled(policy.mean.dtype, on_failure == "base"), policy, anchor, *radii
    )
    if on_failure == "raise" and known_failure(result.status):
        raise failure(result.status, _cause(concrete(checks), policy.mean.dtype), result)
    return result


@functools.cache
def _compiled(dtype: jnp.dtype, to_base: bool) -> Callable[..., tuple[Projected, _Checks]]:
    """The projection whose answer will be rounded to `dtype`."""

    @jax.jit
    def project(policy: Gaussian, anchor: Gaussian, *radii: Array) -> tuple[Projected, _Checks]:
        policy, anchor, radii = jax.tree.map(
            lambda x: as_float(x, policy.mean.dtype), (policy, anchor, radii)
        )
        if 2 in (policy.covariance.ndim, anchor.covariance.ndim):
            policy, anchor = stored([assemble(x.mean, as_full(x.covariance)) for x in (policy, anchor)])
        inputs = policy, anchor, *radii
        answer, status, checks = _solve(dtype, *inputs)
        ok = is_ok(status)
        answer = select(ok, answer, stop_gradient(anchor)) if to_base else spoil(ok, answer, inputs)
        return Projected(policy=answer, status=status), checks

    return project


def _solve(
    dtype: jnp.dtype, policy: Gaussian, anchor: Gaussian, mean_radius: Array, radius: Array
) -> tuple[Gaussian, Array, _Checks]:
    inputs = policy, anchor, mean_radius, radius
    policy, anchor, mean_radius, radius = stop_gradient(inputs)
    (_, policy_valid), (factor, anchor_valid) = factorize(policy), factorize(anchor)
    valid = policy_valid & anchor_valid & (mean_radius >= 0) & (radius >= 0)
    pencil = common_axes(symmetric(policy.covariance), symmetric(anchor.covariance), factor)
    found = find_covariance(pencil, symmetric(anchor.covariance), radius, valid, dtype)
    cost = jnp.sum(matvec(pencil.duals.T, policy.mean - anchor.mean) ** 2) / 2
    measured = (mean_radius == 0) | (mean_radius == jnp.inf) | (jnp.isfinite(cost) & pencil.resolved)
    checks = _Checks(
        policy=policy_valid,
        anchor=anchor_valid,
        mean_radius=mean_radius >= 0,
        covariance_radius=radius >= 0,
        converged=found.converged & measured,
        fits=found.fits,
    )
    status = verdict(valid=valid, converged=checks.converged & checks.fits)

    policy, anchor, mean_radius, radius = isolate(is_ok(status), inputs)
    own, base = symmetric(policy.covariance), symmetric(anchor.covariance)
    covariance = jnp.where(radius == 0, anchor.covariance, policy.covariance)
    covariance = jnp.where(found.free, differentiable(pencil, found, own, base, radius), covariance)
    mean = _mean(pencil, policy.mean, assemble(anchor.mean, base), cost, mean_radius)
    return assemble(mean, covariance), status, checks


def _mean(pencil: Pencil, mean: Array, anchor: Gaussian, cost: Array, radius: Array) -> Array:
    """`mean`, drawn toward the anchor's along a straight line until its `cost` is at most `radius`."""
    free, duals = (radius > 0) & (cost > radius), pencil.duals
    offset = jnp.where(free, mean - anchor.mean, 0)
    shift = matvec(duals.T, offset)
    precision = inverse(with_value(identity_like(duals), congruent(anchor.covariance, duals)))[0]
    cost = with_value(cost, jnp.sum(shift * matvec(precision, shift)) / 2)
    step = jnp.sqrt(jnp.where(free, radius, 1)) / jnp.sqrt(jnp.where(free, cost, 1))
    return jnp.where(free | (radius == 0), anchor.mean + step * offset, mean)


def _cause(checks: _Checks, dtype: jnp.dtype) -> str:
    for name in ("policy", "anchor"):
        if not getattr(checks, name):
            return f"The {name} must be finite, and its covariance positive definite."
    for name in ("mean_radius", "covariance_radius"):
        if not getattr(checks, name):
            return f"{name} is negative or NaN. Pass a divergence from 0 to inf."
    wider = ", or use float64 with x64 on" * (dtype.itemsize < 8)
    if not checks.converged:
        return (
            f"The anchor is too thin for {dtype} to measure the policy against it. Add a little to the "
            f"diagonal of its covariance{wider}."
        )
    return (
        f"The covariance is so thin that rounding it to {dtype} would exceed covariance_radius or make it "
        f"singular. Add a little to the diagonals of both covariances{wider}."
    )
