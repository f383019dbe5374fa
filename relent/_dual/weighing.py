"""From scores to weights: the normalizer `ν` for a given multiplier."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from relent._base import Probe, default_tolerance, divide, epsilon, find_root, huge, select, tiny, when
from relent._divergences import Divergence
from relent._dual.measure import Measure
from relent._dual.problem import Point, Problem
from relent._failure import is_ok
from relent._kernels import sum_each


class Weighing(NamedTuple):
    """Weights and the scores that give them.

    Attributes:
        score: The scores, measured from the generator's origin.
        density: `ξ`.
        weights: `π = μ ξ`.
        stiffness: `dπ/dy`, the weights of the Hessian.
        shift: What was subtracted from the raw scores, per group.
        converged: Whether the weights sum to 1 in every group.
    """

    score: Array
    density: Array
    weights: Array
    stiffness: Array
    shift: Array
    converged: Array


class Level(NamedTuple):
    """The `score` that the raw score `reference` gets, and a last `move` that is too small to add to it."""

    reference: Array
    score: Array
    move: Array


def weigh(generator: Divergence, measure: Measure, score: Array) -> Weighing:
    """The weights of `score` as it is. They are infinite past a pole."""
    density = generator.density(score)
    if generator.is_kl:
        weights = stiffness = jnp.where(measure.support, jnp.exp(measure.log_weights + score), 0)
    else:
        weights = jnp.where(measure.support, measure.weights * density, 0)
        stiffness = measure.weights * generator.curvature(density)
    shift = jnp.zeros_like(measure.sum(score))
    return Weighing(score, density, weights, stiffness, shift, jnp.all(shift == 0))


def normalize(generator: Divergence, measure: Measure, raw: Array, shift: Array | float = 0.0) -> Weighing:
    """Shift `raw` scores so that the weights sum to 1 in each group.

    KL has a closed form. Otherwise `find_level` searches, starting from `shift`.
    """
    if generator.is_kl:
        logits = jnp.where(measure.support, raw, -jnp.inf)
        logits = logits if measure.kind == "uniform" else logits + measure.log_weights
        top = measure.max(logits)
        scaled = jnp.exp(logits - top)
        mass = measure.sum(scaled)
        log_mass = jnp.log(mass) + (measure.max(measure.log_weights) if measure.kind == "uniform" else 0)
        score, weights = (raw - top) - log_mass, scaled / mass
        return Weighing(
            score, jnp.exp(score), weights, weights, top + log_mass, jnp.all(jnp.isfinite(log_mass))
        )

    level = find_level(generator, measure, raw, shift)
    weighing = weigh_at(generator, measure, raw, level)
    # Scores near zero can take the last move, so a search that goes on from them need not make it again.
    score = weighing.score + jnp.where(has_pole(generator, measure), 0, level.move)
    return weighing._replace(score=score, converged=has_unit_mass(measure.sum(weighing.weights)))


def find_level(generator: Divergence, measure: Measure, raw: Array, shift: Array | float) -> Level:
    """The level at which the weights of `raw` scores sum to 1.

    If `f*` has a pole, the unknown is the score of the best sample that has no upper limit, and the others
    are reached from it by differences, which do not cancel.
    """
    top = measure.max(jnp.where(measure.support, raw, -jnp.inf))
    pole = has_pole(generator, measure)
    if generator.is_per_sample:
        unlimited = measure.max(jnp.where(measure.support & (generator.limits[1] == jnp.inf), raw, -jnp.inf))
        pole &= unlimited > -jnp.inf
        top = jnp.where(pole, unlimited, top)
    reference = jnp.where(pole, top, 0)
    smooth, base_mass = generator.unclipped, measure.sum(measure.weights)
    even = smooth.score(1 / base_mass)

    def probe(level: Array, ends: tuple[Level, Level]) -> Probe:
        trial = weigh(generator, measure, level + (raw - reference))
        mass, slope = sum_each(measure, trial.weights, trial.stiffness)
        # Newton's method on f'(mean density), which is linear in the level if the scores are all equal.
        typical = mass / base_mass
        move = (even - smooth.score(typical)) * smooth.inverse_curvature(typical) * base_mass / slope
        newton = (1 - mass) / slope
        move = jnp.where(jnp.isfinite(move) & (jnp.abs(mass - 1) > 0.01), move, newton)
        unresolved = jnp.abs(newton) <= 2 * epsilon(raw) * jnp.abs(level)
        done = (jnp.abs(mass - 1) <= default_tolerance(raw) / 4) | unresolved
        # What is only the sum's rounding would all go to the stiffest sample, which may be a far outlier.
        missing = jnp.where(jnp.abs(mass - 1) <= default_tolerance(raw) / 32, 0, 1 - mass)
        here = Level(reference, level, divide(missing, slope))
        ends = select(done | (mass < 1), here, ends[0]), select(done | ~(mass < 1), here, ends[1])
        return Probe(excess=mass - 1, proposal=level + move, done=done, memo=ends)

    start = reference - shift
    # From where the best sample has no weight, or an infinite one, there is no slope to follow.
    best = smooth.density(start + (top - reference))
    lost = ~(best > 0) | ((best == jnp.inf) & (not generator.is_bounded or pole))
    start = jnp.where(lost, even - (top - reference), start)
    first = (Level(reference, start, jnp.zeros_like(start)),) * 2
    upper = jnp.where(pole, 0, jnp.inf)
    below, above = find_root(probe, start, first, upper=upper, wanted=jnp.isfinite(top)).memo
    # If no float lies between the two, the stiffest samples make up the mass by the move: those whose
    # densities have just left zero, or the best ones when the level underflows on its way to a pole.
    return select((above.move < 0) & ((below.move == 0) | (-above.move < below.move)), above, below)


def weigh_at(generator: Divergence, measure: Measure, raw: Array, level: Level) -> Weighing:
    """The weights of `raw` scores at `level`, without checking their sum."""
    near = weigh(generator, measure, level.score + (raw - level.reference))
    return nudge(generator, measure, near, level.move)._replace(shift=level.reference - level.score)


def has_unit_mass(mass: Array) -> Array:
    return jnp.all(jnp.abs(mass - 1) <= 4 * default_tolerance(mass))


def encloses_mass(generator: Divergence, measure: Measure) -> Array | bool:
    """Whether some densities within the generator's limits give weights that sum to 1."""
    if not generator.is_bounded:
        return True
    least, most = (measure.sum(jnp.where(measure.support, measure.weights * x, 0)) for x in generator.limits)
    return jnp.all((least <= 1 + default_tolerance(least)) & (most >= 1 - default_tolerance(most)))


def has_pole(generator: Divergence, measure: Measure) -> Array:
    """Whether the density becomes infinite as the score rises to zero."""
    unlimited = jnp.asarray(generator.limits[1] == jnp.inf)
    return (generator.origin > 0) & (measure.any(unlimited) if unlimited.ndim else unlimited)


def kink_error(
    generator: Divergence, measure: Measure, weighing: Weighing, blur: Array, values: Array | None = None
) -> Array | float:
    """The weight that an error of `blur` in the scores could move, beyond what their stiffness predicts.

    This matters where the density rises from zero with an infinite slope, as under `Alpha(a > 2)`. Given
    the `values`, the samples that share the most uncertain one do not count, since the mass decides theirs.
    """
    if not generator.unclipped.may_be_steep:
        return 0.0
    kink = generator.unclipped.score(jnp.asarray(tiny(blur), blur.dtype))
    near = measure.support & (jnp.abs(weighing.score - kink) <= 4 * blur)

    def undecided() -> Array:
        least, most = (generator.density(weighing.score + sign * blur) for sign in (-1, 1))
        jumps = jnp.where(near & (most < jnp.inf), measure.weights * (most - least), 0)
        if values is None:
            return measure.total(jumps) / 2
        decided = measure.max(jnp.where(jumps == measure.max(jumps), values, -jnp.inf))
        return measure.total(jnp.where(values == decided, 0, jumps))

    return when(measure.any(near), undecided, jnp.zeros((), blur.dtype))


def nudge(generator: Divergence, measure: Measure, near: Weighing, move: Array) -> Weighing:
    """Apply a tiny `move` of the scores to the densities, where it is not lost in the scores' rounding."""
    density = jnp.clip(near.density + generator.curvature(near.density) * move, *generator.limits)
    weights = jnp.where(measure.support, measure.weights * density, 0)
    stiffness = measure.weights * generator.curvature(density)
    return near._replace(density=density, weights=weights, stiffness=stiffness)


def divergence_of(generator: Divergence, measure: Measure, weighing: Weighing) -> Array:
    """`Σ μ f(ξ)`, averaged over groups."""
    return jnp.maximum(measure.total(costs(generator, measure, weighing)), 0)


def costs(generator: Divergence, measure: Measure, weighing: Weighing) -> Array:
    """Each sample's `μ f(ξ)`. None is negative, so their sum does not cancel."""
    if generator.is_kl:
        y, weights = weighing.score, weighing.weights
        # f(e^y) = y·e^y − e^y + 1 cancels near y = 0, where its series is Σ (j − 1)·y^j / j!.
        # `jnp.polyval` scans from zeros that are not sharded as the samples are.
        series = jnp.zeros_like(y)
        for j in range(9, 1, -1):
            series = series * y + (j - 1) / math.factorial(j)
        direct = jnp.where(weights > 0, weights * (y - 1), 0) + measure.weights
        terms = jnp.where(jnp.abs(y) < 0.1, measure.weights * y * y * series, direct)
    else:
        terms = generator.unclipped.cost(measure.weights, weighing.density)
    return jnp.where(measure.support, terms, 0)


def point_of(
    problem: Problem,
    weighing: Weighing,
    usable: Array,
    duals: tuple[Array, Array],
    mean: Array,
    status: Array,
) -> Point:
    """The answer made of `weighing` and `duals = (λ, ν)`. Samples that are not `usable` are left out."""
    generator = problem.generator
    density = jnp.minimum(weighing.density, huge(mean)) if generator.is_kl else weighing.density
    density = jnp.where(usable & jnp.isfinite(density), density, 0)
    score = jnp.where(usable, weighing.score, -jnp.inf)
    divergence = divergence_of(generator, problem.measure, weighing._replace(score=score, density=density))
    weights = jnp.where(is_ok(status), weighing.weights, jnp.nan)
    return Point(*duals, score + generator.origin, density, weights, mean, divergence)


def stiff_mean(measure: Measure, weighing: Weighing, values: Array) -> Array:
    """The mean of `values` under the Hessian's weights: `(k,)` for columns, else `(..., 1)`."""
    share = divide(weighing.stiffness, measure.sum(weighing.stiffness))
    return measure.weigh(share, values) if values.ndim > share.ndim else measure.sum(share * values)
