"""Targets that disagree with the table only by rounding.

A column that is a combination of others, up to the rounding of their entries, is left out of the search
and checked afterwards. A target just outside what the samples reach is moved inside.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, iterate, matmul, select, when
from relent._dual.certificate import shortfall
from relent._dual.hessian import Design, decompose
from relent._dual.iterate import Iterate, Result
from relent._dual.problem import Noise, Options, Problem, Stage, Target

_FLOAT32 = jnp.finfo(jnp.float32)
# A target may be moved by this share of its way to the base mean, which moves the weights by about as much.
_LARGEST_MOVE = 2e-4
# Redundant targets that disagree by more than this share of a column's spread are in real conflict.
_LARGEST_CONFLICT = 1e-2

Search = Callable[[Problem, Array, Array], tuple[Result, Any]]


class Redundancy(NamedTuple):
    """The dependencies among the columns whose targets are hard equalities.

    Attributes:
        dependent: Columns whose removal leaves the others independent.
        projector: Onto the directions in `λ·scale` that move no weight.
        scale: The columns' deviations.
        noise: The rounding of the entries of each column that takes part, and 0 for the others.
    """

    dependent: Array
    projector: Array
    scale: Array
    noise: Array


class Answer(NamedTuple):
    """A search's `result` and `memo`, and the `noise` of the columns that were found redundant."""

    result: Result
    memo: Any
    noise: Array


class _Round(NamedTuple):
    result: Result
    memo: Any
    redundancy: Redundancy
    target: Target
    moving: Array
    moved: Array
    number: Array
    going: Array


def spacing_of(problem: Problem) -> Array:
    """The relative rounding of each column: none for small integers, and float32's if it once was that."""
    values = problem.values
    whole = (values == jnp.round(values)) & (jnp.abs(values) < 2**_FLOAT32.nmant)
    single = jax.lax.reduce_precision(values, _FLOAT32.nexp, _FLOAT32.nmant) == values
    kind = jnp.where(
        whole | ~problem.measure.support[:, None], 0, jnp.where(single, 1, jnp.full_like(values, 2))
    )
    kind = problem.measure.max_across(jnp.max(kind, axis=0))
    return jnp.where(kind == 2, epsilon(values), kind * float(_FLOAT32.eps))


def find_redundancy(problem: Problem, active: Array, spacing: Array | float) -> Redundancy:
    """Factor the table under equal weights, since it is the data that are redundant or not."""
    values, measure, target = problem.values, problem.measure, problem.goal
    assert isinstance(target, Target)
    lower, upper = target.limits
    even = measure.support.astype(values.dtype)
    even = divide(even, measure.sum(even))
    anchor = measure.weigh(even, values)
    centre = measure.weigh(even, values - anchor[None])
    unit = measure.weigh(even, jnp.abs(values - anchor[None]))
    equality = active & (lower == upper) & (target.give == 0)
    design = Design(values, even, anchor, centre, divide(equality.astype(unit.dtype), unit), measure)
    noise = spacing * (jnp.abs(anchor) + unit)
    _, null, scale = decompose(design, jnp.zeros_like(unit), noise * design.inverse_unit)

    def dependencies() -> tuple[Array, Array]:
        # Pivoting picks the column that counts most in each dependency, which leaves the rest well apart.
        order = jax.lax.linalg.lu(null)[2]
        dependent = jnp.argsort(order) < jnp.sum(jnp.any(null != 0, axis=0))
        return dependent, matmul(null, null.T)

    dependent, projector = when(jnp.any(null != 0), dependencies, (equality & False, null))
    involved = jnp.diag(projector) > epsilon(unit) ** 0.5
    return Redundancy(dependent, projector, scale * unit, jnp.where(involved, noise, 0))


def meet_target(problem: Problem, options: Options, active: Array, wanted: Array, search: Search) -> Answer:
    """`search(problem, columns, careful)`: directly, and with care unless that gives a sure answer.

    The careful search leaves out dependent columns, and runs again if rounding stood in the way. If a column
    that was left out misses its target, the next search has it, and finds the certificate.
    """
    given, zero, no = problem.goal, jnp.zeros_like(problem.goal[0]), jnp.array(False)
    assert isinstance(given, Target)
    if options.stage is Stage.DIRECT:
        result, memo = search(problem, active, no)
        return Answer(_clear_proof_only(problem, options, result), memo, zero)

    def attempt(last: _Round) -> _Round:
        careful, posed = last.number > 0, dataclasses.replace(problem, goal=last.target)
        redundancy = when(
            last.number == 1, lambda: find_redundancy(problem, active, options.noise.spacing), last.redundancy
        )
        moving = jnp.where(last.number == 1, active & ~redundancy.dependent, last.moving)
        result, memo = search(posed, moving, careful & wanted)
        direct = _clear_proof_only(posed, options, result)
        unsure = ~careful & wanted & ~result.converged & ~jnp.any(direct.certificate != 0)
        result = result._replace(certificate=jnp.where(careful, result.certificate, direct.certificate))
        missed = jnp.any(moving != active) & result.converged
        missed &= ~_agrees(redundancy, options, last.target, result.iterate)
        target, marginal, proved = when(
            careful & jnp.any(result.certificate != 0) & ~last.moved,
            lambda: _moved_inside(posed, options.noise, result),
            (last.target, no, ~no),
        )
        result = result._replace(certificate=jnp.where(proved, result.certificate, 0))
        moving, going = jnp.where(missed, active, moving), unsure | missed | marginal
        return _Round(result, memo, redundancy, target, moving, last.moved | marginal, last.number + 1, going)

    # Compiled apart, so that it is traced once for its shapes and for the loop.
    search, unknown = jax.jit(search), Redundancy(zero != 0, jnp.diag(zero), zero, zero)
    result, memo = jax.tree.map(jnp.zeros_like, search(problem, active, no))
    first = _Round(result, memo, unknown, given, active, no, jnp.int32(options.stage is Stage.CAREFUL), ~no)
    result, memo, redundancy, _, moving, *_ = iterate(lambda last: last.going, attempt, first)

    reduced, here = jnp.any(moving != active), result.iterate
    # The least multipliers that give these weights, so that duplicates share theirs equally.
    idle = divide(matmul(redundancy.projector, here.multiplier * redundancy.scale), redundancy.scale)
    least = here._replace(
        multiplier=here.multiplier - idle, normalizer=here.normalizer - jnp.sum(idle * here.mean)
    )
    result = result._replace(
        iterate=select(reduced, least, here),
        converged=result.converged & ~(reduced & options.noise.hides_direction),
    )
    noise = jnp.where(reduced, redundancy.noise, 0)
    return Answer(result, memo, noise)


def _clear_proof_only(problem: Problem, options: Options, result: Result) -> Result:
    """`result` without a certificate whose margin any rounding of the table or the target could explain."""
    noise, here, direction = options.noise, result.iterate, result.certificate
    blur = (noise.slack + options.tolerance + noise.spacing) * (jnp.abs(here.mean) + here.spread)
    blur = 4 * jnp.sum(jnp.abs(direction) * (blur + noise.around(here.mean)))
    proves = jnp.any(direction != 0)
    proves = when(proves, lambda: shortfall(problem, here.anchor, direction) > blur, proves)
    return result._replace(certificate=jnp.where(proves, direction, 0))


def _agrees(redundancy: Redundancy, options: Options, target: Target, here: Iterate) -> Array:
    """Whether the targets of dependent columns are consistent, as far as rounding lets that show."""
    noise, projector, scale = options.noise, redundancy.projector, redundancy.scale
    miss = divide((target.lower - here.anchor) - here.drift, scale)
    allowed = noise.around(here.mean) + (noise.slack + options.tolerance) * here.spread + redundancy.noise
    allowed = jnp.minimum(allowed, _LARGEST_CONFLICT * here.spread + 2 * epsilon(miss) * jnp.abs(here.mean))
    conflict = jnp.abs(matmul(projector, jnp.where(scale > 0, miss, 0)))
    return jnp.all((conflict <= matmul(jnp.abs(projector), divide(allowed, scale))) | ~redundancy.dependent)


def _moved_inside(problem: Problem, noise: Noise, result: Result) -> tuple[Target, Array, Array]:
    """The target moved toward the base mean by what rounding explains, if that undoes the certificate.

    Also whether it does, and whether the certificate stands clear of the target's own last digits.
    """
    target, measure, here, direction = problem.goal, problem.measure, result.iterate, result.certificate
    assert isinstance(target, Target)
    (lower, upper), hard = target.limits, target.give == 0
    base = measure.weights / measure.sum(measure.weights)
    drift = measure.weigh(base, problem.values - here.anchor[None])
    slack = noise.around(here.mean) + noise.slack * here.spread
    distance = target.least(direction, here.anchor) - jnp.sum(direction * drift)
    share = jnp.clip(divide(jnp.sum(jnp.abs(direction) * slack), distance), 0, _LARGEST_MOVE)

    def toward_base(limit: Array) -> Array:
        return jnp.where(hard & jnp.isfinite(limit), limit + share * (drift - (limit - here.anchor)), limit)

    moved = target._replace(lower=toward_base(lower))
    if target.upper is not None:
        # Limits on dependent columns can conflict at the base mean too, so ranges also widen.
        room = jnp.minimum(slack, 2e-6 * here.spread + 4 * epsilon(slack) * jnp.abs(here.mean))
        ranged = hard & (lower < upper)
        moved = target._replace(
            lower=jnp.where(ranged, jnp.minimum(lower, moved.lower) - room, moved.lower),
            upper=jnp.where(ranged, jnp.maximum(upper, toward_base(upper)) + room, toward_base(upper)),
        )
    gap = shortfall(problem, here.anchor, direction)
    gained = target.least(direction, here.anchor) - moved.least(direction, here.anchor)
    # Where no weight may vanish, a target on the very edge is infeasible as it stands.
    on_edge = problem.generator.forbids_zero(gap) & (distance > 1e3 * gained)
    marginal = (gap <= gained) & ~on_edge
    digits = 2 * epsilon(gap) * jnp.sum(jnp.abs(direction * here.mean))
    return select(marginal, moved, target), marginal, (gap > digits) | on_edge
