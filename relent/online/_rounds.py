"""One round of agile mirror descent or of FTRL, on flat vectors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from relent._failure import isolate
from relent._inputs import as_float, cast_floats
from relent._linalg import divide
from relent._pytree import pytree, select, static
from relent.bregman._arrays import all_finite
from relent.bregman._image import Image, unless
from relent.bregman.domains import Domain, Polytope, Simplex
from relent.bregman.geometry import Geometry, default_options
from relent.bregman.regularizers import Regularizer
from relent.online._tuning import begin_tuning, tune
from relent.online.schedules import Schedule
from relent.online.state import LearnerState, Ledger
from relent.status import Status, is_ok


@pytree
class Rule:
    """A learner's settings. `step_size` is a number, a schedule, or None to tune it."""

    step_size: Array | float | Schedule | None
    regularizer: Regularizer
    domain: Domain | None
    lazy: bool = static()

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


class Round(NamedTuple):
    """How a round went. The self-tuning step also reports its `1/η` and its gap."""

    status: Array
    inverse_step: Array | None = None
    gap: Array | None = None


def begin(rule: Rule, geometry: Geometry, start: Array | None, like: Array) -> LearnerState:
    """The state at `start`, or at the regularizer's minimum over the domain."""
    regularizer, status = geometry.regularizer, geometry.status
    if start is None:
        anchor = jnp.zeros_like(like) - regularizer.origin
        first = geometry.mirror(anchor, geometry.interior(like))
    else:
        good = regularizer.admits(start) & all_finite(regularizer.score(start)) & geometry.contains(start)
        start = isolate(good, start)
        anchor = regularizer.score(start)
        first = Image(start, anchor, unless(good, Status.INVALID_INPUT))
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


def advance(rule: Rule, geometry: Geometry, state: LearnerState, loss: Array) -> tuple[LearnerState, Round]:
    """The state after a round with this linear loss. If the round fails, the iterate stays."""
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
    stayed = state._replace(status=jnp.where(state.ok, status, state.status), failures=state.failures + 1)
    return select(is_ok(status), moved, stayed), report._replace(status=status)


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
