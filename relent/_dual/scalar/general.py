"""`λ*` for one multiplier under any divergence: a search for `λ`, with one for `ν` inside it."""

import dataclasses
from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from relent._base import Probe, epsilon, find_root, huge, iterate, record, select, tiny
from relent._columns import Vector
from relent._divergences import Divergence
from relent._dual.goal import Goal
from relent._dual.greedy import greedy
from relent._dual.measure import Measure
from relent._dual.normalizer import Nu
from relent._dual.options import Options
from relent._dual.primal import Primal, hessian_share, kink_error, move_linearly, point_of
from relent._dual.problem import Answer, Outcome, Problem
from relent._dual.scalar.ray import DualPoint, Ends, Equation, Evaluation, Ray
from relent._failure import verdict

# A centre this many times `1/λ` from the reference would cancel in the variance.
_FARTHEST_CENTRE = 16
_MOST_POLISHING_STEPS = 3


@record
class RaySolution:
    """Where a search along a ray ended. Unless `ends` says otherwise, the answer is `primal`."""

    at: DualPoint
    primal: Primal
    residual: Array
    error: Array | float
    ends: Ends
    steps: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Endpoints:
    """A ray with its two ends: `origin` and `base` at `λ = 0`, and the `greedy` weights at infinity."""

    ray: Ray
    origin: DualPoint
    base: Primal
    greedy: Primal


def solve_general(problem: Problem[Vector, Equation], options: Options) -> Answer:
    """Solve a problem whose goal is an `Equation`."""
    if problem.goal.is_limit:
        problem = replace(problem, measure=replace(problem.measure, fuses=True))
    goal, valid = problem.goal, problem.is_valid & problem.goal.is_valid
    path = endpoints(problem, lambda weights, values: goal.sign(problem.measure, weights, values))
    if goal.is_limit:
        no, zero = jnp.array(False), path.origin.multiplier
        ends = Ends(at_base=no, at_limit=~no, infeasible=no)
        found = RaySolution(
            at=path.origin, primal=path.greedy, residual=zero, error=0.0, ends=ends, steps=jnp.int32(0)
        )
        return answer_on_ray(problem, path, found, options, None)
    start = None if options.start is None else path.ray.sign * options.start
    found = _solve_lambda(goal, path, replace(options, start=start), valid)
    return answer_on_ray(problem, path, found, options, goal.wanted_mean)


def endpoints(problem: Problem[Vector, object], sign_of: Callable[[Array, Array], Array]) -> Endpoints:
    """The ray in the direction `sign_of(weights at λ = 0, values)`."""
    measure, generator, values = problem.measure, problem.generator, problem.values.finite().array
    base = _nearest_to_base(generator, measure, jnp.ones_like(values))
    sign = sign_of(base.weights, values)
    limit, threshold = greedy(generator, measure, sign * values)
    span = jnp.max(measure.max(jnp.where(measure.support, jnp.abs(sign * values - threshold), 0)))
    ray = Ray(
        measure=measure,
        generator=generator,
        values=sign * values,
        sign=sign,
        span=jnp.clip(span, tiny(span), huge(span)),
    )
    zero = jnp.zeros_like(threshold)
    origin = DualPoint(
        multiplier=jnp.zeros_like(span),
        reference=threshold,
        nu=Nu(reference=zero, score=zero - generator.origin, move=zero),
    )
    return Endpoints(ray=ray, origin=origin, base=base, greedy=limit)


def _nearest_to_base(generator: Divergence, measure: Measure, ones: Array) -> Primal:
    """The weights at `λ = 0`: the base weights, unless some sample's limits exclude them."""
    if generator.is_per_sample:
        return greedy(generator, measure, ones)[0]
    h, shift = measure.weights * generator.density_slope(ones), jnp.zeros_like(measure.sum(ones))
    return Primal(
        score=ones * -generator.origin,
        density=ones,
        weights=measure.weights,
        hessian_weights=h,
        shift=shift + generator.origin,
        converged=jnp.array(True),
    )


def answer_on_ray(
    problem: Problem[Vector, Goal],
    path: Endpoints,
    found: RaySolution,
    options: Options,
    wanted_mean: Array | None,
) -> Answer:
    """The answer at `found` or at an end of the ray, with its status."""
    ray = path.ray
    ends = found.ends
    at = found.at
    measure = problem.measure
    values = problem.values.finite().array
    inside, anchor = ~ends.at_base & ~ends.at_limit, 0.0 if wanted_mean is None else wanted_mean
    length, residual = jnp.where(inside, at.multiplier, 0), jnp.where(inside, found.residual, 0)
    primal = select(ends.at_base, path.base, select(ends.at_limit, path.greedy, found.primal))
    mean = anchor + measure.total(primal.weights * (values - anchor))
    centre = ray.sign * (
        at.reference + measure.sum(hessian_share(measure, primal) * (ray.values - at.reference))
    )
    unit = measure.total(primal.weights * jnp.abs(values - centre))

    blur = epsilon(unit) * (jnp.abs(ray.raw_scores(at)) + jnp.abs(at.nu.score))
    error = options.noise.weight_error(length, mean, unit, wanted_mean is not None)
    error += found.error + kink_error(ray.generator, measure, primal, blur, ray.values)
    converged = (residual <= options.tolerance) & (~inside | (error <= options.allowed_error))
    valid = problem.is_valid & problem.goal.is_valid
    status = verdict(valid=valid, infeasible=ends.infeasible, converged=converged, boundary=ends.at_limit)
    point = point_of(
        problem,
        primal,
        usable=problem.finite_rows,
        multiplier=ray.sign * length,
        normalizer=primal.shift + length * at.reference - ray.generator.origin,
        mean=mean,
        status=status,
    )
    free, edge = inside | (ends.at_base & problem.goal.is_two_sided), jnp.where(ends.at_limit, ray.sign, 0)
    certificate = jnp.where(ends.infeasible & ends.at_limit, ray.sign, 0)
    return point, Outcome(
        status=status,
        steps=found.steps,
        residual=residual,
        free=free,
        edge=edge,
        certificate=certificate,
        centre=centre,
        unit=unit,
    )


@record
class _Memo:
    """The last point with its centre, and the `best` one: the last that met the goal or fell short of it."""

    last: DualPoint
    centre: Array
    best: tuple[DualPoint, Evaluation]


def _solve_lambda(goal: Equation, path: Endpoints, options: Options, valid: Array) -> RaySolution:
    ray, origin, resolution = path.ray, path.origin, 4 * epsilon(path.ray.span)
    near = ray.measure.sum(ray.measure.weights * (ray.values - origin.reference))
    first, last = (ray.goal_residual(goal, origin, primal, near) for primal in (path.base, path.greedy))
    ends = goal.ends(ray, first, last, path.greedy, options)

    def probe(multiplier: Array, memo: _Memo) -> Probe:
        shift = memo.last.nu.shift + (multiplier - memo.last.multiplier) * memo.centre
        at = ray.with_unit_mass(replace(memo.last, multiplier=multiplier, nu=Nu.of(shift)))
        near = memo.centre + (memo.last.reference - at.reference)
        near = jnp.where(jnp.abs(multiplier * near) < _FARTHEST_CENTRE, near, 0)
        here = ray.goal_residual(goal, at, ray.primal(at), near)
        move, scaled = _wanted_rise(here.excess, last.excess) / here.slope, multiplier * here.unit
        proposal = goal.advance(scaled, move)
        proposal = jnp.where(here.excess > 0, jnp.minimum(proposal, scaled * (1 - resolution / 2)), proposal)
        met = here.meets(options)
        done = met | ((here.excess < 0) & (move >= 0) & (move <= resolution * scaled))
        # Just short of a kink, the sample that is about to lose its weight can still make up the rest.
        best = select(met | (here.excess < 0), (at, here), memo.best)
        return Probe(
            excess=here.excess,
            proposal=proposal / here.unit,
            done=done,
            memo=_Memo(last=at, centre=here.centre, best=best),
        )

    guess = goal.first_guess(ray, first, _wanted_rise(first.excess, last.excess)) / ray.span
    guess = jnp.where((guess > 0) & (guess < jnp.inf), guess, 1 / ray.span)
    if options.start is not None:
        guess = jnp.where((options.start > 0) & (options.start < jnp.inf), options.start, guess)
    memo = _Memo(last=origin, centre=first.centre, best=(origin, first))
    wanted = valid & ~ends.at_base & ~ends.at_limit
    root = find_root(probe, guess, memo, lower=0.0, max_steps=options.max_steps, wanted=wanted)

    at, here = root.memo.best
    primal, residual, error = goal.finish(ray, at, *_polish(goal, ray, at, here, wanted, options), options)
    return RaySolution(at=at, primal=primal, residual=residual, error=error, ends=ends, steps=root.steps)


def _wanted_rise(excess: Array, at_limit: Array) -> Array:
    """What Newton's method should aim for, if the distance left to the limit decays exponentially."""
    left = at_limit - excess
    return jnp.where(jnp.isfinite(at_limit) & (left > 0), left * jnp.log1p(-excess / at_limit), -excess)


def _polish(
    goal: Equation, ray: Ray, at: DualPoint, here: Evaluation, wanted: Array, options: Options
) -> tuple[Primal, Evaluation]:
    """The weights and their residual, after any steps that are too small for `λ` itself to take.

    A density near zero can need them, where the divergence lets weights vanish.
    """
    near = ray.primal(at)

    def moved(density: Array, move: Array) -> Primal:
        return move_linearly(ray.generator, ray.measure, replace(near, density=density), move)

    def needed(state: tuple[Array, Evaluation, Array]) -> Array:
        _, here, count = state
        small = jnp.abs(here.excess / here.slope) <= options.tolerance * at.multiplier * here.unit
        return wanted & ~here.meets(options) & small & (count < _MOST_POLISHING_STEPS)

    def step(state: tuple[Array, Evaluation, Array]) -> tuple[Array, Evaluation, Array]:
        density, here, count = state
        x = (ray.values - at.reference - here.centre) / here.unit
        primal = moved(density, jnp.where(ray.generator.is_free(density), -here.excess / here.slope * x, 0))
        return primal.density, ray.goal_residual(goal, at, primal, here.centre), count + 1

    density, here, _ = iterate(needed, step, (near.density, here, jnp.int32(0)))
    return moved(density, jnp.zeros_like(at.multiplier)), here
