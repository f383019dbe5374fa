"""Many rounds in one loop."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from relent._custom import partial_jvp
from relent._loops import when
from relent.bregman.geometry import Geometry, is_softmax
from relent.bregman.powers import Power
from relent.online._experts import run_experts
from relent.online._rounds import Rule, advance, begin
from relent.online.state import LearnerState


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
    if callable(rule.step_size):
        # As a table, the steps carry the derivatives of whatever the schedule closes over.
        counts = jnp.arange(len(losses) + 1, dtype=jnp.int32)
        steps = jax.vmap(rule.step_at, (0, None))(counts, losses)
        rule = dataclasses.replace(rule, step_size=Partial(operator.getitem, steps))
    return _by_sums(rule, geometry, first, losses)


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


@jax.custom_jvp
def _by_sums(rule: Rule, geometry: Geometry, first: LearnerState, losses: Array) -> Run:
    """The closed form, unless some round is bad."""
    last, iterates, good = run_experts(rule, geometry, first, losses)
    history = History(None, None, None, jnp.zeros(len(losses), jnp.int32))
    return when(~good, lambda: _without_scores(rule, geometry, first, losses), (last, iterates, history))


@functools.partial(_by_sums.defjvp, symbolic_zeros=True)
def _by_sums_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Run, Run]:
    # The value must come from the function itself: `vmap` assumes that both batch the same axes.
    return _by_sums(*primals), partial_jvp(lambda data: _without_scores(*data), primals, tangents)[1]
