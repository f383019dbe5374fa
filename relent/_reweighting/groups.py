"""Groups along any leading axes, as the rows of the one matrix that the solvers take."""

import jax
import jax.numpy as jnp
from jax import Array

from relent._reweighting.request import Request
from relent._reweighting.solution import Solution


def as_rows(request: Request) -> Request:
    """`request` with `(groups, n)` values and `(groups,)` weights. One row that all share stays `(n,)`."""
    shape = request.values.shape

    def rows(x: Array) -> Array:
        return jnp.broadcast_to(x, (*shape[:-1], x.shape[-1])).reshape(-1, x.shape[-1])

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


def in_shape(solution: Solution, shape: tuple[int, ...]) -> Solution:
    """The `solution` of such rows, for values of this `shape`."""
    return solution._replace(
        weights=solution.weights.reshape(shape),
        log_weights=solution.log_weights.reshape(shape),
        density=solution.density.reshape(shape),
        normalizer=solution.normalizer.reshape(shape[:-1]),
        effective_size=solution.effective_size.reshape(shape[:-1]),
    )
