"""What drops out of a problem: samples that have a NaN, and groups that have no samples.

A sample drops out by a base weight of zero. A group is replaced by one of equal rewards, whose share is zero.
"""

from collections.abc import Hashable
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._data import as_float, working_dtype
from relent._kernels import Axis
from relent._reweighting.request import Request
from relent._reweighting.solution import Solution


def without_nan(request: Request, grouped: bool, xp: ModuleType = jnp) -> Request:
    """`request` with zero base weights for NaN, if it asks for that. `xp` is NumPy for data on the host."""
    if request.missing is None:
        return request
    # Whether a rollout ends in NaN or in −inf is chance, so a group may drop out by either.
    lost = _is_removed(request, xp) if grouped else False
    for x in request.samples:
        lost |= xp.isnan(x) if grouped or x.ndim == 1 else xp.isnan(x).any(axis=1)

    def without(base: Array, zero: float) -> Array:
        return xp.where(lost, zero, xp.broadcast_to(base, xp.shape(lost)))

    if request.log_weights is not None:
        return request._replace(log_weights=without(request.log_weights, -xp.inf), missing=None)
    weights = xp.ones((), working_dtype(*request.samples)) if request.weights is None else request.weights
    return request._replace(weights=without(weights, 0), missing=None)


def fill_groups(request: Request, axis_name: Hashable | None) -> tuple[Request, Array | None]:
    """A request of `(groups, n)` values with stand-ins for the groups that drop out, and which those are.

    Its group weights sum to 1. If all groups would drop out, none does.
    """
    empty = _empty_groups(request, Axis(axis_name))
    if empty is None:
        return request, None
    empty &= ~jnp.all(empty)

    def ones_if_empty(x: Array) -> Array:
        return x if x.ndim == 1 else jnp.where(empty, jnp.ones_like(x), x)

    weights, log_weights = jax.tree.map(ones_if_empty, (request.weights, request.log_weights))
    shares, valid = _shares(request, empty[:, 0])
    return request._replace(
        values=jnp.where(empty, jnp.zeros_like(request.values), request.values),
        # Every solver refuses a goal that is NaN.
        goal=jax.tree.map(lambda x: as_float(x, shares.dtype) + jnp.where(valid, 0, jnp.nan), request.goal),
        weights=weights,
        log_weights=log_weights,
        divergence=request.divergence and request.divergence.map_limits(ones_if_empty),
        group_weights=shares,
    ), empty


def drop_groups(solution: Solution, empty: Array | None) -> Solution:
    """`solution` with zero weights in the `empty` groups."""
    if empty is None:
        return solution

    def without(x: Array, fill: float) -> Array:
        return jnp.where(empty.reshape(empty.shape[: x.ndim]) & ~jnp.isnan(x), fill, x)

    return solution._replace(
        weights=without(solution.weights, 0),
        log_weights=without(solution.log_weights, -jnp.inf),
        density=without(solution.density, 0),
        normalizer=without(solution.normalizer, 0),
        effective_size=without(solution.effective_size, 0),
    )


def _is_removed(request: Request, xp: ModuleType = jnp) -> Array:
    return (request.values == -xp.inf) & request.goal.removes_minus_inf


def _empty_groups(request: Request, axis: Axis) -> Array | None:
    """`(groups, 1)`: those with no base weight, or with invalid values and no weight. None if none can be."""

    def none(x: Array) -> Array:
        return axis.sum(x.astype(jnp.int32)) == 0

    base, zero = (request.log_weights, -jnp.inf) if request.weights is None else (request.weights, 0)
    if request.group_weights is None:
        return None if base is None or base.ndim < 2 else none(base != zero)
    present = jnp.broadcast_to(True if base is None else base != zero, request.values.shape)
    kept = present & ~_is_removed(request)
    invalid = none(kept) | ~none(kept & ~jnp.isfinite(request.values))
    return none(present) | (invalid & (request.group_weights[:, None] == 0))


def _shares(request: Request, empty: Array) -> tuple[Array, Array]:
    """The weights of the groups that are not `empty`, normalized, and whether they are valid."""
    dtype = working_dtype(request.values)
    given = (
        jnp.ones_like(empty, dtype)
        if request.group_weights is None
        else as_float(request.group_weights, dtype)
    )
    top = jnp.max(jnp.where(empty, 0, stop_gradient(given)))
    valid = jnp.all((given >= 0) & (given < jnp.inf)) & (top > 0)
    root = jnp.sqrt(jnp.where(valid, top, 1))
    # In two steps, since the reciprocal of the largest floats is not normal.
    scaled = jnp.where(empty, 0, jnp.where(valid, given, 1) / root) / root
    return scaled / jnp.sum(scaled), valid
