"""Square matrices and their Cholesky factors, where a vector stands for a diagonal matrix."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from relent._base import gram, matmul

# A matrix this wide takes 2 GiB in float64, and a step holds several and factors one.
LARGEST_FULL = 2**14


def check_full_size(dimension: int, alternative: str) -> None:
    """Refuse a full covariance that would not fit in memory, before it is made."""
    if dimension > LARGEST_FULL:
        raise ValueError(
            f"A full covariance takes at most {LARGEST_FULL:,} dimensions, not {dimension:,}. {alternative}"
        )


def as_full(matrix: Array) -> Array:
    """The `(d, d)` form."""
    return jnp.diag(matrix) if matrix.ndim == 1 else matrix


def symmetric(matrix: Array) -> Array:
    """The mean of `matrix` and its transpose, which does not overflow."""
    return matrix if matrix.ndim == 1 else matrix / 2 + matrix.T / 2


def diagonal_of(matrix: Array) -> Array:
    """The `(d,)` diagonal."""
    return matrix if matrix.ndim == 1 else jnp.diagonal(matrix)


def off_diagonal(matrix: Array) -> Array:
    """`matrix` with zeros on its diagonal."""
    return jnp.where(identity_like(matrix) == 0, matrix, 0)


def from_diagonal(entries: Array, like: Array) -> Array:
    """The diagonal matrix of `entries` in the form of `like`."""
    return entries if like.ndim == 1 else jnp.diag(entries)


def identity_like(like: Array) -> Array:
    """The identity in the form of `like`."""
    return jnp.ones_like(like) if like.ndim == 1 else jnp.eye(len(like), dtype=like.dtype)


def matrix_product(left: Array, right: Array) -> Array:
    """The product of two matrices of the same form."""
    return left * right if left.ndim == 1 else matmul(left, right)


def congruent(matrix: Array, basis: Array) -> Array:
    """`basisᵀ · matrix · basis`. A diagonal `basis` goes with a `matrix` of either form."""
    if basis.ndim < matrix.ndim:
        return basis[:, None] * matrix * basis[None]
    return matrix_product(basis.T, matrix_product(matrix, basis))


def cholesky(matrix: Array) -> Array:
    """The lower triangular `L` with `L Lᵀ = matrix`. It holds NaN unless that is positive definite."""
    return (
        jnp.sqrt(jnp.where(matrix > 0, matrix, jnp.nan)) if matrix.ndim == 1 else jnp.linalg.cholesky(matrix)
    )


def log_determinant(factor: Array) -> Array:
    """The logarithm of a factor's determinant, which is half that of its covariance."""
    return jnp.sum(jnp.log(diagonal_of(factor)))


def matvec(matrix: Array, points: Array) -> Array:
    """`matrix · x` for `points` of shape `(d,)` or `(n, d)`."""
    return points * like_rows(matrix, points) if matrix.ndim == 1 else matmul(points, matrix.T)


def whiten(factor: Array, points: Array) -> Array:
    """`factor⁻¹ · x` for `points` of shape `(d,)` or `(n, d)`."""
    if factor.ndim == 1:
        return points / like_rows(factor, points)
    return solve_triangular(factor, points.T, lower=True).T


def invert_factor(factor: Array) -> Array:
    """`factor⁻¹`."""
    return 1 / factor if factor.ndim == 1 else solve_triangular(factor, identity_like(factor), lower=True)


def inverse(matrix: Array) -> tuple[Array, Array]:
    """The inverse of a positive definite matrix, and the logarithm of the matrix's determinant."""
    factor = cholesky(matrix)
    root = invert_factor(factor)
    return matrix_product(root.T, root), 2 * log_determinant(factor)


def covariance_factor(precision: Array) -> Array:
    """The Cholesky factor of the inverse of a full `precision`."""
    return cholesky(gram(invert_factor(cholesky(precision))))


def scatter_matrix(points: Array, weights: Array, like: Array) -> Array:
    """`Σ weight · x xᵀ` over the rows of `points`, in the form of `like`."""
    if like.ndim == 1:
        return matmul(weights, points**2)
    return matmul((weights[:, None] * points).T, points)


def like_rows(vector: Array, points: Array) -> Array:
    """`vector` with as many axes as `points`."""
    return jnp.expand_dims(vector, range(points.ndim - 1))
