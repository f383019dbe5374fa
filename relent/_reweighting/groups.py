"""Groups along any leading axes, as the rows of the one matrix that the solvers take."""

import jax
import jax.numpy as jnp
from jax import Array

from relent._reweighting.request import Request
from relent._reweighting.solution import Solution


def as_rows(request: Request) -> Request:
    """`request` with `(groups, n)` values and `(groups,)` weights. One row that all share stays `(n,)`."""
    groups, order = request.values.shape[:-1], _order(request.values)

    def rows(x: Array) -> Array:
        x = x if x.shape[:-1] == groups else jnp.broadcast_to(x, (*groups, x.shape[-1]))
        return x.transpose(*order, len(order)).reshape(-1, x.shape[-1])

    weights, log_weights = jax.tree.map(
        lambda x: x if x.ndim == 1 else rows(x), (request.weights, request.log_weights)
    )
    return request._replace(
        values=rows(request.values),
        weights=weights,
        log_weights=log_weights,
        divergence=request.divergence and request.divergence.map_limits(rows),
        rounding=request.rounding._replace(origin=jax.tree.map(rows, request.rounding.origin)),
        group_weights=jax.tree.map(lambda x: rows(x[..., None])[:, 0], request.group_weights),
    )


def in_shape(solution: Solution, values: Array) -> Solution:
    """The `solution` of such rows, with the leading axes of `values`."""
    order = _order(values)

    def restored(x: Array) -> Array:
        return jnp.moveaxis(
            x.reshape((*(values.shape[i] for i in order), *x.shape[1:])), range(len(order)), order
        )

    names = "weights", "log_weights", "density", "normalizer", "effective_size"
    return solution._replace(**{name: restored(getattr(solution, name)) for name in names})


def _order(values: Array) -> list[int]:
    """The leading axes, with any that is explicitly sharded first: JAX can merge only those after it."""
    spec = jax.typeof(values).sharding.spec
    return sorted(range(values.ndim - 1), key=lambda axis: spec[axis] is None)
