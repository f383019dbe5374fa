"""The dual's Hessian, a weighted covariance of the columns, and stable factors of it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import cho_solve, solve_triangular

from relent._base import divide, epsilon, gram, iterate, matmul, record, when
from relent._columns import Columns
from relent._dual.measure import Measure

# Inverse iteration for the least eigenvalue follows this many random vectors for so many steps.
_PROBES, _INVERSE_ITERATIONS = 4, 3
# Each whitening gains the digits of a Cholesky factorization, and two reach those of QR.
_WHITENINGS = 2


@record
class Design:
    """The matrix `A = √weights · (values − anchor − centre) · inverse_unit`, never stored whole.

    The Hessian in `λ / inverse_unit` is `AᵀA`. A column is left out by an `inverse_unit` of 0.
    """

    values: Columns
    measure: Measure
    weights: Array
    anchor: Array
    centre: Array
    inverse_unit: Array

    @property
    def centred(self) -> Columns:
        return self.values.centred(self.anchor).centred(self.centre)

    def gram(self, basis: Array | None = None) -> Array:
        """`AᵀA`, or the same for `A · basis`."""
        return self.values.gram(self.weights, self.anchor, self.centre, self.inverse_unit, basis)


@record
class Factor:
    """`rootᵀ root` is the Hessian in `λ·scale`, which has a unit diagonal, plus `damping`."""

    root: Array
    scale: Array
    damping: Array | float


def least_damping(per_column: Array) -> float:
    """What must be added to a unit diagonal for one Cholesky factorization to be safe.

    That is its rounding, `4kε`, and at least `ε^0.7` for that of the sums. Its square is enough for `refine`.
    """
    return max(epsilon(per_column) ** 0.7, 4 * len(per_column) * epsilon(per_column))


def upper_root(matrix: Array) -> Array:
    """The upper triangular `U` with `UᵀU = matrix`."""
    return jnp.linalg.cholesky(matrix, symmetrize_input=False).T


def unit_diagonal(hessian: Array, diagonal: Array) -> tuple[Array, Array]:
    """`hessian / (scale·scaleᵀ)`, and `scale`: the root of `diagonal`, or 1 where that vanishes."""
    scale = jnp.sqrt(diagonal)
    scale = jnp.where(scale > 0, scale, 1)
    return hessian / jnp.outer(scale, scale), scale


def damped_root(matrix: Array, damping: float) -> Array:
    """The root of `matrix + damping·I`, with tenfold damping for as long as rounding leaves that indefinite.

    Long sums of equal terms, as dummies give, round the same way each time.
    """

    def factor(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return upper_root(matrix + state[1] * jnp.eye(len(matrix), dtype=matrix.dtype)), 10 * state[1]

    first = jnp.full_like(matrix, jnp.nan), jnp.asarray(damping, matrix.dtype)
    return iterate(lambda state: jnp.isnan(state[0][-1, -1]) & (state[1] < 1), factor, first)[0]


def refine(design: Design, root: Array, scale: Array, ridge: Array) -> Array:
    """An accurate root of `(AᵀA) / (scale·scaleᵀ) + diag(ridge)`, from a damped `root` of it.

    Forming `AᵀA` squares the condition number. In the basis that `root` whitens, a second Gram
    matrix is well conditioned, and the two factors together are as good as a QR factorization.
    """
    return matmul(_whitened_root(design, _inverse(root), 1 / scale, ridge), root)


def _inverse(root: Array) -> Array:
    return solve_triangular(root, jnp.eye(len(root), dtype=root.dtype))


def _whitened_root(design: Design, basis: Array, inverse_scale: Array, ridge: Array) -> Array:
    whitened = design.gram(basis * inverse_scale[:, None]) + gram(jnp.sqrt(ridge)[:, None] * basis)
    # Relative to each diagonal entry, this keeps the factorization safe and blurs no weak direction.
    return upper_root(whitened + jnp.diag(4 * len(basis) * epsilon(basis) * jnp.diag(whitened)))


def inverse_iteration(root: Array, vectors: Array) -> Array:
    """`vectors` turned toward the weakest directions of `rootᵀ root`, with a norm of 1 / eigenvalue."""

    def step(_: int, vectors: Array) -> Array:
        return cho_solve((root, False), divide(vectors, jnp.linalg.norm(vectors)))

    return jax.lax.fori_loop(0, _INVERSE_ITERATIONS, step, vectors)


def weakest_directions(root: Array, used: Array) -> tuple[Array, Array]:
    """About the least eigenvalue of `rootᵀ root` in the `used` columns.

    Also some random mixtures of the directions whose eigenvalues are about as small, as columns.
    """
    # Any start will do that no pattern in the columns is orthogonal to.
    start = jnp.asarray(np.random.default_rng(0).normal(size=(len(root), _PROBES)), root.dtype)
    vectors = inverse_iteration(root, jnp.where(used[:, None], start, 0))
    return 1 / jnp.linalg.norm(vectors), vectors


def vanishes_along(design: Design, root: Array, vectors: Array) -> Array:
    """Whether the table is constant, but for arithmetic, along the weak part of each of the `vectors`.

    `root` need only be that of a rough, damped Hessian. Each pass over the table removes more of the strong
    part, and a direction that is weak but real remains. Every sample counts, however little weight it has.
    """
    measure, inverse_unit = design.measure, design.inverse_unit[:, None]
    values = design.values if measure.kind == "uniform" else design.values.finite()
    mass, even = measure.total(design.weights), measure.support.astype(root.dtype)
    share = design.weights / mass
    counted = (design.weights + even * (mass / measure.total(even)))[:, None] / 2

    def purify(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        vectors, last_variance, _ = state
        scores = jnp.where(counted > 0, values.scores(inverse_unit * vectors), 0)
        # Twice, since a long sum leaves more rounding than the variation that is sought.
        for _ in range(2):
            scores -= measure.weigh(share, scores)[None]
        product = inverse_unit * values.sums(design.weights[:, None] * scores)
        variance = measure.across(jnp.sum(counted * scores**2)) / jnp.sum(vectors**2)
        return vectors - cho_solve((root, False), product), variance, last_variance

    limit, infinite = (_resolution(root) / 2) ** 2, jnp.full((), jnp.inf, root.dtype)
    first = vectors, infinite, infinite
    return iterate(lambda state: (state[1] > limit) & (state[1] <= state[2] / 2), purify, first)[1] <= limit


def _resolution(columns: Array) -> float:
    """The least singular value that arithmetic can tell from zero, with the columns scaled alike."""
    return epsilon(columns) * (2 + len(columns) ** 0.5)


@record
class Spectrum:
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
    scale, mass = jnp.sqrt(jnp.diag(hessian)), jnp.sqrt(design.measure.total(design.weights))
    varies = scale > epsilon(scale) * mass
    inverse_scale = divide(varies.astype(scale.dtype), scale)
    unused = jnp.where(varies, 0, jnp.ones_like(scale))
    hessian = hessian * jnp.outer(inverse_scale, inverse_scale) + jnp.diag(unused)
    basis, noise = _inverse(upper_root(hessian)), noise * mass * inverse_scale

    def by_singular_values() -> tuple[Array, Array]:
        floor = _resolution(scale)
        diagonal = ridge * inverse_scale**2 + unused + (floor / 4) ** 2

        def sharpen(count: int, spectrum: tuple[Array, Array]) -> tuple[Array, Array]:
            # In a triangular basis, the rounding of a redundant column would spread to those after it.
            singular, directions = jnp.maximum(spectrum[0], floor / 4), spectrum[1]
            whitened = _whitened_root(design, directions.T / singular[None], inverse_scale, diagonal)
            _, sharper, turned = jnp.linalg.svd(matmul(whitened, singular[:, None] * directions))
            return sharper, turned

        squares, vectors = jnp.linalg.eigh(hessian)
        rough = jnp.sqrt(jnp.abs(squares) + least_damping(scale)), vectors.T
        singular, directions = jax.lax.fori_loop(0, _WHITENINGS, sharpen, rough)
        real = singular > floor + jnp.sqrt(matmul(directions**2, noise**2))
        null = jnp.where(real[None], 0, directions.T)[:, jnp.argsort(real)]
        return directions.T * jnp.where(real, 1 / singular, 0)[None], null

    # Cholesky's factor serves if it loses under a third of the digits. The squared norm of its inverse
    # bounds that of the least eigenvalue, which must stand clear of the noise.
    accurate = jnp.max(jnp.sum(basis**2, axis=0)) < epsilon(scale) ** (-1 / 3)
    plain = accurate & (jnp.sum(basis**2) * jnp.max(noise) ** 2 < 1)
    basis, null = when(~plain, by_singular_values, (basis, jnp.zeros_like(basis)))
    return Spectrum(root=inverse_scale[:, None] * basis, null=null, scale=scale)


def solve_hessian(
    centred: Columns,
    measure: Measure,
    weights: Array,
    free: Array,
    ridge: Array,
    noise: Array,
    known: Array | None,
    right: Array,
) -> Array:
    """`(Σ w x xᵀ + diag(ridge))⁺ right` in the `free` columns `x` of `centred`. It is differentiable.

    `known` is an inverse that has about half the digits. If it is None or NaN, the matrix is factored here.
    """

    def product(move: Array) -> Array:
        return (
            jnp.where(free, centred.sums(weights * centred.scores(jnp.where(free, move, 0))), 0)
            + ridge * move
        )

    zero = jnp.zeros_like(ridge)
    design = Design(
        values=centred,
        measure=measure,
        weights=weights,
        anchor=zero,
        centre=zero,
        inverse_unit=free.astype(ridge.dtype),
    )

    def factors() -> tuple[Array, Array, Array]:
        basis = decompose(*stop_gradient((design, ridge, noise))).root
        return basis, basis.T, jnp.max(jnp.abs(basis)) > epsilon(basis) ** -0.5

    if known is None:
        left, after, is_rough = factors()
    else:
        known = stop_gradient(known)
        given = known, jnp.eye(len(known), dtype=known.dtype), jnp.array(True)
        left, after, is_rough = when(jnp.isnan(known[0, 0]), factors, given)

    def solve(product: Callable[[Array], Array], right: Array) -> Array:
        def inverse(x: Array) -> Array:
            return matmul(left, matmul(after, x))

        # A factor's rounding also leaks a share of each strong direction into a very weak one.
        move = inverse(right)
        return when(is_rough, lambda: move + inverse(right - product(move)), move)

    # Under `shard_map`, the right side must vary between shards as the solution does.
    move = jax.lax.custom_linear_solve(product, right * jnp.ones_like(left[0]), solve, symmetric=True)
    # Every shard has the same move, but `shard_map` only knows that of a mean over them.
    return move if measure.name is None else jax.lax.pmean(move, measure.name)
