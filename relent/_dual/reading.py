"""The weights along a ray `λ > 0`, and how far they are from a goal."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, finite_or_zero, huge, iterate
from relent._dual.problem import Problem, Radius, Size, Target, allowed_error
from relent._dual.weighing import (
    Level,
    Weighing,
    costs,
    find_level,
    has_pole,
    has_unit_mass,
    kink_error,
    weigh_at,
)
from relent._kernels import sum_each


class Place(NamedTuple):
    """The scores `length·(values − reference)`, brought to `level`."""

    length: Array
    reference: Array
    level: Level

    @property
    def shift(self) -> Array:
        return self.level.reference - self.level.score

    def moved(self, length: Array, reference: Array, shift: Array) -> "Place":
        return Place(length, reference, Level(jnp.zeros_like(shift), -shift, jnp.zeros_like(shift)))


class Reading(NamedTuple):
    """A quantity that grows with `λ`, less its goal, and what makes that relative.

    `slope` is its derivative in `λ·unit`, and `centre` the mean value under the Hessian's weights,
    less the reference. `movement` is the rate at which weight changes hands, in `λ·unit`.
    """

    excess: Array
    scale: Array
    slope: Array
    variance: Array
    unit: Array
    centre: Array
    movement: Array
    normalized: Array

    @property
    def residual(self) -> Array:
        relative = jnp.where(self.excess == 0, 0, jnp.abs(self.excess) / self.scale)
        return jnp.where(self.normalized, relative, jnp.inf)

    @property
    def error(self) -> Array:
        """The weight that Newton's next step would move. It can be large where few densities are free."""
        return finite_or_zero(jnp.abs(self.excess / self.slope) * self.movement)

    def meets(self, tolerance: Array | float) -> Array:
        return (self.residual <= tolerance) & (self.error <= allowed_error(tolerance, self.error) / 2)


class Ray(NamedTuple):
    """A problem whose values, times `sign`, call for a positive multiplier. `span` is their range."""

    problem: Problem
    values: Array
    sign: Array
    span: Array

    def raw(self, place: Place) -> Array:
        return jnp.clip(place.length * (self.values - place.reference), -huge(self.span), huge(self.span))

    def weighing(self, place: Place) -> Weighing:
        return weigh_at(self.problem.generator, self.problem.measure, self.raw(place), place.level)

    def kink_error(self, place: Place, weighing: Weighing) -> Array | float:
        """The weight that rounding leaves undecided among samples whose densities are about to vanish."""
        blur = epsilon(self.span) * (jnp.abs(self.raw(place)) + jnp.abs(place.level.score))
        return kink_error(self.problem.generator, self.problem.measure, weighing, blur, self.values)

    def settle(self, guess: Place) -> Place:
        """The place at `guess.length` where the weights sum to 1.

        Near a pole, the reference stays at the best value. Otherwise the samples that matter most
        have scores near zero, so it moves there until the shift is too small to cancel.
        """
        generator, measure = self.problem.generator, self.problem.measure

        def recentred(place: Place) -> Place:
            far = (jnp.abs(place.shift) > 8) & ~has_pole(generator, measure)
            reference = jnp.where(far, place.reference + place.shift / place.length, place.reference)
            return place.moved(
                place.length, reference, place.shift - place.length * (reference - place.reference)
            )

        def again(state: tuple[Place, Array]) -> Array:
            place, count = state
            return (count == 0) | (count < 6) & jnp.any(recentred(place).reference != place.reference)

        def step(state: tuple[Place, Array]) -> tuple[Place, Array]:
            place = recentred(state[0])
            level = find_level(generator, measure, self.raw(place), place.shift)
            return place._replace(level=level), state[1] + 1

        return iterate(again, step, (guess, jnp.int32(0)))[0]

    def read(self, place: Place, weighing: Weighing, near: Array) -> Reading:
        """Compare `weighing` with the goal in one pass. `near` is a guess of the centre."""
        measure, goal, stiffness = self.problem.measure, self.problem.goal, weighing.stiffness
        unit = jnp.minimum(1 / place.length, self.span)
        # Near a pole the best sample has nearly all the stiffness, and its lever must be exactly zero.
        near = jnp.where(has_pole(self.problem.generator, measure) & (jnp.abs(near) < 1e-3 * unit), 0, near)
        lever = jnp.where(stiffness > 0, (self.values - place.reference - near) * (1 / unit), 0)
        if isinstance(goal, Target):
            moved = weighing.weights * (self.values - self.sign * goal.lower)
            terms = [moved, jnp.abs(moved)]
        elif isinstance(goal, Radius):
            terms = [costs(self.problem.generator, measure, weighing)]
        else:
            gain = jnp.where(measure.support, weighing.density - 1, 0)
            terms = [(weighing.weights - measure.weights) * gain, stiffness * gain, stiffness * lever * gain]
        moments = weighing.weights, stiffness, stiffness * lever, stiffness * lever * lever
        mass, total, first, second, length, *sums = sum_each(measure, *moments, jnp.abs(moments[2]), *terms)
        movement = (
            jnp.mean(jnp.minimum(length + jnp.abs(first), jnp.sqrt(jnp.abs(total * second - first**2)))) / 2
        )
        drift = divide(first, total)
        variance = jnp.mean(second - drift * first)
        variance = jnp.where(variance >= 100 * epsilon(variance) * jnp.mean(second), variance, jnp.nan)

        if isinstance(goal, Target):
            excess, scale, slope = jnp.mean(sums[0]), jnp.mean(sums[1]), variance * unit
        elif isinstance(goal, Radius):
            # Rounding each density moves a small divergence by about ε·√radius.
            excess, scale = jnp.mean(sums[0]) - goal.radius, goal.radius + jnp.sqrt(goal.radius)
            slope = place.length * unit * variance
        else:
            assert isinstance(goal, Size)
            pearson, wanted = jnp.mean(sums[0]), -jnp.log(goal.fraction)
            excess, scale = jnp.log1p(pearson) - wanted, wanted + jnp.sqrt(wanted)
            slope = 2 * jnp.mean(sums[2] - drift * sums[1]) / (1 + pearson)
        return Reading(
            excess, scale, slope, variance, unit, near + drift * unit, movement, has_unit_mass(mass)
        )
