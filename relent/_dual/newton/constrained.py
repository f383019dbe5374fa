"""The largest mean reward within a radius, while the columns meet a target.

An outer search finds the reward's multiplier `η`. For each `η`, an inner solve finds those of the columns,
with the tilted reward as its offset.
"""

import dataclasses
import functools
from dataclasses import replace
from typing import cast

import jax.numpy as jnp
from jax import Array

from relent._base import Probe, divide, epsilon, find_root, finite_or_zero, matmul, record, select, tiny
from relent._columns import Columns
from relent._dual.goals import SubjectTo
from relent._dual.hessian import decompose
from relent._dual.measure import Measure
from relent._dual.newton.accuracy import verify
from relent._dual.newton.certificate import largest_mean
from relent._dual.newton.damped import damped_newton
from relent._dual.newton.iterate import Iterate, Result, TableProblem, design_at, first_iterate
from relent._dual.newton.presolve import Face, presolve
from relent._dual.newton.solve import free_multipliers
from relent._dual.newton.stages import in_stages
from relent._dual.options import Options
from relent._dual.primal import divergence_of, hessian_share, point_of
from relent._dual.problem import Answer, Outcome, Problem
from relent._failure import verdict

_MOST_OUTER_STEPS = 60
# `η` grows by at most this factor a step, so that each inner solve starts near its answer.
_LARGEST_GROWTH = 4
# The rewards' rounding may excuse at most this relative gap in the linear program.
_LARGEST_GAP = 1e-4


@record
class _Path:
    """The columns' `multiplier` at `eta`, and its `rate` of change."""

    eta: Array
    multiplier: Array
    rate: Array


@record
class _Memo:
    """The last inner solve, with its verdicts on the ball, and the `path` of the last one that converged.

    Attributes:
        at_limit: Whether the weights solve the linear program inside the ball.
        too_far: Whether the nearest weights that meet the target lie outside it.
    """

    result: Result
    eta: Array
    residual: Array
    at_limit: Array
    too_far: Array
    path: _Path


@record
class _Sensitivity:
    """How an inner solution changes with `η`.

    Attributes:
        rate: The change of the columns' multipliers.
        scores: That of the scores: what the binding columns do not explain of the reward.
        unit: The size of the terms in that.
        variance: `Σ h (scores/unit)²`.
        movement: `Σ h |scores/unit|`.
    """

    rate: Array
    scores: Array
    unit: Array
    variance: Array
    movement: Array


def solve_constrained(problem: Problem[Columns, SubjectTo], options: Options) -> Answer:
    """Solve a problem that has a reward. The answer has its entries first."""
    goal, measure, rewards = problem.goal, problem.measure, finite_or_zero(cast(Array, problem.reward))
    columns = Problem(values=problem.values, measure=measure, generator=problem.generator, goal=goal.target)
    clean, face, noise = presolve(columns, options.noise)
    inner, valid = face.restrict(clean), problem.is_valid & goal.is_valid
    top = measure.max(jnp.where(inner.measure.support, rewards, -jnp.inf))
    options, wanted = replace(options, noise=noise), valid & ~face.is_refuted
    ball = _Ball(
        measure=measure, face=face, rewards=rewards, gaps=rewards - top, radius=goal.radius, options=options
    )
    found = in_stages(inner, options, face.varies, wanted, lambda *posed: ball.search(wanted, *posed))

    memo, result, here, zero = found.memo, found.result, found.result.iterate, jnp.zeros_like(goal.radius)
    # The multipliers of the nearest weights separate the target from the ball.
    certificate = face.lift(clean, jnp.where(memo.too_far, here.multiplier, result.certificate))
    infeasible, edge = memo.too_far | jnp.any(certificate != 0), _joined(zero, jnp.sign(face.normal))
    boundary = memo.at_limit | found.on_edge | jnp.any(edge != 0)
    status = verdict(valid=valid, infeasible=infeasible, converged=result.converged, boundary=boundary)

    # At a vertex the multipliers stand for infinite ones, and would only cancel in derivatives.
    at_vertex, multiplier = memo.at_limit & (memo.eta > 0), _joined(memo.eta, here.multiplier)
    mean = _joined(top + measure.total(here.primal.weights * ball.gaps), here.mean)
    point = point_of(
        problem,
        here.primal,
        usable=problem.finite_rows & face.holds,
        multiplier=jnp.where(at_vertex, 0, multiplier),
        normalizer=jnp.where(at_vertex, 0, here.normalizer + memo.eta * top),
        mean=mean,
        status=status,
    )
    return point, Outcome(
        status=status,
        steps=result.steps,
        residual=jnp.where(memo.at_limit, result.residual, memo.residual),
        free=_joined(~memo.at_limit & (memo.eta > 0), free_multipliers(goal.target, here, face)),
        edge=jnp.where(at_vertex & (edge == 0), jnp.sign(multiplier), edge),
        certificate=_joined(zero, certificate),
        centre=mean + problem.joint.values.finite().centred(mean).sums(hessian_share(measure, here.primal)),
        unit=_joined(measure.total(here.primal.weights * jnp.abs(rewards - mean[0])), here.spread),
        noise=_joined(zero, found.noise),
    )


def _joined(reward: Array, others: Array) -> Array:
    return jnp.concatenate([jnp.reshape(reward, 1), others])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Ball:
    """The base weights on and off the `face`, the rewards with their `gaps` to the best, and the radius."""

    measure: Measure
    face: Face
    rewards: Array
    gaps: Array
    radius: Array
    options: Options

    def search(
        self, wanted: Array, inner: TableProblem, active: Array, careful: Array
    ) -> tuple[Result, _Memo]:
        """Raise `η` until the divergence is the radius, or the weights stop moving."""
        zero, no = jnp.zeros_like(inner.goal.lower), jnp.array(False)
        eta, rate = zero[0], zero
        if (start := self.options.start) is not None:
            # Only the direct search starts warm, so that a bad start can do no harm.
            warm = ~careful & (start[0] > 0) & jnp.all(jnp.isfinite(start)) & (self.radius > 0)
            eta, rate = jnp.where(warm, start[0], 0), jnp.where(warm, start[1:] / start[0], 0)
        nothing = Result(
            iterate=first_iterate(inner, None, active),
            residual=zero[0],
            converged=no,
            certificate=zero,
            steps=jnp.int32(0),
            bound=zero[0],
        )
        first = _Memo(
            result=nothing,
            eta=eta,
            residual=zero[0],
            at_limit=no,
            too_far=no,
            path=_Path(eta=zero[0], multiplier=zero, rate=rate),
        )
        max_steps = jnp.minimum(self.options.max_steps, _MOST_OUTER_STEPS)
        root = find_root(
            functools.partial(self._probe, inner, active, careful),
            eta,
            first,
            max_steps=max_steps,
            wanted=wanted,
        )
        last = root.memo.result
        certificate = jnp.where(root.point == 0, last.certificate, 0)
        return replace(last, converged=root.converged & last.converged, certificate=certificate), replace(
            root.memo, eta=root.point
        )

    def _probe(self, inner: TableProblem, active: Array, careful: Array, eta: Array, memo: _Memo) -> Probe:
        tilted, options = replace(inner, offset=eta * self.gaps), self.options
        start = memo.path.multiplier + (eta - memo.path.eta) * memo.path.rate
        result = damped_newton(tilted, replace(options, start=start), active, jnp.array(True), active)
        result = verify(tilted, options, result, active, careful)
        here, good = result.iterate, result.converged
        excess, residual = self._radius_residual(inner, here)
        change = self._sensitivity(tilted, here, active)

        # Large multipliers make the residual lenient, so the weight that the miss stands for counts too.
        error = divide(jnp.abs(excess) * change.movement, eta * change.unit * change.variance) / 2
        # From the nearest weights, the divergence grows as the square of the weight that moves.
        error = jnp.where(eta == 0, jnp.sqrt(jnp.maximum(-excess, 0) / 8), error)
        mean = self.measure.total(here.primal.weights * self.rewards)
        error += options.noise.weight_error(eta, mean, change.unit, False)
        met = (
            good
            & (residual <= options.tolerance)
            & jnp.isfinite(self.radius)
            & (error <= options.allowed_error)
        )
        at_limit = good & (excess < 0) & self._solves_linear_program(inner, here, change)
        too_far = good & (eta == 0) & (excess > 0) & ~met

        # Newton's method in η², as the divergence has the derivative η·variance.
        newton = jnp.sqrt((eta * change.unit) ** 2 - 2 * excess / change.variance) / change.unit
        proposal = jnp.minimum(newton, _LARGEST_GROWTH * jnp.maximum(eta, 1 / change.unit))
        done = met | at_limit | too_far | (~good & ((eta == 0) | ~careful))
        path = select(good, _Path(eta=eta, multiplier=here.multiplier, rate=change.rate), memo.path)
        result = replace(result, steps=memo.result.steps + result.steps)
        memo = _Memo(
            result=result,
            eta=eta,
            residual=jnp.maximum(residual, result.residual),
            at_limit=at_limit & ~met,
            too_far=too_far,
            path=path,
        )
        return Probe(excess=jnp.where(good, excess, jnp.nan), proposal=proposal, done=done, memo=memo)

    def _radius_residual(self, inner: TableProblem, here: Iterate) -> tuple[Array, Array]:
        """How far the divergence is above the radius, and the relative size of that."""
        on_face, radius, options = self.face.holds, self.radius, self.options
        density = jnp.where(on_face, here.primal.density, 0)
        score = jnp.where(on_face, here.primal.score, -jnp.inf)
        excess = (
            divergence_of(inner.generator, self.measure, replace(here.primal, density=density, score=score))
            - radius
        )
        # The other columns' residuals move the divergence too, but only as far as they may move the weights.
        by_columns = jnp.sum(jnp.abs(here.multiplier) * here.spread)
        by_columns = jnp.minimum(by_columns, options.allowed_error / options.tolerance * jnp.sqrt(radius))
        size = jnp.where(radius > 0, radius + jnp.sqrt(radius) + by_columns, 1)
        return excess, jnp.where(excess == 0, 0, jnp.abs(excess) / size)

    def _sensitivity(self, tilted: TableProblem, here: Iterate, active: Array) -> _Sensitivity:
        """Regress the reward on the binding columns, under the Hessian's weights."""
        measure, zero = self.measure, jnp.zeros_like(here.multiplier)
        design = design_at(tilted, here, active & free_multipliers(tilted.goal, here, self.face))
        basis, h = design.inverse_unit[:, None] * decompose(design, zero, zero).root, design.weights
        reward = self.gaps - measure.sum(hessian_share(measure, here.primal) * self.gaps)
        rate = -matmul(basis, matmul(basis.T, design.centred.sums(h * reward)))
        fitted = design.centred.scores(rate)
        unit = jnp.maximum(
            measure.total(here.primal.weights * (jnp.abs(reward) + jnp.abs(fitted))), tiny(rate)
        )
        x = (reward + fitted) / unit
        variance, movement = measure.total(jnp.where(h > 0, h * x * x, 0)), measure.total(h * jnp.abs(x))
        return _Sensitivity(
            rate=rate, scores=reward + fitted, unit=unit, variance=variance, movement=movement
        )

    def _solves_linear_program(self, inner: TableProblem, here: Iterate, change: _Sensitivity) -> Array:
        """Whether no admissible weights gain as the scores move on, so that a larger radius is no use."""
        (lower, upper), weights, total = inner.goal.limits, here.primal.weights, self.measure.total
        keeps_signs = jnp.all((lower == upper) | (change.rate * jnp.sign(here.multiplier) >= 0))
        gap = (largest_mean(inner, change.scores) - total(weights * change.scores)) / change.unit
        rounding = 4 * epsilon(gap) * total(weights * jnp.abs(self.rewards)) / change.unit
        return keeps_signs & (gap <= self.options.tolerance + jnp.minimum(rounding, _LARGEST_GAP))
