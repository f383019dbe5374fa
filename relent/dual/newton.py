"""Several multipliers: a damped Newton method with a line search, which ends in an answer or a proof."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from relent._linalg import divide, matmul
from relent._loops import iterate, when
from relent._pytree import select
from relent._root import Probe, default_tolerance, find_root
from relent.dual.certificate import find_certificate
from relent.dual.hessian import least_damping, refine, upper_root
from relent.dual.iterate import Iterate, Result, begin, design_at, observe, reweigh, rounding
from relent.dual.model import Need, longest_step, model_step
from relent.dual.problem import Options, Problem, Target
from relent.dual.weighing import Weighing

# Steps without progress after which the search is called stalled.
PATIENCE = 6


class _Direction(NamedTuple):
    """A step in `λ`, the changes in scores and `ν` along it, and the damping's share of the need."""

    step: Array
    scores: Array
    shift: Array
    withheld: Array


class _State(NamedTuple):
    result: Result
    damping: Array
    gain: Array
    least_error: Array
    idle: Array
    going: Array


def newton(problem: Problem, options: Options, active: Array, wanted: Array, proves: bool = True) -> Result:
    """Maximize the dual over the `active` multipliers, for finite `(n, k)` values and a `Target`.

    Each step maximizes the dual less a small proximal term, so redundant columns need no special
    case. What that term withholds from a residual is either rounding in the targets, which is
    forgiven; or a nearly redundant direction, for which the damping is lowered; or a certificate.
    """
    target, measure, tolerance = problem.goal, problem.measure, options.tolerance
    assert isinstance(target, Target)
    usual = least_damping(problem.values)

    def advance(state: _State) -> _State:
        here, steps = state.result.iterate, state.result.steps
        need = here.need(target, active)
        step, scores, shift, withheld = direction = _direction(problem, here, need, active, state.damping)
        gain, held = need.gain(here.multiplier, step), jnp.sum(step * withheld)
        noise = rounding(here.mean, here.spread)
        forgiven = held <= jnp.sum(jnp.abs(step) * noise)

        certificate = state.result.certificate
        if proves:
            candidates = jnp.stack([step, here.multiplier])
            slow = ~(gain < state.gain / 4) | (state.idle > 0)
            certificate = when(slow, lambda: find_certificate(problem, here.anchor, noise, candidates), certificate)

        # Long steps cross plateaus quickly but magnify other errors, which the plain ones between repair.
        longest = jnp.where(steps % 3 == 2, longest_step(here.multiplier, step, need), 1)
        length, weighing = _line_search(problem, here.weighing, direction, gain, longest)
        multiplier = here.multiplier + length * step
        there = observe(problem, multiplier, here.normalizer + length * shift + weighing.shift, weighing, here.mean)
        there = select(length > 0, there, here)

        miss = there.need(target, active).toward(there.multiplier)
        error = there.error(target, miss)
        error = jnp.where(forgiven, jnp.minimum(error, there.error(target, miss - withheld)), error)
        # A small residual can hide a large error in the weights; a small step cannot.
        decrement = jnp.where(forgiven, gain - held, gain)
        size = measure.total(jnp.abs(weighing.weights))
        met = (error <= tolerance) & there.weighing.converged
        settled = decrement <= 10 * tolerance * size
        damped = ~forgiven & (length * held > 0.1 * gain)
        damping = jnp.where(damped, jnp.maximum(state.damping / 300, usual**2), state.damping)
        damping = jnp.where(length < 0.01, jnp.minimum(damping * 300, usual), damping)

        moving = length * decrement > 100 * default_tolerance(gain) * size
        progress = (error < 0.7 * state.least_error) | (moving & ~met) | (damping < state.damping)
        idle = jnp.where(progress, 0, state.idle + 1)
        stalled = (idle >= jnp.where(met, 2, PATIENCE)) | jnp.isnan(gain)
        # Where no weight may vanish, a multiplier that runs off is not an answer, however small the miss.
        escaping = problem.generator.forbids_zero(gain) & (
            jnp.abs(jnp.sum(there.multiplier * miss)) > default_tolerance(gain) ** 0.25 * size
        )
        refuted = jnp.any(certificate != 0)
        converged = met & (settled | stalled) & ~escaping & ~refuted
        going = ~converged & ~stalled & ~refuted & (steps + 1 < options.max_steps)
        result = Result(there, error, converged | (met & ~going & ~escaping), certificate, steps + 1)
        return _State(result, damping, gain, jnp.fmin(state.least_error, error), idle, going)

    first = begin(problem, options.start, active)
    error = first.error(target, first.need(target, active).toward(first.multiplier))
    exact = (error == 0) & first.weighing.converged
    result = Result(first, error, exact, jnp.zeros_like(first.multiplier), jnp.int32(0))
    infinite, going = jnp.full_like(error, jnp.inf), wanted & ~exact & (options.max_steps > 0)
    state = _State(result, jnp.full_like(error, usual), infinite, infinite, jnp.int32(0), going)
    return iterate(lambda state: state.going, advance, state).result


def _direction(problem: Problem, here: Iterate, need: Need, active: Array, damping: Array) -> _Direction:
    target = problem.goal
    assert isinstance(target, Target)
    design = design_at(problem, here, active)
    inverse_unit, usual = design.inverse_unit, least_damping(problem.values)
    hessian, give = design.gram(), target.give * design.inverse_unit * design.inverse_unit
    # A column that has stopped varying still needs a scale, which its residual gives.
    miss = need.toward(here.multiplier) * inverse_unit
    mass = problem.measure.total(jnp.abs(here.weighing.weights))
    scale = jnp.sqrt(jnp.diag(hessian) + give + divide(miss**2, mass))
    scale = jnp.where(scale > 0, scale, 1)
    ridge = give / scale**2
    root = upper_root(hessian / jnp.outer(scale, scale) + jnp.diag(ridge + usual))
    careful = damping < usual
    root = when(careful, lambda: refine(design, root, scale, ridge + damping), root)
    scale = scale / jnp.where(active, inverse_unit, 1)
    step = model_step(root, scale, here.multiplier, need, careful)
    scores = matmul(problem.values - design.anchor[None], step) - jnp.sum(design.centre * step)
    shift = jnp.sum((design.anchor + design.centre) * step)
    return _Direction(step, scores, shift, damping * scale * (scale * step))


def _line_search(
    problem: Problem, here: Weighing, direction: _Direction, gain: Array, longest: Array
) -> tuple[Array, Weighing]:
    """A length that nearly maximizes the damped dual along `direction`, or 0 if none improves it.

    It looks at slopes alone, because differences of the dual's value are lost to rounding long before.
    """
    measure, target = problem.measure, problem.goal
    assert isinstance(target, Target)
    scores = jnp.where(measure.support, direction.scores, 0)
    bend = jnp.sum(direction.step * (target.give * direction.step + direction.withheld))
    slack = 0.1 * gain + default_tolerance(gain) * measure.total(jnp.abs(here.weights * scores))

    def probe(length: Array, best: tuple[Array, Weighing]) -> Probe:
        there = reweigh(problem, here.score + length * direction.scores)
        excess = measure.total((there.weights - here.weights) * scores) + length * bend - gain
        excess = jnp.where(there.converged, excess, jnp.nan)
        stiffness, lever = there.stiffness, scores
        if problem.normalized:
            lever -= divide(measure.sum(stiffness * scores), measure.sum(stiffness))
        slope = measure.total(stiffness * lever * lever) + bend
        # Past the maximum a small slope may only mean that the weights have collapsed.
        near = (jnp.abs(excess) <= slack) & (excess <= 0.25 * length * slope + slack - 0.1 * gain)
        done = near | ((excess < 0) & (length >= longest))
        best = select(done | (excess < 0), (length, there), best)
        return Probe(excess, jnp.minimum(length - excess / slope, longest), done, best)

    nowhere = jnp.zeros_like(gain), here._replace(shift=jnp.zeros_like(here.shift))
    return find_root(probe, jnp.ones_like(gain), nowhere, lower=0.0, max_steps=60, wanted=gain >= 0).memo
