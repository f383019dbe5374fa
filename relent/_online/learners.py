"""Mirror descent and FTRL as optax gradient transformations."""

from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from relent._bregman import Domain, Regularizer, check_pair, explained
from relent._data import as_array, as_float, owned
from relent._failure import SolveError, concrete, is_ok, known_failure
from relent._kernels import stored
from relent._online.calls import call_rule
from relent._online.explain import round_fault, start_fault
from relent._online.optax import Ahead, injectable, warn_of_ascent
from relent._online.rounds import Rule, advance, begin
from relent._online.schedules import Schedule
from relent._online.state import LearnerState
from relent._online.vectors import as_tree, check_alike, flatten, is_empty, unflatten

if TYPE_CHECKING:
    import optax

OnBadStep = Literal["raise", "skip"]


@injectable(lazy=False)
def mirror_descent(
    step_size: ArrayLike | Schedule | None,
    regularizer: Regularizer,
    domain: Domain | None = None,
    lazy: bool = False,
    *,
    on_failure: OnBadStep = "raise",
) -> "optax.GradientTransformationExtraArgs":
    """Agile mirror descent, `x_{t+1} = argmin η_t ℓ_t·x + D(x, x_t)` over the domain.

    `init(params)` starts it at `params`, a pytree that is treated as one vector and must lie in the domain
    and strictly inside the regularizer's own. The state holds the true iterate, and each update is
    `iterate − params`, so the learner goes last in an `optax.chain`.

    **It takes gradients, and descends by itself.** Chain it after `optax.scale_by_adam()`, never after
    `optax.adam(...)` or `optax.sgd(...)`: their output is already negated, so the learner would climb the
    loss. `update` warns when it finds such an optimizer before it in a chain. It ignores extra keywords.

    Args:
        step_size: A number, or a schedule: a function of the count of steps so far.
        regularizer: One from `relent.bregman`.
        domain: One from `relent.bregman`, or None.
        lazy: Carry on from the unprojected point, which is `ftrl`.
        on_failure: A step with a NaN or infinite loss, or with no minimizer, leaves the iterate as it was and
            is recorded in the state's `status` and `failures`. `"raise"` also raises `relent.SolveError` if
            the values are concrete, and `"skip"` does not. A bad start always raises if it is concrete, and
            otherwise makes every update NaN.

    >>> import jax.numpy as jnp, optax
    >>> from relent import bregman, online
    >>> learner = online.mirror_descent(1.0, bregman.NegativeEntropy(), bregman.Simplex())
    >>> weights = jnp.array([0.5, 0.5])
    >>> updates, state = learner.update(jnp.log(jnp.array([1.0, 3.0])), learner.init(weights), weights)
    >>> print(optax.apply_updates(weights, updates).round(6))
    [0.75 0.25]
    """
    # Imported here because it takes longer than all of relent.
    import optax

    check_pair(regularizer, domain)
    if on_failure not in ("raise", "skip"):
        raise ValueError(f"on_failure must be 'raise' or 'skip', not {on_failure!r}.")
    if step_size is None and not lazy:
        raise ValueError("Agile mirror descent needs a step_size. online.ftrl(None, ...) tunes its own.")
    learner = Learner(Rule(_as_step(step_size), regularizer, domain, bool(lazy)), on_failure)
    return optax.GradientTransformationExtraArgs(learner.init, learner.update)


@injectable(lazy=True)
def ftrl(
    step_size: ArrayLike | Schedule | None,
    regularizer: Regularizer,
    domain: Domain | None = None,
    *,
    on_failure: OnBadStep = "raise",
) -> "optax.GradientTransformationExtraArgs":
    """Follow the regularized leader: `x_t` is the projection of the dual point `θ_1 − η_t Σ_{s<t} ℓ_s`.

    `θ_1` is `∇R` at the start, or 0 in a run without one. With `step_size=None` the step tunes itself
    (AdaFTRL): it needs neither the horizon nor the scale of the losses, and costs a second projection each
    round. Everything else is as for `mirror_descent`.
    """
    return mirror_descent(step_size, regularizer, domain, lazy=True, on_failure=on_failure)


def iterate(state: Any) -> Any:
    """A learner's current point, shaped like its parameters, exact where `apply_updates` would round.

    `state` may also be that of an `optax.chain` or `optax.partition` that holds one learner.
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, LearnerState))
    found = [node for node in nodes if isinstance(node, LearnerState)]
    if len(found) != 1:
        raise ValueError(f"state must hold exactly one learner's state, but it holds {len(found)}.")
    return found[0].point


class Learner:
    """The two functions of the transformation. `play` finds the rule through them."""

    def __init__(self, rule: Rule, on_failure: OnBadStep) -> None:
        self.rule, self.on_failure = rule, on_failure

    def init(self, params: Any) -> LearnerState:
        params = as_tree(params, "params")
        if is_empty(params):
            return _idle(params)
        rule, (state, status) = call_rule(_init, self.rule, (params,), 0, 0)
        if known_failure(status):
            failed = concrete(state)
            raise SolveError(explained(rule.narrowed, _init_fault, *concrete((rule, params)), failed), failed)
        return state

    def update(
        self, updates: Any, state: LearnerState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, LearnerState]:
        if not state.score.size:
            return updates, state
        warn_of_ascent()
        updates = as_tree(updates, "updates", state.point)
        params = None if params is None else as_tree(params, "params", state.point)
        rule, (moves, after, status) = call_rule(_update, self.rule, (updates, state, params), state.count, 1)
        if self.on_failure == "raise" and known_failure(status):
            facts, failed = concrete((rule, updates, status)), concrete(after)
            raise SolveError(explained(rule.narrowed, _update_fault, *facts, failed), failed)
        return moves, after


def _init_fault(rule: Rule, params: Any, failed: LearnerState) -> str:
    start = flatten(params, np.float64 if rule.narrowed else failed.score.dtype)
    return start_fault(rule, start, start, int(failed.status))


def _update_fault(rule: Rule, updates: Any, status: Array, failed: LearnerState) -> str:
    if not failed.started:
        return "The learner never started. Call init outside jit to see why."
    loss = flatten(updates, np.float64 if rule.narrowed else failed.score.dtype)
    return round_fault(rule, loss, int(failed.count), int(status))


def _as_step(step_size: Any) -> Any:
    step_size = step_size.schedule if isinstance(step_size, Ahead) else step_size
    if step_size is None or isinstance(step_size, Partial):
        return owned(step_size)
    if callable(step_size):
        return Partial(step_size)
    if np.ndim(step := as_array(step_size, "step_size")):
        raise ValueError(
            f"step_size must be one number or a schedule, not shape {np.shape(step)}. For one step per round "
            "pass `lambda count: steps[count]`, and for many step sizes use jax.vmap."
        )
    return owned(step)


def _idle(params: Any) -> LearnerState:
    """The state of a learner with no parameters. Its leaves are distinct, so that it can be donated."""
    count, status, failures = (jnp.zeros((), jnp.int32) for _ in range(3))
    return LearnerState(
        params, jnp.zeros(0, jnp.float32), count, status, failures, jnp.ones((), bool), None, None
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
    return (
        jax.tree.map(move, after.point, old, like),
        after,
        jnp.where(is_ok(geometry.status), report.status, geometry.status),
    )
