"""Newton's method with Levenberg–Marquardt damping, which ends in an answer or a proof.

Each step maximizes the dual less a small proximal term, so redundant columns need no special case. What that
term withholds from a residual is either rounding in the targets, which is forgiven; or a nearly redundant
direction, for which the damping is lowered; or a certificate of infeasibility.

    After a step in which                                  the next step
    the damping withheld gain that rounding cannot explain  has less damping, in the careful stage
    the line search all but failed                          has more, up to the usual damping
    low damping moved nothing, and the target is not met    is a repair, at the usual damping
"""

import dataclasses
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from relent._base import default_tolerance, divide, epsilon, record, select, when
from relent._dual.hessian import Design, Factor, damped_root, least_damping, refine, unit_diagonal
from relent._dual.newton.accuracy import error_bound
from relent._dual.newton.certificate import find_certificate
from relent._dual.newton.iterate import (
    Iterate,
    Result,
    TableProblem,
    design_at,
    first_iterate,
    iterate_at,
    least_mass,
    secant_hessian_weights,
)
from relent._dual.newton.line_search import wolfe_length
from relent._dual.newton.loop import Method, State
from relent._dual.newton.step import longest_step, newton_step
from relent._dual.options import Options, Stage

# Newton's gain falls quadratically. If it falls by less than this, the target may be infeasible.
_EXPECTED_GAIN = 1 / 4
# Long steps cross plateaus quickly but magnify other errors, so only one in so many may be long.
_LONG_STEP_EVERY = 3
# The damping changes by this factor, which spans its range in two to five steps. It falls if it withheld
# this share of a step's gain, and rises after a step that was cut to this length.
_DAMPING_FACTOR, _WITHHELD_SHARE, _FAILED_LENGTH = 300, 0.1, 0.01
# Steps shorter than this may be zigzagging between samples that take turns on a limit.
_ZIGZAG_LENGTH = 0.1
# Convergence is quadratic, so a change in the weights of this many `√tolerance` leaves about a tolerance.
_SETTLED_CHANGE = 3
# Progress is a residual or a spread below this share of its least so far.
_PROGRESS = 0.7
# As a power of the tolerance: the duality gap of an answer. That of a multiplier that runs off stays near 1.
_LARGEST_GAP = 0.25
# Steps without progress after which the search has stalled: before it meets the target, and after.
_PATIENCE, _PATIENCE_WHEN_MET = 8, 2


@record
class _Progress:
    """The least `residual` and `spread` so far, the last `gain`, and the `idle` steps since any progress.

    The weights have `settled` if the last step hardly moved them.
    """

    residual: Array
    spread: Array
    gain: Array
    idle: Array
    settled: Array


@record
class _Memory:
    """What the search carries beside its iterate.

    Attributes:
        hessian_weights: Those of the next Hessian.
        factor: That of the last one.
        damping: That of the next step, unless it is a repair.
        repairs: Whether the next step takes the usual damping, to repair the rounding that a long step left.
        travel: The total length of each multiplier's steps, over which the scores gathered rounding.
    """

    hessian_weights: Array
    factor: Factor
    damping: Array
    repairs: Array
    travel: Array
    certificate: Array
    progress: _Progress


@record
class _Direction:
    """A Newton step.

    Attributes:
        step: The change in `λ`.
        scores: That in the scores.
        shift: That in `ν`.
        gain: That in the dual, to first order.
        longest: How many times it may be taken.
        withheld: The part of the gradient that the damping leaves unanswered.
        lost: The gain that goes with that.
        forgiven: Whether rounding in the targets explains it.
        underdamped: Whether the damping was below the usual one.
        fits_noise: Whether the target is met and only the damping holds the step back, so that it would
            fit rounding errors.
    """

    factor: Factor
    step: Array
    scores: Array
    shift: Array
    gain: Array
    longest: Array
    withheld: Array
    lost: Array
    forgiven: Array
    underdamped: Array
    fits_noise: Array


@record
class _Trial:
    """Where the line search ended.

    Attributes:
        miss: The gradient there.
        residual: Its largest relative entry, less what is forgiven.
        mass: The total size of the weights.
        change: How much of that the step moved.
    """

    length: Array
    iterate: Iterate
    miss: Array
    residual: Array
    mass: Array
    change: Array


_State = State[Iterate, _Memory]


def damped_newton(
    problem: TableProblem, options: Options, active: Array, wanted: Array, started: Array
) -> Result:
    """Maximize the dual over the `active` multipliers, for finite values, if that is `wanted`.

    The multipliers that are `started` but not active keep their value in `options.start`.
    """
    target, first = problem.goal, first_iterate(problem, options.start, started)
    residual = first.relative(target, first.miss(target, active))
    exact, no = (residual == 0) & first.primal.converged, jnp.array(False)
    zero, infinite = jnp.zeros_like(first.multiplier), jnp.full_like(residual, jnp.inf)
    memory = _Memory(
        hessian_weights=first.primal.hessian_weights,
        factor=Factor(root=jnp.diag(zero + 1), scale=zero + 1, damping=infinite),
        damping=jnp.full_like(residual, least_damping(zero)),
        repairs=no,
        travel=jnp.abs(first.multiplier),
        certificate=zero,
        progress=_Progress(
            residual=infinite, spread=first.spread, gain=infinite, idle=jnp.int32(0), settled=no
        ),
    )
    state = State(
        iterate=first,
        residual=residual,
        converged=exact,
        memory=memory,
        steps=jnp.int32(0),
        going=wanted & ~exact,
    )
    last = _DampedNewton(problem, options, active).ascend(state, options.max_steps)
    bound = error_bound(problem, options.noise, last, active, last.memory.factor, last.memory.travel)
    return Result(
        iterate=last.iterate,
        residual=last.residual,
        converged=last.converged,
        certificate=last.memory.certificate,
        steps=last.steps,
        bound=bound,
    )


@dataclasses.dataclass(frozen=True)
class _DampedNewton(Method[Iterate, _Memory, _Direction, _Trial]):
    problem: TableProblem
    options: Options
    active: Array

    @property
    def usual_damping(self) -> float:
        return least_damping(self.problem.goal.lower)

    @property
    def may_lower_damping(self) -> bool:
        return self.options.stage is not Stage.DIRECT

    def direction(self, state: _State) -> _Direction:
        here, memory, usual = state.iterate, state.memory, self.usual_damping
        gradient = here.gradient(self.problem.goal, self.active)
        underdamped = (memory.damping < usual) & ~memory.repairs & self.may_lower_damping
        damping = jnp.where(underdamped, memory.damping, usual) if self.may_lower_damping else usual
        design, factor = self._hessian(state, gradient.at(here.multiplier), damping)
        step = newton_step(factor, here.multiplier, gradient, jnp.asarray(damping < usual))

        withheld = damping * factor.scale * (factor.scale * step)
        gain, lost = gradient.gain(here.multiplier, step), jnp.sum(step * withheld)
        may_be_long = (state.steps % _LONG_STEP_EVERY == _LONG_STEP_EVERY - 1) & ~memory.repairs
        return _Direction(
            factor=factor,
            step=step,
            scores=design.values.centred(design.anchor).scores(step) - jnp.sum(design.centre * step),
            shift=jnp.sum((design.anchor + design.centre) * step),
            gain=gain,
            longest=jnp.where(may_be_long, longest_step(here.multiplier, step, gradient), 1),
            withheld=withheld,
            lost=lost,
            forgiven=lost <= jnp.sum(jnp.abs(step) * here.rounding),
            underdamped=underdamped,
            fits_noise=underdamped & (state.residual <= self.options.tolerance) & (lost > gain / 2),
        )

    def _hessian(self, state: _State, miss: Array, damping: Array | float) -> tuple[Design, Factor]:
        """The damped Hessian. Cholesky's method needs the usual damping, so a lower one takes `refine`."""
        problem, usual = self.problem, self.usual_damping
        primal = replace(state.iterate.primal, hessian_weights=state.memory.hessian_weights)
        design = design_at(problem, replace(state.iterate, primal=primal), self.active)
        if not problem.normalized:
            design = replace(design, weights=secant_hessian_weights(problem, primal, miss))
        hessian, softness = design.gram(), problem.goal.softness * design.inverse_unit * design.inverse_unit
        # A column that has stopped varying still needs a scale, which its residual gives.
        by_miss = divide((miss * design.inverse_unit) ** 2, problem.measure.total(jnp.abs(primal.weights)))
        if problem.normalized and problem.generator.is_bounded:
            # But where the limits hold a column at its target, a scale of rounding would let it run off.
            held = (jnp.diag(hessian) <= epsilon(miss)) & (by_miss <= self.options.tolerance**2)
            by_miss = jnp.where(held, 1, by_miss)
        hessian, scale = unit_diagonal(
            hessian, jnp.diag(hessian) + jnp.where(softness > 0, softness, by_miss)
        )
        ridge = softness / scale**2
        rough = damped_root(hessian + jnp.diag(ridge), usual)
        root = when(
            jnp.asarray(damping < usual), lambda: refine(design, rough, scale, ridge + damping), rough
        )
        in_own_units = scale / jnp.where(self.active, design.inverse_unit, 1)
        return design, Factor(root=root, scale=in_own_units, damping=jnp.asarray(damping, root.dtype))

    def line_search(self, state: _State, direction: _Direction) -> _Trial:
        problem, target, here, step = self.problem, self.problem.goal, state.iterate, direction.step
        curvature = jnp.sum(step * (target.softness * step + direction.withheld))
        length, primal = wolfe_length(
            problem,
            here.primal,
            direction.scores,
            direction.gain,
            curvature,
            direction.longest,
            ~direction.fits_noise,
        )
        normalizer = here.normalizer + length * direction.shift + primal.shift
        there = iterate_at(problem, here.multiplier + length * step, normalizer, primal, here.mean)
        there = select(length > 0, there, here)

        miss = there.miss(target, self.active)
        residual, remaining = there.relative(target, miss), there.relative(target, miss - direction.withheld)
        return _Trial(
            length=length,
            iterate=there,
            miss=miss,
            residual=jnp.where(direction.forgiven, jnp.minimum(residual, remaining), residual),
            mass=problem.measure.total(jnp.abs(primal.weights)) + least_mass(problem),
            change=problem.measure.total(jnp.abs(primal.weights - here.primal.weights)),
        )

    def update_model(self, state: _State, direction: _Direction, trial: _Trial) -> _Memory:
        memory, h = state.memory, trial.iterate.primal.hessian_weights
        if self.problem.normalized and not self.problem.generator.is_kl:
            # A sample that has just reached its limit fades from the Hessian, so that the next step sees it.
            zigzags = (trial.length < _ZIGZAG_LENGTH) & (trial.residual > self.options.tolerance**0.5)
            h = jnp.where(zigzags & (h == 0), memory.hessian_weights / 2, h)
        damping = self._update_damping(memory, direction, trial)
        travel = jnp.abs(trial.length * direction.step)
        return replace(
            memory, hessian_weights=h, factor=direction.factor, damping=damping, travel=memory.travel + travel
        )

    def _update_damping(self, memory: _Memory, direction: _Direction, trial: _Trial) -> Array:
        """Less damping if it held a real direction back, and more if the step failed."""
        usual, damping = self.usual_damping, memory.damping
        held_back = direction.fits_noise | (trial.length * direction.lost > _WITHHELD_SHARE * direction.gain)
        lowers = self.may_lower_damping & ~memory.repairs & ~direction.forgiven & held_back
        damping = jnp.where(lowers, jnp.maximum(damping / _DAMPING_FACTOR, usual**2), damping)
        failed = (trial.length < _FAILED_LENGTH) & ~direction.fits_noise & ~memory.repairs
        return jnp.where(failed, jnp.minimum(damping * _DAMPING_FACTOR, usual), damping)

    def termination(self, state: _State, direction: _Direction, trial: _Trial, memory: _Memory) -> _State:
        """End when the target is met and the weights have settled, on a stall, or with a certificate."""
        there, tolerance = trial.iterate, self.options.tolerance
        met = (trial.residual <= tolerance) & there.primal.converged
        # A small residual can hide a large error in the weights; a small change in them cannot.
        still = trial.change <= _SETTLED_CHANGE * jnp.sqrt(tolerance) * trial.mass
        progress = _progress(
            state.memory, direction, trial, met, still, memory.damping < state.memory.damping
        )
        stalled = (progress.idle >= jnp.where(met, _PATIENCE_WHEN_MET, _PATIENCE)) | jnp.isnan(direction.gain)
        # Where no weight may vanish, a multiplier that runs off is not an answer, however small the miss.
        gap = jnp.abs(jnp.sum(there.multiplier * trial.miss))
        runs_off = gap > default_tolerance(like=gap) ** _LARGEST_GAP * trial.mass
        met &= ~(self.problem.generator.forbids_zero(like=gap) & runs_off)

        certificate = self._certificate(state, direction)
        stuck = trial.residual > _PROGRESS * state.memory.progress.residual
        repairs = direction.underdamped & ~met & still & stuck
        memory = replace(memory, repairs=repairs, certificate=certificate, progress=progress)
        going = ~(met & progress.settled) & ~stalled & ~jnp.any(certificate != 0)
        return replace(
            state, iterate=there, residual=trial.residual, converged=met, memory=memory, going=going
        )

    def _certificate(self, state: _State, direction: _Direction) -> Array:
        """If progress is slow, the step or the multiplier may point to where the dual grows without bound."""
        here, progress = state.iterate, state.memory.progress
        slow = ~(direction.gain < progress.gain * _EXPECTED_GAIN) | (progress.idle > 0)
        candidates, rounding = jnp.stack([direction.step, here.multiplier]), here.rounding
        return when(
            slow,
            lambda: find_certificate(self.problem, here.anchor, rounding, candidates),
            state.memory.certificate,
        )


def _progress(
    before: _Memory, direction: _Direction, trial: _Trial, met: Array, still: Array, lowered: Array
) -> _Progress:
    """A step that `lowered` the damping, or was a repair, does not count as idle."""
    least, spread, gain, lost = before.progress, trial.iterate.spread, direction.gain, direction.lost
    # A step that was held back says nothing by being small, unless it was underdamped and mostly got through.
    settled = still & (~lowered | direction.underdamped & (trial.change > 0) & (lost < gain / 2))
    gains = trial.length * (gain - lost) > default_tolerance(gain) ** 0.5 * trial.mass
    # While an outlier loses its weight, only its column's spread shows the progress.
    moving = gains | jnp.any(spread < _PROGRESS * least.spread)
    improved = (trial.residual < _PROGRESS * least.residual) | (moving & ~met)
    return _Progress(
        residual=jnp.fmin(least.residual, trial.residual),
        spread=jnp.fmin(least.spread, spread),
        gain=gain,
        idle=jnp.where(improved, 0, least.idle + (~lowered & ~before.repairs).astype(jnp.int32)),
        settled=jnp.where(before.repairs, least.settled, settled),
    )
