"""How far the weights may be from the exact ones, in total variation.

A small residual is not enough. Where columns nearly agree, the inverse Hessian magnifies it, and where
large multipliers cancel, rounding moves the scores. So an answer must pass a cheap bound, or else be
measured, and corrected, by iterative refinement in higher precision than the search had.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, iterate, matmul, record, select, when
from relent._dual.hessian import Design, Factor, Spectrum, decompose, vanishes_along, weakest_directions
from relent._dual.newton.iterate import Iterate, Result, TableProblem, design_at, iterate_at, reweigh
from relent._dual.newton.loop import State
from relent._dual.newton.step import Gradient
from relent._dual.normalizer import has_pole
from relent._dual.options import Noise, Options, Stage
from relent._dual.primal import Primal, hessian_share, kink_error

# An eigenvalue shows through a damping that is this many times smaller.
_ABOVE_DAMPING = 3
_MOST_CORRECTIONS = 20
# A share of an average weight, or of a direction, that counts as none.
_NEGLIGIBLE = 1e-3
# Refinement goes on until a correction is below this share of the allowed error.
_SOUGHT_SHARE = 0.1
# Corrections have no line search, so each may move only this much of the weight, and go only this
# share of the way to a pole.
_LARGEST_CORRECTION, _TOWARD_POLE = 0.2, 0.8
# The derivative rule has no compensated sums. Its relative error is about the dtype's rounding magnified by
# the Hessian, and this share of that counts toward the weights' error, which keeps it within a few percent.
_DERIVATIVE_SHARE = 0.02


@record
class _Correction:
    """A Newton step from exact residuals.

    Attributes:
        step: Its change to `λ`.
        shift: That to `ν`.
        scores: That to the scores.
        size: The weight that it moves.
        doubt: The weight that rounding leaves undecided even so.
        residual: The largest relative miss before it.
    """

    step: Array
    shift: Array
    scores: Array
    size: Array
    doubt: Array
    residual: Array


def error_bound(
    problem: TableProblem,
    noise: Noise,
    last: State[Iterate, Any],
    active: Array,
    factor: Factor,
    travel: Array,
) -> Array:
    """A bound from the Hessian's least eigenvalue, leaving out directions along which the table is constant.

    It is infinite if the damping hides that eigenvalue, or the rounding of the entries could explain it.
    `travel` is the total length of each multiplier's steps, over which the scores gathered rounding.
    """
    target, measure, here = problem.goal, problem.measure, last.iterate
    h, inverse_scale = here.primal.hessian_weights, divide(active.astype(travel.dtype), factor.scale)
    weakest, vectors = weakest_directions(factor.root, active)
    clear = weakest > _ABOVE_DAMPING * factor.damping
    design = Design(
        values=problem.values,
        measure=measure,
        weights=h,
        anchor=here.anchor,
        centre=here.from_anchor,
        inverse_unit=inverse_scale,
    )
    clear |= when(last.converged & ~clear, lambda: vanishes_along(design, factor.root, vectors), clear)
    weakest = jnp.maximum(weakest - factor.damping, factor.damping)
    clear &= jnp.linalg.norm(4 * noise.spacing * here.magnitude * inverse_scale) ** 2 < weakest

    # By Cauchy and Schwarz, the weight that errors `e` in the scores move is at most `√(Σh · Σh e²)`.
    miss = jnp.abs(here.miss(target, active)) + epsilon(travel) * here.size(target)
    miss += noise.values * here.magnitude + noise.target
    by_residual = jnp.linalg.norm(jnp.where(active, miss / factor.scale, 0)) / jnp.sqrt(weakest)
    mass = measure.total(h)
    by_scores = jnp.sum(jnp.where(active, (2 * epsilon(mass) + noise.values) * travel * factor.scale, 0))
    by_scores += jnp.sqrt(mass) * noise.values * jnp.sum(jnp.abs(here.multiplier * here.mean))
    bound = jnp.sqrt(mass) * (by_residual + by_scores)
    bound += kink_error(problem.generator, measure, here.primal, by_scores / jnp.sqrt(mass))
    if problem.offset is not None:
        bound += epsilon(mass) * measure.total(h * jnp.abs(problem.offset))
    lower, upper = target.limits
    untouched = (last.residual == 0) & ~jnp.any(active & ((lower == upper) | (travel != 0)))
    return jnp.where(untouched, 0, jnp.where(clear, bound, jnp.inf))


def verify(problem: TableProblem, options: Options, result: Result, active: Array, careful: Array) -> Result:
    """`result`, converged only if its bound shows it accurate or, if `careful`, refining makes it so.

    A search that stalled is refined too, unless it may be running off to weights that are forbidden.
    """
    allowed = options.allowed_error
    bounded = replace(result, converged=result.converged & (result.bound <= allowed))
    if options.stage is Stage.DIRECT:
        return bounded

    def correct(state: tuple[Result, Array, Array]) -> tuple[Result, Array, Array]:
        last, count, _ = state
        fix, sought = _correction(problem, options.noise, last.iterate, active), _SOUGHT_SHARE * allowed
        error = fix.size + fix.doubt
        # The search's own test forgives rounding in the targets, which no correction can remove.
        forgiven = result.converged & ((count == 0) | (count == _MOST_CORRECTIONS))
        met = fix.residual <= jnp.maximum(jnp.where(forgiven, sought, 0), options.tolerance)
        done = (met & (fix.size <= sought)) | ~(error < jnp.inf) | (count == _MOST_CORRECTIONS)
        here = select(done, last.iterate, _corrected(problem, last.iterate, fix))
        converged = met & (error <= allowed) & here.primal.converged
        residual = jnp.where(count == 0, jnp.fmin(result.residual, fix.residual), fix.residual)
        return (
            replace(last, iterate=here, residual=residual, converged=converged, bound=error),
            count + 1,
            ~done,
        )

    stalled = (result.steps < options.max_steps) & ~result.is_refuted
    stalled &= jnp.logical_not(problem.generator.forbids_zero(allowed))
    doubtful = careful & jnp.where(result.converged, ~bounded.converged, stalled)
    return iterate(lambda state: state[2], correct, (bounded, jnp.int32(0), doubtful))[0]


def _precise_miss(problem: TableProblem, noise: Noise, here: Iterate, active: Array) -> Array:
    target, (lower, upper) = problem.goal, problem.goal.limits
    taken = problem.values.precise_sums(here.primal.weights, here.anchor, noise.values_remainder)
    taken += target.softness * here.multiplier
    gradient = Gradient(
        lower=((lower - here.anchor) + noise.lower_remainder) - taken,
        upper=((upper - here.anchor) + noise.upper_remainder) - taken,
    )
    return jnp.where(active, gradient.at(here.multiplier), 0)


def _correction(problem: TableProblem, noise: Noise, here: Iterate, active: Array) -> _Correction:
    """Linearize the optimality conditions at the weights, trusting nothing else that the search kept."""
    target, measure, primal, multiplier = problem.goal, problem.measure, here.primal, here.multiplier
    lower, upper = target.limits
    h = primal.hessian_weights
    miss = _precise_miss(problem, noise, here, active)
    design = design_at(problem, here, active & ((lower == upper) | (multiplier != 0) | (miss != 0)))
    ridge = target.softness * design.inverse_unit * design.inverse_unit
    spectrum = decompose(design, ridge, jnp.zeros_like(ridge))
    basis = design.inverse_unit[:, None] * spectrum.root
    whitened = design.centred.scores(basis)

    # First restore the form of the scores, then meet the target. Twice, since a steep density magnifies.
    scores = problem.values.precise_scores(multiplier, here.anchor, noise.values_remainder)
    scores += 0 if problem.offset is None else problem.offset
    change = jnp.where(measure.support, scores - primal.score, 0)
    step, shift = jnp.zeros_like(miss), jnp.zeros_like(here.normalizer)
    for _ in range(2):
        level = measure.sum(hessian_share(measure, primal) * change)
        move = matmul(miss - target.softness * step, basis) - measure.weigh(h * (change - level), whitened)
        change = (change - level) + matmul(whitened, move)
        step, shift = step + matmul(basis, move), shift + level
    shift += jnp.sum(multiplier * here.anchor + step * (design.anchor + design.centre))

    reach = measure.weigh(h, jnp.abs(whitened))
    blur = _DERIVATIVE_SHARE * here.spread + jnp.abs(target.softness * multiplier)
    doubt = jnp.linalg.norm(reach * jnp.linalg.norm(epsilon(blur) * blur[:, None] * basis, axis=0)) / 2
    doubt += kink_error(
        problem.generator, measure, primal, 2 * epsilon(blur) * jnp.abs(scores) + jnp.abs(change)
    )
    # A multiplier that has run off leaves no digits in the scores, however precisely they were summed.
    doubt += epsilon(blur) * measure.total(jnp.where(h > 0, primal.weights * jnp.abs(scores), 0))
    singular = jnp.any(spectrum.null != 0)
    lost = when(
        singular,
        lambda: noise.hides_direction | _drops_real_direction(problem, primal, design, spectrum),
        singular,
    )
    doubt = jnp.where(lost, jnp.inf, doubt)
    size = measure.total(h * jnp.abs(change)) / 2
    return _Correction(
        step=step,
        shift=shift - here.normalizer,
        scores=change,
        size=size,
        doubt=doubt,
        residual=here.relative(target, miss),
    )


def _drops_real_direction(problem: TableProblem, primal: Primal, design: Design, spectrum: Spectrum) -> Array:
    """Whether the Hessian is too coarse to see a direction along which samples with free weights vary.

    Dependent equalities have left the search, so a null direction among the others is real. It does no harm
    if the samples that vary along it have lost their weight, or rest on a limit.
    """
    measure, even = problem.measure, problem.measure.support.astype(spectrum.scale.dtype)
    squares = design.centred.scores(spectrum.null * divide(design.inverse_unit, spectrum.scale)[:, None]) ** 2
    free = jnp.where(
        (primal.hessian_weights > 0) & (primal.weights * measure.total(even) > _NEGLIGIBLE), even, 0
    )
    among_equalities = (
        jnp.sum(jnp.where(problem.goal.is_equality[:, None], 0, spectrum.null**2), axis=0) < _NEGLIGIBLE
    )
    return jnp.any(among_equalities & (2 * measure.weigh(free, squares) > measure.weigh(even, squares)))


def _corrected(problem: TableProblem, here: Iterate, fix: _Correction) -> Iterate:
    """The iterate after `fix`, or after the part of it that takes a range's multiplier to zero."""
    measure, score, (lower, upper) = problem.measure, here.primal.score, problem.goal.limits
    room = jnp.where(
        (lower < upper) & (here.multiplier * fix.step < 0), divide(-here.multiplier, fix.step), 1
    )
    length = jnp.minimum(jnp.min(room), jnp.minimum(_LARGEST_CORRECTION / fix.size, 1))
    rises = measure.support & (problem.generator.limits[1] == jnp.inf) & (fix.scores > 0)
    rises &= has_pole(problem.generator, measure)
    length = jnp.minimum(length, measure.min(jnp.where(rises, -_TOWARD_POLE * score / fix.scores, 1))[0])
    multiplier = jnp.where((room < 1) & (room <= length), 0, here.multiplier + length * fix.step)
    # A multiplier that would press on an infinite limit stays at zero.
    multiplier = jnp.where(jnp.isfinite(problem.goal.binding(multiplier)), multiplier, 0)
    primal = reweigh(problem, score + length * fix.scores)
    return iterate_at(
        problem, multiplier, here.normalizer + length * fix.shift + primal.shift, primal, here.mean
    )
