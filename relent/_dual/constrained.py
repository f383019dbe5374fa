"""The largest mean of column 0 within a radius, while the other columns meet a target."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from relent._base import Probe, divide, epsilon, find_root, finite_or_zero, matmul, tiny
from relent._dual.accuracy import verify
from relent._dual.certificate import largest_mean
from relent._dual.columns import free_multipliers, prepare
from relent._dual.hessian import decompose
from relent._dual.iterate import Result, begin, design_at
from relent._dual.measure import Measure
from relent._dual.newton import newton
from relent._dual.presolve import Face, lift, restrict
from relent._dual.problem import Options, Outcome, Point, Problem, Radius, Target, allowed_error
from relent._dual.redundancy import meet_target
from relent._dual.weighing import divergence_of, point_of, stiff_mean
from relent._failure import verdict


class _Ball(NamedTuple):
    """The base weights on and off the `face`, the rewards with their `gaps` to the best, and the radius."""

    measure: Measure
    face: Face
    rewards: Array
    gaps: Array
    radius: Array


class _Memo(NamedTuple):
    """One inner solve, and the last good one's multipliers with their rate of change."""

    result: Result
    residual: Array
    at_limit: Array
    too_far: Array
    length: Array
    multiplier: Array
    rate: Array


def solve_constrained(problem: Problem, options: Options) -> tuple[Point, Outcome]:
    """Search over the reward's multiplier, solving for the others with the tilted reward as an offset."""
    goal, measure = problem.goal, problem.measure
    assert isinstance(goal, Radius) and goal.target is not None
    target, radius = goal.target, goal.radius
    columns = dataclasses.replace(problem, values=problem.values[:, 1:], goal=target)
    clean, face, noise = prepare(columns, options.noise)
    options = options._replace(noise=noise)
    inner, rewards = restrict(clean, face), finite_or_zero(problem.values[:, 0])
    top = measure.max(jnp.where(inner.measure.support, rewards, -jnp.inf))
    gaps = rewards - top
    valid = problem.is_valid & target.is_valid & (radius >= 0) & jnp.all(target.give == 0)
    wanted = valid & ~jnp.any(face.refutation != 0)
    search = functools.partial(_search, _Ball(measure, face, rewards, gaps, radius), options, wanted)
    answer = meet_target(inner, options, face.varies, wanted, search)

    memo, zero = answer.memo, jnp.zeros_like(target.lower)
    length, result, here = memo.length, answer.result, answer.result.iterate
    # The multipliers of the nearest weights separate the target from the ball.
    certificate = jnp.where(memo.too_far, here.multiplier, result.certificate)
    certificate = lift(clean, face, certificate + face.refutation)
    infeasible = memo.too_far | jnp.any(certificate != 0)
    edge = jnp.sign(face.normal)
    status = verdict(
        valid=valid,
        infeasible=infeasible,
        boundary=memo.at_limit | jnp.any(edge != 0),
        converged=result.converged,
    )

    def with_reward(reward: Array, others: Array) -> Array:
        return jnp.concatenate([jnp.reshape(reward, 1), others])

    weights = here.weighing.weights
    mean = with_reward(top + measure.total(weights * gaps), here.mean)
    duals = with_reward(length, here.multiplier), here.normalizer + length * top
    # At a vertex the multipliers stand for infinite ones, and would only cancel in derivatives.
    at_vertex = memo.at_limit & (length > 0)
    edge = with_reward(zero[0], edge)
    edge = jnp.where(at_vertex & (edge == 0), jnp.sign(duals[0]), edge)
    duals = jnp.where(at_vertex, 0, duals[0]), jnp.where(at_vertex, 0, duals[1])
    point = point_of(problem, here.weighing, problem.finite_rows & (face.depth == 0), duals, mean, status)
    free = with_reward(~memo.at_limit & (length > 0), free_multipliers(target, here, face))
    centre = mean + stiff_mean(measure, here.weighing, finite_or_zero(problem.values) - mean[None])
    unit = with_reward(measure.total(weights * jnp.abs(rewards - mean[0])), here.spread)
    certificate = with_reward(zero[0], certificate)
    residual = jnp.where(memo.at_limit, result.error, memo.residual)
    redundant = with_reward(zero[0], answer.noise)
    return point, Outcome(status, result.steps, residual, free, edge, certificate, centre, unit, redundant)


def _search(
    ball: _Ball, options: Options, wanted: Array, inner: Problem, active: Array, careful: Array
) -> tuple[Result, _Memo]:
    """Raise the reward's multiplier until the divergence is the radius, or the weights stop moving."""
    measure, face, rewards, gaps, radius = ball
    target, tolerance = inner.goal, options.tolerance
    assert isinstance(target, Target)
    zero, no = jnp.zeros_like(target.lower), jnp.array(False)

    def probe(length: Array, memo: _Memo) -> Probe:
        tilted = dataclasses.replace(inner, offset=length * gaps)
        start = memo.multiplier + (length - memo.length) * memo.rate
        result = newton(tilted, options._replace(start=start), active, jnp.array(True), active)
        result = verify(tilted, options, result, active, careful)
        here, weights = result.iterate, result.iterate.weighing.weights
        on_face = here.weighing._replace(density=jnp.where(face.depth == 0, here.weighing.density, 0))
        on_face = on_face._replace(score=jnp.where(face.depth == 0, on_face.score, -jnp.inf))
        excess = divergence_of(inner.generator, measure, on_face) - radius
        # The other columns' residuals move the divergence too, but only as far as they may move the weights.
        allowed = allowed_error(tolerance, excess)
        by_columns = jnp.sum(jnp.abs(here.multiplier) * here.spread)
        size = radius + jnp.sqrt(radius) + jnp.minimum(by_columns, allowed / tolerance * jnp.sqrt(radius))
        residual = jnp.where(excess == 0, 0, jnp.abs(excess) / jnp.where(radius > 0, size, 1))

        # Regress the reward on the binding columns: what is left moves the scores as the length grows.
        design = design_at(tilted, here, active & free_multipliers(target, here, face))
        basis = design.inverse_unit[:, None] * decompose(design, zero, zero).root
        centred = (inner.values - design.anchor[None]) - design.centre[None]
        lever = gaps - stiff_mean(measure, here.weighing, gaps)
        rate = -matmul(basis, matmul(basis.T, measure.weigh(design.stiffness * lever, centred)))
        fitted = matmul(centred, rate)
        unit = jnp.maximum(measure.total(weights * (jnp.abs(lever) + jnp.abs(fitted))), tiny(gaps))
        moves = (lever + fitted) / unit
        variance = measure.total(jnp.where(design.stiffness > 0, design.stiffness * moves * moves, 0))

        # If no admissible weights gain along those moves, these solve the linear program.
        lower, upper = target.limits
        keeps_signs = jnp.all((lower == upper) | (rate * jnp.sign(here.multiplier) >= 0))
        unused = (largest_mean(inner, lever + fitted) - measure.total(weights * (lever + fitted))) / unit
        lost = 4 * epsilon(unit) * measure.total(weights * jnp.abs(rewards)) / unit
        at_limit = (
            result.converged & (excess < 0) & keeps_signs & (unused <= tolerance + jnp.minimum(lost, 1e-4))
        )

        # Large multipliers make the residual lenient, so the weight that the miss stands for counts too.
        error = (
            divide(
                jnp.abs(excess) * measure.total(design.stiffness * jnp.abs(moves)), length * unit * variance
            )
            / 2
        )
        # From the nearest weights, the divergence grows as the square of the weight that moves.
        error = jnp.where(length == 0, jnp.sqrt(jnp.maximum(-excess, 0) / 8), error)
        error += options.noise.cost(length, measure.total(weights * rewards), unit, False)
        met = result.converged & (residual <= tolerance) & jnp.isfinite(radius)
        met &= error <= allowed
        too_far = result.converged & (length == 0) & (excess > 0) & ~met
        reach = jnp.sqrt((length * unit) ** 2 - 2 * excess / variance) / unit
        proposal = jnp.minimum(reach, 4 * jnp.maximum(length, 1 / unit))
        good = result.converged
        path = (
            jnp.where(good, new, old)
            for new, old in zip((length, here.multiplier, rate), memo[4:], strict=True)
        )
        result = result._replace(steps=memo.result.steps + result.steps)
        memo = _Memo(result, jnp.maximum(residual, result.error), at_limit & ~met, too_far, *path)
        done = met | at_limit | too_far | (~good & ((length == 0) | ~careful))
        return Probe(excess=jnp.where(good, excess, jnp.nan), proposal=proposal, done=done, memo=memo)

    nothing = Result(begin(inner, None, active), zero[0], no, zero, jnp.int32(0), zero[0])
    first = _Memo(nothing, zero[0], no, no, zero[0], zero, zero)
    root = find_root(probe, zero[0], first, max_steps=jnp.minimum(options.max_steps, 60), wanted=wanted)
    result = root.memo.result._replace(
        converged=root.converged & root.memo.result.converged,
        certificate=jnp.where(root.point == 0, root.memo.result.certificate, 0),
    )
    return result, root.memo._replace(length=root.point)
