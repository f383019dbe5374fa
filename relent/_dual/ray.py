"""One multiplier, any divergence but KL: a search for a mean, a divergence or an effective size."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from relent._base import Probe, epsilon, find_root, finite_or_zero, huge, iterate, select, tiny, when
from relent._dual.greedy import greedy
from relent._dual.problem import (
    Goal,
    Options,
    Outcome,
    Point,
    Problem,
    Radius,
    Size,
    Target,
    Tilt,
    allowed_error,
)
from relent._dual.reading import Place, Ray, Reading
from relent._dual.weighing import Level, Weighing, has_pole, has_unit_mass, nudge, point_of, stiff_mean
from relent._failure import verdict


class _Found(NamedTuple):
    place: Place
    weighing: Weighing
    residual: Array
    error: Array | float
    at_base: Array
    at_limit: Array
    infeasible: Array
    steps: Array


def solve_ray(problem: Problem, options: Options) -> tuple[Point, Outcome]:
    """Solve a problem with `(n,)` or `(groups, n)` values and any goal but a range."""
    measure, generator, goal = problem.measure, problem.generator, problem.goal
    values, valid = finite_or_zero(problem.values), problem.is_valid & _is_valid(goal)
    base = _nearest_to_base(problem)
    sign, anchor = _direction(problem, base.weights, values), goal.lower if isinstance(goal, Target) else 0.0
    limit, threshold = greedy(generator, measure, sign * values)
    span = jnp.max(measure.max(jnp.where(measure.support, jnp.abs(sign * values - threshold), 0)))
    ray = Ray(problem, sign * values, sign, jnp.clip(span, tiny(span), huge(span)))
    zero = jnp.zeros_like(threshold)
    origin = Place(jnp.zeros_like(span), threshold, Level(zero, zero - generator.origin, zero))

    if isinstance(goal, Tilt):
        length, no = jnp.abs(goal.multiplier), jnp.array(False)
        place = ray.settle(origin._replace(length=finite_or_zero(length)))
        weighing = ray.weighing(place)
        residual = jnp.where(has_unit_mass(measure.sum(weighing.weights)), 0, jnp.full_like(length, jnp.inf))
        found = _Found(place, weighing, residual, 0.0, length == 0, length == jnp.inf, no, jnp.int32(0))
    else:
        start = None if options.start is None else sign * options.start
        found = _search(ray, origin, base, limit, options._replace(start=start), valid)

    inside, reference = ~found.at_base & ~found.at_limit, found.place.reference
    length, residual = jnp.where(inside, found.place.length, 0), jnp.where(inside, found.residual, 0)
    weighing = select(found.at_base, base, select(found.at_limit, limit, found.weighing))
    duals = sign * length, weighing.shift + length * reference - generator.origin
    mean = anchor + measure.total(weighing.weights * (values - anchor))
    centre = sign * (reference + stiff_mean(measure, weighing, ray.values - reference))
    unit = measure.total(weighing.weights * jnp.abs(values - centre))
    cost = options.noise.cost(length, mean, unit, isinstance(goal, Target))
    cost += found.error + ray.kink_error(found.place, weighing)
    accurate = (residual <= options.tolerance) & (~inside | (cost <= allowed_error(options.tolerance, cost)))
    status = verdict(valid=valid, infeasible=found.infeasible, boundary=found.at_limit, converged=accurate)
    free = inside | (found.at_base & isinstance(goal, Target | Tilt))
    edge, certificate = (
        jnp.where(found.at_limit, sign, 0),
        jnp.where(found.infeasible & found.at_limit, sign, 0),
    )
    point = point_of(problem, weighing, problem.finite_rows, duals, mean, status)
    return point, Outcome(status, found.steps, residual, free, edge, certificate, centre, unit)


def _nearest_to_base(problem: Problem) -> Weighing:
    """The weights at `λ = 0`: the base weights, unless some sample's limits exclude them."""
    measure, generator, ones = problem.measure, problem.generator, jnp.ones_like(problem.values)
    if generator.is_per_sample:
        return greedy(generator, measure, ones)[0]
    stiffness, shift = measure.weights * generator.curvature(ones), jnp.zeros_like(measure.sum(ones))
    return Weighing(
        ones * -generator.origin, ones, measure.weights, stiffness, shift + generator.origin, jnp.array(True)
    )


def _search(
    ray: Ray, origin: Place, base: Weighing, limit: Weighing, options: Options, valid: Array
) -> _Found:
    measure, generator, goal = ray.problem.measure, ray.problem.generator, ray.problem.goal
    zero, resolution, constant = jnp.zeros_like(ray.span), 4 * epsilon(ray.span), ray.span <= tiny(ray.span)
    near = measure.sum(measure.weights * (ray.values - origin.reference))
    first, last = ray.read(origin, base, near), ray.read(origin, limit, near)
    if isinstance(goal, Target):
        past = options.noise.past(goal.lower, jnp.where(constant, 0, last.excess - first.excess))
        at_base = first.excess >= -jnp.where(constant, past, 0)
        slack = resolution * (last.scale + jnp.abs(goal.lower)) if generator.is_bounded else 0
        slack = jnp.minimum(slack, options.tolerance * last.scale)
        at_limit = ~at_base & (last.excess <= slack)
        loses_weight = generator.forbids_zero(zero) & measure.any(measure.support & (limit.density == 0))
        infeasible = at_limit & ((last.excess < -jnp.maximum(slack, past)) | loses_weight)
    else:
        at_base, infeasible = goal[0] == (0 if isinstance(goal, Radius) else 1), jnp.array(False)
        if generator.is_per_sample:
            at_base |= first.excess >= 0
            infeasible = first.excess > options.tolerance * (first.scale + options.tolerance)
        unlimited = goal[0] == (jnp.inf if isinstance(goal, Radius) else 0)
        at_limit = ~at_base & (constant | unlimited | (last.excess <= resolution * last.scale))

    def probe(length: Array, memo: tuple[Place, Array, tuple[Place, Reading]]) -> Probe:
        before, centre, answer = memo
        place = ray.settle(
            before.moved(length, before.reference, before.shift + (length - before.length) * centre)
        )
        # A centre that lies far out after a long step would cancel in the variance.
        near = centre + (before.reference - place.reference)
        here = ray.read(place, ray.weighing(place), jnp.where(jnp.abs(length * near) < 16, near, 0))
        move, scaled = _approach(here.excess, last.excess) / here.slope, length * here.unit
        # A divergence grows like λ² at first, so its steps are taken in λ².
        proposal = (
            scaled + move if isinstance(goal, Target) else jnp.sqrt(scaled) * jnp.sqrt(scaled + 2 * move)
        )
        proposal = jnp.where(here.excess > 0, jnp.minimum(proposal, scaled * (1 - resolution / 2)), proposal)
        met = here.meets(options.tolerance)
        done = met | ((here.excess < 0) & (move >= 0) & (move <= resolution * scaled))
        # Just short of a kink, the sample that is about to lose its weight can still make up the rest.
        answer = select(met | (here.excess < 0), (place, here), answer)
        return Probe(
            excess=here.excess, proposal=proposal / here.unit, done=done, memo=(place, here.centre, answer)
        )

    guess = _first_guess(ray, first, _approach(first.excess, last.excess)) / ray.span
    guess = jnp.where((guess > 0) & (guess < jnp.inf), guess, 1 / ray.span)
    if options.start is not None:
        guess = jnp.where((options.start > 0) & (options.start < jnp.inf), options.start, guess)
    memo, wanted = (origin, first.centre, (origin, first)), valid & ~at_base & ~at_limit
    root = find_root(probe, guess, memo, lower=0.0, max_steps=options.max_steps, wanted=wanted)

    place, here = root.memo[2]
    weighing, here = _polish(ray, place, here, wanted, options)
    if isinstance(goal, Size):
        stuck = has_pole(generator, measure) & ~here.meets(options.tolerance)
        weighing, here = when(stuck, lambda: _adjust_best(ray, place, options), (weighing, here))
    residual = here.residual
    if isinstance(goal, Target):
        # Weights that fall off like a power still move the mean where they underflow.
        lost = has_pole(generator, measure) & (place.length * ray.span > huge(zero) * epsilon(zero))
        residual = jnp.where(lost, jnp.inf, residual)
    return _Found(place, weighing, residual, here.error, at_base, at_limit, infeasible, root.steps)


def _polish(
    ray: Ray, place: Place, here: Reading, wanted: Array, options: Options
) -> tuple[Weighing, Reading]:
    """The weights and their reading, after any steps that are too small for `λ` itself to take.

    A density near zero can need them, where the divergence lets weights vanish.
    """
    generator, measure, near = ray.problem.generator, ray.problem.measure, ray.weighing(place)

    def needed(state: tuple[Array, Reading, Array]) -> Array:
        _, here, count = state
        small = jnp.abs(here.excess / here.slope) <= options.tolerance * place.length * here.unit
        return wanted & ~here.meets(options.tolerance) & small & (count < 3)

    def step(state: tuple[Array, Reading, Array]) -> tuple[Array, Reading, Array]:
        density, here, count = state
        lever = (ray.values - place.reference - here.centre) / here.unit
        move = jnp.where(generator.is_free(density), -here.excess / here.slope * lever, 0)
        nudged = nudge(generator, measure, near._replace(density=density), move)
        return nudged.density, ray.read(place, nudged, here.centre), count + 1

    density, here, _ = iterate(needed, step, (near.density, here, jnp.int32(0)))
    return nudge(generator, measure, near._replace(density=density), jnp.zeros_like(place.length)), here


def _adjust_best(ray: Ray, place: Place, options: Options) -> tuple[Weighing, Reading]:
    """Meet an effective size by the density of the best samples, where that is nearer to a pole than `λ`
    can resolve. With a tiny base weight, they can set the size while their weights are lost in the mass.
    """
    generator, measure, near = ray.problem.generator, ray.problem.measure, ray.weighing(place)
    best = measure.support & (ray.raw(place) == place.level.reference) & (generator.limits[1] == jnp.inf)
    others = measure.total(jnp.where(best, 0, near.weights * near.density))
    share = measure.total(jnp.where(best, measure.weights, 0))
    density = jnp.sqrt(1 / ray.problem.goal[0] - others) / jnp.sqrt(share)
    score = generator.score(density)
    moved = best & (jnp.abs(score - place.level.score) <= options.tolerance)
    near = near._replace(
        score=jnp.where(moved, score, near.score), density=jnp.where(moved, density, near.density)
    )
    weighing = nudge(generator, measure, near, jnp.zeros_like(density))
    return weighing, ray.read(place, weighing, jnp.zeros_like(place.reference))


def _is_valid(goal: Goal) -> Array:
    if isinstance(goal, Target):
        return goal.is_valid
    if isinstance(goal, Tilt):
        return ~jnp.isnan(goal.multiplier)
    return goal.radius >= 0 if isinstance(goal, Radius) else (goal.fraction >= 0) & (goal.fraction <= 1)


def _direction(problem: Problem, weights: Array, values: Array) -> Array:
    """The sign of the multiplier, given the `weights` at zero."""
    goal, one = problem.goal, jnp.ones((), values.dtype)
    if isinstance(goal, Target):
        return jnp.where(problem.measure.total(weights * (values - goal.lower)) > 0, -one, one)
    return jnp.where(goal.multiplier < 0, -one, one) if isinstance(goal, Tilt) else one


def _approach(excess: Array, at_limit: Array) -> Array:
    """What Newton's method should remove, if the distance left to the limit decays exponentially."""
    left = at_limit - excess
    return jnp.where(jnp.isfinite(at_limit) & (left > 0), left * jnp.log1p(-excess / at_limit), -excess)


def _first_guess(ray: Ray, first: Reading, needed: Array) -> Array:
    """`λ·span` from the expansion about the base weights."""
    goal = ray.problem.goal
    if isinstance(goal, Target):
        return needed / first.slope
    curvature = ray.problem.generator.unclipped.inverse_curvature(jnp.ones_like(needed))
    return jnp.sqrt(needed / first.variance * (2 if isinstance(goal, Radius) else 1 / curvature))
