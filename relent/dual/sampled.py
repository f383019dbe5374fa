"""A fast first attempt for many samples: start on a subsample, then reuse one cheap Hessian."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from relent._linalg import divide, epsilon, gram, matmul
from relent._loops import iterate, when
from relent._platform import on_one_device, sum_over_blocks
from relent._pytree import select
from relent.dual.hessian import upper_root
from relent.dual.iterate import Iterate, Result, reweigh
from relent.dual.model import model_step
from relent.dual.newton import newton
from relent.dual.problem import Options, Problem, Target

# The subsample has this many rows per column, and is at most this fraction of the data.
ROWS_PER_COLUMN, LEAST_ROWS, LEAST_STRIDE = 40, 4096, 7
MOST_HESSIANS = 4


class _State(NamedTuple):
    result: Result
    hessian: Array
    unit: Array
    gain: Array
    refresh: Array
    hessians: Array
    going: Array


def stride_for(problem: Problem) -> int:
    """The subsample's stride, or 0 if the attempt does not suit the problem."""
    rows, columns = problem.values.shape
    stride = rows // max(ROWS_PER_COLUMN * columns, LEAST_ROWS)
    per_sample_limits = any(jnp.ndim(leaf) for leaf in jax.tree.leaves(problem.generator))
    plain = problem.normalized and problem.offset is None and not per_sample_limits
    local = on_one_device(problem.values) and problem.measure.name is None
    while stride > 1 and any(stride % factor == 0 for factor in (2, 3, 5)):
        stride -= 1
    return stride if plain and local and stride >= LEAST_STRIDE else 0


def attempt(problem: Problem, options: Options, stride: int) -> Result:
    """Quasi-Newton steps with exact gradients, two passes over the values each.

    It gives up, keeping its best iterate, as soon as steps stop shrinking. It cannot converge on
    values that are not finite, so they need no check of their own.
    """
    values, measure, target = problem.values, problem.measure, problem.goal
    assert isinstance(target, Target)
    start = _subsample_start(problem, stride) if options.start is None else options.start
    start = jnp.where(jnp.isfinite(start) & jnp.isfinite(target.binding(start)), start, 0)
    active, zero = jnp.ones_like(start, dtype=bool), jnp.zeros_like(start)

    def moved(multiplier: Array, normalizer: Array, raw: Array, spread: Array) -> Iterate:
        weighing = reweigh(problem, raw)
        mean = measure.weigh(weighing.weights, values)
        return Iterate(multiplier, normalizer + weighing.shift, weighing, mean, zero, spread)

    def advance(state: _State) -> _State:
        here = state.result.iterate
        fresh = (state.hessian, here.spread)
        hessian, spread = when(state.refresh, lambda: _rough_hessian(problem, here, state.unit), fresh)
        need = here.need(target, active)
        give = (jnp.sqrt(target.give) / state.unit) ** 2
        scale = jnp.sqrt(jnp.diag(hessian) + give)
        scale = jnp.where(scale > 0, scale, 1)
        damping = 4 * len(scale) * float(jnp.finfo(jnp.float32).eps)
        root = upper_root((hessian + jnp.diag(give)) / jnp.outer(scale, scale) + jnp.diag(zero + damping))
        step = model_step(root, scale * state.unit, here.multiplier, need, jnp.array(False))
        gain = need.gain(here.multiplier, step)
        shift = jnp.sum(step * here.mean)
        raw = here.weighing.score + (matmul(values, step) - shift)
        there = moved(here.multiplier + step, here.normalizer + shift, raw, spread)

        miss = there.need(target, active).toward(there.multiplier)
        # The sums are not centred, so a mean far from zero is known only to its own rounding.
        error = there.error(target, jnp.abs(miss) + 2 * epsilon(miss) * jnp.abs(there.mean))
        change = (there.mean - here.mean) / state.unit
        left = there.need(target, active).gain(there.multiplier, step)
        better = (jnp.abs(left) < 0.8 * gain) | (error <= options.tolerance)
        better &= there.weighing.converged & jnp.isfinite(error)
        converged = better & (error <= options.tolerance) & (gain <= 10 * options.tolerance)
        steps, hessians = state.result.steps + 1, state.hessians + state.refresh.astype(jnp.int32)
        refresh = ~state.refresh & (gain > state.gain / 50) | ~better
        going = ~converged & (better | ~state.refresh) & (steps < options.max_steps)
        going &= ~refresh | (hessians < MOST_HESSIANS)
        result = Result(select(better, there, here), error, converged, zero, steps)
        return _State(
            result, _secant(hessian, step * state.unit, change), state.unit, gain, refresh, hessians, going
        )

    first = moved(start, zero[:1], matmul(values, start) - problem.generator.origin, zero)
    unit = jnp.max(jnp.abs(values[::stride] - first.mean[None]), axis=0)
    infinite, count = jnp.full_like(zero[0], jnp.inf), jnp.int32(0)
    result = Result(first, infinite, jnp.array(False), zero, count)
    going = jnp.all(jnp.isfinite(first.mean)) & (options.max_steps > 0)
    state = _State(
        result, jnp.diag(zero), jnp.where(unit > 0, unit, 1), infinite, jnp.array(True), count, going
    )
    return iterate(lambda state: state.going, advance, state).result


def _subsample_start(problem: Problem, stride: int) -> Array:
    measure, values = problem.measure, problem.values[::stride]
    mass = jnp.sum(measure.weights[::stride])
    weights, logs = measure.weights[::stride] / mass, measure.log_weights[::stride] - jnp.log(mass)
    measure = dataclasses.replace(measure, weights=weights, log_weights=logs)
    sample = dataclasses.replace(problem, values=values, measure=measure)
    varies = jnp.min(values, axis=0) < jnp.max(values, axis=0)
    result = newton(sample, Options(3e-3, 12), varies, jnp.array(True), proves=False)
    return jnp.where(result.converged, result.iterate.multiplier, 0)


def _rough_hessian(problem: Problem, here: Iterate, unit: Array) -> tuple[Array, Array]:
    """The Hessian in `λ·unit`, and the spreads. They only steer and scale, so float32 is enough."""

    def block(values: Array, weights: Array, root: Array) -> tuple[Array, Array, Array]:
        centred = ((values - here.mean[None]) * (1 / unit)[None]).astype(jnp.float32)
        weights, root = weights.astype(jnp.float32), root.astype(jnp.float32)
        rows = root[:, None] * centred
        if problem.generator.is_kl:
            sums = jnp.zeros_like(centred[0], shape=unit.shape), matmul(root, jnp.abs(rows))
        else:
            sums = matmul(root, rows), matmul(weights, jnp.abs(centred))
        return tuple(x.astype(unit.dtype) for x in (gram(rows), *sums))  # type: ignore[return-value]

    weighing = here.weighing
    second, first, spread = sum_over_blocks(
        block, problem.values, weighing.weights, jnp.sqrt(weighing.stiffness)
    )
    return second - jnp.outer(first, divide(first, jnp.sum(weighing.stiffness))), spread * unit


def _secant(hessian: Array, step: Array, change: Array) -> Array:
    """The BFGS update, which makes `hessian · step = change`, unless that is far from what it predicts."""
    predicted = matmul(hessian, step)
    expected, seen = jnp.sum(step * predicted), jnp.sum(step * change)
    update = jnp.outer(change, change / seen) - jnp.outer(predicted, predicted / expected)
    return jnp.where((seen > expected / 4) & (seen < 4 * expected), hessian + update, hessian)
