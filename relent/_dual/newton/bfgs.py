"""A fast first attempt for many samples: start on a subsample, then update one rough Hessian by BFGS.

Gradients are exact, and a step takes two passes over the values.
"""

import dataclasses
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, matmul, record, select, when
from relent._dual.hessian import Factor, unit_diagonal, upper_root
from relent._dual.newton.accuracy import error_bound
from relent._dual.newton.iterate import DualIterate, Iterate, Result, TableProblem
from relent._dual.newton.loop import Method, State
from relent._dual.newton.step import newton_step
from relent._dual.normalizer import normalize
from relent._dual.options import FLOAT32_SPACING, Options
from relent._kernels import on_one_device

# The subsample has at least this many rows per column and in all. Its stride is the largest of these that
# allows, since a prime is unlikely to fall in step with a period in the data.
_ROWS_PER_COLUMN, _LEAST_ROWS, _STRIDES = 40, 3000, (7, 11, 13, 17, 19, 23, 29, 31)
# After this many steps, Hessians or shortened steps, exact Hessians are the better bet.
_MOST_STEPS, _MOST_SUBSAMPLE_STEPS, _MOST_HESSIANS, _MOST_RETREATS = 40, 20, 6, 8
# A step is cut by this factor if the slope at its end is below minus this share of that at its start.
_RETREAT, _WOLFE = 4, 0.7
# The Hessian is formed anew unless each step's gain is this many times less than the last.
_CONTRACTION = 30
# An update is skipped if the curvature along the step differs from the Hessian's by more than this factor.
_MOST_SURPRISE = 4


@record
class _Model:
    """The Hessian in `λ·unit`, and the columns' spreads."""

    hessian: Array
    spread: Array


@record
class _Direction:
    """A step in `λ`, and the dual's gain over it to first order."""

    step: Array
    gain: Array


@record
class _Memory:
    """The model, the `next` step, the last trial's `raw` scores, and counts of Hessians and cut steps."""

    model: _Model
    next: _Direction
    raw: Array
    hessians: Array
    retreats: Array


@record
class _Trial:
    iterate: Iterate
    raw: Array
    accepted: Array


_State = State[DualIterate, _Memory]


def subsample_stride(problem: TableProblem) -> int:
    """The subsample's stride, or 0 if the attempt does not suit the problem."""
    rows, columns = problem.values.shape
    longest = rows // max(_ROWS_PER_COLUMN * columns, _LEAST_ROWS)
    plain = problem.normalized and problem.offset is None and not problem.generator.is_per_sample
    local = all(map(on_one_device, jax.tree.leaves(problem.values))) and problem.measure.name is None
    return max((stride for stride in _STRIDES if stride <= longest), default=0) if plain and local else 0


def quasi_newton(problem: TableProblem, options: Options, stride: int) -> Result:
    """The attempt, which gives up and keeps its best multiplier when steps stop shrinking.

    A value that is not finite shows in its sample's score, so the table needs no check of its own.
    """
    sample, target = _subsample(problem, stride), problem.goal
    low, high = sample.values.extremes(sample.measure.support)
    varies, zero = low < high, jnp.zeros_like(low)
    # The subsample's answer is off by about k/n in the dual, so closer is no better.
    method = _BFGS(
        problem=sample,
        active=varies,
        unit=jnp.where(varies, high - low, 1),
        tolerance=jnp.inf,
        negligible=len(low) / sample.values.shape[0],
        borrowed=jnp.array(False),
    )
    model, start = _Model(hessian=jnp.diag(zero), spread=zero), options.start
    if start is None:
        rough = method.run(zero, model, jnp.int32(_MOST_SUBSAMPLE_STEPS))
        start = jnp.where(rough.converged, rough.iterate.multiplier + rough.memory.next.step, 0)
        model, method = rough.memory.model, replace(method, borrowed=rough.converged & jnp.all(varies))
    else:
        start = jnp.where(jnp.isfinite(start) & jnp.isfinite(target.binding(start)), start, 0)
    tolerance, every = options.tolerance, jnp.ones_like(varies)
    method = replace(method, problem=problem, active=every, tolerance=tolerance, negligible=tolerance**1.5)
    return _checked(method, method.run(start, model, jnp.minimum(options.max_steps, _MOST_STEPS)), options)


def _checked(method: "_BFGS", last: _State, options: Options) -> Result:
    """The result, with its weights and a bound on their error."""
    problem, measure, travel = method.problem, method.problem.measure, jnp.abs(last.iterate.multiplier)
    primal = normalize(problem.generator, measure, last.memory.raw, last.iterate.normalizer)
    end = replace(cast(State[Iterate, _Memory], last), iterate=Iterate(**vars(last.iterate), primal=primal))
    # These scores and sums are not centred, so they round as the values themselves would.
    noise = replace(options.noise, values=options.noise.values + epsilon(travel), spacing=FLOAT32_SPACING)
    bound = error_bound(problem, noise, end, method.active, method.factor(last.memory.model), travel)
    if measure.kind != "uniform":
        bound = jnp.where(measure.any(measure.support & ~jnp.isfinite(primal.score)), jnp.inf, bound)
    return Result(
        iterate=end.iterate,
        residual=last.residual,
        converged=last.converged & (bound <= options.allowed_error),
        certificate=jnp.zeros_like(travel),
        steps=last.steps,
        bound=bound,
    )


def _subsample(problem: TableProblem, stride: int) -> TableProblem:
    weights, logs = problem.measure.weights[::stride], problem.measure.log_weights[::stride]
    mass = jnp.sum(weights)
    measure = replace(problem.measure, weights=weights / mass, log_weights=logs - jnp.log(mass))
    return replace(problem, values=problem.values.every(stride), measure=measure)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _BFGS(Method[DualIterate, _Memory, _Direction, _Trial]):
    """Step until the residual is within the `tolerance` and the next step would gain a `negligible` amount.

    A `borrowed` model serves for one step, which puts the first fresh Hessian near the answer.
    """

    problem: TableProblem
    active: Array
    unit: Array
    tolerance: Array | float
    negligible: Array | float
    borrowed: Array

    def run(self, start: Array, model: _Model, max_steps: Array) -> _State:
        """The search, whose first step is of length zero and only evaluates `start`."""
        zero, count, no = jnp.zeros_like(start), jnp.int32(0), jnp.array(False)
        raw, infinite = jnp.zeros_like(self.problem.measure.weights), zero[0] + jnp.inf
        memory = _Memory(
            model=model, next=_Direction(step=zero, gain=infinite), raw=raw, hessians=count, retreats=count
        )
        return self.ascend(
            State(
                iterate=DualIterate(
                    multiplier=start, normalizer=zero[:1], anchor=zero, from_anchor=zero, spread=zero
                ),
                residual=infinite,
                converged=no,
                memory=memory,
                steps=count,
                going=~no,
            ),
            max_steps,
        )

    def direction(self, state: _State) -> _Direction:
        # It was needed already, to test for convergence.
        return state.memory.next

    def line_search(self, state: _State, direction: _Direction) -> _Trial:
        """The full step, which is accepted unless it overshoots."""
        problem, last, step = self.problem, state.iterate, direction.step
        multiplier = last.multiplier + step
        raw = problem.values.scores(multiplier) - problem.generator.origin
        primal = normalize(
            problem.generator, problem.measure, raw, last.normalizer + jnp.sum(step * last.mean)
        )
        mean = problem.values.sums(primal.weights)
        if problem.measure.kind != "uniform":
            # Padding may be NaN, which a zero weight does not cancel.
            mean = when(
                ~jnp.all(jnp.isfinite(mean)), lambda: problem.values.finite().sums(primal.weights), mean
            )
        here = Iterate(
            multiplier=multiplier,
            normalizer=primal.shift,
            anchor=mean,
            from_anchor=jnp.zeros_like(mean),
            spread=state.memory.model.spread,
            primal=primal,
        )
        overshoots = jnp.sum(step * here.miss(problem.goal, self.active)) < -_WOLFE * direction.gain
        return _Trial(
            iterate=here,
            raw=raw,
            accepted=primal.converged & jnp.all(jnp.isfinite(mean)) & ((state.steps == 0) | ~overshoots),
        )

    def update_model(self, state: _State, direction: _Direction, trial: _Trial) -> _Memory:
        """The BFGS update and its step; a fresh Hessian if that is slow; a shorter step after a refusal."""
        memory, here, unit = state.memory, trial.iterate, self.unit
        change = (here.anchor - state.iterate.mean) / unit
        model = replace(
            memory.model, hessian=_bfgs_update(memory.model.hessian, direction.step * unit, change)
        )
        after = self._step(model, here)
        slow = ~(after.gain < direction.gain / _CONTRACTION) & ~(after.gain <= self.negligible)
        refresh = trial.accepted & jnp.where(
            memory.hessians == 0, ~((state.steps == 0) & self.borrowed), slow
        )

        def refreshed() -> tuple[_Model, _Direction]:
            model = self._fresh_model(here)
            return model, self._step(model, here)

        forward = when(refresh, refreshed, (model, after))
        back = memory.model, _Direction(step=direction.step / _RETREAT, gain=direction.gain / _RETREAT)
        model, after = select(trial.accepted, forward, back)
        hessians = memory.hessians + refresh.astype(jnp.int32)
        retreats = memory.retreats + (~trial.accepted).astype(jnp.int32)
        return _Memory(model=model, next=after, raw=trial.raw, hessians=hessians, retreats=retreats)

    def termination(self, state: _State, direction: _Direction, trial: _Trial, memory: _Memory) -> _State:
        there, target, accepted, gain = trial.iterate, self.problem.goal, trial.accepted, memory.next.gain
        here = DualIterate(
            multiplier=there.multiplier,
            normalizer=there.normalizer,
            anchor=there.anchor,
            from_anchor=there.from_anchor,
            spread=memory.model.spread,
        )
        # The sums are not centred, so a mean far from zero is known only to its own rounding.
        miss = jnp.abs(here.miss(target, self.active)) + 2 * epsilon(gain) * jnp.abs(here.anchor)
        residual = here.relative(target, jnp.where(self.active, miss, 0))
        finished = accepted & (memory.hessians > 0) & (gain <= self.negligible)
        converged = finished & (residual <= self.tolerance)
        failed = jnp.where(accepted, jnp.isnan(gain), state.steps == 0) | finished & (
            residual > state.residual / 2
        )
        going = ~converged & ~failed & (memory.hessians < _MOST_HESSIANS) & (memory.retreats < _MOST_RETREATS)
        here, residual = select(accepted, (here, residual), (state.iterate, state.residual))
        return replace(
            state, iterate=here, residual=residual, converged=converged, memory=memory, going=going
        )

    def factor(self, model: _Model) -> Factor:
        """The damping is what makes a Hessian that was summed in float32 safe to factor."""
        active, unit, damping = self.active, self.unit, (16 + len(self.unit)) * FLOAT32_SPACING
        softness = (jnp.sqrt(self.problem.goal.softness) / unit) ** 2
        hessian = jnp.where(active[:, None] & active[None], model.hessian, 0) + jnp.diag(softness)
        hessian, scale = unit_diagonal(hessian, jnp.diag(hessian))
        return Factor(
            root=upper_root(hessian + jnp.diag(jnp.full_like(scale, damping))),
            scale=scale * unit,
            damping=damping,
        )

    def _step(self, model: _Model, here: Iterate) -> _Direction:
        gradient = here.gradient(self.problem.goal, self.active)
        step = newton_step(self.factor(model), here.multiplier, gradient, jnp.array(False))
        return _Direction(step=step, gain=gradient.gain(here.multiplier, step))

    def _fresh_model(self, here: Iterate) -> _Model:
        """The model only steers the steps and scales the residuals, so rough moments are enough."""
        h, is_kl = here.primal.hessian_weights, self.problem.generator.is_kl
        sums = self.problem.values.rough_moments(
            here.primal.weights, None if is_kl else h, here.anchor, self.unit
        )
        return _Model(
            hessian=sums.second - jnp.outer(sums.first, divide(sums.first, jnp.sum(h))),
            spread=sums.spread * self.unit,
        )


def _bfgs_update(hessian: Array, step: Array, change: Array) -> Array:
    """The update that makes `hessian · step = change`."""
    predicted = matmul(hessian, step)
    expected, seen = jnp.sum(step * predicted), jnp.sum(step * change)
    update = jnp.outer(change, change / seen) - jnp.outer(predicted, predicted / expected)
    return jnp.where(
        (seen > expected / _MOST_SURPRISE) & (seen < _MOST_SURPRISE * expected), hessian + update, hessian
    )
