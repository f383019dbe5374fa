"""The length of a step, by the strong Wolfe condition on the dual's slope."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from relent._base import Probe, default_tolerance, divide, find_root, select
from relent._dual.newton.iterate import TableProblem, reweigh
from relent._dual.primal import Primal

# The slope must fall to this share of its first value.
_WOLFE = 0.1
# Past the maximum, Newton's method may ask to go back by at most this share of the length. A small slope
# alone may only mean that the weights have collapsed.
_LARGEST_OVERSHOOT = 0.25
_MOST_TRIALS = 60


def wolfe_length(
    problem: TableProblem,
    here: Primal,
    scores: Array,
    gain: Array,
    curvature: Array,
    longest: Array,
    wanted: Array,
) -> tuple[Array, Primal]:
    """A length that nearly maximizes the dual as `scores` are added, or 0 if none helps; and its weights.

    `gain` is the slope at 0, and nothing is tried unless `wanted`. `curvature` is that of the softness and
    the damping. Only slopes are used, because differences of the dual's value are soon lost to rounding.
    """
    measure = problem.measure
    counted = jnp.where(measure.support, scores, 0)
    slack = _WOLFE * gain + default_tolerance(gain) * measure.total(jnp.abs(here.weights * counted))

    def probe(length: Array, best: tuple[Array, Primal]) -> Probe:
        there = reweigh(problem, here.score + length * scores)
        descent = measure.total((there.weights - here.weights) * counted) + length * curvature - gain
        descent = jnp.where(there.converged, descent, jnp.nan)
        h = there.hessian_weights
        centred = (
            counted - divide(measure.sum(h * counted), measure.sum(h)) if problem.normalized else counted
        )
        rate = measure.total(h * centred * centred) + curvature
        near = (jnp.abs(descent) <= slack) & (
            descent <= _LARGEST_OVERSHOOT * length * rate + slack - _WOLFE * gain
        )
        done = near | ((descent < 0) & (length >= longest))
        best = select(done | (descent < 0), (length, there), best)
        return Probe(
            excess=descent, proposal=jnp.minimum(length - descent / rate, longest), done=done, memo=best
        )

    nowhere = jnp.zeros_like(gain), replace(here, shift=jnp.zeros_like(here.shift))
    return find_root(
        probe, jnp.ones_like(gain), nowhere, lower=0.0, max_steps=_MOST_TRIALS, wanted=wanted & (gain >= 0)
    ).memo
