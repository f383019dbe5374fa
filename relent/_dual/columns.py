"""Problems with several columns: from the raw data to an answer."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from relent._base import divide, finite_or_zero, when
from relent._dual.accuracy import verify
from relent._dual.iterate import Iterate, Result, begin
from relent._dual.newton import newton
from relent._dual.presolve import Face, find_face, lift, restrict
from relent._dual.problem import Noise, Options, Outcome, Point, Problem, Stage, Target
from relent._dual.redundancy import meet_target, spacing_of
from relent._dual.sampled import attempt, stride_for
from relent._dual.weighing import divergence_of, point_of, stiff_mean
from relent._failure import verdict


def solve_columns(problem: Problem, options: Options) -> tuple[Point, Outcome]:
    """Solve a problem with `(n, k)` values and a `Target`."""
    target = problem.goal
    assert isinstance(target, Target)
    zero = jnp.zeros_like(target.lower)

    def thoroughly(start: Array | None, steps: Array | int) -> tuple[Result, Face, Array, Array, Array]:
        clean, face, noise = prepare(problem, options.noise)
        valid, active = problem.is_valid & target.is_valid, face.varies
        on_face = restrict(clean, face)
        start = start if start is None or problem.offset is not None else _if_better(on_face, start, active)
        wanted = valid & ~jnp.any(face.refutation != 0)
        effort = options._replace(max_steps=options.max_steps - steps, start=start, noise=noise)

        def search(posed: Problem, moving: Array, careful: Array) -> tuple[Result, None]:
            return verify(posed, effort, newton(posed, effort, moving, wanted, active), moving, careful), None

        if problem.normalized:
            result, _, redundant = meet_target(on_face, effort, active, wanted, search)
            result = result._replace(iterate=_pay_for_constants(target, result.iterate, active))
        else:
            result, redundant = newton(on_face, effort, active, wanted, active), zero
        certificate = lift(clean, face, result.certificate + face.refutation)
        result = result._replace(certificate=certificate, steps=result.steps + steps)
        return result, face, valid, problem.finite_rows, redundant

    if options.stage is not Stage.CAREFUL and (stride := stride_for(problem)):
        fast = attempt(problem, options, stride)
        rows = jnp.zeros_like(problem.measure.weights)
        valid = problem.measure.valid & target.is_valid
        done = fast, Face(zero, rows, zero == 0, zero), valid, rows == 0, zero
        result, face, valid, finite, noise = when(
            ~fast.converged, lambda: thoroughly(fast.iterate.multiplier, fast.steps), done
        )
    else:
        result, face, valid, finite, noise = thoroughly(options.start, 0)

    edge, here = jnp.sign(face.normal), result.iterate
    status = verdict(
        valid=valid,
        infeasible=jnp.any(result.certificate != 0),
        boundary=jnp.any(edge != 0),
        converged=result.converged,
    )
    free = free_multipliers(target, here, face)
    duals = here.multiplier, here.normalizer
    point = point_of(problem, here.weighing, finite & (face.depth == 0), duals, here.mean, status)
    centre, unit = centre_and_unit(problem, here)
    return point, Outcome(
        status, result.steps, result.error, free, edge, result.certificate, centre, unit, noise
    )


def prepare(problem: Problem, noise: Noise) -> tuple[Problem, Face, Noise]:
    """`problem` with zeros for values that are not finite, its target's face, and `noise` with spacings."""
    clean = dataclasses.replace(problem, values=finite_or_zero(problem.values))
    zero = jnp.zeros_like(problem.goal[0])
    if not problem.normalized:
        return clean, Face(zero, jnp.zeros_like(problem.measure.weights), zero == 0, zero), noise
    noise = noise._replace(spacing=spacing_of(clean))
    return clean, find_face(clean, noise), noise


def _pay_for_constants(target: Target, here: Iterate, varies: Array) -> Iterate:
    """`here` with the multipliers of soft columns that are constant, which move no weight."""
    lower, upper = target.limits
    miss = jnp.clip(0, (lower - here.anchor) - here.drift, (upper - here.anchor) - here.drift)
    price = jnp.where(varies, 0, divide(miss, target.give))
    return here._replace(
        multiplier=here.multiplier + price, normalizer=here.normalizer + jnp.sum(price * here.mean)
    )


def free_multipliers(target: Target, here: Iterate, face: Face) -> Array:
    """Which multipliers move with the data: those of equalities, and of limits that bind."""
    lower, upper = target.limits
    return (face.varies | (target.give > 0)) & ((lower == upper) | (here.multiplier != 0))


def centre_and_unit(problem: Problem, here: Iterate) -> tuple[Array, Array]:
    if not problem.normalized:
        return jnp.zeros_like(here.anchor), here.spread
    if problem.generator.is_kl:
        return here.mean, here.spread
    centred = finite_or_zero(problem.values) - here.anchor[None]
    return here.anchor + stiff_mean(problem.measure, here.weighing, centred), here.spread


def _if_better(problem: Problem, start: Array, active: Array) -> Array:
    """`start` if the dual is higher there than at zero, so that a warm start can do no harm."""
    assert isinstance(problem.goal, Target)
    here = begin(problem, start, active)
    multiplier, need = here.multiplier, here.need(problem.goal, active)
    dual = divergence_of(problem.generator, problem.measure, here.weighing)
    dual += jnp.sum(multiplier * (need.toward(multiplier) + problem.goal.give * multiplier / 2))
    return jnp.where(here.weighing.converged & (dual >= 0), multiplier, 0)
