"""Targets on or just past the edge of what the samples reach, along a direction that no column shows."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, record, select, tiny, when
from relent._dual.goals import Target
from relent._dual.hessian import inverse_iteration, least_damping, upper_root
from relent._dual.newton.certificate import on_hard_limits, shortfall
from relent._dual.newton.iterate import Iterate, Result, TableProblem
from relent._dual.options import Noise, Options
from relent._dual.primal import hessian_share

# A target may be moved by this share of its way to the base mean. The weights move a few times as far.
_LARGEST_MOVE = 2e-4
# Where the dtype resolves it, a move of this share of what rounding explains is tried first.
_SLIGHT = 1 / 32
SLIGHT_MOVE, FULL_MOVE = 1, 2
# A range may be widened by this share of its column's spread, which is a few roundings of float32.
_LARGEST_WIDENING = 2e-6
# A target is on the edge, and not merely near the base mean, if that is this many moves away.
_FAR_FROM_BASE = 1e3
# Samples that have lost their weight keep up to this many tolerances of it.
_LEFT_OVER = 30


@record
class Move:
    """A target, as it has been moved toward the base mean.

    Attributes:
        size: 0, `SLIGHT_MOVE` or `FULL_MOVE`.
        made: Whether it has just moved, which undid a certificate.
        on_edge: Whether it came from an edge, and not from a conflict between redundant columns.
        proved: Whether a certificate that remains stands clear of the target's own last digits.
    """

    target: Target
    size: Array
    made: Array
    on_edge: Array
    proved: Array


def clear_certificate(problem: TableProblem, options: Options, result: Result) -> Array:
    """The certificate, unless any rounding of the table or the target could explain its margin."""
    noise, here, direction = options.noise, result.iterate, result.certificate
    blur = (noise.slack + options.tolerance + noise.spacing) * here.magnitude
    blur = 4 * jnp.sum(jnp.abs(direction) * (blur + noise.around(here.mean)))
    proves = when(
        result.is_refuted, lambda: shortfall(problem, here.anchor, direction) > blur, result.is_refuted
    )
    return jnp.where(proves, direction, 0)


def move_inside(problem: TableProblem, noise: Noise, result: Result, last: Move) -> Move:
    """Move the target toward the base mean by what rounding explains, if that undoes the certificate."""
    target, here, direction = problem.goal, result.iterate, result.certificate
    base_mean, slack = _base_mean(problem, here.anchor), noise.around(here.mean) + noise.slack * here.spread
    distance = target.least(direction, here.anchor) - jnp.sum(direction * base_mean)
    gap = shortfall(problem, here.anchor, direction)
    share = jnp.clip(divide(jnp.sum(jnp.abs(direction) * slack), distance), 0, _LARGEST_MOVE)
    slight = (
        (last.size == 0) & (2 * gap <= _SLIGHT * share * distance) & (_SLIGHT * share > epsilon(gap) ** 0.5)
    )
    share = jnp.where(slight, _SLIGHT * share, share)

    def toward_base(limit: Array) -> Array:
        moves = (target.softness == 0) & jnp.isfinite(limit)
        return jnp.where(moves, limit + share * (base_mean - (limit - here.anchor)), limit)

    (lower, upper), moved = target.limits, replace(target, lower=toward_base(target.lower))
    if target.upper is not None:
        # Limits on dependent columns can conflict at the base mean too, so ranges also widen.
        room = jnp.minimum(slack, _LARGEST_WIDENING * here.spread + 4 * epsilon(slack) * jnp.abs(here.mean))
        ranged = (target.softness == 0) & (lower < upper)
        moved = replace(
            target,
            lower=jnp.where(ranged, jnp.minimum(lower, moved.lower) - room, moved.lower),
            upper=jnp.where(ranged, jnp.maximum(upper, toward_base(upper)) + room, toward_base(upper)),
        )
    gained = target.least(direction, here.anchor) - moved.least(direction, here.anchor)
    on_edge = distance > _FAR_FROM_BASE * gained
    # Where no weight may vanish, a target on the very edge is infeasible as it stands.
    forbidden = problem.generator.forbids_zero(gap) & on_edge
    made = (gap <= gained) & ~forbidden
    return Move(
        target=select(made, moved, target),
        size=jnp.where(made, jnp.where(slight, SLIGHT_MOVE, FULL_MOVE), last.size).astype(jnp.int32),
        made=made,
        on_edge=last.on_edge | (made & on_edge),
        proved=(gap > 2 * epsilon(gap) * jnp.sum(jnp.abs(direction * here.mean))) | forbidden,
    )


def is_on_edge(problem: TableProblem, options: Options, result: Result, careful: Array | bool) -> Array:
    """Whether the target of a search that converged lies on an edge.

    There the Hessian is nearly singular, which takes a `careful` search, unless it has counted a density
    that is only just on its limit.
    """
    primal, suspect = result.iterate.primal, careful
    if not problem.generator.is_kl:
        dtype, at_limit = primal.score.dtype, jnp.zeros_like(problem.measure.support)
        for limit in (jnp.asarray(limit, dtype) for limit in problem.generator.limits):
            kink = problem.generator.unclipped.score(jnp.maximum(limit, tiny(limit)))
            at_limit |= (limit < jnp.inf) & (jnp.abs(primal.score - kink) < _LEFT_OVER * options.tolerance)
        suspect |= problem.measure.any(at_limit & problem.measure.support)
        primal = replace(primal, hessian_weights=jnp.where(at_limit, 0, primal.hessian_weights))
    if suspect is False:
        return jnp.array(False)
    here = replace(result.iterate, primal=primal)
    return when(
        suspect & result.converged, lambda: _has_supporting_plane(problem, options, here), jnp.array(False)
    )


def _has_supporting_plane(problem: TableProblem, options: Options, here: Iterate) -> Array:
    """Whether a plane through the target has every admissible mean on one side, and the base mean well so.

    The samples whose weights are free then lie in that plane. So its normal is the part of the multiplier
    along which the Hessian vanishes.
    """
    measure, share = problem.measure, hessian_share(problem.measure, here.primal)
    unit = problem.values.centred(here.anchor).absolute().sums(measure.weights / measure.sum(measure.weights))
    inverse_unit, centre = divide(1, unit), problem.values.centred(here.anchor).sums(share)
    damping = _LEFT_OVER * options.tolerance + least_damping(unit)
    hessian = problem.values.gram(share, here.anchor, centre, inverse_unit, None)
    root = upper_root(hessian + jnp.diag(damping * (1 + jnp.diag(hessian))))
    normal = on_hard_limits(problem.goal, inverse_iteration(root, here.multiplier * unit) * inverse_unit)
    margin = jnp.sum(
        jnp.abs(normal) * (_LEFT_OVER * options.tolerance * unit + epsilon(unit) * here.magnitude)
    )
    distance = problem.goal.least(normal, here.anchor) - jnp.sum(normal * _base_mean(problem, here.anchor))
    return (shortfall(problem, here.anchor, normal) >= -margin) & (distance > _LEFT_OVER * margin)


def _base_mean(problem: TableProblem, anchor: Array) -> Array:
    """The base mean less `anchor`."""
    return problem.values.centred(anchor).sums(
        problem.measure.weights / problem.measure.sum(problem.measure.weights)
    )
