"""Separable regularizers on a simplex."""

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import log_or_minus_inf
from relent._bregman.domains import Simplex
from relent._bregman.dual import Separable
from relent._bregman.minimizer import Limits, Minimizer
from relent._bregman.powers import Power
from relent._bregman.scores import clipped_score, generator_of, slope_of
from relent._bregman.threshold import find_threshold
from relent._failure import first_failure, is_ok, isolate, verdict


def onto_simplex(power: Power | None, simplex: Simplex, limits: Limits, score: Array) -> Minimizer:
    """The point with the scores `score − τ`, clipped to `limits`, that has the right total."""
    total = jnp.asarray(simplex.total)
    if power is not None and power.generator.is_kl and simplex.is_plain:
        return _softmax(score, total)
    found = find_threshold(*jax.lax.stop_gradient((power, score, total, limits)), plain=simplex.is_plain)
    power, limits, score, total = isolate(is_ok(found.status), (power, limits, score, total))
    generator = generator_of(power, limits)
    problem = Separable(generator=generator, offset=slope_of(power, score), positive=power is not None)
    answer = problem.differentiable_total(total, point=found.point, score=found.score, status=found.status)
    score = clipped_score(power, answer.point, answer.score, limits)
    return Minimizer(point=answer.point, score=score, status=found.status)


def rescaled(y: Array, total: Array) -> Minimizer:
    """The KL projection of `y` onto a plain simplex. Its derivatives hold at zeros too."""
    top = jax.lax.stop_gradient(jnp.max(y))
    y, total = isolate(top > 0, (y, total))
    x = y / top
    x *= total / jnp.sum(x)
    return Minimizer(point=x, score=x, status=verdict(infeasible=~(top > 0)))


def _softmax(score: Array, total: Array) -> Minimizer:
    top = jax.lax.stop_gradient(jnp.max(score))
    status = first_failure(verdict(infeasible=~(top != -jnp.inf)), verdict(valid=top < jnp.inf))
    score, total = isolate(is_ok(status), (score, total))
    weights = jnp.exp(score - top)
    factor = total / jnp.sum(weights)
    return Minimizer(point=weights * factor, score=(score - top) + log_or_minus_inf(factor), status=status)
