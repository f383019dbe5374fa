"""How far the weights may be from the exact ones, in total variation.

A small residual is not enough. Where columns nearly agree, the inverse Hessian magnifies it, and where
large multipliers cancel, rounding moves the scores. So an answer must pass a cheap bound, or else be
measured, and corrected, in higher precision than the search had.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, iterate, matmul, select, when
from relent._dual.compensated import deviations
from relent._dual.hessian import Design, decompose, vanishes_along, weakest_directions
from relent._dual.iterate import Iterate, Result, design_at, observe, reweigh
from relent._dual.model import Need
from relent._dual.problem import Noise, Options, Problem, Stage, Target, allowed_error
from relent._dual.weighing import has_pole, kink_error, stiff_mean

_MOST_CORRECTIONS = 20
# Corrections have no line search, so each may move only this much of the weight, and go only this
# share of the way to a pole.
_LARGEST_CORRECTION, _TOWARD_POLE = 0.2, 0.8
# Derivatives are not refined. Their relative error is about the dtype's rounding magnified by the Hessian,
# and this share of that counts toward the weights' error, which keeps it within a few percent.
_UNREFINED_SHARE = 0.02


class Factor(NamedTuple):
    """`rootᵀ root` is the Hessian in `λ·scale`, which has a unit diagonal, plus `damping`."""

    root: Array
    scale: Array
    damping: Array | float


class _Correction(NamedTuple):
    """A Newton step from exact residuals: its change to `λ`, `ν` and the scores, and the weight it moves."""

    step: Array
    shift: Array
    scores: Array
    size: Array
    doubt: Array
    residual: Array


def error_bound(
    problem: Problem, noise: Noise, result: Result, active: Array, factor: Factor, travel: Array
) -> Array:
    """A bound from the Hessian's least eigenvalue, leaving out directions along which the table is constant.

    It is infinite if the damping hides that eigenvalue, or the rounding of the entries could explain it.
    `travel` is the total length of each multiplier's steps, over which the scores gathered rounding.
    """
    target, here = problem.goal, result.iterate
    assert isinstance(target, Target)
    stiffness, inverse_scale = here.weighing.stiffness, divide(active.astype(travel.dtype), factor.scale)
    weakest, vectors = weakest_directions(factor.root, active)
    clear = weakest > 3 * factor.damping
    design = Design(problem.values, stiffness, here.anchor, here.drift, inverse_scale, problem.measure)
    clear |= when(result.converged & ~clear, lambda: vanishes_along(design, factor.root, vectors), clear)
    weakest = jnp.maximum(weakest - factor.damping, factor.damping)
    clear &= (
        jnp.linalg.norm(4 * noise.spacing * (jnp.abs(here.mean) + here.spread) * inverse_scale) ** 2 < weakest
    )
    miss = jnp.abs(here.need(target, active).toward(here.multiplier)) + epsilon(travel) * here.size(target)
    miss += noise.values * (jnp.abs(here.mean) + here.spread) + noise.target
    by_residual = jnp.linalg.norm(jnp.where(active, miss / factor.scale, 0)) / jnp.sqrt(weakest)
    mass = problem.measure.total(stiffness)
    by_scores = jnp.sum(jnp.where(active, (2 * epsilon(mass) + noise.values) * travel * factor.scale, 0))
    by_scores += jnp.sqrt(mass) * noise.values * jnp.sum(jnp.abs(here.multiplier * here.mean))
    bound = jnp.sqrt(mass) * (by_residual + by_scores)
    bound += kink_error(problem.generator, problem.measure, here.weighing, by_scores / jnp.sqrt(mass))
    if problem.offset is not None:
        bound += epsilon(mass) * problem.measure.total(stiffness * jnp.abs(problem.offset))
    lower, upper = target.limits
    untouched = (result.error == 0) & ~jnp.any(active & ((lower == upper) | (travel != 0)))
    return jnp.where(untouched, 0, jnp.where(clear, bound, jnp.inf))


def verify(problem: Problem, options: Options, result: Result, active: Array, careful: Array) -> Result:
    """`result`, converged only if its bound shows it accurate or, if `careful`, refining makes it so.

    A search that stalled is refined too, unless it may be running off to weights that are forbidden.
    """
    allowed = allowed_error(options.tolerance, result.error)
    bounded = result._replace(converged=result.converged & (result.bound <= allowed))
    if options.stage is Stage.DIRECT:
        return bounded

    def correct(state: tuple[Result, Array, Array]) -> tuple[Result, Array, Array]:
        last, count, _ = state
        fix = _correction(problem, options.noise, last.iterate, active)
        error = fix.size + fix.doubt
        # The search's own test forgives rounding in the targets, which no correction can remove.
        forgiven = result.converged & ((count == 0) | (count == _MOST_CORRECTIONS))
        met = fix.residual <= jnp.maximum(jnp.where(forgiven, allowed / 10, 0), options.tolerance)
        done = (met & (fix.size <= allowed / 10)) | ~(error < jnp.inf) | (count == _MOST_CORRECTIONS)
        here = select(done, last.iterate, _corrected(problem, last.iterate, fix))
        converged = met & (error <= allowed) & here.weighing.converged
        residual = jnp.where(count == 0, jnp.fmin(result.error, fix.residual), fix.residual)
        return last._replace(iterate=here, error=residual, converged=converged, bound=error), count + 1, ~done

    stalled = (result.steps < options.max_steps) & ~jnp.any(result.certificate != 0)
    stalled &= jnp.logical_not(problem.generator.forbids_zero(allowed))
    doubtful = careful & jnp.where(result.converged, ~bounded.converged, stalled)
    return iterate(lambda state: state[2], correct, (bounded, jnp.int32(0), doubtful))[0]


def _correction(problem: Problem, noise: Noise, here: Iterate, active: Array) -> _Correction:
    """Linearize the optimality conditions at the weights, trusting nothing else that the search kept."""
    target, measure, weighing = problem.goal, problem.measure, here.weighing
    assert isinstance(target, Target)
    (lower, upper), multiplier, stiffness = target.limits, here.multiplier, weighing.stiffness
    about_anchor = deviations(problem.values, here.anchor, noise.values_remainder)
    taken = about_anchor.mean(measure, weighing.weights) + target.give * multiplier
    least, most = (
        ((limit - here.anchor) + remainder) - taken
        for limit, remainder in ((lower, noise.lower_remainder), (upper, noise.upper_remainder))
    )
    miss = jnp.where(active, Need(least, most).toward(multiplier), 0)
    design = design_at(problem, here, active & ((lower == upper) | (multiplier != 0) | (miss != 0)))
    ridge = target.give * design.inverse_unit * design.inverse_unit
    spectrum = decompose(design, ridge, jnp.zeros_like(ridge))
    basis = design.inverse_unit[:, None] * spectrum.root
    centred = (problem.values - design.anchor[None]) - design.centre[None]
    whitened = matmul(centred, basis)

    # First restore the form of the scores, then meet the target. Twice, since a stiff sample magnifies.
    scores = about_anchor.scores(multiplier) + (0 if problem.offset is None else problem.offset)
    change = jnp.where(measure.support, scores - weighing.score, 0)
    step, shift = jnp.zeros_like(miss), jnp.zeros_like(here.normalizer)
    for _ in range(2):
        level = stiff_mean(measure, weighing, change)
        move = matmul(miss - target.give * step, basis) - measure.weigh(
            stiffness * (change - level), whitened
        )
        change = (change - level) + matmul(whitened, move)
        step, shift = step + matmul(basis, move), shift + level
    shift += jnp.sum(multiplier * here.anchor + step * (design.anchor + design.centre))

    reach = measure.weigh(stiffness, jnp.abs(whitened))
    blur = _UNREFINED_SHARE * here.spread + jnp.abs(target.give * multiplier)
    doubt = jnp.linalg.norm(reach * jnp.linalg.norm(epsilon(blur) * blur[:, None] * basis, axis=0)) / 2
    doubt += kink_error(
        problem.generator, measure, weighing, 2 * epsilon(blur) * jnp.abs(scores) + jnp.abs(change)
    )
    doubt = jnp.where(noise.hides_direction & jnp.any(spectrum.null != 0), jnp.inf, doubt)
    size = measure.total(stiffness * jnp.abs(change)) / 2
    return _Correction(step, shift - here.normalizer, change, size, doubt, here.error(target, miss))


def _corrected(problem: Problem, here: Iterate, fix: _Correction) -> Iterate:
    """The iterate after `fix`, or after the part of it that takes a range's multiplier to zero."""
    assert isinstance(problem.goal, Target)
    lower, upper = problem.goal.limits
    room = jnp.where(
        (lower < upper) & (here.multiplier * fix.step < 0), divide(-here.multiplier, fix.step), 1
    )
    length = jnp.minimum(jnp.min(room), jnp.minimum(_LARGEST_CORRECTION / fix.size, 1))
    measure, score = problem.measure, here.weighing.score
    rises = measure.support & (problem.generator.limits[1] == jnp.inf) & (fix.scores > 0)
    rises &= has_pole(problem.generator, measure)
    length = jnp.minimum(length, measure.min(jnp.where(rises, -_TOWARD_POLE * score / fix.scores, 1))[0])
    multiplier = jnp.where((room < 1) & (room <= length), 0, here.multiplier + length * fix.step)
    # A multiplier that would press on an infinite limit stays at zero.
    multiplier = jnp.where(jnp.isfinite(problem.goal.binding(multiplier)), multiplier, 0)
    weighing = reweigh(problem, here.weighing.score + length * fix.scores)
    return observe(
        problem, multiplier, here.normalizer + length * fix.shift + weighing.shift, weighing, here.mean
    )
