"""The record of a run, with its regret and the bound on it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import divide, is_traced, pytree, record, static
from relent._bregman import Geometry, Simplex
from relent._data import as_float, call, call_wide, flatten, needs_float64, unflatten
from relent._failure import Status, failure, is_ok, isolate, known_failure, spoil, verdict
from relent._kernels import stored
from relent._online.parameters import as_tree, check_alike
from relent._online.rule import Rule
from relent._online.runs import History, scores_of
from relent._online.state import LearnerState

T = TypeVar("T")


@pytree
class Trace:
    """The result of `play`, a pytree. Regret is that of the linearized losses, which bounds the true regret.

    Attributes:
        iterates: `(T, d)`, or the start's pytree with `T` rows. `iterates[t]` is played before round `t`'s
            loss is seen.
        state: The learner's state after the last round, from which `learner.update` can go on.
        history: What each round saw and did, which the methods below read.
        rule: The learner that was played.
        skips: Whether a failed round was left out, so that the run went on.
    """

    iterates: Any
    state: LearnerState
    history: History
    rule: Rule
    skips: bool = static()

    def __repr__(self) -> str:
        if not isinstance(self.status, Array) or is_traced(self.status) or self.status.ndim:
            return f"Trace(status={self.status!r})"
        rounds, size = self.history.losses.shape
        skipped = f", {self.state.failures} skipped" if self.state.failures else ""
        return f"Trace({rounds} rounds in {size} coordinates, {Status(int(self.status)).name}{skipped})"

    @property
    def status(self) -> Array:
        """`SOLVED`, or the `relent.Status` of the first failure."""
        return self.state.status

    @property
    def ok(self) -> Array:
        """Whether the start and every round were good."""
        return self.state.ok

    @property
    def accepted(self) -> Array:
        """`(T,)`: which rounds were good."""
        return is_ok(self.history.statuses)

    @property
    def losses(self) -> Array:
        """`(T, d)`: the linear losses, or the gradients of `loss_fn` at the iterates."""
        return as_float(self.history.losses, self.state.score.dtype)

    @property
    def values(self) -> Array:
        """`(T,)`: the loss suffered in each round."""
        return (
            jnp.sum(self.losses * self.iterates, -1) if self.history.values is None else self.history.values
        )

    @property
    def step_sizes(self) -> Array:
        """`(T,)`: the step `η_t` of each round. If self-tuned, it is `inf` until a loss sets its scale."""
        return self._call(_step_sizes)

    @property
    def best_in_hindsight(self) -> Any:
        """A point of the domain with the least total linearized loss, and so the largest regret.

        Under `NegativeEntropy`, `LogBarrier` and `Tsallis` it is non-negative. If there is none, this
        raises `relent.SolveError` on concrete values, and is NaN otherwise.
        """
        best, status = self._call(_best)
        if known_failure(status):
            unbounded = "No point is best in hindsight: the total loss has no least value on the domain."
            stalled = "The search for the best point in hindsight did not converge. Use float64."
            raise failure(status, unbounded if status == Status.INVALID_INPUT.value else stalled, self)
        return best

    def regret(self, x: Any, *, cumulative: bool = False) -> Array:
        """`Σ ℓ_t·(x_t − x)`, or with `cumulative` its `(T,)` values after each round."""
        return self._call(_summed(_regrets, bool(cumulative)), self._comparator(x))

    def bound(self, x: Any, *, cumulative: bool = False) -> Array:
        """An upper bound on `regret(x)`, computed from the run. It is `inf` if `x` is outside the domain.

        With `∇R(y_{t+1}) = ∇R(x_t) − η_t ℓ_t` and `S = Σ D(x_t, y_{t+1}) / η_t`, which is `inf` if some `y`
        does not exist, it is `Σ (1/η_t − 1/η_{t−1})·D(x, x_t) + S` for agile mirror descent, and
        `ψ(x)/η_T + S` for FTRL, where `ψ(x) = R(x) − R(x_1) − θ_1·(x − x_1)`. If FTRL's step grows,
        `(1/η_{t−1} − 1/η_t)·ψ(x_t)` is added. The self-tuning step has the sum of its gaps, which is never
        larger, in place of `S`.
        """
        return self._call(_summed(_bounds, bool(cumulative)), self._comparator(x))

    def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        if self.status.ndim:
            raise ValueError("This trace holds a batch of runs. Use jax.vmap(lambda trace: ...)(trace).")
        wide = self.rule.narrowed and needs_float64(self, arguments)
        return (call_wide if wide else call)(function, self, *arguments)

    def _comparator(self, x: Any) -> Any:
        x = as_tree(x, "x", self.state.point)
        if isinstance(self.state.point, Array) and self.state.point.shape == (1,) and not jnp.ndim(x):
            return jnp.reshape(x, 1)
        check_alike(x, self.state.point, "x")
        return x


@record
class _Flat:
    """A trace on flat vectors, with zero losses in failed rounds. Only a `usable` one has a regret."""

    geometry: Geometry
    iterates: Array
    losses: Array
    usable: Array


def _flat(trace: Trace) -> _Flat:
    usable = trace.state.started if trace.skips else trace.ok
    losses = jnp.where(trace.accepted[:, None], stored(trace.losses), 0)
    geometry, iterates = trace.rule.geometry(trace.state.score), jax.vmap(flatten)(trace.iterates)
    geometry, iterates, losses = isolate(usable, (geometry, iterates, losses))
    return _Flat(geometry=geometry, iterates=iterates, losses=losses, usable=usable)


@functools.cache
def _summed(
    terms_of: Callable[[Trace, _Flat, Any], Array], cumulative: bool
) -> Callable[[Trace, Any], Array]:
    """The function of a trace and a point that adds up one term for each round."""

    @jax.jit
    def summed(trace: Trace, x: Any) -> Array:
        run = _flat(trace)
        total = (jnp.cumsum if cumulative else jnp.sum)(terms_of(trace, run, x))
        return spoil(run.usable, total, (trace.rule, trace.history.losses, trace.iterates, x))

    return summed


@jax.jit
def _step_sizes(trace: Trace) -> Array:
    if (inverse := trace.history.inverse_steps) is not None:
        return jnp.where(inverse > 0, divide(1, inverse), jnp.inf)
    taken = trace.accepted.astype(jnp.int32)
    return trace.rule.steps_at(jnp.cumsum(taken, dtype=jnp.int32) - taken, trace.state.score)


@jax.jit
def _best(trace: Trace) -> tuple[Any, Array]:
    run = _flat(trace)
    total = jnp.sum(run.geometry.centred(run.losses), 0)
    best, status = run.geometry.minimize_linear(total, inside=run.iterates[0])
    best = jnp.where(run.usable & is_ok(status), best, jnp.nan)
    # A run that failed has said so already, and gives NaN here as it does for the regret.
    return unflatten(best, trace.state.point), jnp.where(run.usable, status, verdict())


def _regrets(trace: Trace, run: _Flat, x: Any) -> Array:
    """Each round's `ℓ_t·(x_t − x)`."""
    point, domain = isolate(run.usable, flatten(x, run.losses.dtype)), run.geometry.domain
    terms = jnp.sum(run.geometry.centred(run.losses) * (run.iterates - point[None]), 1)
    if isinstance(domain, Simplex):
        # The offset that centring took from the losses counts only as far as x misses the total.
        terms += domain.shortfall(point, trace.rule.coarsest(x, point)) * jnp.min(run.losses, 1)
    return terms


def _bounds(trace: Trace, run: _Flat, x: Any) -> Array:
    """Each round's share of the bound: its stability, and the penalty for the change of its step."""
    geometry, iterates, history = run.geometry, run.iterates, trace.history
    point, steps = isolate(run.usable, (flatten(x, iterates.dtype), _step_sizes(trace)))
    scores = isolate(run.usable, history.scores)
    scores = scores_of(trace.rule, geometry, iterates, trace.losses) if scores is None else scores
    steps = jnp.where(jnp.isnan(steps), jnp.inf, steps)
    if history.gaps is None:
        shifts = jnp.where(trace.accepted, steps, 0)[:, None] * run.losses
        stability = _times(divide(1, steps), jax.vmap(geometry.stability)(iterates, scores, shifts))
    else:
        stability = jnp.where(trace.accepted, isolate(run.usable, history.gaps), 0)
    terms = stability + _penalties(trace, run, point, scores, steps)
    return jnp.where((steps > 0) & geometry.contains(point, trace.rule.coarsest(x, point)), terms, jnp.inf)


def _penalties(trace: Trace, run: _Flat, x: Array, scores: Array, steps: Array) -> Array:
    """The terms in `1/η_t − 1/η_{t−1}`."""
    divergence, first, ledger = run.geometry.regularizer.divergence, run.iterates[0], trace.state.ledger
    rises = jnp.diff(divide(1, steps), prepend=jnp.zeros_like(steps[:1]))

    def psi(z: Array) -> Array:
        distance = divergence(z, first, scores[0])
        if ledger is None:
            return distance
        return distance + jnp.sum(jnp.where(z == first, 0, scores[0] - ledger.anchor) * (z - first))

    if not callable(trace.rule.step_size):
        return _times(rises, psi(x))
    if ledger is None:
        return _times(rises, jax.vmap(divergence, (None, 0, 0))(x, run.iterates, scores))
    return _times(rises, psi(x)) + _times(jnp.maximum(-rises, 0), jax.vmap(psi)(run.iterates))


def _times(weight: Array, distance: Array) -> Array:
    """The product, which is `inf` for an infinite `distance` even if its `weight` is zero."""
    return jnp.where(distance < jnp.inf, weight * jnp.where(distance < jnp.inf, distance, 0), jnp.inf)
