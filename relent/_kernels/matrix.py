"""Small matrices, of which a batch may hold thousands."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve

from relent._kernels.cpu import FOLD, SMALL_MATRIX, tuned_for_cpu


def diagonal_of(matrix: Array) -> Array:
    """The diagonal as a slice, which XLA fuses. `jnp.diagonal` is a gather."""
    return jax.lax.slice(matrix.reshape(-1), (0,), (matrix.size,), (len(matrix) + 1,))


def short_sum(x: Array) -> Array:
    """The sum along the last axis. On CPU a very short one is written out, and so takes no kernel."""

    def written_out() -> Array:
        return functools.reduce(jax.lax.add, jnp.unstack(x, axis=-1))

    def plain() -> Array:
        return jnp.sum(x, axis=-1)

    return tuned_for_cpu(written_out if x.shape[-1] <= FOLD else plain, plain, x)


def inverse(matrix: Array) -> Array:
    """The inverse of a positive definite matrix. For any other, its diagonal is wild or NaN."""
    order = len(matrix)

    def by_cholesky() -> Array:
        root = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        return cho_solve((root, True), np.eye(order, dtype=matrix.dtype))

    def by_sweeps() -> Array:
        return jax.lax.scan(_sweep, -matrix, jnp.asarray(np.arange(order, dtype=np.uint32)))[0]

    return tuned_for_cpu(by_sweeps if order <= SMALL_MATRIX else by_cholesky, by_cholesky, matrix)


def _sweep(matrix: Array, index: Array) -> tuple[Array, None]:
    """Gauss–Jordan elimination on one pivot, in the symmetric form that ends with minus the inverse."""
    row = jax.lax.dynamic_index_in_dim(matrix, index, keepdims=False)
    pivot, here = jax.lax.dynamic_slice_in_dim(row, index, 1), jax.lax.iota(index.dtype, len(row)) == index
    row = jnp.where(here, -1, row)
    return jnp.where(here[:, None] | here[None], 0, matrix) - row[:, None] * (row / pivot)[None], None
