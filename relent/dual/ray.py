"""One multiplier, any divergence: a search along `λ > 0` for a mean, a divergence or an effective size."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from relent._linalg import epsilon, finite_or_zero, huge, tiny
from relent._loops import iterate
from relent._pytree import select
from relent._root import Probe, find_root
from relent.dual.greedy import greedy
from relent.dual.problem import Goal, Options, Outcome, Point, Problem, Radius, Size, Target, Tilt, verdict
from relent.dual.weighing import (
    Weighing,
    divergence_of,
    has_pole,
    normalize,
    nudge,
    point_of,
    stiff_mean,
    weigh,
)


class _Place(NamedTuple):
    """The scores `length·(values − reference) − shift`."""

    length: Array
    reference: Array
    shift: Array


class _Ray(NamedTuple):
    """The values, turned so that the multiplier is positive; their distances from the target; their range."""

    problem: Problem
    values: Array
    miss: Array
    span: Array

    def at(self, guess: _Place) -> tuple[_Place, Weighing]:
        """The normalized weights at `guess.length`.

        Under KL or near a pole, the reference stays at the best value. Otherwise the samples that
        matter most have scores near zero, so it moves there until the shift is too small to cancel.
        """
        generator, measure = self.problem.generator, self.problem.measure

        def settle(place: _Place) -> tuple[_Place, Weighing]:
            raw = jnp.clip(place.length * (self.values - place.reference), -huge(self.span), huge(self.span))
            weighing = normalize(generator, measure, raw, place.shift)
            return place._replace(shift=weighing.shift), weighing

        if generator.is_kl:
            return settle(guess)

        def recentred(place: _Place) -> _Place:
            far = (jnp.abs(place.shift) > 8) & ~has_pole(generator, measure)
            reference = jnp.where(far, place.reference + place.shift / place.length, place.reference)
            return _Place(place.length, reference, place.shift - place.length * (reference - place.reference))

        def again(state: tuple[_Place, Weighing, Array]) -> Array:
            return (state[2] == 0) | (state[2] < 6) & jnp.any(
                recentred(state[0]).reference != state[0].reference
            )

        blank = weigh(generator, measure, self.values), jnp.int32(0)
        return iterate(again, lambda state: (*settle(recentred(state[0])), state[2] + 1), (guess, *blank))[:2]


class _Reading(NamedTuple):
    """A quantity that grows with `λ`, less its goal, and what makes that relative.

    `slope` is its derivative in `λ·unit`, with which the scores move by `lever`.
    """

    excess: Array
    scale: Array
    slope: Array
    unit: Array
    centre: Array
    lever: Array

    @property
    def residual(self) -> Array:
        return jnp.where(self.excess == 0, 0, jnp.abs(self.excess) / self.scale)


class _Found(NamedTuple):
    place: _Place
    weighing: Weighing
    residual: Array
    at_base: Array
    at_limit: Array
    infeasible: Array
    steps: Array


def solve_ray(problem: Problem, options: Options) -> tuple[Point, Outcome]:
    """Solve a problem with `(n,)` or `(groups, n)` values and any goal but a range."""
    measure, generator, goal = problem.measure, problem.generator, problem.goal
    values, valid = finite_or_zero(problem.values), problem.is_valid & _is_valid(goal)
    sign, anchor = _direction(problem, values), goal.lower if isinstance(goal, Target) else 0.0
    limit, threshold = greedy(generator, measure, sign * values)
    span = measure.max(jnp.where(measure.support, jnp.abs(sign * values - threshold), 0))
    ray = _Ray(
        problem, sign * values, sign * (values - anchor), jnp.clip(jnp.max(span), tiny(span), huge(span))
    )
    ones, shift = jnp.ones_like(values), jnp.zeros_like(threshold) + generator.origin
    stiffness = measure.weights * generator.curvature(ones)
    base = Weighing(ones * -generator.origin, ones, measure.weights, stiffness, shift, jnp.array(True))

    if isinstance(goal, Tilt):
        length, no = jnp.abs(goal.multiplier), jnp.array(False)
        tilted = ray.at(_Place(finite_or_zero(length), threshold, shift))
        found = _Found(*tilted, jnp.zeros_like(length), length == 0, length == jnp.inf, no, jnp.int32(0))
    else:
        start = None if options.start is None else sign * options.start
        found = _search(ray, base, limit, threshold, options._replace(start=start), valid)

    inside, reference = ~found.at_base & ~found.at_limit, found.place.reference
    length, residual = jnp.where(inside, found.place.length, 0), jnp.where(inside, found.residual, 0)
    weighing = select(found.at_base, base, select(found.at_limit, limit, found.weighing))
    status = verdict(
        valid, found.infeasible, found.at_limit, (residual <= options.tolerance) & weighing.converged
    )
    duals = sign * length, weighing.shift + length * reference - generator.origin
    mean = anchor + measure.total(weighing.weights * (values - anchor))
    centre = sign * (reference + stiff_mean(measure, weighing, ray.values - reference))
    unit = measure.total(weighing.weights * jnp.abs(values - centre))
    free = inside | (found.at_base & isinstance(goal, Target | Tilt))
    edge, certificate = jnp.where(found.at_limit, sign, 0), jnp.where(found.infeasible, sign, 0)
    point = point_of(problem, weighing, problem.finite_rows, duals, mean, status)
    return point, Outcome(status, found.steps, residual, free, edge, certificate, centre, unit)


def _search(
    ray: _Ray, base: Weighing, limit: Weighing, threshold: Array, options: Options, valid: Array
) -> _Found:
    measure, generator, goal = ray.problem.measure, ray.problem.generator, ray.problem.goal
    zero, resolution, constant = jnp.zeros_like(ray.span), 4 * epsilon(ray.span), ray.span <= tiny(ray.span)
    origin = _Place(zero, threshold, base.shift)
    first, last = _read(ray, origin, base), _read(ray, origin, limit)
    if isinstance(goal, Target):
        # A constant column meets a target that differs from it only by rounding.
        at_base = first.excess >= -jnp.where(constant, resolution * jnp.abs(goal.lower), 0)
        slack = resolution * (last.scale + jnp.abs(goal.lower)) if generator.is_bounded else 0
        slack = jnp.minimum(slack, options.tolerance * last.scale)
        at_limit = ~at_base & (last.excess <= slack)
        loses_weight = generator.forbids_zero(zero) & measure.any(measure.support & (limit.density == 0))
        infeasible = at_limit & ((last.excess < -slack) | loses_weight)
    else:
        at_base, infeasible = goal[0] == (0 if isinstance(goal, Radius) else 1), jnp.array(False)
        unlimited = goal[0] == (jnp.inf if isinstance(goal, Radius) else 0)
        at_limit = ~at_base & (constant | unlimited | (last.excess <= resolution * last.scale))

    def ahead(place: _Place, centre: Array, length: Array) -> _Place:
        return _Place(length, place.reference, place.shift + (length - place.length) * centre)

    def probe(length: Array, memo: tuple[_Place, Array, tuple[_Place, Weighing]]) -> Probe:
        place, weighing = ray.at(ahead(memo[0], memo[1], length))
        here = _read(ray, place, weighing)
        move, scaled = _approach(here.excess, last.excess) / here.slope, length * here.unit
        # A divergence grows like λ² at first, so its steps are taken in λ².
        proposal = (
            scaled + move if isinstance(goal, Target) else jnp.sqrt(scaled) * jnp.sqrt(scaled + 2 * move)
        )
        met = here.residual <= options.tolerance
        done = met | ((here.excess < 0) & (move <= resolution * scaled))
        # Just short of a kink, the sample that is about to lose its weight can still make up the rest.
        answer = select(met | (here.excess < 0), (place, weighing), memo[2])
        proposal = jnp.where(here.excess > 0, jnp.minimum(proposal, scaled * (1 - resolution / 2)), proposal)
        return Probe(here.excess, proposal / here.unit, done, (place, here.centre, answer))

    guess = _first_guess(ray, base, first, _approach(first.excess, last.excess)) / ray.span
    guess = jnp.where((guess > 0) & (guess < jnp.inf), guess, 1 / ray.span)
    if options.start is not None:
        guess = jnp.where((options.start > 0) & (options.start < jnp.inf), options.start, guess)
    memo, wanted = (origin, first.centre, (origin, base)), valid & ~at_base & ~at_limit
    root = find_root(probe, guess, memo, lower=0.0, max_steps=options.max_steps, wanted=wanted)

    place, weighing = root.memo[2]
    return _Found(place, *_polish(ray, place, weighing, options), at_base, at_limit, infeasible, root.steps)


def _polish(ray: _Ray, place: _Place, weighing: Weighing, options: Options) -> tuple[Weighing, Array]:
    """The weights and their residual, after any steps that are too small for `λ` itself to take.

    A density near zero can need them, where the divergence lets weights vanish.
    """
    generator, measure = ray.problem.generator, ray.problem.measure
    if generator.is_kl:
        return weighing, _read(ray, place, weighing).residual

    def step(state: tuple[Weighing, Array, Array]) -> tuple[Weighing, Array, Array]:
        here = _read(ray, place, state[0])
        move = -here.excess / here.slope
        wanted = (here.residual > options.tolerance) & (
            jnp.abs(move) <= options.tolerance * place.length * here.unit
        )
        wanted &= state[2] > 1
        nudged = select(wanted, nudge(generator, measure, state[0], move * here.lever), state[0])
        return nudged, here.residual, jnp.where(wanted, state[2] - 1, 0)

    return iterate(lambda state: state[2] > 0, step, (weighing, place.length, jnp.int32(4)))[:2]


def _is_valid(goal: Goal) -> Array:
    if isinstance(goal, Target):
        return goal.is_valid
    if isinstance(goal, Tilt):
        return ~jnp.isnan(goal.multiplier)
    return goal.radius >= 0 if isinstance(goal, Radius) else (goal.fraction >= 0) & (goal.fraction <= 1)


def _direction(problem: Problem, values: Array) -> Array:
    """The sign of the multiplier."""
    goal, one = problem.goal, jnp.ones((), values.dtype)
    if isinstance(goal, Target):
        return jnp.where(
            problem.measure.total(problem.measure.weights * (values - goal.lower)) > 0, -one, one
        )
    return jnp.where(goal.multiplier < 0, -one, one) if isinstance(goal, Tilt) else one


def _read(ray: _Ray, place: _Place, weighing: Weighing) -> _Reading:
    measure, goal, length = ray.problem.measure, ray.problem.goal, place.length
    gap = ray.values - place.reference
    unit, centre = jnp.minimum(1 / length, ray.span), stiff_mean(measure, weighing, gap)
    lever = jnp.where(weighing.stiffness > 0, (gap - centre) / unit, 0)
    pull = weighing.stiffness * lever
    variance = measure.total(pull * lever)
    if isinstance(goal, Target):
        moved = weighing.weights * ray.miss
        excess, scale, slope = measure.total(moved), measure.total(jnp.abs(moved)), variance * unit
    elif isinstance(goal, Radius):
        excess = divergence_of(ray.problem.generator, measure, weighing) - goal.radius
        # Rounding each density moves a small divergence by about ε·√radius.
        scale, slope = goal.radius + jnp.sqrt(goal.radius), length * unit * variance
    else:
        assert isinstance(goal, Size)
        density, wanted = jnp.where(measure.support, weighing.density, 0), -jnp.log(goal.fraction)
        pearson = measure.total((weighing.weights - measure.weights) * (density - 1))
        excess, scale = jnp.log1p(pearson) - wanted, wanted + jnp.sqrt(wanted)
        slope = 2 * measure.total(pull * (density - 1)) / (1 + pearson)
    return _Reading(excess, scale, slope, unit, centre, lever)


def _approach(excess: Array, at_limit: Array) -> Array:
    """What Newton's method should remove, if the distance left to the limit decays exponentially."""
    left = at_limit - excess
    return jnp.where(jnp.isfinite(at_limit) & (left > 0), left * jnp.log1p(-excess / at_limit), -excess)


def _first_guess(ray: _Ray, base: Weighing, first: _Reading, needed: Array) -> Array:
    """`λ·span` from the expansion about the base weights."""
    measure, goal = ray.problem.measure, ray.problem.goal
    if isinstance(goal, Target):
        return needed / first.slope
    variance = measure.total(base.stiffness * first.lever**2)
    return jnp.sqrt(
        needed / variance * (2 if isinstance(goal, Radius) else 1 / measure.total(base.stiffness))
    )
