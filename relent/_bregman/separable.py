"""The mirror map of a regularizer that is a sum over the coordinates, on each kind of domain."""

import jax
import jax.numpy as jnp
from jax import Array

from relent._bregman.arrays import clip
from relent._bregman.ball import euclidean_onto_ball, power_onto_ball
from relent._bregman.domains import Ball, Domain, Polytope, Simplex
from relent._bregman.minimizer import Limits, Minimizer
from relent._bregman.polytope import onto_polytope
from relent._bregman.powers import Power
from relent._bregman.scores import score_limits
from relent._bregman.simplex import onto_simplex
from relent._dual import Options
from relent._failure import isolate, verdict
from relent._kernels import all_finite


def separable_minimizer(
    power: Power | None, domain: Domain | None, limits: Limits, score: Array, effort: Options
) -> Minimizer:
    """The minimizer of `R(x) − θ·x`, where `R` is `power`, or `‖x‖²/2` for None."""
    if isinstance(domain, Simplex):
        return onto_simplex(power, domain, limits, score)
    if isinstance(domain, Polytope):
        return onto_polytope(power, domain, limits, score, effort)
    if isinstance(domain, Ball):
        radius = jnp.asarray(domain.radius)
        return euclidean_onto_ball(radius, score) if power is None else power_onto_ball(power, radius, score)
    return _onto_box(power, limits, score)


def _onto_box(power: Power | None, limits: Limits, score: Array) -> Minimizer:
    if power is None:
        x = clip(score, *limits)
        return Minimizer(point=x, score=x, status=verdict(valid=all_finite(x)))
    score = clip(score, *score_limits(power, limits))
    exists = all_finite(power.point(score))
    power, score, (lower, upper) = isolate(exists, (power, score, limits))
    x = power.point(score)
    # Only rounding can cross the limits here, so the derivatives stay those of `x`.
    x += jax.lax.stop_gradient(jnp.clip(x, lower, upper) - x)
    return Minimizer(point=x, score=score, status=verdict(valid=exists))
