"""Many rounds in one loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import partial_jvp, when, with_derivative
from relent._bregman import Geometry, Power, is_softmax
from relent._online.experts import run_experts
from relent._online.rounds import Rule, advance, begin
from relent._online.state import LearnerState


class History(NamedTuple):
    """One row per round. Entries that a run does not need are None."""

    losses: Any
    values: Array | None
    scores: Array | None
    statuses: Array
    inverse_steps: Array | None = None
    gaps: Array | None = None


Run = tuple[LearnerState, Array, History]
Linearize = Callable[[Array, Any], tuple[Array, Array]]


def run(
    rule: Rule, geometry: Geometry, first: LearnerState, data: Any, linearize: Linearize | None = None
) -> Run:
    """The last state, the iterates and the history. `linearize(x, row)` gives a loss and its gradient."""

    def one_round(state: LearnerState, row: Any) -> tuple[LearnerState, tuple[Array, History]]:
        value, loss = (None, row) if linearize is None else linearize(state.point, row)
        after, report = advance(rule, geometry, state, loss)
        # Only the score of a positive coordinate can hold more than the iterate shows.
        score = state.score if isinstance(geometry.regularizer, Power) else None
        return after, (state.point, History(None if linearize is None else loss, value, score, *report))

    last, rows = jax.lax.scan(one_round, first, data)
    return last, *rows


def run_linear(rule: Rule, geometry: Geometry, first: LearnerState, losses: Array) -> Run:
    """`run` for `(T, d)` linear losses, by the fastest route."""
    if rule.step_size is None or not is_softmax(rule.regularizer, rule.domain):
        return run(rule, geometry, first, losses)
    # As a table, the steps carry the derivatives of whatever the schedule closes over.
    inputs = rule.tabulated(0, len(losses), losses), geometry, first, losses
    return with_derivative(_by_rounds, inputs, _by_sums(*jax.lax.stop_gradient(inputs)))


def scores_of(rule: Rule, geometry: Geometry, iterates: Array, losses: Array) -> Array:
    """The scores of the iterates of a run that did not keep them."""
    if not isinstance(rule.regularizer, Power):
        return jax.vmap(geometry.regularizer.score)(iterates)
    scores = run(rule, geometry, begin(rule, geometry, iterates[0], iterates[0]), losses)[2].scores
    assert scores is not None
    return scores


def _without_scores(rule: Rule, geometry: Geometry, first: LearnerState, losses: Array) -> Run:
    last, iterates, history = run(rule, geometry, first, losses)
    return last, iterates, history._replace(scores=None)


def _by_sums(rule: Rule, geometry: Geometry, first: LearnerState, losses: Array) -> Run:
    """The closed form, unless some round is bad."""
    last, iterates, good = run_experts(rule, geometry, first, losses)
    history = History(None, None, None, jnp.zeros(len(losses), jnp.int32))
    return when(~good, lambda: _without_scores(rule, geometry, first, losses), (last, iterates, history))


def _by_rounds(inputs: tuple[Any, ...], _: Run, tangents: tuple[Any, ...]) -> Run:
    """The derivative of `_by_sums`, which is that of the loop."""
    return partial_jvp(lambda data: _without_scores(*data), inputs, tangents)[1]
