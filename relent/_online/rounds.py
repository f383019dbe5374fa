"""One round of agile mirror descent or of FTRL, on flat vectors."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import divide, record, select
from relent._bregman import Geometry
from relent._data import fits_float32, flatten
from relent._failure import first_failure, is_ok, verdict
from relent._kernels import add_exactly, all_finite
from relent._online.rule import Rule
from relent._online.state import LearnerState, Ledger
from relent._online.tuning import begin_tuning, tune


@record
class Round:
    """How a round went. The self-tuning step also reports its `1/η` and its gap."""

    status: Array
    inverse_step: Array | None = None
    gap: Array | None = None


def begin(rule: Rule, geometry: Geometry, start: Any, like: Array) -> LearnerState:
    """The state at the pytree `start`, or for None at the regularizer's minimum over the domain."""
    if start is None:
        first, anchor = geometry.minimum(like)
    else:
        first, anchor = geometry.admit(flatten(start, like.dtype), rule.coarsest(start, like))
    status, zero = first_failure(geometry.status, first.status), jnp.int32(0)
    if rule.step_size is not None:
        status = first_failure(status, verdict(valid=rule.step_at(zero, like) < jnp.inf))
    point, zeros = jnp.where(is_ok(status), first.point, jnp.nan), jnp.zeros_like(like)
    ledger = Ledger(anchor=anchor, total=zeros, carry=zeros, multiplier=geometry.zero_multiplier())
    return LearnerState(
        point=point,
        score=first.score,
        count=zero,
        status=status,
        failures=zero,
        started=is_ok(status),
        ledger=ledger if rule.lazy else None,
        tuning=begin_tuning(geometry, point) if rule.step_size is None else None,
    )


def advance(
    rule: Rule, geometry: Geometry, state: LearnerState, loss: Array, kept: bool = False
) -> tuple[LearnerState, Round]:
    """The state after a round with this linear loss. If the round fails, the iterate stays.

    `kept` says that the caller holds the state until the next round.
    """
    usable = all_finite(loss) & state.started
    loss = geometry.centred(jnp.where(usable, loss, 0))
    ledger, tuning, inverse_step, gap = state.ledger, state.tuning, None, None
    if tuning is None:
        step = rule.step_at(state.count + 1 if rule.lazy else state.count, loss)
    else:
        tuning, inverse_step, gap = tune(geometry, tuning, state.point, state.score, loss)
        step = divide(1, tuning.inverse_step)
    # Agile descent steps from the iterate along this loss, and FTRL from the start along the sum of all.
    origin, direction = state.score, loss
    if ledger is not None:
        total, carry = add_exactly(ledger.total, ledger.carry, loss)
        ledger = ledger._replace(total=total, carry=carry)
        origin, direction = ledger.anchor, geometry.centred(total) + carry
    usable &= all_finite(step * direction)
    score = origin - jnp.where(usable, step, 0) * jnp.where(usable, direction, 0)

    found = geometry.mirror(score, state.point, None if ledger is None else ledger.multiplier)
    status = first_failure(verdict(valid=usable), found.status)
    if ledger is not None:
        ledger = ledger._replace(multiplier=jax.lax.stop_gradient(found.multiplier))
    moved = state._replace(
        point=found.point, score=found.score, count=state.count + 1, ledger=ledger, tuning=tuning
    )
    if rule.narrowed:
        moved, fits = _in_float32(moved) if kept else (moved, fits_float32(moved.point))
        status = first_failure(status, verdict(valid=fits))
    stayed = state._replace(status=first_failure(state.status, status), failures=state.failures + 1)
    return select(is_ok(status), moved, stayed), Round(status=status, inverse_step=inverse_step, gap=gap)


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
