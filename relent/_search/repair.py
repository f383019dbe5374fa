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
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import divide, epsilon, matmul
from relent._gaussian import factors
from relent._search import parameters as _parameters
from relent._search.adaptation import over_root, whitened
from relent._search.state import State
from relent._search.told import Told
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
# Clipping throws candidates out of a valley if their squared whitened moves are this many times their own.
_THROWN = 8


class Repair(NamedTuple):
    """What a generation shows of its constraints.

    Attributes:
        found: Whether any constraint was met. It is Python's `False` if none can have been.
        drawn: The `(n, d)` whitened candidates, as they were drawn if that can be told.
        targets: The `(n, d)` whitened points toward which the mean may move.
        shares: Their `(n,)` weights in its step.
        lower: The `(d,)` bounds that were met, and `−inf` elsewhere.
        upper: Likewise, with `+inf`.
        narrowing: The change of the whitened covariance across the constraints.
    """

    found: Array | bool
    drawn: Array
    targets: Array
    shares: Array
    lower: Array
    upper: Array
    narrowing: Array


def as_drawn(state: State, told: Told, means: Array, weights: Weights) -> Repair:
    """The record of candidates that are just as `ask` drew them. `means` is `(1, d)`, or one for each."""
    points, unbounded = whitened(state, told.rows - means), jnp.full_like(told.rows[0], jnp.inf)
    return Repair(False, points, points, weights.toward, -unbounded, unbounded, jnp.zeros_like(state.factor))


def detect(state: State, told: Told, means: Array, weights: Weights, use: Callable[[Repair], T]) -> T:
    """`use` of the record of candidates that may have been repaired. It is cheap if they were not."""
    deviations, offsets = _parameters.flatten(state.std)[None], told.rows - means
    paired = told.known & _partners(told.known)
    sizes = jnp.max(jnp.abs(means), axis=0, keepdims=True)
    rounding = 4 * epsilon(offsets) * (sizes + 6 * deviations)
    # Candidates that were only told out of order still cancel over the whole population.
    imbalance = matmul(paired.astype(offsets.dtype), offsets)
    repaired = jnp.abs(imbalance)[None] > len(paired) ** 0.5 * rounding

    def explain() -> T:
        moves = told.rows - means
        moves += _partners(moves)
        real = paired[:, None] & repaired & (jnp.abs(moves) > rounding)
        return use(_explain(state, told, means, weights, jnp.where(real, moves, 0), deviations))

    return jax.lax.cond(jnp.any(repaired), explain, lambda: use(as_drawn(state, told, means, weights)))


def confine(state: State, repair: Repair, means: Array, steps: Array) -> Array:
    """What is left of whitened `(m, d)` `steps` from `means`, once both ends are clipped to the bounds."""
    if repair.found is False:
        return steps
    starts = clip(repair, means)
    offsets = factors.apply(state.factor, steps) + (means - starts)
    clipped = whitened(state, jnp.clip(offsets, repair.lower[None] - starts, repair.upper[None] - starts))
    return jnp.where(repair.found, clipped, steps)


def clip(repair: Repair, rows: Array) -> Array:
    """`(d,)` or `(m, d)` `rows`, within the bounds that were met."""
    return jnp.clip(rows, factors.like_rows(repair.lower, rows), factors.like_rows(repair.upper, rows))


def _explain(
    state: State, told: Told, means: Array, weights: Weights, moves: Array, deviations: Array
) -> Repair:
    """The record of a generation in which each candidate's pair was moved by `moves` in all."""
    known, dtype = told.known[:, None], moves.dtype
    clips = jnp.where(jnp.abs(moves) > _LEAST_CLIP * deviations, moves, 0)
    lower, raised, shared_low = _lowest(told.rows, known, clips > 0)
    upper, lowered, shared_high = _lowest(-told.rows, known, clips < 0)
    clipped = raised & lowered & jnp.any(clips != 0, axis=0)
    lower = jnp.where(clipped & (shared_low | jnp.any(clips > 0, axis=0)), lower, -jnp.inf)
    upper = jnp.where(clipped & (shared_high | jnp.any(clips < 0, axis=0)), -upper, jnp.inf)
    pushes = jnp.where(clipped[None], 0, moves)
    pushed = jnp.sum(whitened(state, pushes) ** 2, axis=1) > _LEAST_REPAIR**2
    pushes, oblique = jnp.where(pushed[:, None], pushes, 0), jnp.any(pushed)

    # A repair shortens an offset, so the longer one of a pair is the nearer to what was drawn.
    starts = jnp.clip(means, lower[None], upper[None])
    offsets = jnp.where(known, told.rows - starts, 0)
    mirrored = -_partners(offsets)
    cut = clipped[None] & (clips != 0) & (jnp.abs(mirrored) > jnp.abs(offsets))
    cut |= (pushes != 0) & (jnp.sum(pushes / deviations * (offsets + mirrored), axis=1) < 0)[:, None]
    drawn = whitened(state, jnp.where(cut, mirrored, offsets))

    preference = weights.toward - weights.away
    near_upper, near_lower = (
        gap < _REACH * deviations for gap in (upper[None] - starts, starts - lower[None])
    )
    sides = near_upper.astype(dtype) - near_lower.astype(dtype)
    least = _LEAST_PREFERENCE / len(lower) ** 0.5 * jnp.mean(jnp.abs(sides), axis=0)
    wide = clipped & shared_low & shared_high & (upper > lower)
    loads = _BOUND_RATE * (least - matmul(preference, sides * offsets / deviations))
    narrowing = loads = loads - _WIDE_RATE * wide.astype(dtype)
    points = whitened(state, offsets)
    if state.factor.ndim == 2:
        # Thrown candidates are bad for that reason alone, and widening would drive the mean ever further off.
        own = jnp.sum(jnp.where(cut, (mirrored - offsets) / deviations, 0) ** 2)
        throws = jnp.sum((points - drawn) ** 2)
        credit = jnp.where(throws > own, jnp.minimum(_THROWN * divide(own, throws) - 1, 1), 1)
        loads = jnp.where(loads > 0, credit * loads, loads)
        narrowing = factors.scatter(state.factor / deviations.T, loads, state.factor)

    # A projection pushes along the constraint's normal.
    normals = _unit_rows(factors.apply(state.factor.T, _unit_rows(pushes)))
    loads = matmul(normals, factors.whiten(state.factor, matmul(preference, offsets)))
    loads *= _OBLIQUE_RATE / jnp.sqrt(jnp.maximum(jnp.sum(pushed, dtype=dtype), 1))
    narrowing += factors.scatter(normals, loads, state.factor)

    # Only bounds can be imposed on the mean. Otherwise it moves toward the better of each pair as told,
    # which is the usual step if neither was repaired, and cannot leave a convex set.
    targets = jnp.where(oblique, points, drawn)
    shares = jnp.where(oblique, jnp.maximum(weights.toward - _partners(weights.toward), 0), weights.toward)
    return Repair(oblique | jnp.any(clipped), drawn, targets, shares, lower, upper, narrowing)


def _lowest(rows: Array, known: Array, raised: Array) -> tuple[Array, Array, Array]:
    """Each column's least value, whether every `raised` pair has it, and whether several rows do."""
    least = jnp.min(jnp.where(known, rows, jnp.inf), axis=0)
    there = known & (rows <= (least + 2 * epsilon(least) * jnp.abs(least))[None])
    return least, jnp.all(~raised | there | _partners(there), axis=0), jnp.sum(there, axis=0) > 1


def _unit_rows(rows: Array) -> Array:
    """`rows` at length 1, however small they are. Zero ones stay so."""
    rows = divide(rows, stop_gradient(jnp.max(jnp.abs(rows), axis=1, keepdims=True)))
    return over_root(rows, jnp.sum(rows**2, axis=1, keepdims=True))


def _partners(rows: Array) -> Array:
    """Each row's partner, and zeros for the last of an odd number."""
    even = len(rows) // 2 * 2
    swapped = rows[:even].reshape(even // 2, 2, *rows.shape[1:])[:, ::-1].reshape(rows[:even].shape)
    return jnp.concatenate([swapped, jnp.zeros_like(rows[even:])])
