"""A covariance brought within a radius of the anchor's, as a differentiable function of its data.

As in `closed_form`, the axes are held fixed, and the derivatives are those of full matrices that happen to
be diagonal. With the anchor's `A` and the policy's `P`, the answer `Z` and the step `t` solve

    (1 − t)(Z A⁻¹ Z − Z) + t(Z − P) = 0        ½ (tr A⁻¹Z − d − log det A⁻¹Z) = radius

The first is linear in `dZ` through a Sylvester equation, which divides by sums of eigenvalues and never by
their differences.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import dense, divide, record, select, with_derivative
from relent._gaussian.accuracy import accepted_error, as_returned
from relent._gaussian.closed_form import with_value
from relent._gaussian.doubled import pair_matmul, pair_sum
from relent._gaussian.factors import (
    congruent,
    diagonal_of,
    from_diagonal,
    identity_like,
    inverse,
    matrix_product,
)
from relent._gaussian.pencil import Pencil
from relent._gaussian.variances import Variances, within
from relent._kernels import stored


@record
class Bounded:
    """What the search found.

    Attributes:
        covariance: The answer as it will be returned, if `free`.
        variances: The answer along the pencil's axes.
        free: Whether it lies on the bound, and so is neither the policy's nor the anchor's.
        converged: Whether it was found.
        fits: Whether it is positive definite and within the bound once rounded.
    """

    covariance: Array
    variances: Variances
    free: Array
    converged: Array
    fits: Array


def find_covariance(pencil: Pencil, anchor: Array, radius: Array, valid: Array, dtype: jnp.dtype) -> Bounded:
    """The answer, which will be rounded to `dtype`. This is not differentiated."""
    matters = valid & (radius > 0) & (radius < jnp.inf)
    found, free, converged = within(pencil.ratio, pencil.excess, radius, matters)
    covariance, fits = _rounded(pencil, anchor, found, radius, dtype)
    converged &= ~matters | pencil.resolved
    return Bounded(covariance=covariance, variances=found, free=free, converged=converged, fits=fits | ~free)


def _rounded(
    pencil: Pencil, anchor: Array, found: Variances, radius: Array, dtype: jnp.dtype
) -> tuple[Array, Array]:
    # Adding the change keeps the digits of a small one, but would cancel in a variance that shrinks far.
    near = found.ratio > 0.5
    if anchor.ndim == 1:
        variances = jnp.where(near, anchor + anchor * found.excess, anchor * found.ratio)
        # They lie between the anchor's and the policy's, so only a narrower dtype can lose them.
        return (variances, jnp.array(True)) if dtype == anchor.dtype else as_returned(variances, dtype)
    base, change = select(jnp.all(near), (anchor, found.excess), (jnp.zeros_like(anchor), found.ratio))
    exact = pair_sum(base, pair_matmul(*stored((pencil.axes * change[None], pencil.axes.T))))
    covariance, fits = as_returned(exact.high, dtype)
    error = pair_sum(covariance, exact.scaled(-1)).high
    error, accepted = congruent(error, pencil.duals * found.ratio[None] ** -0.5), accepted_error(dtype)
    overshoot = jnp.sum(found.excess * diagonal_of(error)) / 2 + jnp.sum(error**2) / 4
    return covariance, fits & (overshoot <= accepted * (radius + accepted))


@record
class _Framed:
    """`A`, `P − A` and the radius, with what does not move: each `Variances.slope`, and `Bounded.free`."""

    anchor: Array
    excess: Array
    radius: Array
    slope: Array
    free: Array


def differentiable(pencil: Pencil, found: Bounded, policy: Array, anchor: Array, radius: Array) -> Array:
    """`found.covariance` as a function of the data. Unless it is `free`, its derivatives are only finite."""
    one, zero, duals = jnp.ones_like(pencil.ratio), jnp.zeros_like(pencil.ratio), pencil.duals
    idle = Variances(step=jnp.zeros_like(radius), ratio=one, excess=zero, slope=one)
    excess, at = select(found.free, (pencil.excess, found.variances), (zero, idle))
    base, excess = with_value(
        (identity_like(duals), from_diagonal(excess, duals)),
        (congruent(anchor, duals), congruent(policy - anchor, duals)),
    )
    framed = _Framed(anchor=base, excess=excess, radius=radius, slope=at.slope, free=found.free)
    answer = from_diagonal(at.ratio, duals), from_diagonal(at.excess, duals), at.step
    return with_value(found.covariance, congruent(with_derivative(_rule, framed, answer)[0], pencil.axes.T))


def _rule(framed: _Framed, answer: tuple[Array, Array, Array], tangents: Any) -> tuple[Array, Array, Array]:
    """The changes of `Z`, of `Y = Z − A` and of `t` that keep both equations true."""
    (covariance, move, step), change = answer, dense(tangents)
    precision = inverse(framed.anchor)[0]
    relative = matrix_product(precision, move)
    slope = stop_gradient(framed.slope)
    slope = slope if move.ndim == 1 else (slope[:, None] + slope[None]) / 2

    def sylvester(x: Array) -> Array:
        return x + (1 - step) * (matrix_product(x, relative) + matrix_product(relative.T, x))

    def solve(right: Array) -> Array:
        # Derivatives come from `sylvester`, so the division need only be right where they are taken.
        return jax.lax.custom_linear_solve(sylvester, right, *[lambda _, x: x / slope] * 2)

    # In terms of Y the first equation is (1 − t) Y A⁻¹ Y + Y − t(P − A) = 0.
    by_data = solve(step * change.excess + (1 - step) * congruent(change.anchor, relative))
    by_step = solve(matrix_product(move, relative) + framed.excess)
    # A⁻¹ − Z⁻¹, without the subtraction.
    gradient = matrix_product(relative, inverse(covariance)[0])
    rise = jnp.sum(gradient * by_data - matrix_product(relative, gradient) * change.anchor)
    d_step = (2 * change.radius - rise) * divide(1, jnp.where(framed.free, jnp.sum(gradient * by_step), 0))
    d_move = by_data + d_step * by_step
    return change.anchor + d_move, d_move, d_step
