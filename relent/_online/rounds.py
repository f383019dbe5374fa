"""One round of agile mirror descent or of FTRL, on flat vectors."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike

from relent._base import divide, pytree, select, static
from relent._bregman import (
    Domain,
    Geometry,
    Image,
    Polytope,
    Regularizer,
    Simplex,
    all_finite,
    default_options,
    fits_float32,
    unless,
)
from relent._data import as_float, cast_floats
from relent._failure import Status, is_ok, isolate
from relent._online.schedules import Schedule, is_classic
from relent._online.state import LearnerState, Ledger
from relent._online.tuning import begin_tuning, tune
from relent._online.vectors import flatten


@pytree
class Rule:
    """A learner's settings. `step_size` is a number, a schedule, or None to tune it.

    A `narrowed` rule computes in float64 for a caller who gets the results in float32.
    """

    step_size: Array | float | Schedule | None
    regularizer: Regularizer
    domain: Domain | None
    lazy: bool = static()
    narrowed: bool = static(default=False)

    def geometry(self, like: Array) -> Geometry:
        """The regularizer and domain for points like `like`."""
        return Geometry.of(self.regularizer, self.domain, like)

    def step_at(self, count: Array, like: Array) -> Array:
        """The step of the round that follows `count` others. It is NaN if negative."""
        step: Any = self.step_size
        if callable(step):
            # Integers of the iterate's width, since JAX takes the root of an int32 in float32.
            count = count.astype(jnp.int64 if like.dtype.itemsize == 8 else jnp.int32)
            step = cast_floats(step, like)(count)
            if jnp.ndim(step):
                raise ValueError(f"A schedule must return one number, not shape {jnp.shape(step)}.")
        step = as_float(step, like.dtype)
        return jnp.where(step < 0, jnp.nan, step)

    def tabulated(self, first: Array | int, rounds: int, like: Array) -> "Rule":
        """This rule with its schedule as a table, for so many `rounds` after the count `first`."""
        if not callable(self.step_size):
            return self
        return dataclasses.replace(
            self, step_size=Partial(_look_up, _steps(self, first, rounds, like), first)
        )

    def widened(self, first: Array | int, rounds: int) -> "Rule":
        """This rule for a call in float64. A user's schedule is read beforehand, in the user's precision."""
        known = not callable(self.step_size) or is_classic(self.step_size)
        rule = self if known else self.tabulated(first, rounds, jnp.zeros((), jnp.float32))
        return dataclasses.replace(rule, narrowed=True)

    def coarsest(self, point: Any, like: Array) -> DTypeLike:
        """The dtype whose rounding the pytree `point` may show."""
        halves = [x.dtype for x in jax.tree.leaves(point) if x.dtype in (jnp.bfloat16, jnp.float16)]
        dtypes = [*halves, jnp.float32 if self.narrowed else like.dtype]
        return max(dtypes, key=lambda dtype: float(jnp.finfo(dtype).eps))


@jax.jit(static_argnums=2)
def _steps(rule: Rule, first: Array, rounds: int, like: Array) -> Array:
    return jax.vmap(rule.step_at, (0, None))(first + jnp.arange(rounds + 1, dtype=jnp.int32), like)


def _look_up(steps: Array, first: Array, count: Array) -> Array:
    return steps[count - jnp.asarray(first, count.dtype)]


class Round(NamedTuple):
    """How a round went. The self-tuning step also reports its `1/η` and its gap."""

    status: Array
    inverse_step: Array | None = None
    gap: Array | None = None


def begin(rule: Rule, geometry: Geometry, start: Any, like: Array) -> LearnerState:
    """The state at the pytree `start`, or for None at the regularizer's minimum over the domain."""
    regularizer, status = geometry.regularizer, geometry.status
    if start is None:
        anchor = jnp.zeros_like(like) - regularizer.origin
        first = geometry.mirror(anchor, geometry.interior(like))
    else:
        start, given = flatten(start, like.dtype), rule.coarsest(start, like)
        good = regularizer.admits(start) & all_finite(regularizer.score(start))
        good &= geometry.contains(start, given)
        start = isolate(good, start)
        anchor = regularizer.score(start)
        first = Image(start, anchor, jnp.int32(Status.SOLVED.value))
        if jnp.finfo(given).bits == 16:
            # Half precision leaves a point visibly outside the domain.
            first = geometry.mirror(anchor, start)
        first = first._replace(status=unless(good, Status.INVALID_INPUT, first.status))
    status, count = jnp.where(is_ok(status), first.status, status), jnp.int32(0)
    if rule.step_size is not None:
        status = jnp.where(
            is_ok(status), unless(rule.step_at(count, like) < jnp.inf, Status.INVALID_INPUT), status
        )
    point = jnp.where(is_ok(status), first.point, jnp.nan)
    ledger = None
    if rule.lazy:
        domain, zeros = geometry.domain, jnp.zeros_like(like)
        multiplier = jnp.zeros_like(domain.row_limits[0]) if isinstance(domain, Polytope) else None
        ledger = Ledger(anchor, zeros, zeros, multiplier)
    tuning = begin_tuning(geometry, point) if rule.step_size is None else None
    return LearnerState(point, first.score, count, status, count, is_ok(status), ledger, tuning)


def advance(
    rule: Rule, geometry: Geometry, state: LearnerState, loss: Array, kept: bool = False
) -> tuple[LearnerState, Round]:
    """The state after a round with this linear loss. If the round fails, the iterate stays.

    `kept` says that the caller holds the state until the next round.
    """
    usable = all_finite(loss) & state.started
    loss = centred(geometry, jnp.where(usable, loss, 0))
    ledger, tuning, report = state.ledger, state.tuning, Round(state.status)
    if ledger is None:
        base, direction, step = state.score, loss, rule.step_at(state.count, loss)
    else:
        if tuning is None:
            step = rule.step_at(state.count + 1, loss)
        else:
            tuning, inverse_step, gap = tune(geometry, tuning, state.point, state.score, loss)
            step, report = divide(1, tuning.inverse_step), Round(state.status, inverse_step, gap)
        ledger = Ledger(ledger.anchor, *add_exactly(ledger.total, ledger.carry, loss), ledger.multiplier)
        base, direction = ledger.anchor, centred(geometry, ledger.total) + ledger.carry
    usable &= all_finite(step * direction)
    score = base - jnp.where(usable, step, 0) * jnp.where(usable, direction, 0)

    image = geometry.mirror(score, state.point, default_options(loss, ledger and ledger.multiplier))
    status = unless(usable, Status.INVALID_INPUT, image.status)
    if ledger is not None:
        ledger = ledger._replace(multiplier=jax.lax.stop_gradient(image.multiplier))
    moved = state._replace(
        point=image.point, score=image.score, count=state.count + 1, ledger=ledger, tuning=tuning
    )
    if rule.narrowed:
        moved, fits = _in_float32(moved) if kept else (moved, fits_float32(moved.point))
        status = unless(fits | ~is_ok(status), Status.INVALID_INPUT, status)
    stayed = state._replace(status=jnp.where(state.ok, status, state.status), failures=state.failures + 1)
    return select(is_ok(status), moved, stayed), report._replace(status=status)


def _in_float32(state: LearnerState) -> tuple[LearnerState, Array]:
    """A float64 `state` whose sum of losses will lose nothing in float32, and whether its numbers fit."""
    fits = fits_float32((state.point, state.ledger, state.tuning))
    if state.ledger is None:
        return state, fits
    total, carry = state.ledger.total, state.ledger.carry
    form, size = jnp.finfo(jnp.float32), jnp.max(jnp.abs(total))
    rounded = jax.lax.reduce_precision(total, form.nexp, form.nmant)
    ledger = state.ledger._replace(total=rounded, carry=carry + (total - rounded))
    return state._replace(ledger=ledger), fits & ((size == 0) | (size * float(form.eps) > float(form.tiny)))


def centred(geometry: Geometry, losses: Array) -> Array:
    """On a simplex, `losses` less the least of each. That moves no iterate, and saves digits."""
    if not isinstance(geometry.domain, Simplex):
        return losses
    return losses - jnp.min(losses, axis=-1, keepdims=True)


def add_exactly(total: Array, carry: Array, addend: Array) -> tuple[Array, Array]:
    """`total + carry + addend` as a float and what its rounding drops, by Knuth's error-free sum."""
    rough = total + addend
    taken = rough - total
    carry += (total - (rough - taken)) + (addend - taken)
    total = rough + carry
    return total, carry - (total - rough)
