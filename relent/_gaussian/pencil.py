"""Axes along which two covariances are both diagonal. None of this is differentiated.

As in `frame`, the eigensolver's axes are only a guess, since whitening by an ill-conditioned covariance
loses as many digits as its condition number has. Both are restated along them to twice the precision.
"""

import jax.numpy as jnp
from jax import Array

from relent._base import matmul, record, tiny
from relent._gaussian.doubled import Pair, pair_matmul, pair_matmuls, pair_sum
from relent._gaussian.factors import cholesky, congruent, invert_factor, symmetric
from relent._gaussian.frame import jacobi
from relent._kernels import stored

# The guess is corrected in ordinary precision, so it must whiten the anchor to within this factor.
_LARGEST_CORRECTION = 10


@record
class Pencil:
    """The coordinates `z = dualsᵀ·x`, in which the anchor's covariance is `I` and the policy's diagonal.

    Attributes:
        duals: `(d, d)`, or `(d,)` if both are diagonal as they stand.
        axes: The inverse of its transpose.
        ratio: The policy's variances `s` in these coordinates.
        excess: `s − 1`, to full relative precision.
        resolved: Whether the dtype could find the axes.
    """

    duals: Array
    axes: Array
    ratio: Array
    excess: Array
    resolved: Array | bool


def common_axes(policy: Array, anchor: Array, factor: Array) -> Pencil:
    """The pencil of two symmetric covariances of one form. `factor` is the Cholesky factor of `anchor`."""
    duals = invert_factor(factor).T
    if factor.ndim == 1:
        return Pencil(
            duals=duals, axes=factor, ratio=policy / anchor, excess=(policy - anchor) / anchor, resolved=True
        )
    duals = stored(matmul(duals, jnp.linalg.eigh(congruent(policy, duals))[1]))
    images = pair_matmuls([anchor, policy], [duals, duals])
    base, own = (pair_matmul(duals.T, image) for image in images)
    # The variances ascend, so a triangular correction mixes none of them into a smaller one.
    correction = invert_factor(cholesky(base.high)).T
    turn = matmul(correction, jacobi(symmetric(congruent(own.high, correction))))

    def variances(matrix: Pair) -> Array:
        return jnp.sum(turn * matmul(matrix.high, turn), axis=0)

    return Pencil(
        duals=matmul(duals, turn),
        axes=matmul(images[0].high, turn),
        # Rounding can let an indefinite matrix through Cholesky's method.
        ratio=jnp.maximum(variances(own), tiny(turn)),
        excess=variances(pair_sum(own, base.scaled(-1))),
        resolved=jnp.max(jnp.abs(correction)) <= _LARGEST_CORRECTION,
    )
