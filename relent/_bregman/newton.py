"""The proximal Newton method for a `Potential`: each step minimizes a quadratic model over the domain."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import Probe, epsilon, find_root, iterate, matmul, record, select, when
from relent._bregman.arrays import zeros_returned_by
from relent._bregman.domains import Domain
from relent._bregman.quadratic import QuadraticAnswer, minimize_quadratic
from relent._bregman.regularizers import Potential
from relent._dual import Options
from relent._failure import Status, first_failure, is_ok, verdict
from relent._kernels import all_finite

# Wolfe's curvature conditions: a step may end with a slope of at most these shares of its first one,
# rising and falling.
_MOST_RISE, _MOST_FALL = 0.3, 0.5
# A full step into the domain is worth a rise of this many first slopes.
_ENTERING_RISE = 4
# The error of a slope, in roundings of its terms.
_SLOPE_ROUNDINGS = 64
# The secant shortens a step to no less than this share, since the slope may be far from linear.
_LEAST_SHORTENING = 0.1
# Near the edge of the potential's own domain, a step within this factor of one that fails is good enough.
_NEAR_EDGE = 1.1
# Enough cuts to find a length of any magnitude.
_MOST_LENGTHS = 60


@record
class _Iterate:
    point: Array
    gradient: Array
    model: QuadraticAnswer
    steps: Array
    converged: Array
    going: Array


@record
class _Step:
    """A share `length` of the full step, and the point and gradient at its end."""

    length: Array
    point: Array
    gradient: Array


def proximal_newton(
    potential: Potential, domain: Domain | None, score: Array, guess: Array, effort: Options
) -> QuadraticAnswer:
    """Damped steps from `guess`, which need not lie in `domain`. There are no derivatives.

    The end of a full step is the exact answer for a `score` that is off by the model's error in the
    gradient there. The search ends when that error is negligible.
    """

    def model_at(x: Array, gradient: Array, start: Array | None) -> tuple[QuadraticAnswer, Array]:
        hessian, factor = _factored(potential.hessian(x))
        vector = score - gradient + matmul(hessian, x)
        model = minimize_quadratic(hessian, factor, domain, vector, replace(effort, start=start))
        return replace(model, status=first_failure(verdict(valid=all_finite(factor)), model.status)), hessian

    def advance(last: _Iterate) -> _Iterate:
        x = last.point
        model, hessian = model_at(
            x, last.gradient, None if last.model.dual is None else last.model.multiplier
        )
        predicted = last.gradient + matmul(hessian, model.point - x)
        feasible = True if domain is None else domain.holds(x, effort.tolerance)
        step = _line_search(potential, score, last, model.point, predicted, feasible)
        accurate = _is_accurate(step, predicted, hessian, jnp.abs(score) + jnp.abs(last.gradient), effort)
        converged = (step.length == 1) & accurate & is_ok(model.status)
        usable = is_ok(model.status) | (model.status == Status.NOT_CONVERGED.value)
        steps = last.steps + 1
        going = ~converged & usable & jnp.any(step.point != x) & (steps < effort.max_steps)
        return _Iterate(
            point=step.point,
            gradient=step.gradient,
            model=model,
            steps=steps,
            converged=converged,
            going=going,
        )

    gradient = potential.score(guess)
    first = _Iterate(
        point=guess,
        gradient=gradient,
        model=zeros_returned_by(lambda: model_at(guess, gradient, None)[0]),
        steps=jnp.int32(0),
        converged=jnp.array(False),
        going=all_finite(score),
    )
    last = iterate(lambda last: last.going, advance, first)
    return replace(last.model, status=first_failure(last.model.status, verdict(converged=last.converged)))


def _is_accurate(step: _Step, predicted: Array, hessian: Array, terms: Array, effort: Options) -> Array:
    """Whether the model `predicted` the gradient, within the tolerance and the rounding of its `terms`."""
    size = jnp.abs(step.gradient) + matmul(jnp.abs(hessian), jnp.abs(step.point))
    return jnp.all(jnp.abs(step.gradient - predicted) <= effort.tolerance * size + epsilon(size) * terms)


def _factored(hessian: Array) -> tuple[Array, Array]:
    """`hessian` and its Cholesky factor, with the diagonal raised a little if rounding makes it singular."""
    factor = jnp.linalg.cholesky(hessian)
    raised = hessian + jnp.diag(jnp.diag(hessian)) * epsilon(hessian) ** 0.5
    return when(~all_finite(factor), lambda: (raised, jnp.linalg.cholesky(raised)), (hessian, factor))


def _line_search(
    potential: Potential, score: Array, start: _Iterate, goal: Array, predicted: Array, feasible: Array | bool
) -> _Step:
    """A step of length up to 1 toward `goal` that nearly minimizes `R(x) − predicted·x`."""
    direction = goal - start.point
    descent = jnp.sum((predicted - start.gradient) * direction)

    def probe(length: Array, best: _Step) -> Probe:
        full = length == 1
        point = jnp.where(full, goal, start.point + length * direction)
        value, gradient = jax.value_and_grad(potential.evaluate)(point)
        inside = jnp.isfinite(value) & all_finite(gradient)
        slope = jnp.where(inside, jnp.sum((gradient - predicted) * direction), jnp.nan)
        noise = _SLOPE_ROUNDINGS * epsilon(point) * jnp.sum(jnp.abs(gradient * direction))
        good = (slope <= _MOST_RISE * descent + noise) & (full | (slope >= -_MOST_FALL * descent))
        # Only a full step reaches a limit, so it is also taken if the objective still falls at its end,
        # or if it enters the domain without overshooting much.
        falls = jnp.sum((gradient - score) * direction) <= 0
        good |= inside & full & jnp.where(feasible, falls, slope <= _ENTERING_RISE * descent)
        best = select(good | (slope < 0), _Step(length=length, point=point, gradient=gradient), best)
        secant = length * jnp.maximum(descent / (descent + slope), _LEAST_SHORTENING)
        at_edge = (length < _NEAR_EDGE * best.length) & ~(slope <= 0)
        return Probe(excess=slope, proposal=secant, done=good | at_edge, memo=best)

    one = jnp.ones_like(descent)
    stay = _Step(length=0 * one, point=start.point, gradient=start.gradient)
    return find_root(probe, one, stay, lower=0.0, upper=1.0, max_steps=_MOST_LENGTHS).memo
