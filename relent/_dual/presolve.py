"""Targets at the very end of a column's range, which remove samples instead of tilting them."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, iterate, matmul, select, when
from relent._dual.measure import Measure
from relent._dual.problem import Noise, Problem, Target


class Face(NamedTuple):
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


def find_face(problem: Problem, noise: Noise) -> Face:
    """Remove samples, column by column, until no hard target is at an end of what is left.

    A column that varies only by a few times the spacing of its entries is constant.
    """
    values, measure, target = problem.values, problem.measure, problem.goal
    assert isinstance(target, Target)
    (lower, upper), hard = target.limits, target.give == 0
    least_density, most_density = problem.generator.limits
    can_vanish = ~measure.any(measure.support & (least_density > 0))

    def narrow(state: tuple[Face, Array]) -> tuple[Face, Array]:
        face = state[0]
        kept = measure.support & (face.depth == 0)
        high = measure.max_across(jnp.max(jnp.where(kept[:, None], values, -jnp.inf), axis=0))
        low = -measure.max_across(-jnp.min(jnp.where(kept[:, None], values, jnp.inf), axis=0))
        varies = high - low > 3 * noise.spacing * jnp.abs(high)
        span = jnp.where(varies, high - low, 0)
        beyond = _sign(lower - high > noise.past(high, span), low - upper > noise.past(low, span), high)
        beyond = jnp.where(hard, beyond, 0)
        refutation = jnp.where(jnp.arange(len(beyond)) == jnp.argmax(beyond != 0), beyond, 0)
        normal = divide(jnp.where(hard & can_vanish, _sign(lower >= high, upper <= low, high), 0), span)

        def cut() -> Face:
            depth = matmul(values - jnp.where(normal > 0, high, low)[None], normal)
            left = kept & (depth == 0)
            room = measure.total(jnp.where(left, measure.weights * most_density, 0))
            stuck = (room < 1 - 4 * epsilon(room)) | problem.generator.forbids_zero(room)
            steep = _steepness(measure, face, depth)
            both = depth + jnp.where(face.depth == 0, 0, steep * face.depth)
            cut = Face(normal + steep * face.normal, both, varies, jnp.zeros_like(normal))
            return select(stuck, face._replace(refutation=normal), cut)

        changes = jnp.any(normal != 0) & ~jnp.any(beyond != 0)
        face = when(changes, cut, face._replace(varies=varies, refutation=refutation))
        return face, changes & ~jnp.any(face.refutation != 0)

    zero = jnp.zeros_like(lower)
    whole = Face(zero, jnp.zeros_like(measure.weights), zero == 0, zero)
    return iterate(lambda state: state[1], narrow, (whole, jnp.array(True)))[0]


def restrict(problem: Problem, face: Face) -> Problem:
    """`problem` without the samples off the face. The base weights are not normalized again."""
    measure, on = problem.measure, face.depth == 0
    weights, logs = jnp.where(on, measure.weights, 0), jnp.where(on, measure.log_weights, -jnp.inf)
    return dataclasses.replace(
        problem, measure=dataclasses.replace(measure, weights=weights, log_weights=logs)
    )


def lift(problem: Problem, face: Face, certificate: Array) -> Array:
    """Turn a certificate for the face into one for all the samples, with largest entry ±1."""

    def lifted() -> Array:
        scores = matmul(problem.values, certificate)
        return certificate + _steepness(problem.measure, face, scores) * face.normal

    certificate = when(jnp.any(certificate != 0) & jnp.any(face.normal != 0), lifted, certificate)
    return divide(certificate, jnp.max(jnp.abs(certificate)))


def _steepness(measure: Measure, face: Face, scores: Array) -> Array:
    """A multiple of the face's depth that puts the scores off the face below all those on it."""
    on = face.depth == 0
    floor = measure.min(jnp.where(measure.support & on, scores, jnp.inf))
    needed = measure.max(jnp.where(measure.support & ~on, divide(scores - floor, -face.depth), 0))[0]
    return jnp.where(needed > 0, 2 * needed, 1)


def _sign(positive: Array, negative: Array, like: Array) -> Array:
    return positive.astype(like.dtype) - negative.astype(like.dtype)
