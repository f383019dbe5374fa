"""`λ*` for one multiplier under KL, in as few passes over `exp` as possible.

Each pass sums enough moments to expand `ψ` about the current multiplier. The goal is solved on that
polynomial, and when its remainder is within the tolerance no further pass is needed to confirm it.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import Probe, Root, epsilon, exp, find_root, finite_or_zero, huge, record, tiny, when
from relent._columns import Vector
from relent._dual.measure import Measure
from relent._dual.options import Noise, Options
from relent._dual.problem import Answer, Outcome, Point, Problem
from relent._dual.scalar.extent import Extent
from relent._dual.scalar.halley import KLEquation, Position, Step
from relent._dual.scalar.taylor import Expansion, Groups, taylor_psi, taylor_psi_at_zero
from relent._failure import Status, is_ok, verdict
from relent._kernels import (
    FILLERS,
    Axis,
    Kind,
    Rows,
    Samples,
    batches_itself,
    exponent,
    over_rows,
    stored,
    tilted_weights,
)

# A subsample's answer is no nearer than this to that of the whole row.
_SUBSAMPLE_TOLERANCE = 1e-2


@record
class _Fit:
    """The best answer that one pass gives. The last five fields are per group.

    All that the weights need is made inside the loop. After it, XLA would fuse this arithmetic into
    the kernel that writes them, which then is not vectorized.

    Attributes:
        top: The value that the multiplier favours most.
        log_mass: `ψ(λ) − λ·top`, plus the extent's `log_base_mass`.
        scale: `exp(−log_mass)`, or `−log_mass` for log base weights, and NaN on failure.
        unit: The mean distance from the mean.
    """

    multiplier: Array
    divergence: Array
    residual: Array
    status: Array
    top: Array
    log_mass: Array
    scale: Array
    mean: Array
    unit: Array


def solve_kl(problem: Problem[Vector, object], equation: KLEquation, options: Options) -> Answer:
    """Solve a KL problem whose goal is `equation`."""
    values, measure = problem.values.array, problem.measure
    if measure.kind != "uniform":
        equation = replace(equation, level=jnp.where(measure.valid, equation.level, jnp.nan))
    search: Callable[..., tuple[Root, Extent]] = functools.partial(
        _search_rows, problem.values.axis, values.ndim > 1, measure.kind
    )
    search = batches_itself(search) if measure.name is None else search
    # Plain zeros stay out of the search's arrays, and so does the origin of rewards.
    noise = replace(options.noise, origin=0.0) if equation.one_sided else options.noise
    known = {name: x for name, x in vars(noise).items() if not isinstance(x, float)}
    start = None if options.start is None else finite_or_zero(options.start)
    root, extent = search(
        values,
        _base_arrays(measure),
        measure.shares,
        equation,
        start,
        known,
        options.tolerance,
        options.max_steps,
    )

    fit: _Fit = root.memo
    return _point(problem, fit, extent), Outcome(
        status=fit.status,
        steps=root.steps,
        residual=fit.residual,
        free=(extent.edge == 0) & ~equation.is_met_at_zero,
        edge=extent.edge,
        certificate=jnp.where(fit.status == Status.INFEASIBLE.value, extent.edge, 0),
        centre=fit.mean[..., None],
        unit=measure.average(fit.unit),
    )


def _base_arrays(measure: Measure) -> list[Array]:
    return {"uniform": [], "linear": [measure.weights], "log": [measure.log_weights]}[measure.kind]


def _point(problem: Problem[Vector, object], fit: _Fit, extent: Extent) -> Point:
    """`ξ* = exp(λR − ψ(λ))`."""
    values, measure, top = problem.values.array, problem.measure, fit.top[..., None]
    raw, log_mass = exponent(values, fit.multiplier, top), (fit.log_mass - extent.log_base_mass)[..., None]
    usable = jnp.isfinite(values) & ((extent.edge == 0) | (values == top))
    score = jnp.where(usable, raw - log_mass, -jnp.inf)
    arrays = [values, *_base_arrays(measure)]
    weights = tilted_weights(measure.kind, arrays, fit.multiplier, top, fit.scale[..., None])
    multiplier = jnp.where(extent.edge == 0, fit.multiplier, 0)
    psi, density = multiplier * top + log_mass, jnp.minimum(jnp.exp(score), huge(values))
    return Point(
        multiplier=multiplier,
        normalizer=psi,
        score=score,
        density=density,
        # In reverse mode, XLA would otherwise keep their exponentials too.
        weights=stored(weights),
        mean=measure.average(fit.mean),
        divergence=fit.divergence,
    )


def _search_rows(
    axis: Axis,
    grouped: bool,
    kind: Kind,
    values: Array,
    base: list[Array],
    shares: Array | None,
    equation: KLEquation,
    start: Array | None,
    noise: dict[str, Array],
    tolerance: Array,
    max_steps: Array,
) -> tuple[Root, Extent]:
    """Solve a batch: `(..., n)` or `(..., groups, n)` values, and `(...)` numbers."""
    options = Options(tolerance=tolerance, max_steps=max_steps, noise=Noise(**noise))
    groups = Groups(grouped, shares)

    def search(rows: Rows) -> tuple[Root, Extent]:
        whole = _Search.of(
            Samples(rows, kind, equation.one_sided, equation.doubles), groups, equation, options
        )
        multiplier, centre = whole.first_guess() if start is None else (start, whole.extent.centre)
        few = rows.stragglers(tolerance.size)
        root = whole.solve_lambda(multiplier, centre, leave=few)
        return when(jnp.any(root.going), lambda: whole.finish(root, few), root) if few else root, whole.extent

    return over_rows(search, [values, *base], axis, FILLERS[kind])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Search:
    """One search. What is known before its loop is kept here, so that no step works it out again.

    Attributes:
        widest: The largest range of a group.
        constant: Whether all values are equal in each group.
        settled: Whether the multiplier is known to be 0 or infinite.
    """

    samples: Samples
    groups: Groups
    equation: KLEquation
    options: Options
    extent: Extent
    widest: Array
    constant: Array
    settled: Array
    valid: Array

    @classmethod
    def of(cls, samples: Samples, groups: Groups, equation: KLEquation, options: Options) -> Self:
        extent = equation.extent(samples, groups, options.noise)
        low, high, constant = extent.low, extent.high, groups.all(extent.low == extent.high)
        return cls(
            samples=samples,
            groups=groups,
            equation=equation,
            options=options,
            extent=extent,
            widest=jnp.clip(groups.max(high - low), tiny(high), huge(high)),
            constant=constant,
            settled=(extent.edge != 0) | constant | equation.is_met_at_zero,
            valid=groups.all(jnp.isfinite(low) & jnp.isfinite(high) & (low <= high)) & equation.is_valid,
        )

    def first_guess(self) -> tuple[Array, Array]:
        """A multiplier and its mean: from a subsample, from the base moments, or else 0."""
        zero, tolerance = jnp.zeros_like(self.equation.level), self.options.tolerance
        some_groups = self.samples.subsample(-2) if self.groups.present else None
        if (samples := some_groups or self.samples.subsample()) is not None:
            rough = replace(self.options, tolerance=jnp.full_like(tolerance, _SUBSAMPLE_TOLERANCE))
            groups = self.groups.thinned(samples.rows.shape[-1]) if some_groups else self.groups
            sample = self.of(samples, groups, self.equation, rough)
            fit: _Fit = sample.solve_lambda(zero, sample.extent.centre).memo
            guess = jnp.where(fit.status == Status.SOLVED.value, fit.multiplier, 0)
            mean, divergence = self.extent.centre if some_groups else fit.mean, fit.divergence
        elif self.samples.rows.is_large:
            guess, mean, divergence = self._step_from_base()
        else:
            return zero, self.extent.centre
        # Near the base weights, only an expansion about them keeps a small divergence accurate.
        guess = jnp.where(jnp.isfinite(guess) & (divergence > tolerance ** (1 / 3) / 2), guess, 0)
        return guess, jnp.where(self.groups.each(guess) == 0, self.extent.centre, mean)

    def _step_from_base(self) -> tuple[Array, Array, Array]:
        """A multiplier, with its mean and divergence, from moments that need no `exp`."""
        extent, groups, zero = self.extent, self.groups, jnp.zeros_like(self.equation.level)
        scale = 1 / self.widest
        here = taylor_psi_at_zero(self.samples, extent.centre, groups.each(scale), extent.log_base_mass)
        low, high = ((x - extent.centre) * groups.each(scale) for x in (extent.low, extent.high))
        at = Position(
            multiplier=zero,
            t=zero,
            low=low,
            high=high,
            divergence=zero,
            rounding=zero,
            tolerance=self.options.tolerance,
        )
        move = self.equation.halley_step(here, here, groups, extent, at).move
        shift = groups.each(move) * here.variance
        mean = jnp.clip(extent.centre + shift / groups.each(scale), extent.low, extent.high)
        return move * scale, mean, move * groups.mean(shift) / 2

    def solve_lambda(self, start: Array, centre: Array, leave: int = 0) -> Root:
        """The search from `start`, whose mean is near `centre`, as in `find_root`. Its memo is a `_Fit`."""
        edge, lower = self.extent.edge, 0.0 if self.equation.one_sided else -jnp.inf
        start = jnp.maximum(start, 0) if self.equation.one_sided else start
        start, zero = jnp.where(self.settled, edge * huge(edge), start), jnp.zeros_like(edge)
        first = _Fit(
            multiplier=zero,
            divergence=zero,
            residual=zero,
            status=zero.astype(jnp.int32),
            top=centre,
            log_mass=centre,
            scale=centre,
            mean=centre,
            unit=centre,
        )
        max_steps = jnp.maximum(self.options.max_steps, 1)
        return find_root(self._probe, start, first, lower=lower, max_steps=max_steps, leave=leave)

    def finish(self, root: Root, few: int) -> Root:
        """`root`, once the `few` members of the batch that it left have been solved by themselves."""
        members = jnp.nonzero(root.going, size=few, fill_value=root.going.size)

        def take(x: Any) -> Any:
            return x.at[members].get(mode="clip") if isinstance(x, Array) else x

        options = replace(self.options, max_steps=self.options.max_steps - root.steps)
        samples = replace(self.samples, rows=self.samples.rows.map(take))
        own = _Search(**jax.tree.map(take, vars(self) | {"samples": samples, "options": options}))
        found = own.solve_lambda(take(root.trial), take(root.memo.mean))
        found = replace(found, steps=found.steps + take(root.steps))
        return jax.tree.map(lambda x, new: x.at[members].set(new, mode="drop"), root, found)

    def _probe(self, multiplier: Array, last: _Fit) -> Probe:
        """One pass, and the step that it calls for."""
        extent, groups, each, tolerance = self.extent, self.groups, self.groups.each, self.options.tolerance
        scale = jnp.maximum(jnp.abs(multiplier), 1 / self.widest)
        t, top = multiplier / scale, jnp.where(each(multiplier) < 0, extent.low, extent.high)
        centre = self.equation.centre(extent, each(multiplier), last.mean)
        centre = jnp.where(each(extent.edge) != 0, top, centre)
        low, high, x_top = ((x - centre) * each(scale) for x in (extent.low, extent.high, top))
        expansions = taylor_psi(self.samples, each(multiplier), top, centre, each(scale))
        here = expansions[0]
        divergence = each(t) * (here.mean - x_top) - (here.log_mass - extent.log_base_mass)
        at = Position(
            multiplier=multiplier,
            t=t,
            low=low,
            high=high,
            divergence=jnp.where((multiplier == 0) | self.constant, 0, groups.mean(divergence)),
            rounding=4 * epsilon(t) * groups.mean(1 + jnp.abs(each(t) * x_top)),
            tolerance=tolerance,
        )
        step = self.equation.halley_step(here, expansions[-1], groups, extent, at)
        fit, sound = self._fit(here, at, step, scale, centre, top)
        done = (fit.residual <= tolerance) | ~sound
        return Probe(excess=step.excess, proposal=multiplier + step.move * scale, done=done, memo=fit)

    def _fit(
        self, here: Expansion, at: Position, step: Step, scale: Array, centre: Array, top: Array
    ) -> tuple[_Fit, Array]:
        """The answer on the polynomial after `step`, and whether the input is valid as far as it shows."""
        extent, groups, each = self.extent, self.groups, self.groups.each
        move, residual = _accepted(step, at.multiplier, scale, self.settled, at.tolerance)
        there, sound = here.moved(each(at.t), each(move)), self.valid & groups.all(~jnp.isnan(here.log_mass))
        log_mass = here.log_mass + there.psi_gain - each(move) * ((top - centre) * each(scale))
        mean = jnp.clip(centre + there.mean / each(scale), extent.low, extent.high)
        unit, is_log = here.spread / each(scale), self.samples.kind == "log"
        met = (residual <= at.tolerance) & (self.settled | self._survives_rounding(at.multiplier, mean, unit))
        status = verdict(valid=sound, infeasible=extent.beyond, converged=met, boundary=extent.edge != 0)
        return _Fit(
            multiplier=at.multiplier + move * scale,
            divergence=jnp.maximum(at.divergence + groups.mean(there.divergence_gain), 0),
            residual=residual,
            status=status,
            top=top,
            log_mass=log_mass,
            scale=jnp.where(each(is_ok(status)), -log_mass if is_log else exp(-log_mass), jnp.nan),
            mean=mean,
            unit=unit,
        ), sound

    def _survives_rounding(self, multiplier: Array, mean: Array, unit: Array) -> Array | bool:
        """Whether the rounding of the user's data leaves the weights accurate."""
        if not self.options.noise.is_rounded:
            return True
        mean, unit = self.groups.mean(jnp.abs(mean)), self.groups.mean(unit)
        error = self.options.noise.weight_error(multiplier, mean, unit, not self.equation.one_sided)
        return error <= self.options.allowed_error


def _accepted(
    step: Step, multiplier: Array, scale: Array, settled: Array, tolerance: Array
) -> tuple[Array, Array]:
    """The move on the polynomial, which is 0 unless it is known to help, and the residual after it."""
    moves = ~settled & (step.error_after <= jnp.maximum(step.error, tolerance))
    # A multiplier that underflows is not the one that the polynomial was solved for.
    moves &= (multiplier + step.move * scale != multiplier) | (jnp.abs(step.move) <= tolerance)
    return jnp.where(moves, step.move, 0), jnp.where(
        settled, 0, jnp.where(moves, step.error_after, step.error)
    )
