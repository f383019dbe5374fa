"""The dual's Hessian, a weighted covariance of the columns, and stable factors of it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from relent._linalg import divide, epsilon, gram, matmul
from relent._loops import when
from relent._platform import sum_over_blocks
from relent.dual.measure import Axis


class Design(NamedTuple):
    """The matrix `A = √stiffness · (values − anchor − centre) · inverse_unit`, never stored whole.

    The Hessian in `λ / inverse_unit` is `AᵀA`. The centre comes in two parts because one sample can
    have so much of the stiffness that its distance from a rounded centre would dominate.
    """

    values: Array
    stiffness: Array
    anchor: Array
    centre: Array
    inverse_unit: Array
    axis: Axis

    def gram(self, basis: Array | None = None) -> Array:
        """`AᵀA`, or the same for `A · basis`."""

        def block(values: Array, root: Array) -> Array:
            rows = (
                root[:, None] * ((values - self.anchor[None]) - self.centre[None]) * self.inverse_unit[None]
            )
            return gram(rows if basis is None else matmul(rows, basis))

        return self.axis.across(sum_over_blocks(block, self.values, jnp.sqrt(self.stiffness)))


def least_damping(columns: Array) -> float:
    """What must be added to a unit diagonal for one Cholesky factorization to be safe. Its square
    is enough for `refine`."""
    return max(epsilon(columns) ** 0.7, 4 * columns.shape[-1] * epsilon(columns))


def upper_root(matrix: Array) -> Array:
    """The upper triangular `U` with `UᵀU = matrix`."""
    return jnp.linalg.cholesky(matrix, symmetrize_input=False).T


def inverse(root: Array) -> Array:
    return solve_triangular(root, jnp.eye(len(root), dtype=root.dtype))


def refine(design: Design, root: Array, scale: Array, ridge: Array) -> Array:
    """An accurate root of `(AᵀA) / (scale·scaleᵀ) + diag(ridge)`, from a damped `root` of it.

    Forming `AᵀA` squares the condition number. In the basis that `root` whitens, a second Gram
    matrix is well conditioned, and the two factors together are as good as a QR factorization.
    """
    basis = inverse(root)
    whitened = design.gram(basis / scale[:, None]) + gram(jnp.sqrt(ridge)[:, None] * basis)
    return matmul(upper_root(whitened), root)


def pseudo_inverse_root(design: Design, ridge: Array, noise: Array) -> Array:
    """`T` such that `T Tᵀ` is the pseudo-inverse of `AᵀA + diag(ridge)`, with its columns scaled alike.

    Directions along which the columns vary by less than their `noise` count as redundant.
    """
    hessian = design.gram() + jnp.diag(ridge)
    scale = jnp.sqrt(jnp.diag(hessian))
    varies = scale > epsilon(scale) * jnp.sqrt(design.axis.total(design.stiffness))
    inverse_scale = divide(varies.astype(scale.dtype), scale)
    unused = jnp.where(varies, 0, jnp.ones_like(scale))
    hessian = hessian * jnp.outer(inverse_scale, inverse_scale) + jnp.diag(unused)
    basis = inverse(upper_root(hessian))
    damping = least_damping(scale)

    def carefully() -> Array:
        damped = upper_root(hessian + jnp.diag(jnp.full_like(scale, damping)))
        diagonal = ridge * inverse_scale**2 + unused + damping**2
        root = refine(design, damped, jnp.where(varies, scale, jnp.inf), diagonal)
        _, singular, directions = jnp.linalg.svd(root)
        rounding = matmul(jnp.abs(directions), jnp.minimum(noise * inverse_scale, 1e-3))
        real = singular > jnp.maximum(2 * damping, rounding)
        return directions.T * jnp.where(real, 1 / jnp.sqrt(singular**2 - damping**2), 0)[None]

    well_conditioned = jnp.max(jnp.sum(basis**2, axis=0)) < epsilon(scale) ** (-1 / 3)
    well_conditioned &= jnp.all(jnp.isfinite(basis))
    return inverse_scale[:, None] * when(~well_conditioned, carefully, basis)
