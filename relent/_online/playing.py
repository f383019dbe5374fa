"""A whole run of a learner, as one compiled loop."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from relent._base import concrete, is_traced, is_transformed
from relent._bregman import Geometry
from relent._data import (
    as_array,
    as_coordinates,
    as_float,
    call,
    call_wide,
    cast_floats,
    count_parameters,
    explained,
    flatten,
    needs_float64,
    owned,
    unflatten,
    working_dtype,
)
from relent._failure import is_ok, isolate, known_failure
from relent._kernels import all_finite, stored
from relent._online.experts import run_experts
from relent._online.explain import round_fault, start_fault
from relent._online.parameters import as_tree
from relent._online.rounds import begin
from relent._online.rule import Rule, call_rule
from relent._online.runs import History, Run, run, run_linear
from relent._online.state import LearnerState
from relent._online.trace import Trace
from relent._online.transformation import Update

if TYPE_CHECKING:
    import optax


def play(
    learner: "optax.GradientTransformation",
    losses: Any,
    *,
    loss_fn: Callable[[Any, Any], Array] | None = None,
    start: Any = None,
    on_failure: Literal["raise", "nan", "skip"] | None = None,
) -> Trace:
    """Run `learner` for `T` rounds. It works under `jit`, `vmap` and `grad`.

    Args:
        learner: The result of `mirror_descent` or `ftrl`. Its `update` may be wrapped in `jax.jit`.
        losses: `(T, d)` linear losses. With `loss_fn`, any array or pytree of data with `T` rows.
        loss_fn: A convex `loss_fn(x, losses[t])`, which is linearized at each iterate. Each new function
            object compiles anew.
        start: The first iterate; with `loss_fn` it may be a pytree. The default is the minimum of the
            regularizer over the domain. It is needed if there is none, or if only it shows the dimension.
        on_failure: A round with a NaN or infinite loss, or with no minimizer, never moves the iterate.
            `"raise"` raises `relent.SolveError` if the values are concrete, and otherwise acts as `"nan"`,
            under which the regret and its bound are NaN. `"skip"` leaves such rounds out of both. The
            default is the learner's own choice.

    >>> from relent import bregman, online
    >>> learner = online.mirror_descent(0.5, bregman.NegativeEntropy(), bregman.Simplex())
    >>> trace = online.play(learner, [[1, 0], [0, 1], [1, 0]])
    >>> best = trace.best_in_hindsight
    >>> print(best, f"{trace.regret(best):.3f} ≤ {trace.bound(best):.3f}")
    [0. 1.] 0.622 ≤ 1.732
    """
    update = Update.of(learner)
    on_failure = update.on_failure if on_failure is None else on_failure
    if on_failure not in ("raise", "nan", "skip"):
        raise ValueError(f"on_failure must be 'raise', 'nan' or 'skip', not {on_failure!r}.")
    rule, skips = update.rule, on_failure == "skip"
    if loss_fn is None:
        losses, start = _linear_inputs(losses, start)
        if rule.is_hedge and not is_transformed() and (trace := _play_hedge(rule, losses, start, skips)):
            return trace
        rule, (found, _) = call_rule(_run_losses, rule, (losses, start), 0, len(losses))
        history = replace(found.history, losses=losses)
    else:
        data, start = _data_inputs(losses, start, rule)
        loss_fn = loss_fn if isinstance(loss_fn, Partial) else Partial(loss_fn)
        found = call(_run_data, rule, data, loss_fn, start)
        history = found.history
    trace = Trace(iterates=found.iterates, state=found.last, history=history, rule=rule, skips=skips)
    failed = on_failure != "nan" and known_failure(trace.status)
    if failed and (on_failure == "raise" or not concrete(trace.state.started)):
        raise explained(trace.status, trace, _fault, start, wide=rule.narrowed)
    return trace


def _play_hedge(rule: Rule, losses: Any, start: Any, skips: bool) -> Trace | None:
    """A plain call by the closed form, or None if a round is bad. It compiles no loop for such rounds."""
    if needs_float64(rule, losses, start):
        rule = rule.widened(0, len(losses))
        found = call_wide(_run_hedge, rule, losses, start)
    else:
        found = call(functools.partial(_run_hedge, rule.placed()), losses, start)
    last, iterates, statuses = found
    if known_failure(last.status):
        return None
    history = History(losses=losses, statuses=statuses)
    return Trace(iterates=iterates, state=last, history=history, rule=rule, skips=skips)


def _linear_inputs(losses: Any, start: Any) -> tuple[Any, Any]:
    # A copy, since the trace keeps the losses.
    losses = owned(as_array(losses, "losses"))
    start = None if start is None else as_coordinates(start, "start")
    if np.ndim(losses) != 2 or losses.size == 0:
        raise ValueError(
            f"losses must have shape (rounds, coordinates), not {np.shape(losses)}. Batch with jax.vmap, and "
            "pass loss_fn= for data of another shape."
        )
    if start is not None and (np.ndim(start) > 1 or np.size(start) != losses.shape[1]):
        raise ValueError(
            f"start must have shape {losses.shape[1:]}, like a row of losses, not {np.shape(start)}."
        )
    return losses, start


def _data_inputs(data: Any, start: Any, rule: Rule) -> tuple[Any, Any]:
    def convert(x: Any) -> Any:
        # Integers may be labels or indices, so they are left as they are.
        if isinstance(x, Array) or np.asarray(x).dtype.kind not in "iubc":
            return as_coordinates(x, "the data")
        return _as_native(np.asarray(x))

    data = jax.tree.map(convert, data, is_leaf=lambda x: isinstance(x, list) and not _holds_arrays(x))
    lengths = {np.shape(x)[:1] for x in jax.tree.leaves(data)}
    if len(lengths) != 1 or min(lengths) in ((), (0,)):
        raise ValueError(
            f"The data must have one row per round in every array, but has {sorted(lengths)} rows."
        )
    if start is None and rule.dimension is None:
        raise ValueError("With loss_fn, pass start= too: nothing else shows the shape of the iterates.")
    if start is not None and not count_parameters(start := as_tree(start, "start")):
        raise ValueError("A learner needs at least one parameter, but start has none.")
    return data, start


def _as_native(x: np.ndarray) -> np.ndarray:
    """`x` in the dtype and byte order that JAX reads. Integers that would wrap are refused."""
    narrow = x.astype(jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("=")))
    if x.dtype.kind != "c" and not np.array_equal(narrow, x):
        raise ValueError(
            f"The data holds integers that do not fit {narrow.dtype}. Rescale them, or turn x64 on."
        )
    return narrow


def _holds_arrays(items: list[Any]) -> bool:
    return is_traced(items) or not all(isinstance(x, list) or np.isscalar(x) for x in items)


@jax.jit
def _run_losses(rule: Rule, losses: Array, start: Array | None) -> tuple[Run, Array]:
    found = run_linear(*_begun(*stored((rule, losses, start))))
    return found, found.last.status


@jax.jit
def _run_hedge(rule: Rule, losses: Array, start: Array | None) -> tuple[LearnerState, Array, Array]:
    return run_experts(*_begun(rule, losses, start))


def _begun(rule: Rule, losses: Array, start: Array | None) -> tuple[Rule, Geometry, LearnerState, Array]:
    losses = as_float(losses)
    geometry = rule.geometry(losses[0])
    return rule, geometry, begin(rule, geometry, start, losses[0]), losses


@jax.jit
def _run_data(rule: Rule, data: Any, loss_fn: Partial, start: Any) -> Run:
    rule, data, start = stored((rule, data, start))
    shaped = jnp.zeros(rule.dimension, working_dtype(*jax.tree.leaves(data))) if start is None else start
    like = flatten(shaped)
    data, loss_fn = cast_floats((data, loss_fn), like)
    geometry = rule.geometry(like)
    first = begin(rule, geometry, start, like)
    found = run(rule, geometry, first, data, functools.partial(_linearize, loss_fn, shaped))
    last = found.last._replace(point=unflatten(found.last.point, shaped))
    return replace(found, last=last, iterates=unflatten(found.iterates, shaped))


def _linearize(loss_fn: Callable[[Any, Any], Array], shaped: Any, x: Array, row: Any) -> tuple[Array, Array]:
    """The loss at `x` and its gradient, which is NaN unless both are finite."""

    def loss(x: Array, row: Any) -> Array:
        value = jnp.asarray(loss_fn(unflatten(x, shaped), row))
        if value.size != 1:
            raise ValueError(f"loss_fn must return one number, not shape {value.shape}.")
        return value.reshape(())

    value, gradient = jax.value_and_grad(loss)(*jax.lax.stop_gradient((x, row)))
    good = jnp.isfinite(value) & all_finite(gradient)
    value, gradient = jax.value_and_grad(loss)(*isolate(good, (x, row)))
    return value, jnp.where(jnp.isfinite(value), gradient, jnp.nan)


def _fault(trace: Trace, start: Any) -> str:
    state, losses = trace.state, as_float(trace.history.losses)
    if not state.started:
        start = None if start is None else flatten(start, losses.dtype)
        return start_fault(trace.rule, start, losses[0], int(state.status))
    index = int(np.argmin(is_ok(trace.history.statuses)))
    return round_fault(trace.rule, losses[index], index, int(state.status))
