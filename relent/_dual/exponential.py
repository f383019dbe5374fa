"""One multiplier under KL, in as few passes over `exp` as possible.

Each pass sums enough moments to expand `ψ` about the current multiplier. The goal is solved on that
polynomial, and when its remainder is within the tolerance no further pass is needed to confirm it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import Probe, epsilon, find_root, finite_or_zero, huge
from relent._dual.expansion import (
    Expansion,
    Groups,
    Step,
    after,
    divergence_growth,
    expand,
    expand_base,
    exponent,
    size_growth,
    toward_level,
    toward_target,
)
from relent._dual.frame import Frame, radius_frame, target_frame
from relent._dual.problem import Noise, Options, Outcome, Point, Problem, Radius, Size, Target, allowed_error
from relent._failure import Status, is_ok, verdict
from relent._kernels import (
    EVEN_SPLIT,
    FOLD,
    UNROLLED_ROW,
    Axis,
    Rows,
    along_row,
    batches_itself,
    on_one_device,
    tuned_for_cpu,
)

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


class _Position(NamedTuple):
    """Where an expansion was taken, with `length = λ / scale`, and what makes an error there relative."""

    centre: Array
    scale: Array
    length: Array
    divergence: Array
    size: Array


class _Kind(NamedTuple):
    """An effective size is a radius too, in the Rényi divergence `log Σ μ ξ²`."""

    axis: Axis
    groups: Groups
    by_radius: bool
    by_size: bool


def solve_exponential(problem: Problem, options: Options) -> tuple[Point, Outcome]:
    """Solve a KL problem with `(n,)` or `(groups, n)` values, for an equality, a radius or a size."""
    values, measure, goal = problem.values, problem.measure, problem.goal
    assert isinstance(goal, Radius | Size | Target)
    kind = _Kind(
        Axis(measure.name), Groups(values.ndim > 1), not isinstance(goal, Target), isinstance(goal, Size)
    )
    weighted = measure.kind != "uniform"
    filled, logs = values, []
    if weighted:
        # Removed samples take a value that is present, so that they disturb neither extremes nor sums.
        present = measure.max(jnp.where(measure.support, values, -jnp.inf))
        filled, logs = jnp.where(measure.support, values, present), [measure.log_weights]
    start = None if options.start is None else finite_or_zero(options.start)
    amount = -jnp.log(goal[0]) if kind.by_size else goal[0]
    amount = jnp.where(measure.valid, amount, jnp.nan) if weighted else amount
    limits = jnp.asarray(options.tolerance, values.dtype), jnp.asarray(options.max_steps)
    search: Callable[..., tuple[_Fit, Frame, Array]] = functools.partial(_search, kind)
    search = batches_itself(search) if measure.name is None else search
    # Fields that are plain zeros stay out of the search's arrays.
    noise = options.noise._replace(origin=0.0) if kind.by_radius else options.noise
    known = {name: x for name, x in noise._asdict().items() if not isinstance(x, float)}
    fit, frame, steps = search(filled, logs, amount, start, known, *limits)

    raw = exponent(values, fit.multiplier, fit.top[..., None])
    log_mass = (fit.log_mass - frame.log_base_mass)[..., None]
    usable = jnp.isfinite(values) & ((frame.edge == 0) | (values == fit.top[..., None]))
    score = jnp.where(usable, raw - log_mass, -jnp.inf)

    def weigh(values: Array) -> Array:
        mass = jnp.exp(exponent(values, fit.multiplier, fit.top[..., None]))
        mass = jnp.where(values == -jnp.inf, 0, mass) if kind.by_radius else mass
        return mass * fit.inverse_mass[..., None]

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
    known_noise: dict[str, Array],
    tolerance: Array,
    max_steps: Array,
) -> tuple[_Fit, Frame, Array]:
    """Solve for `(..., n)` or `(..., groups, n)` values and `(...)` numbers."""
    noise = Noise(**known_noise)
    iterate = functools.partial(_iterate, kind, noise)

    def prepare(arrays: list[Array], fold: bool) -> tuple[Rows, Frame]:
        rows = Rows(arrays, kind.axis, fold)
        return rows, radius_frame(rows, kind.groups, goal) if kind.by_radius else target_frame(
            rows, goal, noise
        )

    def whole(fold: bool) -> tuple[_Fit, Frame, Array]:
        rows, frame = prepare([values, *logs], fold)
        if start is not None:
            return iterate(rows, frame, goal, start, frame.centre, tolerance, max_steps)
        if rows.length >= SUBSAMPLE_FROM and on_one_device(values) and kind.axis.name is None:
            end = rows.length - rows.length % (STRIDE * FOLD * EVEN_SPLIT if fold else 1)
            sample = prepare([jax.lax.slice_in_dim(x, 0, end, STRIDE, axis=-1) for x in rows.arrays], fold)
            rough = jnp.full_like(tolerance, 1e-2)
            fit = iterate(*sample, goal, jnp.zeros_like(goal), sample[1].centre, rough, max_steps)[0]
            guess, centre = jnp.where(fit.status == Status.SOLVED.value, fit.multiplier, 0), fit.mean
            divergence = fit.divergence
        elif values.size >= GUESS_FROM and not logs:
            guess, centre, divergence = _guess(kind, rows, frame, goal)
        else:
            return iterate(rows, frame, goal, jnp.zeros_like(goal), frame.centre, tolerance, max_steps)
        # Near the base weights, only an expansion about them keeps a small divergence accurate.
        guess = jnp.where(jnp.isfinite(guess) & (divergence > tolerance ** (1 / 3) / 2), guess, 0)
        centre = jnp.where(kind.groups.each(guess) == 0, frame.centre, centre)
        return iterate(rows, frame, goal, guess, centre, tolerance, max_steps)

    return tuned_for_cpu(lambda: whole(kind.axis.name is None), lambda: whole(False), values)


def _step(kind: _Kind, here: Expansion, doubled: Expansion, frame: Frame, goal: Array, at: _Position) -> Step:
    low, high = ((x - at.centre) * kind.groups.each(at.scale) for x in (frame.low, frame.high))
    reach = jnp.maximum(high, -low)
    if not kind.by_radius:
        return toward_target(here, low, high, reach)
    if kind.by_size:
        value = jnp.where(at.length == 0, 0, doubled.log_mass - 2 * here.log_mass + frame.log_base_mass)
        growth = size_growth(here, doubled, at.length, value, reach)
    else:
        growth = divergence_growth(here, kind.groups, at.length, at.divergence, reach)
    return toward_level(here, kind.groups, growth, at.length, goal, frame.greedy_divergence, at.size)


def _guess(kind: _Kind, rows: Rows, frame: Frame, goal: Array) -> tuple[Array, Array, Array]:
    """A multiplier, with its mean and divergence, from the base moments, which need no `exp`."""
    scale, zero, each = 1 / frame.widest(kind.groups), jnp.zeros_like(goal), kind.groups.each
    here = expand_base(rows, frame.centre, each(scale), frame.log_base_mass, removes=kind.by_radius)
    move = _step(kind, here, here, frame, goal, _Position(frame.centre, scale, zero, zero, goal)).move
    shift = each(move) * here.variance
    centre = jnp.clip(frame.centre + shift / each(scale), frame.low, frame.high)
    return move * scale, centre, move * kind.groups.mean(shift) / 2


def _iterate(
    kind: _Kind,
    noise: Noise,
    rows: Rows,
    frame: Frame,
    goal: Array,
    start: Array,
    centre: Array,
    tolerance: Array,
    max_steps: Array,
) -> tuple[_Fit, Frame, Array]:
    groups, low, high, edge = kind.groups, frame.low, frame.high, frame.edge
    widest = frame.widest(groups)
    constant = groups.all(low == high)
    settled = (edge != 0) | constant | (goal == 0 if kind.by_radius else False)
    valid = groups.all(jnp.isfinite(low) & jnp.isfinite(high)) & (
        goal >= 0 if kind.by_radius else jnp.isfinite(goal)
    )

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
        rounding += 4 * epsilon(high) * frame.log_base_mass if kind.by_size else 0
        size = goal + jnp.where(multiplier == 0, 0, rounding / tolerance)
        doubled = expand(rows, 2 * multiplier, top, centre, scale, removes=True) if kind.by_size else here
        step = _step(kind, here, doubled, frame, goal, _Position(centre, scale, length, divergence, size))
        moves = ~settled & (step.error_after <= jnp.maximum(step.error, tolerance))
        # A multiplier that underflows is not the one that the polynomial was solved for.
        moves &= (multiplier + step.move * scale != multiplier) | (jnp.abs(step.move) <= tolerance)
        taken = jnp.where(moves, step.move, 0)
        residual = jnp.where(settled, 0, jnp.where(moves, step.error_after, step.error))
        gain, mean, log_growth, _ = after(here, groups.each(length), groups.each(taken))
        log_mass = here.log_mass + log_growth - groups.each(taken) * drop
        sound = valid & groups.all(~jnp.isnan(here.log_mass))
        mean, unit = jnp.clip(centre + mean / per_unit, low, high), here.spread / per_unit
        accurate = residual <= tolerance
        if noise.is_rounded:
            cost = noise.cost(multiplier, groups.mean(jnp.abs(mean)), groups.mean(unit), not kind.by_radius)
            accurate &= settled | (cost <= allowed_error(tolerance, cost))
        status = verdict(valid=sound, infeasible=frame.beyond, boundary=edge != 0, converged=accurate)
        fit = _Fit(
            multiplier=multiplier + taken * scale,
            divergence=jnp.maximum(divergence + groups.mean(gain), 0),
            residual=residual,
            status=status,
            top=top,
            log_mass=log_mass,
            inverse_mass=jnp.where(groups.each(is_ok(status)), jnp.exp(-log_mass), jnp.nan),
            mean=mean,
            unit=unit,
        )
        return Probe(
            excess=step.excess,
            proposal=multiplier + step.move * scale,
            done=(residual <= tolerance) | ~sound,
            memo=fit,
        )

    zero = jnp.zeros_like(edge)
    start = jnp.maximum(start, 0) if kind.by_radius else start
    start = jnp.where(settled, edge * huge(high), start)
    first = _Fit(zero, zero, zero, zero.astype(jnp.int32), *[centre] * 5)
    lower = 0.0 if kind.by_radius else -jnp.inf
    root = find_root(probe, start, first, lower=lower, max_steps=jnp.maximum(max_steps, 1))
    return root.memo, frame, root.steps
