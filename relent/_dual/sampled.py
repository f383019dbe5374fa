"""A fast first attempt for many samples: start on a subsample, then reuse one cheap Hessian."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, gram, iterate, matmul, select, when
from relent._dual.accuracy import Factor, error_bound
from relent._dual.hessian import upper_root
from relent._dual.iterate import Iterate, Result
from relent._dual.model import model_step
from relent._dual.problem import Options, Problem, Target, allowed_error
from relent._dual.weighing import Weighing, normalize
from relent._kernels import on_one_device, sum_over_blocks, weighted_column_sums

# The subsample has at least this many rows per column and in all, and its stride lies in this range.
ROWS_PER_COLUMN, LEAST_ROWS, LEAST_STRIDE, MOST_STRIDE = 40, 3000, 7, 31
# After this many steps, Hessians or shortened steps, the thorough method is the better bet.
MOST_STEPS, MOST_HESSIANS, MOST_RETREATS = 40, 6, 8
_FLOAT32_SPACING = float(jnp.finfo(jnp.float32).eps)


class _Model(NamedTuple):
    """The Hessian in `λ·unit`, and the columns' spreads."""

    hessian: Array
    spread: Array


class _State(NamedTuple):
    """`best` is the last accepted iterate, without its weights; `raw` holds the last trial's scores."""

    best: Iterate
    model: _Model
    step: Array
    gain: Array
    raw: Array
    error: Array
    converged: Array
    steps: Array
    hessians: Array
    retreats: Array
    going: Array


def stride_for(problem: Problem) -> int:
    """The subsample's stride, or 0 if the attempt does not suit the problem."""
    rows, columns = problem.values.shape
    stride = min(rows // max(ROWS_PER_COLUMN * columns, LEAST_ROWS), MOST_STRIDE)
    plain = problem.normalized and problem.offset is None and not problem.generator.is_per_sample
    local = on_one_device(problem.values) and problem.measure.name is None
    # A prime is unlikely to fall in step with a period in the data.
    while stride > 1 and any(stride % factor == 0 for factor in (2, 3, 5)):
        stride -= 1
    return stride if plain and local and stride >= LEAST_STRIDE else 0


def attempt(problem: Problem, options: Options, stride: int) -> Result:
    """Quasi-Newton steps with exact gradients, two passes over the values each.

    It gives up, keeping its best multiplier, when steps stop shrinking. It cannot converge on values
    that are not finite, so they need no check of their own.
    """
    measure, target, values = problem.measure, problem.goal, problem.values[::stride]
    assert isinstance(target, Target)
    low, high = jnp.min(values, axis=0), jnp.max(values, axis=0)
    varies, zero = low < high, jnp.zeros_like(low)
    unit, model = jnp.where(varies, high - low, 1), None
    if options.start is None:
        mass = jnp.sum(measure.weights[::stride])
        weights, logs = measure.weights[::stride] / mass, measure.log_weights[::stride] - jnp.log(mass)
        measure = dataclasses.replace(measure, weights=weights, log_weights=logs)
        sample = dataclasses.replace(problem, values=values, measure=measure)
        # The subsample's answer is off by about this much in the dual, so closer is no better.
        rough = _descend(sample, Options(jnp.inf, 20, zero), varies, unit, None, len(unit) / len(values))
        start = jnp.where(rough.converged, rough.best.multiplier + rough.step, 0)
        model = rough.model, rough.converged & jnp.all(varies)
    else:
        start = jnp.where(
            jnp.isfinite(options.start) & jnp.isfinite(target.binding(options.start)), options.start, 0
        )
    end = _descend(problem, options._replace(start=start), zero == 0, unit, model, options.tolerance**1.5)
    weighing = normalize(problem.generator, problem.measure, end.raw, end.best.normalizer)
    here, every = end.best._replace(weighing=weighing), zero == 0
    factor = Factor(*_factor(end.model.hessian, target, unit, every), _damping(unit))
    # These scores and sums are not centred, so they round as the values themselves would.
    noise = options.noise._replace(values=options.noise.values + epsilon(unit), spacing=_FLOAT32_SPACING)
    result = Result(here, end.error, end.converged, zero, end.steps, end.error)
    bound = error_bound(problem, noise, result, every, factor, jnp.abs(here.multiplier))
    return result._replace(
        converged=end.converged & (bound <= allowed_error(options.tolerance, unit)), bound=bound
    )


def _descend(
    problem: Problem,
    options: Options,
    active: Array,
    unit: Array,
    first_model: tuple[_Model, Array] | None,
    negligible: Array | float,
) -> _State:
    """Step until the error is within the tolerance and the next step would gain a `negligible` amount.

    `first_model`, if its flag is true, serves for one step. That puts the first full Hessian near the answer.
    """
    values, generator, target = problem.values, problem.generator, problem.goal
    assert isinstance(target, Target) and options.start is not None
    zero, count, no = jnp.zeros_like(unit), jnp.int32(0), jnp.array(False)
    model, borrowed = first_model or (_Model(jnp.diag(zero), zero), no)

    def advance(state: _State) -> _State:
        last, first = state.best, state.steps == 0
        multiplier = last.multiplier + state.step
        raw = matmul(values, multiplier) - generator.origin
        weighing = normalize(
            generator, problem.measure, raw, last.normalizer + jnp.sum(state.step * last.mean)
        )
        mean = weighted_column_sums(weighing.weights, values)
        here = Iterate(multiplier, weighing.shift, None, mean, zero, state.model.spread)  # type: ignore[arg-type]
        need = here.need(target, active)
        left = jnp.sum(state.step * need.toward(multiplier))
        accepted = weighing.converged & jnp.all(jnp.isfinite(mean)) & (first | ~(left < -0.7 * state.gain))

        def step_by(model: _Model) -> tuple[Array, Array]:
            step = model_step(*_factor(model.hessian, target, unit, active), multiplier, need, no)
            return step, need.gain(multiplier, step)

        model = state.model._replace(
            hessian=_secant(state.model.hessian, state.step * unit, (mean - last.mean) / unit)
        )
        step, gain = step_by(model)
        slow = ~(gain < state.gain / 30) & ~(gain <= negligible)
        refresh = accepted & jnp.where(state.hessians == 0, ~(first & borrowed), slow)

        def refreshed() -> tuple[_Model, Array, Array]:
            model = _rough_model(problem, weighing, mean, unit)
            return model, *step_by(model)

        model, step, gain = when(refresh, refreshed, (model, step, gain))
        hessians, retreats = (
            state.hessians + refresh.astype(jnp.int32),
            state.retreats + (~accepted).astype(jnp.int32),
        )
        # The sums are not centred, so a mean far from zero is known only to its own rounding.
        floor = 2 * epsilon(mean) * jnp.abs(mean)
        here = here._replace(spread=model.spread)
        error = here.error(target, jnp.where(active, jnp.abs(need.toward(multiplier)) + floor, 0))
        converged = accepted & (hessians > 0) & (error <= options.tolerance) & (gain <= negligible)
        hopeless = (
            (first & ~accepted)
            | jnp.isnan(gain) & accepted
            | (hessians >= MOST_HESSIANS)
            | (retreats >= MOST_RETREATS)
        )
        hopeless |= (gain <= negligible) & (hessians > 0) & (error > state.error / 2)
        going = ~converged & ~hopeless & (state.steps + 1 < jnp.minimum(options.max_steps, MOST_STEPS))
        forward, back = (
            (here, model, step, gain, error),
            (last, state.model, state.step / 4, state.gain / 4, state.error),
        )
        best, model, step, gain, error = select(accepted, forward, back)
        return _State(
            best, model, step, gain, raw, error, converged, state.steps + 1, hessians, retreats, going
        )

    start = Iterate(options.start, zero[:1], None, zero, zero, zero)  # type: ignore[arg-type]
    raw, infinite = jnp.zeros_like(problem.measure.weights), zero[0] + jnp.inf
    state = _State(
        start, model, zero, infinite, raw, infinite, no, count, count, count, ~no & (options.max_steps > 0)
    )
    return iterate(lambda state: state.going, advance, state)


def _factor(hessian: Array, target: Target, unit: Array, active: Array) -> tuple[Array, Array]:
    """A root of the Hessian with a unit diagonal, and the scale of `λ` for it."""
    hessian = jnp.where(active[:, None] & active[None], hessian, 0) + jnp.diag(
        (jnp.sqrt(target.give) / unit) ** 2
    )
    scale = jnp.sqrt(jnp.diag(hessian))
    scale = jnp.where(scale > 0, scale, 1)
    damping = jnp.full_like(scale, _damping(scale))
    return upper_root(hessian / jnp.outer(scale, scale) + jnp.diag(damping)), scale * unit


def _damping(columns: Array) -> float:
    """What makes a Hessian that was summed in float32 safe to factor."""
    return (16 + len(columns)) * _FLOAT32_SPACING


def _rough_model(problem: Problem, weighing: Weighing, mean: Array, unit: Array) -> _Model:
    """The model only steers the steps and scales the residuals, so float32 is enough."""

    def block(values: Array, weights: Array, stiffness: Array) -> list[Array]:
        weights, stiffness = weights.astype(jnp.float32), stiffness.astype(jnp.float32)
        centred = ((values - mean[None]) * (1 / unit)[None]).astype(jnp.float32)
        root = jnp.sqrt(stiffness)
        rows = root[:, None] * centred
        if problem.generator.is_kl:
            sums = jnp.zeros(unit.shape, jnp.float32), jnp.sum(root[:, None] * jnp.abs(rows), axis=0)
        else:
            sums = matmul(root, rows), jnp.sum(weights[:, None] * jnp.abs(centred), axis=0)
        return [x.astype(unit.dtype) for x in (gram(rows), *sums)]

    second, first, spread = sum_over_blocks(block, problem.values, weighing.weights, weighing.stiffness)
    return _Model(second - jnp.outer(first, divide(first, jnp.sum(weighing.stiffness))), spread * unit)


def _secant(hessian: Array, step: Array, change: Array) -> Array:
    """The BFGS update, which makes `hessian · step = change`, unless that is far from what it predicts."""
    predicted = matmul(hessian, step)
    expected, seen = jnp.sum(step * predicted), jnp.sum(step * change)
    update = jnp.outer(change, change / seen) - jnp.outer(predicted, predicted / expected)
    return jnp.where((seen > expected / 4) & (seen < 4 * expected), hessian + update, hessian)
