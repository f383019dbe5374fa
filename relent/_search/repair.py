"""Learning from candidates that were clipped, or otherwise repaired, between `ask` and `tell`.

Candidates are drawn in mirrored pairs, so a pair whose offsets do not cancel was repaired. If in some
coordinate only the lowest or highest values were moved, those are the bounds, and a clipped offset is
the negative of its partner's. The search then learns from the candidates as they were drawn, since
clipping may throw them far across a narrow valley, and keeps its mean within the bounds. Any
other repair is taken for a projection onto a convex set.

A bound that holds the mean back costs reward in proportion to the deviation across it, and near the
optimum the other directions cost only its square. So that they are not drowned, the distribution
narrows across a bound, by conditioning, for as long as the better candidates are those nearer to it.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import divide, epsilon, matmul, record
from relent._data import flatten
from relent._gaussian import like_rows, matvec, scatter_matrix, whiten
from relent._search.adaptation import divide_by_root, whitened
from relent._search.generation import Generation
from relent._search.state import State
from relent._search.weights import Weights

T = TypeVar("T")

# Smaller moves, in deviations, are taken for rounding: of one coordinate, and of a whitened candidate.
_LEAST_CLIP, _LEAST_REPAIR = 1e-3, 0.3
# The share of its variance that a direction loses: for each deviation by which good candidates lie
# further out than bad ones, at a bound or at another constraint; and if it reaches past both bounds.
_BOUND_RATE, _OBLIQUE_RATE, _WIDE_RATE = 0.5, 0.3, 0.3
# A mean more than this many deviations from a bound is not held back by it.
_REACH = 2
# Chance alone would narrow a direction for good, so this much preference, over `√d`, counts for nothing.
_LEAST_PREFERENCE = 0.3
# Clipping has left a valley if the candidates' squared whitened moves are this many times their own.
_MOST_DISTORTION = 8
# A pair cancels to within this many roundings of its candidates, which lie within so many deviations.
_ROUNDINGS, _FARTHEST_DRAW = 4, 6


@record
class Repair:
    """What a generation shows of its constraints.

    Attributes:
        found: Whether there is any constraint. It is Python's `False` if there cannot be.
        foreign: Whether one was met that is not among the state's bounds.
        drawn: The `(n, d)` whitened candidates, as they were drawn if that can be told.
        targets: The `(n, d)` whitened points toward which the mean may move.
        shares: Their `(n,)` weights in its step.
        lower: The `(d,)` bounds that are known or were met, and `−inf` elsewhere.
        upper: Likewise, with `+inf`.
        narrowing: The change of the whitened covariance across the constraints.
    """

    found: Array | bool
    foreign: Array | bool
    drawn: Array
    targets: Array
    shares: Array
    lower: Array
    upper: Array
    narrowing: Array

    def clip(self, rows: Array) -> Array:
        """`(d,)` or `(m, d)` `rows`, within the bounds that were met."""
        return jnp.clip(rows, like_rows(self.lower, rows), like_rows(self.upper, rows))

    def confine(self, state: State, means: Array, steps: Array) -> Array:
        """What is left of whitened `(m, d)` `steps` from `means`, once both of their ends are clipped."""
        if self.found is False:
            return steps
        starts = self.clip(means)
        offsets = matvec(state.factor, steps) + (means - starts)
        clipped = whitened(state, jnp.clip(offsets, self.lower[None] - starts, self.upper[None] - starts))
        return jnp.where(self.found, clipped, steps)


@record
class _Bounds:
    """The bounds that a generation met, each `(d,)`.

    Attributes:
        lower: As in `Repair`.
        upper: As in `Repair`.
        clipped: Whether clipping explains a coordinate's moves.
        spanned: Whether several candidates lie on each of its two bounds.
    """

    lower: Array
    upper: Array
    clipped: Array
    spanned: Array


def bounds_of(state: State) -> tuple[Array, Array]:
    """The `(d,)` bounds that the state holds, which are infinite if it has none."""
    unbounded = jnp.full(len(state.factor), jnp.inf, state.factor.dtype)
    return (-unbounded, unbounded) if state.bounds is None else (state.bounds[0], state.bounds[1])


def no_repair(state: State, generation: Generation, means: Array, weights: Weights) -> Repair:
    """The record of candidates that are just as `ask` drew them. `means` is `(1, d)`, or one for each."""
    points, (lower, upper) = whitened(state, generation.rows - means), bounds_of(state)
    return Repair(
        found=False if state.bounds is None else jnp.array(True),
        foreign=False,
        drawn=points,
        targets=points,
        shares=weights.positive,
        lower=lower,
        upper=upper,
        narrowing=jnp.zeros_like(state.factor),
    )


def detect_repair(
    state: State, generation: Generation, means: Array, weights: Weights, use: Callable[[Repair], T]
) -> T:
    """`use` of the record of candidates that may have been repaired. It is cheap if they were not."""
    deviations, offsets = flatten(state.std)[None], generation.rows - means
    paired = generation.known & _partners(generation.known)
    sizes = jnp.max(jnp.abs(means), axis=0, keepdims=True)
    rounding = _ROUNDINGS * epsilon(offsets) * (sizes + _FARTHEST_DRAW * deviations)
    # Candidates that were only told out of order still cancel over the whole population.
    imbalance = matmul(paired.astype(offsets.dtype), offsets)
    repaired = jnp.abs(imbalance)[None] > len(paired) ** 0.5 * rounding

    def infer() -> T:
        moves = generation.rows - means
        moves += _partners(moves)
        real = paired[:, None] & repaired & (jnp.abs(moves) > rounding)
        return use(_infer(state, generation, means, weights, jnp.where(real, moves, 0), deviations))

    return jax.lax.cond(jnp.any(repaired), infer, lambda: use(no_repair(state, generation, means, weights)))


def _infer(
    state: State, generation: Generation, means: Array, weights: Weights, moves: Array, deviations: Array
) -> Repair:
    """The record of a generation in which each candidate's pair was moved by `moves` in all."""
    clips = jnp.where(jnp.abs(moves) > _LEAST_CLIP * deviations, moves, 0)
    bounds = _find_bounds(generation, clips)
    pushes = jnp.where(bounds.clipped[None], 0, moves)
    pushed = jnp.sum(whitened(state, pushes) ** 2, axis=1) > _LEAST_REPAIR**2
    pushes, oblique = jnp.where(pushed[:, None], pushes, 0), jnp.any(pushed)

    # A repair shortens an offset, so the longer one of a pair is the nearer to what was drawn.
    starts = jnp.clip(means, bounds.lower[None], bounds.upper[None])
    offsets = jnp.where(generation.known[:, None], generation.rows - starts, 0)
    mirrored = -_partners(offsets)
    cut = bounds.clipped[None] & (clips != 0) & (jnp.abs(mirrored) > jnp.abs(offsets))
    cut |= (pushes != 0) & (jnp.sum(pushes / deviations * (offsets + mirrored), axis=1) < 0)[:, None]
    points, drawn = whitened(state, offsets), whitened(state, jnp.where(cut, mirrored, offsets))

    preference = weights.positive - weights.negative
    narrowing = _variance_changes(bounds, starts, offsets, deviations, preference)
    if state.factor.ndim == 2:
        shortened = jnp.where(cut, (mirrored - offsets) / deviations, 0)
        rates = _limit_widening(narrowing, shortened, points - drawn)
        narrowing = scatter_matrix(state.factor / deviations.T, rates, state.factor)
    narrowing += _across_normals(state.factor, pushes, pushed, matmul(preference, offsets))

    # Only bounds can be imposed on the mean. Otherwise it moves toward the better of each pair as told,
    # which is the usual step if neither was repaired, and cannot leave a convex set.
    of_pairs = jnp.maximum(weights.positive - _partners(weights.positive), 0)
    lower, upper = bounds_of(state)
    foreign = oblique | jnp.any((bounds.lower > lower) | (bounds.upper < upper))
    return Repair(
        found=foreign | (state.bounds is not None),
        foreign=foreign,
        drawn=drawn,
        targets=jnp.where(oblique, points, drawn),
        shares=jnp.where(oblique, of_pairs, weights.positive),
        lower=jnp.maximum(bounds.lower, lower),
        upper=jnp.minimum(bounds.upper, upper),
        narrowing=narrowing,
    )


def _find_bounds(generation: Generation, clips: Array) -> _Bounds:
    """A coordinate was clipped if every pair that it moved has a member at its least or greatest value."""
    lower, raised, shared_low = _lowest(generation.rows, generation.known[:, None], clips > 0)
    upper, lowered, shared_high = _lowest(-generation.rows, generation.known[:, None], clips < 0)
    clipped = raised & lowered & jnp.any(clips != 0, axis=0)
    lower = jnp.where(clipped & (shared_low | jnp.any(clips > 0, axis=0)), lower, -jnp.inf)
    upper = jnp.where(clipped & (shared_high | jnp.any(clips < 0, axis=0)), -upper, jnp.inf)
    spanned = clipped & shared_low & shared_high & (upper > lower)
    return _Bounds(lower=lower, upper=upper, clipped=clipped, spanned=spanned)


def _variance_changes(
    bounds: _Bounds, starts: Array, offsets: Array, deviations: Array, preference: Array
) -> Array:
    """Each variance's `(d,)` relative change: a loss where the better candidates lie toward a near bound."""
    gaps = bounds.upper[None] - starts, starts - bounds.lower[None]
    near_upper, near_lower = ((gap < _REACH * deviations).astype(offsets.dtype) for gap in gaps)
    sides = near_upper - near_lower
    least = _LEAST_PREFERENCE / offsets.shape[1] ** 0.5 * jnp.mean(jnp.abs(sides), axis=0)
    changes = _BOUND_RATE * (least - matmul(preference, sides * offsets / deviations))
    return changes - _WIDE_RATE * bounds.spanned.astype(offsets.dtype)


def _limit_widening(changes: Array, moves: Array, whitened_moves: Array) -> Array:
    """`changes`, with any widening reduced or reversed if clipping took candidates out of a valley.

    They are bad for that reason alone, and widening would drive the mean ever further off. `moves` are in
    each coordinate's own deviations.
    """
    own, white = jnp.sum(moves**2), jnp.sum(whitened_moves**2)
    credit = jnp.where(white > own, jnp.minimum(_MOST_DISTORTION * divide(own, white) - 1, 1), 1)
    return jnp.where(changes > 0, credit * changes, changes)


def _across_normals(factor: Array, pushes: Array, pushed: Array, preferred: Array) -> Array:
    """The narrowing across other constraints than bounds. A projection pushes along the normal."""
    normals = _unit_rows(matvec(factor.T, _unit_rows(pushes)))
    rates = matmul(normals, whiten(factor, preferred))
    rates *= _OBLIQUE_RATE / jnp.sqrt(jnp.maximum(jnp.sum(pushed, dtype=pushes.dtype), 1))
    return scatter_matrix(normals, rates, factor)


def _lowest(rows: Array, known: Array, raised: Array) -> tuple[Array, Array, Array]:
    """Each column's least value, whether every `raised` pair has it, and whether several rows do."""
    least = jnp.min(jnp.where(known, rows, jnp.inf), axis=0)
    there = known & (rows <= (least + 2 * epsilon(least) * jnp.abs(least))[None])
    return least, jnp.all(~raised | there | _partners(there), axis=0), jnp.sum(there, axis=0) > 1


def _unit_rows(rows: Array) -> Array:
    """`rows` at length 1, however small they are. Zero ones stay so."""
    rows = divide(rows, stop_gradient(jnp.max(jnp.abs(rows), axis=1, keepdims=True)))
    return divide_by_root(rows, jnp.sum(rows**2, axis=1, keepdims=True))


def _partners(rows: Array) -> Array:
    """Each row's partner, and zeros for the last of an odd number."""
    even = len(rows) // 2 * 2
    swapped = rows[:even].reshape(even // 2, 2, *rows.shape[1:])[:, ::-1].reshape(rows[:even].shape)
    return jnp.concatenate([swapped, jnp.zeros_like(rows[even:])])
