"""Groups whose base weights are all zero, which drop out of a grouped problem.

Each is replaced by a group of equal rewards, whose weights never move and so spend none of the radius.
"""

from collections.abc import Hashable
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from relent._data import as_float
from relent._dual import Radius
from relent._kernels import Axis
from relent._reweighting.request import Request
from relent._reweighting.solution import Solution


def empty_groups(request: Request, axis_name: Hashable | None) -> Array | None:
    """Which groups drop out, as `(groups, 1)`, or None if none can. If all are empty, none drops out."""
    base, zero = (request.log_weights, -jnp.inf) if request.weights is None else (request.weights, 0)
    if base is None or base.ndim < 2:
        return None
    empty = Axis(axis_name).sum((base != zero).astype(jnp.int32)) == 0
    return empty & ~jnp.all(empty)


def fill_groups(request: Request, empty: Array) -> Request:
    """`request` with stand-ins for the `empty` groups, and the radius spread over all the groups."""

    def ones_if_empty(x: Array) -> Array:
        return jnp.where(empty, jnp.ones_like(x), x)

    weights, log_weights = jax.tree.map(ones_if_empty, (request.weights, request.log_weights))
    divergence = request.divergence and request.divergence.map_limits(ones_if_empty)
    radius = as_float(cast(Radius, request.goal).radius)
    return request._replace(
        values=jnp.where(empty, jnp.zeros_like(request.values), request.values),
        goal=Radius(radius * jnp.mean(~empty, dtype=radius.dtype)),
        weights=weights,
        log_weights=log_weights,
        divergence=divergence,
    )


def drop_groups(solution: Solution, empty: Array) -> Solution:
    """`solution` with zero weights in the `empty` groups, and averages over the others."""
    share = jnp.mean(~empty, dtype=solution.mean.dtype)

    def without(x: Array, fill: float) -> Array:
        return jnp.where(empty.reshape(empty.shape[: x.ndim]) & ~jnp.isnan(x), fill, x)

    return solution._replace(
        weights=without(solution.weights, 0),
        log_weights=without(solution.log_weights, -jnp.inf),
        density=without(solution.density, 0),
        normalizer=without(solution.normalizer, 0),
        effective_size=without(solution.effective_size, 0),
        divergence=solution.divergence / share,
        mean=solution.mean / share,
    )
