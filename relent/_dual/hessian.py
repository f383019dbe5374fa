"""The dual's Hessian, a weighted covariance of the columns, and stable factors of it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from relent._base import divide, epsilon, gram, iterate, matmul, when
from relent._dual.measure import Measure
from relent._kernels import sum_over_blocks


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
    axis: Measure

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


def damped_root(matrix: Array, damping: float) -> Array:
    """The root of `matrix + damping·I`, or with more damping if rounding has left that indefinite.

    Long sums of equal terms, as dummies give, round the same way each time.
    """

    def factor(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return upper_root(matrix + state[1] * jnp.eye(len(matrix), dtype=matrix.dtype)), 10 * state[1]

    first = jnp.full_like(matrix, jnp.nan), jnp.asarray(damping, matrix.dtype)
    return iterate(lambda state: jnp.isnan(state[0][-1, -1]) & (state[1] < 1), factor, first)[0]


def inverse(root: Array) -> Array:
    return solve_triangular(root, jnp.eye(len(root), dtype=root.dtype))


def refine(design: Design, root: Array, scale: Array, ridge: Array) -> Array:
    """An accurate root of `(AᵀA) / (scale·scaleᵀ) + diag(ridge)`, from a damped `root` of it.

    Forming `AᵀA` squares the condition number. In the basis that `root` whitens, a second Gram
    matrix is well conditioned, and the two factors together are as good as a QR factorization.
    """
    return matmul(_whitened_root(design, inverse(root), 1 / scale, ridge), root)


def _whitened_root(design: Design, basis: Array, inverse_scale: Array, ridge: Array) -> Array:
    whitened = design.gram(basis * inverse_scale[:, None]) + gram(jnp.sqrt(ridge)[:, None] * basis)
    # Relative to each diagonal entry, this keeps the factorization safe and blurs no weak direction.
    return upper_root(whitened + jnp.diag(4 * len(basis) * epsilon(basis) * jnp.diag(whitened)))


def weakest_directions(root: Array, used: Array) -> tuple[Array, Array]:
    """About the least eigenvalue of `rootᵀ root` in the `used` columns, by inverse iteration.

    Also `(k, 4)` random mixtures of the directions whose eigenvalues are about as small.
    """
    # Any start will do that no pattern in the columns is orthogonal to.
    start = jnp.asarray(np.random.default_rng(0).normal(size=(len(root), 4)), root.dtype)

    def step(_: int, vectors: Array) -> Array:
        return cho_solve((root, False), divide(vectors, jnp.linalg.norm(vectors)))

    vectors = jax.lax.fori_loop(0, 3, step, jnp.where(used[:, None], start, 0))
    return 1 / jnp.linalg.norm(vectors), vectors


def vanishes_along(design: Design, root: Array, vectors: Array) -> Array:
    """Whether the table is constant, but for arithmetic, along the weak part of each of the `vectors`.

    `root` need only be that of a rough, damped Hessian. Each pass over the table removes more of the strong
    part, and a direction that is weak but real remains. Every sample counts, however little weight it has.
    """
    measure, inverse_unit = design.axis, design.inverse_unit[:, None]
    mass, even = measure.total(design.stiffness), measure.support.astype(root.dtype)
    share = design.stiffness / mass
    counted = (design.stiffness + even * (mass / measure.total(even)))[:, None] / 2

    def purify(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        scores = jnp.where(counted > 0, matmul(design.values, inverse_unit * state[0]), 0)
        # Twice, since a long sum leaves more rounding than the variation that is sought.
        for _ in range(2):
            scores -= measure.weigh(share, scores)[None]
        pull = inverse_unit * measure.across(matmul((design.stiffness[:, None] * scores).T, design.values)).T
        variance = measure.across(jnp.sum(counted * scores**2)) / jnp.sum(state[0] ** 2)
        return state[0] - cho_solve((root, False), pull), variance, state[1]

    limit, infinite = (_resolution(root) / 2) ** 2, jnp.full((), jnp.inf, root.dtype)
    first = vectors, infinite, infinite
    return iterate(lambda state: (state[1] > limit) & (state[1] <= state[2] / 2), purify, first)[1] <= limit


def _resolution(columns: Array) -> float:
    """The least singular value that arithmetic can tell from zero, with the columns scaled alike."""
    return epsilon(columns) * (2 + len(columns) ** 0.5)


class Spectrum(NamedTuple):
    """The Hessian's directions, split into those along which the columns vary and those that are redundant.

    Attributes:
        root: `T` such that `T Tᵀ` is the pseudo-inverse, with the columns scaled alike.
        null: Orthonormal columns that span the redundant directions in `λ·scale`, and zeros after them.
        scale: The root of the Hessian's diagonal.
    """

    root: Array
    null: Array
    scale: Array


def decompose(design: Design, ridge: Array, noise: Array) -> Spectrum:
    """The spectrum of `AᵀA + diag(ridge)`. Variation within the columns' `noise` counts as none."""
    hessian = design.gram() + jnp.diag(ridge)
    scale, mass = jnp.sqrt(jnp.diag(hessian)), jnp.sqrt(design.axis.total(design.stiffness))
    varies = scale > epsilon(scale) * mass
    inverse_scale = divide(varies.astype(scale.dtype), scale)
    unused = jnp.where(varies, 0, jnp.ones_like(scale))
    hessian = hessian * jnp.outer(inverse_scale, inverse_scale) + jnp.diag(unused)
    basis, noise = inverse(upper_root(hessian)), noise * mass * inverse_scale

    def by_singular_values() -> tuple[Array, Array]:
        floor = _resolution(scale)
        diagonal = ridge * inverse_scale**2 + unused + (floor / 4) ** 2

        def sharpen(_: Any, spectrum: tuple[Array, Array]) -> tuple[Array, Array]:
            # In a triangular basis, the rounding of a redundant column would spread to those after it.
            singular, directions = jnp.maximum(spectrum[0], floor / 4), spectrum[1]
            whitened = _whitened_root(design, directions.T / singular[None], inverse_scale, diagonal)
            _, singular, directions = jnp.linalg.svd(matmul(whitened, singular[:, None] * directions))
            return singular, directions

        squares, vectors = jnp.linalg.eigh(hessian)
        rough = jnp.sqrt(jnp.abs(squares) + least_damping(scale)), vectors.T
        singular, directions = jax.lax.fori_loop(0, 2, sharpen, rough)
        real = singular > floor + jnp.sqrt(matmul(directions**2, noise**2))
        null = jnp.where(real[None], 0, directions.T)[:, jnp.argsort(real)]
        return directions.T * jnp.where(real, 1 / singular, 0)[None], null

    # The squared norm bounds the inverse of the least eigenvalue.
    size = jnp.sum(basis**2)
    plain = (jnp.max(jnp.sum(basis**2, axis=0)) < epsilon(scale) ** (-1 / 3)) & (
        size * jnp.max(noise) ** 2 < 1
    )
    basis, null = when(~plain, by_singular_values, (basis, jnp.zeros_like(basis)))
    return Spectrum(inverse_scale[:, None] * basis, null, scale)
