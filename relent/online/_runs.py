"""Many rounds in one loop."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from relent._loops import when
from relent.bregman._kernel import as_one_kernel, with_derivatives_of
from relent.bregman.domains import Polytope
from relent.bregman.geometry import Geometry
from relent.bregman.powers import Power
from relent.bregman.regularizers import Euclidean
from relent.online._experts import has_closed_form, run_experts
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

    last, (iterates, history) = jax.lax.scan(one_round, first, data)
    return last, iterates, history


def run_linear(rule: Rule, geometry: Geometry, first: LearnerState, losses: Array) -> Run:
    """`run` for `(T, d)` linear losses, by the fastest route."""
    if not isinstance(rule.regularizer, Euclidean | Power) or isinstance(rule.domain, Polytope):
        return run(rule, geometry, first, losses)
    if callable(rule.step_size):
        # A table keeps the user's code out of the loop.
        steps = jax.vmap(lambda count: rule.step_at(count, losses))(
            jnp.arange(len(losses) + 1, dtype=jnp.int32)
        )
        rule = dataclasses.replace(rule, step_size=Partial(_look_up, steps))
    if has_closed_form(rule):
        return with_derivatives_of(_without_scores, _summed, rule, geometry, first, losses)
    return as_one_kernel(run, first.score, rule, geometry, first, losses)


def scores_of(rule: Rule, geometry: Geometry, iterates: Array, losses: Array) -> Array:
    """The scores of the iterates of a run that did not keep them."""
    if not isinstance(rule.regularizer, Power):
        return jax.vmap(geometry.regularizer.score)(iterates)
    scores = run(rule, geometry, begin(rule, geometry, iterates[0], iterates[0]), losses)[2].scores
    assert scores is not None
    return scores


def _look_up(steps: Array, count: Array) -> Array:
    return steps[count]


def _without_scores(rule: Rule, geometry: Geometry, first: LearnerState, losses: Array) -> Run:
    last, iterates, history = run(rule, geometry, first, losses)
    return last, iterates, history._replace(scores=None)


def _summed(rule: Rule, geometry: Geometry, first: LearnerState, losses: Array) -> Run:
    """The closed form, unless some round is bad."""
    last, iterates, good = run_experts(rule, geometry, first, losses)
    history = History(None, None, None, jnp.zeros(len(losses), jnp.int32))
    return when(~good, lambda: _without_scores(rule, geometry, first, losses), (last, iterates, history))
