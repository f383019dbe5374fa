"""The `init` and `update` of a learner's optax transformation."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._data import as_float, count_parameters, explained, flatten, unflatten
from relent._failure import first_failure, is_ok, known_failure, verdict
from relent._kernels import stored
from relent._online.ascent import warn_of_ascent
from relent._online.explain import round_fault, start_fault
from relent._online.parameters import as_tree, check_alike
from relent._online.rounds import advance, begin
from relent._online.rule import Rule, call_rule
from relent._online.state import LearnerState


def initial_state(rule: Rule, params: Any) -> LearnerState:
    """The state of a learner that starts at `params`."""
    params = as_tree(params, "params")
    if not count_parameters(params):
        return _idle(params)
    rule, (state, status) = call_rule(_init, rule, (params,), 0, 0)
    if known_failure(status):
        raise explained(status, state, _init_fault, rule, params, wide=rule.narrowed)
    return state


class Update:
    """A learner's update function. It shows its `rule`, so that `play` can run many rounds at once."""

    def __init__(self, rule: Rule, on_failure: Literal["raise", "skip"]) -> None:
        self.rule, self.on_failure = rule, on_failure

    @staticmethod
    def of(learner: object) -> "Update":
        """That of a transformation, under any `jax.jit`. Other wrappers may change it, and are refused."""
        update = getattr(learner, "update", None)
        # The test of a protocol is slow, so it comes second.
        while not isinstance(update, Update) and isinstance(update, jax.stages.Wrapped):
            update = getattr(update, "__wrapped__", None)
        if not isinstance(update, Update):
            raise TypeError(
                "play needs a learner from online.mirror_descent or online.ftrl, whose update only jax.jit "
                "may wrap: its bounds do not hold for a chain. Transform the losses first, or call update in "
                "a loop."
            )
        return update

    def __call__(
        self, updates: Any, state: LearnerState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, LearnerState]:
        if not state.score.size:
            return updates, state
        warn_of_ascent()
        updates = as_tree(updates, "updates", state.point)
        params = None if params is None else as_tree(params, "params", state.point)
        rule, (moves, after, status) = call_rule(_update, self.rule, (updates, state, params), state.count, 1)
        if self.on_failure == "raise" and known_failure(status):
            raise explained(status, after, _update_fault, rule, updates, status, wide=rule.narrowed)
        return moves, after


def _init_fault(failed: LearnerState, rule: Rule, params: Any) -> str:
    start = flatten(params, np.float64 if rule.narrowed else failed.score.dtype)
    return start_fault(rule, start, start, int(failed.status))


def _update_fault(failed: LearnerState, rule: Rule, updates: Any, status: Array) -> str:
    if not failed.started:
        return "The learner never started. Call init outside jit to see why."
    loss = flatten(updates, np.float64 if rule.narrowed else failed.score.dtype)
    return round_fault(rule, loss, int(failed.count), int(status))


def _idle(params: Any) -> LearnerState:
    """The state of a learner with no parameters. Its leaves are distinct, so that it can be donated."""
    return LearnerState(
        point=params,
        score=jnp.zeros(0, jnp.float32),
        count=jnp.zeros((), jnp.int32),
        status=verdict(),
        failures=jnp.zeros((), jnp.int32),
        started=jnp.ones((), bool),
        ledger=None,
        tuning=None,
    )


@jax.jit
def _init(rule: Rule, params: Any) -> tuple[LearnerState, Array]:
    rule, params = stored((rule, params))
    like = flatten(params)
    state = begin(rule, rule.geometry(like), params, like)
    return state._replace(point=unflatten(state.point, params)), state.status


@jax.jit
def _update(rule: Rule, updates: Any, state: LearnerState, params: Any) -> tuple[Any, LearnerState, Array]:
    check_alike(updates, state.point, "updates")
    if params is not None:
        check_alike(params, state.point, "params")
    rule, updates = stored((rule, updates))
    geometry, loss = rule.geometry(state.score), flatten(updates, state.score.dtype)
    # The domain may have changed since the start, as it can under `optax.inject_hyperparams`.
    loss = jnp.where(is_ok(geometry.status), loss, jnp.nan)
    after, report = advance(rule, geometry, state._replace(point=flatten(state.point)), loss, kept=True)
    after = after._replace(point=unflatten(after.point, state.point))

    def move(point: Array, old: Array, like: Array) -> Array:
        is_float = jnp.issubdtype(like.dtype, jnp.floating)
        return (point - as_float(old, point.dtype)).astype(like.dtype if is_float else point.dtype)

    old, like = (state.point, updates) if params is None else (params, params)
    return jax.tree.map(move, after.point, old, like), after, first_failure(geometry.status, report.status)
