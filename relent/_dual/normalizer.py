"""The normalizer `ν`, which makes the weights of given scores sum to 1. Under KL it is `ψ`."""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp
from jax import Array

from relent._base import Probe, default_tolerance, divide, epsilon, find_root, log_of_mass, record, select
from relent._divergences import Divergence
from relent._dual.measure import Measure
from relent._dual.primal import Primal, move_linearly, primal_of
from relent._kernels import sum_each

# With the mass this near 1, Newton's method on the mass itself is as good as on a transform of it.
_NEARLY_NORMALIZED = 0.01
# In default tolerances: the miss of the mass that ends the search, that is only the sum's rounding, and
# that is still accepted.
_SOUGHT, _ROUNDING, _ACCEPTED = 1 / 4, 1 / 32, 4
# In default tolerances: the longest last move of the scores, which is applied to first order only.
_LONGEST_MOVE = 16


@record
class Nu:
    """`ν = reference − score`, kept in parts so that it does not cancel.

    Attributes:
        reference: A raw score.
        score: The score that it gets.
        move: A last change of all scores, which is too small to add to them.
    """

    reference: Array
    score: Array
    move: Array

    @classmethod
    def of(cls, shift: Array) -> Self:
        return cls(reference=jnp.zeros_like(shift), score=-shift, move=jnp.zeros_like(shift))

    @property
    def shift(self) -> Array:
        return self.reference - self.score


def normalize(generator: Divergence, measure: Measure, raw: Array, shift: Array | float = 0.0) -> Primal:
    """Shift `raw` scores so that the weights sum to 1 in each group. Any search starts from `shift`."""
    if generator.is_kl:
        return _softmax(measure, raw)
    nu = solve_nu(generator, measure, raw, shift)
    primal = primal_at(generator, measure, raw, nu)
    # Scores near zero can take the last move, so a search that goes on from them need not make it again.
    score = primal.score + jnp.where(has_pole(generator, measure), 0, nu.move)
    return replace(primal, score=score, converged=has_unit_mass(measure.sum(primal.weights)))


def _softmax(measure: Measure, raw: Array) -> Primal:
    """`ξ* = exp(raw − ψ)`, where the shift is `ψ = log Σ μ exp(raw)`."""
    logits = jnp.where(measure.support, raw, -jnp.inf)
    logits = logits if measure.kind == "uniform" else logits + measure.log_weights
    top = measure.max(logits)
    scaled = jnp.exp(logits - top)
    mass = measure.sum(scaled)
    log_mass = log_of_mass(mass) + (measure.max(measure.log_weights) if measure.kind == "uniform" else 0)
    score, weights = (raw - top) - log_mass, scaled / mass
    return Primal(
        score=score,
        density=jnp.exp(score),
        weights=weights,
        hessian_weights=weights,
        shift=top + log_mass,
        converged=jnp.all(jnp.isfinite(log_mass)),
    )


def solve_nu(generator: Divergence, measure: Measure, raw: Array, shift: Array | float) -> Nu:
    """Solve `Σ μ f*'(raw − ν) = 1`, from `ν = shift`.

    If `f*` has a pole, the unknown is the score of the best sample that has no upper limit, and the others
    are reached from it by differences, which do not cancel.
    """
    top, pole = _best_score(generator, measure, raw)
    reference, tolerance = jnp.where(pole, top, 0), default_tolerance(raw)
    smooth, base_mass = generator.unclipped, measure.sum(measure.weights)
    even = smooth.score(1 / base_mass)

    def probe(score: Array, bracket: tuple[Nu, Nu]) -> Probe:
        trial = primal_of(generator, measure, score + (raw - reference))
        mass, slope = sum_each(measure, trial.weights, trial.hessian_weights)
        # Newton's method on f'(mean density), which is linear in ν if the scores are all equal.
        typical = mass / base_mass
        move = (even - smooth.score(typical)) * smooth.inverse_curvature(typical) * base_mass / slope
        newton = (1 - mass) / slope
        move = jnp.where(jnp.isfinite(move) & (jnp.abs(mass - 1) > _NEARLY_NORMALIZED), move, newton)
        unresolved = jnp.abs(newton) <= 2 * epsilon(raw) * jnp.abs(score)
        done = (jnp.abs(mass - 1) <= _SOUGHT * tolerance) | unresolved
        # What is only the sum's rounding would all go to the steepest density, which may be an outlier's.
        missing = jnp.where(jnp.abs(mass - 1) <= _ROUNDING * tolerance, 0, 1 - mass)
        here = Nu(reference=reference, score=score, move=divide(missing, slope))
        bracket = select(done | (mass < 1), here, bracket[0]), select(done | ~(mass < 1), here, bracket[1])
        return Probe(excess=mass - 1, proposal=score + move, done=done, memo=bracket)

    start = reference - shift
    # From where the best sample has no weight, or an infinite one, there is no slope to follow.
    best = smooth.density(start + (top - reference))
    lost = ~(best > 0) | ((best == jnp.inf) & (not generator.is_bounded or pole))
    start = jnp.where(lost, even - (top - reference), start)
    first = (Nu(reference=reference, score=start, move=jnp.zeros_like(start)),) * 2
    upper = jnp.where(pole, 0, jnp.inf)
    below, above = find_root(probe, start, first, upper=upper, wanted=jnp.isfinite(top)).memo
    # If no float lies between the two, the steepest densities make up the mass by the move: those that
    # have just left zero, or the best ones when their score underflows on its way to a pole.
    nu = select((above.move < 0) & ((below.move == 0) | (-above.move < below.move)), above, below)
    # A long move across an open bracket would leave the form `f*'(y)`. Without it the mass is wrong, which
    # every caller checks.
    is_short = jnp.abs(nu.move) <= _LONGEST_MOVE * tolerance * (1 + jnp.abs(nu.score))
    return replace(nu, move=jnp.where(is_short | (below.score == above.score), nu.move, 0))


def _best_score(generator: Divergence, measure: Measure, raw: Array) -> tuple[Array, Array]:
    """The raw score that is nearest to a pole, or else the largest; and whether there is a pole."""
    top, pole = measure.max(jnp.where(measure.support, raw, -jnp.inf)), has_pole(generator, measure)
    if not generator.is_per_sample:
        return top, pole
    unlimited = measure.max(jnp.where(measure.support & (generator.limits[1] == jnp.inf), raw, -jnp.inf))
    pole &= unlimited > -jnp.inf
    return jnp.where(pole, unlimited, top), pole


def primal_at(generator: Divergence, measure: Measure, raw: Array, nu: Nu) -> Primal:
    """The weights of `raw − ν`, without checking their sum."""
    near = primal_of(generator, measure, nu.score + (raw - nu.reference))
    return replace(move_linearly(generator, measure, near, nu.move), shift=nu.shift)


def has_unit_mass(mass: Array) -> Array:
    return jnp.all(jnp.abs(mass - 1) <= _ACCEPTED * default_tolerance(mass))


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
