"""Targets at the very end of a column's range, which remove samples instead of tilting them."""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, iterate, record, select, when
from relent._dual.measure import Measure
from relent._dual.newton.iterate import TableProblem
from relent._dual.options import Noise

_FLOAT32 = jnp.finfo(jnp.float32)
# A column that varies by at most this many spacings of its entries is constant.
_CONSTANT = 3


@record
class Face:
    """The samples that can keep a weight.

    Attributes:
        normal: A direction `y` with `y·R_i = y·c` on the face and `y·R_i < y·c` off it.
        depth: `y·(R_i − c)`, exactly zero on the face.
        varies: Which columns are not constant on the face.
        refutation: A direction that shows the face to miss the target, or zeros.
    """

    normal: Array
    depth: Array
    varies: Array
    refutation: Array

    @classmethod
    def whole(cls, problem: TableProblem) -> Self:
        """The face that holds all the samples."""
        zero = jnp.zeros_like(problem.goal.lower)
        return cls(
            normal=zero, depth=jnp.zeros_like(problem.measure.weights), varies=zero == 0, refutation=zero
        )

    @property
    def holds(self) -> Array:
        """Which samples lie on it."""
        return self.depth == 0

    @property
    def is_refuted(self) -> Array:
        return jnp.any(self.refutation != 0)

    def restrict(self, problem: TableProblem) -> TableProblem:
        """`problem` without the samples off the face."""
        return replace(problem, measure=problem.measure.on(self.holds))

    def lift(self, problem: TableProblem, certificate: Array) -> Array:
        """Turn a certificate for the face, or its own refutation, into one for all the samples."""
        found = certificate + self.refutation

        def lifted() -> Array:
            return found + self.steepness(problem.measure, problem.values.scores(found)) * self.normal

        whole = when(jnp.any(found != 0) & jnp.any(self.normal != 0), lifted, found)
        return divide(whole, jnp.max(jnp.abs(whole)))

    def steepness(self, measure: Measure, scores: Array) -> Array:
        """A multiple of the depth that puts the scores off the face below all those on it."""
        floor = measure.min(jnp.where(measure.support & self.holds, scores, jnp.inf))
        needed = measure.max(
            jnp.where(measure.support & ~self.holds, divide(scores - floor, -self.depth), 0)
        )[0]
        return jnp.where(needed > 0, 2 * needed, 1)


def presolve(problem: TableProblem, noise: Noise) -> tuple[TableProblem, Face, Noise]:
    """`problem` with zeros for values that are not finite, its target's face, and `noise` with spacings."""
    clean = replace(problem, values=problem.values.finite())
    if not problem.normalized:
        return clean, Face.whole(problem), noise
    noise = replace(noise, spacing=_spacing(clean))
    return clean, _find_face(clean, noise), noise


def _spacing(problem: TableProblem) -> Array:
    """The relative rounding of each column: none for small integers, and float32's if it once was that."""

    def rank(x: Array) -> Array:
        whole = (x == jnp.round(x)) & (jnp.abs(x) < 2**_FLOAT32.nmant)
        single = jax.lax.reduce_precision(x, _FLOAT32.nexp, _FLOAT32.nmant) == x
        return jnp.where(whole, 0, jnp.where(single, 1, jnp.full_like(x, 2)))

    finest = problem.values.map(rank).extremes(problem.measure.support)[1]
    return jnp.where(finest == 2, epsilon(finest), finest * float(_FLOAT32.eps))


def _find_face(problem: TableProblem, noise: Noise) -> Face:
    """Remove samples, column by column, until no hard target is at an end of what is left."""
    measure, (lower, upper), hard = problem.measure, problem.goal.limits, problem.goal.softness == 0
    can_vanish = ~measure.any(measure.support & (problem.generator.limits[0] > 0))

    def narrow(state: tuple[Face, Array]) -> tuple[Face, Array]:
        face = state[0]
        low, high = problem.values.extremes(measure.support & face.holds)
        varies = high - low > _CONSTANT * noise.spacing * jnp.abs(high)
        span = jnp.where(varies, high - low, 0)
        beyond = _sign(lower - high > noise.past(high, span), low - upper > noise.past(low, span), high)
        beyond = jnp.where(hard, beyond, 0)
        refutation = jnp.where(jnp.arange(len(beyond)) == jnp.argmax(beyond != 0), beyond, 0)
        normal = divide(jnp.where(hard & can_vanish, _sign(lower >= high, upper <= low, high), 0), span)

        changes, corner = jnp.any(normal != 0) & ~jnp.any(beyond != 0), jnp.where(normal > 0, high, low)
        unchanged = replace(face, varies=varies, refutation=refutation)
        narrowed = when(changes, lambda: _cut(problem, face, normal, corner, varies), unchanged)
        return narrowed, changes & ~narrowed.is_refuted

    return iterate(lambda state: state[1], narrow, (Face.whole(problem), jnp.array(True)))[0]


def _cut(problem: TableProblem, face: Face, normal: Array, corner: Array, varies: Array) -> Face:
    """The part of `face` in the plane through `corner`, or a refutation if that cannot hold the weight."""
    measure, depth = problem.measure, problem.values.centred(corner).scores(normal)
    left = measure.support & face.holds & (depth == 0)
    room = measure.total(jnp.where(left, measure.weights * problem.generator.limits[1], 0))
    stuck = (room < 1 - 4 * epsilon(room)) | problem.generator.forbids_zero(room)
    steep = face.steepness(measure, depth)
    both = depth + jnp.where(face.holds, 0, steep * face.depth)
    cut = Face(
        normal=normal + steep * face.normal, depth=both, varies=varies, refutation=jnp.zeros_like(normal)
    )
    return select(stuck, replace(face, refutation=normal), cut)


def _sign(positive: Array, negative: Array, like: Array) -> Array:
    return positive.astype(like.dtype) - negative.astype(like.dtype)
