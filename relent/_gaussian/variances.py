"""The likeliest variances within a radius of 1. None of this is differentiated.

    minimize Σ (log x + s/x)   subject to   ½ Σ (x − 1 − log x) ≤ radius

Both are convex in `log x`. With the multiplier `η` and `t = 1/(1 + η)`, each `x` is the positive root of

    (1 − t)(x² − x) + t(x − s) = 0

which runs from 1 at `t = 0` to `s` at `t = 1`. The unknown is `η − 1`: a tiny `s` has its steep part at
`η = 1`, and floats near zero resolve that.
"""

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import Probe, epsilon, find_root, huge, record
from relent._gaussian.spectrum import variance_cost
from relent._kernels import batches_itself, short_sum, stored


@record
class Variances:
    """The answer at one multiplier.

    Attributes:
        step: `t`.
        ratio: `x`.
        excess: `x − 1`, to full relative precision.
        slope: The derivative of each equation in its `x`.
    """

    step: Array
    ratio: Array
    excess: Array
    slope: Array


@batches_itself
def within(ratio: Array, excess: Array, radius: Array, wanted: Array) -> tuple[Variances, Array, Array]:
    """The variances for `(..., d)` values of `s` and `s − 1`; whether the bound binds; and whether found.

    Unless they are `wanted` and it binds, they are those at `t = 1`.
    """
    # With the coordinates first, the vector lanes run along a batch.
    ratio, excess = stored((jnp.moveaxis(ratio, -1, 0), jnp.moveaxis(excess, -1, 0)))

    def probe(unknown: Array, _: Array) -> Probe:
        here = _at(unknown, ratio, excess)
        cost, growth = _sums(_cost(here.ratio, here.excess), here.excess**2 / here.slope)
        # Newton's method in the logarithms of `t` and of the divergence. Its last step squares the miss.
        miss = jnp.log(2 * radius / cost)
        proposal = jnp.maximum(unknown + (2 + unknown) * jnp.expm1(-miss * cost / growth), -1)
        done = jnp.abs(miss) <= epsilon(miss) ** 0.5
        return Probe(excess=miss, proposal=proposal, done=done, memo=proposal)

    cost, squares, cubes = _sums(_cost(ratio, excess), excess**2, excess**3)
    binds = wanted & ~(cost <= 2 * radius)
    # The divergence is t²·squares/4, less a term in t³·cubes.
    step = jnp.minimum(2 * jnp.sqrt(radius / squares), 1)
    step *= jnp.clip(1 + step * (4 / 3 - step) * cubes / squares, 0.5, 2)
    start = jnp.fmax(jnp.fmin(1 / step - 2, huge(step) ** 0.5), -1)
    root = find_root(probe, start, -jnp.ones_like(start), lower=-1.0, wanted=binds)
    found = _at(root.memo, ratio, excess)
    found = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1) if x.ndim == ratio.ndim else x, found)
    return found, binds, root.converged | ~binds


def _cost(ratio: Array, excess: Array) -> Array:
    return variance_cost(-excess, -jnp.log(ratio))


def _sums(*terms: Array) -> list[Array]:
    return [short_sum(jnp.moveaxis(x, 0, -1)) for x in terms]


def _at(unknown: Array, ratio: Array, excess: Array) -> Variances:
    """The roots at `η = 1 + unknown`, in forms that do not cancel."""
    unknown = unknown[None]
    step = 1 / (2 + unknown)
    rest, balance = (1 + unknown) * step, unknown * step
    slope = jnp.sqrt(balance**2 + 4 * rest * (step * ratio))
    over = jnp.where(unknown > 0, slope + balance, 2 * step * ratio)
    under = jnp.where(unknown > 0, 2 * rest, slope - balance)
    return Variances(step=step[0], ratio=over / under, excess=2 * step * excess / (1 + slope), slope=slope)
