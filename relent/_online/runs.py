"""Many rounds in one loop."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import jax
from jax import Array

from relent._base import partial_jvp, record, when, with_derivative
from relent._bregman import Geometry
from relent._online.experts import run_experts
from relent._online.rounds import advance, begin
from relent._online.rule import Rule
from relent._online.state import LearnerState


@record
class History:
    """One row per round. Entries that a run does not need are None.

    Attributes:
        losses: The linear losses, or the gradients of a `loss_fn`.
        values: The values of a `loss_fn`.
        scores: The iterates' scores.
        statuses: How each round went.
        inverse_steps: The self-tuned `1/η`.
        gaps: The self-tuning step's gaps.
    """

    losses: Any = None
    values: Array | None = None
    scores: Array | None = None
    statuses: Array
    inverse_steps: Array | None = None
    gaps: Array | None = None


@record
class Run:
    """The `last` state, and each round's iterate and history."""

    last: LearnerState
    iterates: Any
    history: History


_Linearize = Callable[[Array, Any], tuple[Array, Array]]
_Inputs = tuple[Rule, Geometry, LearnerState, Array]


def run(
    rule: Rule, geometry: Geometry, first: LearnerState, data: Any, linearize: _Linearize | None = None
) -> Run:
    """One round for each row of `data`. `linearize(x, row)` gives a loss and its gradient."""

    def one_round(state: LearnerState, row: Any) -> tuple[LearnerState, Any]:
        value, loss = (None, row) if linearize is None else linearize(state.point, row)
        after, report = advance(rule, geometry, state, loss)
        entry = History(
            losses=None if linearize is None else loss,
            values=value,
            # Only the score of a positive coordinate can hold more than the iterate shows.
            scores=state.score if geometry.is_positive else None,
            statuses=report.status,
            inverse_steps=report.inverse_step,
            gaps=report.gap,
        )
        return after, (state.point, entry)

    last, (iterates, history) = jax.lax.scan(one_round, first, data)
    return Run(last=last, iterates=iterates, history=history)


def run_linear(rule: Rule, geometry: Geometry, first: LearnerState, losses: Array) -> Run:
    """`run` for `(T, d)` linear losses, by the fastest route."""
    if not rule.is_hedge:
        return run(rule, geometry, first, losses)
    # As a table, the steps carry the derivatives of whatever the schedule closes over.
    inputs = rule.tabulated(0, len(losses), losses), geometry, first, losses
    return with_derivative(_by_rounds, inputs, _by_sums(*jax.lax.stop_gradient(inputs)))


def scores_of(rule: Rule, geometry: Geometry, iterates: Array, losses: Array) -> Array:
    """The scores of the iterates of a run that did not keep them."""
    if not geometry.is_positive:
        return jax.vmap(geometry.regularizer.score)(iterates)
    first = begin(rule, geometry, iterates[0], iterates[0])
    return cast(Array, run(rule, geometry, first, losses).history.scores)


def _without_scores(rule: Rule, geometry: Geometry, first: LearnerState, losses: Array) -> Run:
    found = run(rule, geometry, first, losses)
    return replace(found, history=replace(found.history, scores=None))


def _by_sums(rule: Rule, geometry: Geometry, first: LearnerState, losses: Array) -> Run:
    """The closed form, unless some round is bad."""
    last, iterates, statuses = run_experts(rule, geometry, first, losses)
    closed = Run(last=last, iterates=iterates, history=History(statuses=statuses))
    return when(~last.ok, lambda: _without_scores(rule, geometry, first, losses), closed)


def _by_rounds(inputs: _Inputs, _: Run, tangents: _Inputs) -> Run:
    """The derivative of `_by_sums`, which is that of the loop."""
    return partial_jvp(lambda data: _without_scores(*data), inputs, tangents)[1]
