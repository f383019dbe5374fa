"""Several multipliers: a damped Newton method with a line search, which ends in an answer or a proof."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from relent._base import Probe, default_tolerance, divide, find_root, iterate, matmul, select, when
from relent._dual.accuracy import Factor, error_bound
from relent._dual.certificate import find_certificate
from relent._dual.hessian import damped_root, least_damping, refine
from relent._dual.iterate import (
    Iterate,
    Result,
    begin,
    design_at,
    least_mass,
    observe,
    reweigh,
    rounding,
    softened,
)
from relent._dual.model import Need, longest_step, model_step
from relent._dual.problem import Options, Problem, Stage, Target
from relent._dual.weighing import Weighing

# Steps without progress after which the search is called stalled.
PATIENCE = 8


class _Direction(NamedTuple):
    """A step in `λ`, the changes in scores and `ν` along it, and the damping's share of the need."""

    step: Array
    scores: Array
    shift: Array
    withheld: Array
    factor: Factor


class _State(NamedTuple):
    """`tidy` asks for one step at the usual damping, to repair the rounding that a long step left.

    `stiffness` is that of the next Hessian.
    """

    result: Result
    stiffness: Array
    factor: Factor
    travel: Array
    damping: Array
    tidy: Array
    settled: Array
    gain: Array
    least_error: Array
    least_spread: Array
    idle: Array
    going: Array


def newton(problem: Problem, options: Options, active: Array, wanted: Array, started: Array) -> Result:
    """Maximize the dual over the `active` multipliers, for finite `(n, k)` values and a `Target`.

    Each step maximizes the dual less a small proximal term, so redundant columns need no special
    case. What that term withholds from a residual is either rounding in the targets, which is
    forgiven; or a nearly redundant direction, for which the damping is lowered; or a certificate.
    The multipliers that are `started` but not active keep their value in `options.start`.
    """
    target, measure, tolerance = problem.goal, problem.measure, options.tolerance
    assert isinstance(target, Target)
    usual, precision = least_damping(problem.values), default_tolerance(problem.values)
    refines = options.stage is not Stage.DIRECT

    def advance(state: _State) -> _State:
        here, steps = state.result.iterate, state.result.steps
        need, careful = here.need(target, active), (state.damping < usual) & ~state.tidy & refines
        model = here._replace(weighing=here.weighing._replace(stiffness=state.stiffness))
        direction = _direction(
            problem, model, need, active, jnp.where(careful, state.damping, usual) if refines else usual
        )
        step, noise = direction.step, rounding(here.mean, here.spread)
        gain, held = need.gain(here.multiplier, step), jnp.sum(step * direction.withheld)
        forgiven = held <= jnp.sum(jnp.abs(step) * noise)

        candidates, slow = jnp.stack([step, here.multiplier]), ~(gain < state.gain / 4) | (state.idle > 0)
        certificate = when(
            slow, lambda: find_certificate(problem, here.anchor, noise, candidates), state.result.certificate
        )

        # Long steps cross plateaus quickly but magnify other errors, which the plain ones between repair.
        longest = jnp.where((steps % 3 == 2) & ~state.tidy, longest_step(here.multiplier, step, need), 1)
        # Once the target is met, a step that the damping alone holds back would only fit rounding errors.
        idling = careful & (state.result.error <= tolerance) & (held > gain / 2)
        length, weighing = _line_search(
            problem, here.weighing, direction, jnp.where(idling, -1, gain), longest
        )
        normalizer = here.normalizer + length * direction.shift + weighing.shift
        there = observe(problem, here.multiplier + length * step, normalizer, weighing, here.mean)
        there = select(length > 0, there, here)

        miss = there.need(target, active).toward(there.multiplier)
        error = there.error(target, miss)
        error = jnp.where(forgiven, jnp.minimum(error, there.error(target, miss - direction.withheld)), error)
        met = (error <= tolerance) & there.weighing.converged
        damped = refines & ~state.tidy & ~forgiven & (idling | (length * held > 0.1 * gain))
        damping = jnp.where(damped, jnp.maximum(state.damping / 300, usual**2), state.damping)
        damping = jnp.where(
            (length < 0.01) & ~idling & ~state.tidy, jnp.minimum(damping * 300, usual), damping
        )
        lowered = damping < state.damping

        # A small residual can hide a large error in the weights; a small change in them cannot.
        size = measure.total(jnp.abs(weighing.weights)) + least_mass(problem)
        change = measure.total(jnp.abs(weighing.weights - here.weighing.weights))
        small = change <= 3 * jnp.sqrt(tolerance) * size
        settled = jnp.where(
            state.tidy, state.settled, small & (~lowered | careful & (change > 0) & (held < gain / 2))
        )
        # While an outlier loses its weight, only its column's spread shows the progress.
        moving = (length * (gain - held) > precision**0.5 * size) | jnp.any(
            there.spread < 0.7 * state.least_spread
        )
        progress = (error < 0.7 * state.least_error) | (moving & ~met)
        idle = jnp.where(progress, 0, state.idle + (~lowered & ~state.tidy).astype(jnp.int32))
        stalled = (idle >= jnp.where(met, 2, PATIENCE)) | jnp.isnan(gain)
        # Where no weight may vanish, a multiplier that runs off is not an answer, however small the miss.
        gap = jnp.abs(jnp.sum(there.multiplier * miss))
        met &= ~(problem.generator.forbids_zero(gain) & (gap > precision**0.25 * size))

        going = ~(met & settled) & ~stalled & ~jnp.any(certificate != 0) & (steps + 1 < options.max_steps)
        tidy = careful & ~met & small & (error > 0.7 * state.least_error)
        result = Result(there, error, met, certificate, steps + 1, state.result.bound)
        least = jnp.fmin(state.least_error, error), jnp.fmin(state.least_spread, there.spread)
        travel = state.travel + jnp.abs(length * step)
        stiffness = there.weighing.stiffness
        if problem.normalized and not problem.generator.is_kl:
            # Short steps would zigzag between samples that take turns on a limit, unless all stay in view.
            zigzags = (length < 0.1) & (error > tolerance**0.5)
            stiffness = jnp.where(zigzags & (stiffness == 0), state.stiffness / 2, stiffness)
        return _State(
            result, stiffness, direction.factor, travel, damping, tidy, settled, gain, *least, idle, going
        )

    first = begin(problem, options.start, started)
    error = first.error(target, first.need(target, active).toward(first.multiplier))
    exact, no = (error == 0) & first.weighing.converged, jnp.array(False)
    infinite, going = jnp.full_like(error, jnp.inf), wanted & ~exact & (options.max_steps > 0)
    zero = jnp.zeros_like(first.multiplier)
    state = _State(
        result=Result(first, error, exact, zero, jnp.int32(0), infinite),
        stiffness=first.weighing.stiffness,
        factor=Factor(jnp.diag(zero + 1), zero + 1, infinite),
        travel=jnp.abs(first.multiplier),
        damping=jnp.full_like(error, usual),
        tidy=no,
        settled=no,
        gain=infinite,
        least_error=infinite,
        least_spread=first.spread,
        idle=jnp.int32(0),
        going=going,
    )
    last = iterate(lambda state: state.going, advance, state)
    bound = error_bound(problem, options.noise, last.result, active, last.factor, last.travel)
    return last.result._replace(bound=bound)


def _direction(
    problem: Problem, here: Iterate, need: Need, active: Array, damping: Array | float
) -> _Direction:
    target = problem.goal
    assert isinstance(target, Target)
    design = design_at(problem, here, active)
    if not problem.normalized:
        design = design._replace(stiffness=softened(problem, here.weighing, need.toward(here.multiplier)))
    inverse_unit, usual = design.inverse_unit, least_damping(problem.values)
    hessian, give = design.gram(), target.give * design.inverse_unit * design.inverse_unit
    # A column that has stopped varying still needs a scale, which its residual gives.
    miss = need.toward(here.multiplier) * inverse_unit
    mass = problem.measure.total(jnp.abs(here.weighing.weights))
    scale = jnp.sqrt(jnp.diag(hessian) + jnp.where(give > 0, give, divide(miss**2, mass)))
    scale = jnp.where(scale > 0, scale, 1)
    ridge = give / scale**2
    root = damped_root(hessian / jnp.outer(scale, scale) + jnp.diag(ridge), usual)
    careful = jnp.asarray(damping < usual)
    root = when(careful, lambda: refine(design, root, scale, ridge + damping), root)
    scale = scale / jnp.where(active, inverse_unit, 1)
    step = model_step(root, scale, here.multiplier, need, careful)
    scores = matmul(problem.values - design.anchor[None], step) - jnp.sum(design.centre * step)
    shift = jnp.sum((design.anchor + design.centre) * step)
    return _Direction(
        step,
        scores,
        shift,
        damping * scale * (scale * step),
        Factor(root, scale, jnp.asarray(damping, root.dtype)),
    )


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
        return Probe(
            excess=excess, proposal=jnp.minimum(length - excess / slope, longest), done=done, memo=best
        )

    nowhere = jnp.zeros_like(gain), here._replace(shift=jnp.zeros_like(here.shift))
    return find_root(probe, jnp.ones_like(gain), nowhere, lower=0.0, max_steps=60, wanted=gain >= 0).memo
