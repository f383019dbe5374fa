"""One multiplier under KL, in as few passes over `exp` as possible.

Each pass sums enough moments to expand `ψ` about the current multiplier. The goal is solved on that
polynomial, and when its remainder is within the tolerance no further pass is needed to confirm it.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from relent._linalg import epsilon, finite_or_zero, huge, tiny
from relent._platform import (
    EVEN_SPLIT,
    FOLD,
    UNROLLED_ROW,
    along_row,
    batches_itself,
    on_one_device,
    tuned_for_cpu,
)
from relent._root import Probe, find_root
from relent.dual.expansion import (
    Expansion,
    Groups,
    Step,
    after,
    expand,
    expand_base,
    exponent,
    toward_radius,
    toward_target,
)
from relent.dual.measure import Axis
from relent.dual.moments import Rows
from relent.dual.problem import Options, Outcome, Point, Problem, Radius, Target, verdict
from relent.status import Status, is_ok

# Longer rows start from the answer on every STRIDE-th sample. A prime, to miss periods in the data.
SUBSAMPLE_FROM, STRIDE = 2**17, 31
# For fewer elements, a pass without `exp` saves less than it costs to compile.
GUESS_FROM = 2**13


class _Fit(NamedTuple):
    """The best answer that one pass gives. The last five fields are per group.

    All that the weights need is made inside the loop. After it, XLA would fuse this arithmetic into
    the kernel that writes them, which then is not vectorized.
    """

    multiplier: Array
    divergence: Array
    residual: Array
    status: Array
    top: Array
    log_mass: Array
    inverse_mass: Array
    mean: Array
    unit: Array


class _Frame(NamedTuple):
    """What is known before the search. The first five fields are per group.

    `depth` is `−log μ` of the best samples, which bounds `λ·(high − mean)`.
    """

    low: Array
    high: Array
    log_base_mass: Array
    centre: Array
    depth: Array
    greedy_divergence: Array
    edge: Array


class _Kind(NamedTuple):
    axis: Axis
    groups: Groups
    by_radius: bool


def solve_exponential(problem: Problem, options: Options) -> tuple[Point, Outcome]:
    """Solve a KL problem with `(n,)` or `(groups, n)` values, for an equality or a radius."""
    values, measure, goal = problem.values, problem.measure, problem.goal
    assert isinstance(goal, Radius | Target)
    kind = _Kind(Axis(measure.name), Groups(values.ndim > 1), isinstance(goal, Radius))
    weighted = measure.kind != "uniform"
    filled, logs = values, []
    if weighted:
        # Removed samples take a value that is present, so that they disturb neither extremes nor sums.
        present = measure.max(jnp.where(measure.support, values, -jnp.inf))
        filled, logs = jnp.where(measure.support, values, present), [measure.log_weights]
    start = None if options.start is None else finite_or_zero(options.start)
    amount = jnp.where(measure.valid, goal[0], jnp.nan) if weighted else goal[0]
    limits = jnp.asarray(options.tolerance, values.dtype), jnp.asarray(options.max_steps)
    fit, frame, steps = batches_itself(functools.partial(_search, kind))(filled, logs, amount, start, *limits)

    raw = exponent(values, fit.multiplier, fit.top[..., None])
    log_mass = (fit.log_mass - frame.log_base_mass)[..., None]
    usable = jnp.isfinite(values) & ((frame.edge == 0) | (values == fit.top[..., None]))
    score = jnp.where(usable, raw - log_mass, -jnp.inf)

    def weigh(values: Array) -> Array:
        mass = jnp.exp(exponent(values, fit.multiplier, fit.top[..., None]))
        return (jnp.where(values == -jnp.inf, 0, mass) if kind.by_radius else mass) * fit.inverse_mass[
            ..., None
        ]

    if weighted:
        weights = jnp.where(measure.support, jnp.exp((raw + measure.log_weights) - log_mass), 0)
        weights = jnp.where(is_ok(fit.status), weights, jnp.nan)
    elif values.shape[-1] <= UNROLLED_ROW:
        mass = jnp.exp(jnp.where(values == -jnp.inf, values, raw) if kind.by_radius else raw)
        weights = jnp.where(is_ok(fit.status), mass / measure.sum(mass), jnp.nan)
    else:
        weights = along_row(weigh, values)
    multiplier = jnp.where(frame.edge == 0, fit.multiplier, 0)
    normalizer = multiplier * fit.top[..., None] + log_mass
    density = jnp.minimum(jnp.exp(score), huge(values))
    point = Point(multiplier, normalizer, score, density, weights, jnp.mean(fit.mean), fit.divergence)
    free = (frame.edge == 0) & (amount > 0 if kind.by_radius else True)
    certificate = jnp.where(fit.status == Status.INFEASIBLE.value, frame.edge, 0)
    centre, unit = fit.mean[..., None], jnp.mean(fit.unit)
    return point, Outcome(fit.status, steps, fit.residual, free, frame.edge, certificate, centre, unit)


def _search(
    kind: _Kind,
    values: Array,
    logs: list[Array],
    goal: Array,
    start: Array | None,
    tolerance: Array,
    max_steps: Array,
) -> tuple[_Fit, _Frame, Array]:
    """Solve for `(..., n)` or `(..., groups, n)` values and `(...)` numbers."""

    def prepare(arrays: list[Array], fold: bool) -> tuple[Rows, _Frame]:
        rows = Rows(arrays, kind.axis, fold)
        return rows, _radius_frame(rows, kind.groups, goal) if kind.by_radius else _target_frame(rows, goal)

    def whole(fold: bool) -> tuple[_Fit, _Frame, Array]:
        rows, frame = prepare([values, *logs], fold)
        if start is not None:
            return _iterate(kind, rows, frame, goal, start, frame.centre, tolerance, max_steps)
        if rows.length >= SUBSAMPLE_FROM and on_one_device(values) and kind.axis.name is None:
            end = rows.length - rows.length % (STRIDE * FOLD * EVEN_SPLIT)
            sample = prepare([jax.lax.slice_in_dim(x, 0, end, STRIDE, axis=-1) for x in rows.arrays], fold)
            rough = jnp.full_like(tolerance, 1e-2)
            fit = _iterate(kind, *sample, goal, jnp.zeros_like(goal), sample[1].centre, rough, max_steps)[0]
            guess, centre = jnp.where(fit.status == Status.SOLVED.value, fit.multiplier, 0), fit.mean
            divergence = fit.divergence
        elif values.size >= GUESS_FROM and not logs:
            guess, centre, divergence = _guess(kind, rows, frame, goal)
        else:
            return _iterate(kind, rows, frame, goal, jnp.zeros_like(goal), frame.centre, tolerance, max_steps)
        # Near the base weights, only an expansion about them keeps a small divergence accurate.
        guess = jnp.where(jnp.isfinite(guess) & (divergence > tolerance ** (1 / 3) / 2), guess, 0)
        centre = jnp.where(kind.groups.each(guess) == 0, frame.centre, centre)
        return _iterate(kind, rows, frame, goal, guess, centre, tolerance, max_steps)

    return tuned_for_cpu(lambda: whole(True), lambda: whole(False), values)


def _target_frame(rows: Rows, target: Array) -> _Frame:
    high, low = rows.max(lambda values, *_: values), rows.min(lambda values, *_: values)
    count = rows.length * (1 if rows.axis.name is None else jax.lax.axis_size(rows.axis.name))
    log_count = jnp.full_like(high, 0 if len(rows.arrays) > 1 else math.log(count))
    # A constant column meets a target that differs from it only by rounding.
    met = (low == high) & (jnp.abs(target - high) <= 4 * epsilon(high) * jnp.abs(high))
    edge = jnp.where(met, 0, (target >= high).astype(high.dtype) - (target <= low).astype(high.dtype))
    return _Frame(low, high, log_count, jnp.clip(target, low, high), *[jnp.zeros_like(high)] * 2, edge)


def _radius_frame(rows: Rows, groups: Groups, radius: Array) -> _Frame:
    high = rows.max(lambda values, *_: values)
    low = rows.min(lambda values, *_: jnp.where(values == -jnp.inf, jnp.inf, values))
    span = jnp.clip(high - low, tiny(high), huge(high))
    weighted = len(rows.arrays) > 1
    shift = jnp.zeros_like(high)
    if weighted:
        shift = rows.max(lambda values, logs, high: jnp.where(values == high, logs, -jnp.inf), high)

    def terms(values: Array, *rest: Array) -> list[Array]:
        *logs, high, scale, shift = rest
        mass = jnp.exp(logs[0]) if weighted else (values != -jnp.inf).astype(values.dtype)
        best = jnp.where(values == high, jnp.exp(logs[0] - shift) if weighted else mass, 0)
        return [mass, best, jnp.where(mass > 0, mass * ((values - high) * scale), 0)]

    mass, best, gap = rows.sums(terms, high, 1 / span, shift)
    log_mass = jnp.log(mass)
    depth = jnp.where(low == high, 0, jnp.log(mass / best) - shift)
    limit = groups.mean(depth)
    edge = (radius > 0) & (radius >= limit * (1 - 4 * epsilon(high)))
    return _Frame(low, high, log_mass, high + gap / mass * span, depth, limit, edge.astype(high.dtype))


def _step(
    kind: _Kind, here: Expansion, frame: _Frame, goal: Array, place: tuple[Array, ...], size: Array
) -> Step:
    """The step from `place = (centre, scale, length, divergence)`."""
    centre, scale, length, divergence = place
    low, high = ((x - centre) * kind.groups.each(scale) for x in (frame.low, frame.high))
    reach = jnp.maximum(high, -low)
    if kind.by_radius:
        return toward_radius(
            here, kind.groups, length, divergence - goal, frame.greedy_divergence - goal, reach, size
        )
    return toward_target(here, low, high, reach)


def _widest(groups: Groups, frame: _Frame) -> Array:
    return jnp.clip(groups.max(frame.high - frame.low), tiny(frame.high), huge(frame.high))


def _guess(kind: _Kind, rows: Rows, frame: _Frame, goal: Array) -> tuple[Array, Array, Array]:
    """A multiplier, with its mean and divergence, from the base moments, which need no `exp`."""
    scale, zero, each = 1 / _widest(kind.groups, frame), jnp.zeros_like(goal), kind.groups.each
    here = expand_base(rows, frame.centre, each(scale), frame.log_base_mass, removes=kind.by_radius)
    move = _step(kind, here, frame, goal, (frame.centre, scale, zero, zero), goal).move
    shift = each(move) * here.variance
    centre = jnp.clip(frame.centre + shift / each(scale), frame.low, frame.high)
    return move * scale, centre, move * kind.groups.mean(shift) / 2


def _iterate(
    kind: _Kind,
    rows: Rows,
    frame: _Frame,
    goal: Array,
    start: Array,
    centre: Array,
    tolerance: Array,
    max_steps: Array,
) -> tuple[_Fit, _Frame, Array]:
    groups, low, high, edge = kind.groups, frame.low, frame.high, frame.edge
    widest = _widest(groups, frame)
    constant = groups.all(low == high)
    settled = (edge != 0) | constant | (goal == 0 if kind.by_radius else False)
    valid = groups.all(jnp.isfinite(low) & jnp.isfinite(high)) & (
        goal >= 0 if kind.by_radius else jnp.isfinite(goal)
    )
    infeasible = False if kind.by_radius else (edge != 0) & ((goal < low) | (goal > high))

    def probe(multiplier: Array, last: _Fit) -> Probe:
        scale = jnp.maximum(jnp.abs(multiplier), 1 / widest)
        length, per_unit = multiplier / scale, groups.each(scale)
        top = jnp.where(groups.each(multiplier) < 0, low, high)
        # Even a fixed centre is tied to the loop: XLA would store `values − centre` ahead of it.
        centre = jnp.where(groups.each(jnp.isnan(multiplier)) | kind.by_radius, last.mean, frame.centre)
        if kind.by_radius:
            centre = jnp.fmax(centre, high - frame.depth / groups.each(multiplier))
        centre = jnp.where(groups.each(edge) != 0, top, centre)
        here = expand(rows, groups.each(multiplier), top, centre, per_unit, removes=kind.by_radius)
        drop = (top - centre) * per_unit
        divergence = groups.each(length) * (here.powers[0] - drop) - (here.log_mass - frame.log_base_mass)
        divergence = jnp.where((multiplier == 0) | constant, 0, groups.mean(divergence))
        rounding = 4 * epsilon(high) * groups.mean(1 + jnp.abs(groups.each(length) * drop))
        size = goal + jnp.where(multiplier == 0, 0, rounding / tolerance)
        step = _step(kind, here, frame, goal, (centre, scale, length, divergence), size)
        moves = ~settled & (step.error_after <= jnp.maximum(step.error, tolerance))
        taken = jnp.where(moves, step.move, 0)
        residual = jnp.where(settled, 0, jnp.where(moves, step.error_after, step.error))
        gain, mean, log_growth, _ = after(here, groups.each(length), groups.each(taken))
        log_mass = here.log_mass + log_growth - groups.each(taken) * drop
        sound = valid & groups.all(~jnp.isnan(here.log_mass))
        status = verdict(sound, infeasible, edge != 0, residual <= tolerance)
        fit = _Fit(
            multiplier=multiplier + taken * scale,
            divergence=jnp.maximum(divergence + groups.mean(gain), 0),
            residual=residual,
            status=status,
            top=top,
            log_mass=log_mass,
            inverse_mass=jnp.where(groups.each(is_ok(status)), jnp.exp(-log_mass), jnp.nan),
            mean=jnp.clip(centre + mean / per_unit, low, high),
            unit=here.spread / per_unit,
        )
        return Probe(step.excess, multiplier + step.move * scale, (residual <= tolerance) | ~sound, fit)

    zero = jnp.zeros_like(edge)
    start = jnp.maximum(start, 0) if kind.by_radius else start
    start = jnp.where(settled, edge * huge(high), start)
    first = _Fit(zero, zero, zero, zero.astype(jnp.int32), *[centre] * 5)
    lower = 0.0 if kind.by_radius else -jnp.inf
    root = find_root(probe, start, first, lower=lower, max_steps=jnp.maximum(max_steps, 1))
    return root.memo, frame, root.steps
