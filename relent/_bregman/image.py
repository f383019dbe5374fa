"""The answer of a mirror map, and how the separable solvers pose their problems to the dual."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from relent._bregman.arrays import clip
from relent._bregman.powers import Power
from relent._divergences import Bounded, Divergence, Square
from relent._dual import Measure
from relent._failure import Status

Limits = tuple[Array, Array]


class Image(NamedTuple):
    """The minimizer of `R(x) − θ·x` over a domain. On failure it holds anything, and passes no derivative.

    Attributes:
        point: The minimizer.
        score: Its score, exact even where a coordinate underflows.
        status: A `Status`.
        multiplier: One per row of a polytope, positive where the lower limit binds.
        certificate: One per row of a polytope: the combination of rows that shows it to be empty.
    """

    point: Array
    score: Array
    status: Array
    multiplier: Array | None = None
    certificate: Array | None = None


def unless(fine: Any, failure: Status, status: Any = Status.SOLVED.value) -> Array:
    """`status` if `fine`, else `failure`, as int32."""
    return jnp.where(fine, jnp.asarray(status, jnp.int32), jnp.int32(failure.value))


def generator_of(power: Power | None, limits: Limits | None) -> Divergence:
    """The generator of `power`, or of the Euclidean norm for None, kept within `limits`."""
    generator = Square() if power is None else power.generator
    return generator if limits is None else Bounded(generator, *limits)


def counting(score: Array, power: Power | None) -> Measure:
    """Weight 1 on each coordinate, except those that a score of `−inf` holds at zero."""
    present = jnp.ones_like(score, bool) if power is None else score > -jnp.inf
    zeros = jnp.zeros_like(score)
    return Measure(
        None, jnp.where(present, zeros + 1, 0), jnp.where(present, zeros, -jnp.inf), True, "linear"
    )


def slope_of(power: Power | None, score: Array) -> Array:
    """`f'`, in which the dual's derivative rule takes its offset."""
    return score if power is None else score + power.generator.origin


def settled_score(power: Power | None, point: Array, score: Array, limits: Limits) -> Array:
    """The score of `point`, from an unclipped `score` that has the derivatives of `f'`."""
    if power is None:
        return point
    origin: Any = power.generator.origin
    return clip(score - (origin - jax.lax.stop_gradient(origin)), *score_limits(power, limits))


def score_limits(power: Power, limits: Limits) -> Limits:
    """The scores of the coordinate limits."""
    lower, upper = limits
    capped = upper < jnp.inf
    return power.score(lower), jnp.where(capped, power.score(jnp.where(capped, upper, 1)), jnp.inf)
