"""Policy search for parameters that depend on a context."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import cho_solve

from relent._base import divide, epsilon, finite_or_zero, gram, matmul, pytree
from relent._data import as_array, as_float, axes_of, owned
from relent._gaussian import factors
from relent._kernels import stored
from relent._search import adaptation as _adaptation
from relent._search import parameters as _parameters
from relent._search import repair as _repair
from relent._search import shaping as _shaping
from relent._search import strategy as _strategy
from relent._search import told as _told
from relent._search import weights as _weights
from relent._search.sampling import mirrored_noise
from relent._search.state import Info, State

# A reward this many median gaps below the best is a penalty, which would swamp a least-squares baseline.
_OUTLYING = 100


@pytree
class ContextualState(State):
    """A `State` whose mean is `mean + context · gain`. Its `best` may only have had an easy context.

    Attributes:
        gain: Shape `(k, d)`, over the flattened parameters. It has no rows until `k` is known.
    """

    gain: Array

    def mean_at(self, contexts: Any) -> Any:
        """The learned parameters for one context `(k,)`, or for each of `(n, k)`."""
        contexts = as_float(owned(as_array(contexts, "contexts")), self.gain.dtype)
        one = contexts.ndim == 0 or (contexts.ndim == 1 and len(self.gain) in (0, len(contexts)))
        means = _means(self, _read_contexts(contexts.reshape(1, -1) if one else contexts, self))
        return _parameters.unflatten(means[0] if one else means, self.mean)


@pytree
class ContextualReps(_strategy.Strategy):
    """`Reps` for parameters that are linear in a context which the task, not the learner, chooses.

    Weights come from `relent.maximize` subject to the contexts keeping their means, and their second
    moments too when there are at least `2(k + 1)(k + 2)` candidates. So the reward cannot be raised by
    favouring easy contexts. The part of the rewards that those moments explain is removed before
    shaping. For a nonlinear policy, pass features of the context.

    The options are those of `Reps`. Each row of `contexts` gets one candidate, so `population` need
    not be given; if it is, the number of rows must match.
    """

    def population_size(self, dimension: int, context_size: int) -> int:
        """`population`, or else a number of contexts per generation that works well."""
        least = _adaptation.base_population(dimension) * (context_size + 1)
        return self.population or max(least, 2 * (context_size + 1) * (context_size + 2))

    def init(self, mean: Any, std: Any, context_size: int = 0) -> ContextualState:
        """Start at `mean` in every context, with deviation `std`, as `Reps.init` does.

        Without `context_size` the state takes its final shape at the first `tell`, so give it if the
        state is to be carried by `lax.scan`.
        """
        state = self._start(mean, std, context_size + 1)
        return jax.tree.map(jnp.copy, ContextualState(**vars(state), gain=state.scale_path[1:]))

    def ask(self, key: Array, state: ContextualState, contexts: Any) -> Any:
        """Draw one candidate for each row of `contexts`, `(n, k)` or `(n,)`, with noise in mirrored pairs."""
        return _ask(*owned((key, state)), _read_contexts(contexts, state))

    def tell(
        self, state: ContextualState, samples: Any, rewards: Any, contexts: Any
    ) -> tuple[ContextualState, Info]:
        """Learn from the candidates, their rewards and the `contexts` that were given to `ask`.

        Failures and repairs count as in `Reps.tell`. A context that is not finite fails its episode.
        """
        state, layout = owned(state), _told.layout_of(samples)
        contexts = layout.align(
            _read_contexts(contexts, state), axes_of(contexts, "contexts")[:1], "contexts"
        )
        n, k = contexts.shape
        if n != (self.population or n):
            raise ValueError(f"contexts has {n} rows, but population is {self.population}.")
        if n < 2 * (k + 1):
            raise ValueError(
                f"contexts has {n} rows, but {k} features need at least {2 * (k + 1)} a generation."
            )
        if not len(state.gain):
            paths = jnp.zeros((k + 1, len(state.factor)), state.factor.dtype)
            state = dataclasses.replace(state, gain=paths[1:], scale_path=paths, shape_path=paths)
        return _tell(self, state, contexts, *_told.read(state, samples, rewards, n, layout))


def _read_contexts(contexts: Any, state: ContextualState) -> Any:
    contexts = owned(as_array(contexts, "contexts"))
    if np.ndim(contexts) == 1:
        contexts = contexts[:, None]
    if np.ndim(contexts) != 2 or len(state.gain) not in (0, contexts.shape[1]):
        wanted = len(state.gain) or "k"
        raise ValueError(f"contexts must have shape (population, {wanted}), not {np.shape(contexts)}.")
    return contexts


def _means(state: ContextualState, contexts: Array) -> Array:
    shifts = matmul(as_float(contexts[:, : len(state.gain)], state.gain.dtype), state.gain)
    return _parameters.flatten(state.mean)[None] + shifts


@jax.jit
def _ask(key: Array, state: ContextualState, contexts: Array) -> Any:
    means = _means(state, contexts)
    noise = mirrored_noise(key, len(means), state.factor)
    return _parameters.unflatten(means + factors.apply(state.factor, noise), state.mean)


@jax.jit
def _tell(
    strategy: ContextualReps,
    state: ContextualState,
    contexts: Array,
    parts: list[Any],
    rewards: Any,
) -> tuple[ContextualState, Info]:
    n, k = contexts.shape
    contexts = as_float(contexts, state.factor.dtype)
    known = jnp.all(jnp.isfinite(contexts), axis=1)
    told = _told.clean(state, parts, rewards, known)
    rows, rewards = told.rows, told.rewards.centred
    centre = divide(jnp.sum(jnp.where(known[:, None], contexts, 0), axis=0), jnp.sum(known, dtype=rows.dtype))
    contexts = jnp.where(known[:, None], contexts, centre[None])
    transform = _whitening(contexts, centre)
    white = matmul(contexts - centre[None], transform)
    design = jnp.column_stack([jnp.ones_like(rewards), white])

    moments = white
    if n >= 2 * (k + 1) * (k + 2):
        first, second = np.triu_indices(k)
        moments = jnp.column_stack([white, white[:, first] * white[:, second]])
    advantages, radius = _advantages(rewards, moments), strategy._radius(n)
    if strategy.shaping == "rank":
        scores = _shaping.normal_scores(advantages)
    else:
        scores = _shaping.unit_scores(stored(advantages), radius)
    held = moments, jnp.mean(moments, axis=0)
    weights = _weights.by_score(scores, radius, strategy.divergence, subject_to=held)
    means = _means(state, contexts)
    repair = _repair.detect(state, told, means, weights, lambda repair: repair)
    points = repair.targets

    # Row 0 is the step at the average context, and the others are its slopes in the whitened context.
    steps = _regress(design, points, weights.toward)
    wanted = matmul(design, steps)
    even = jnp.full(n, 1 / n, rows.dtype)
    lost = _regress(design, wanted - _repair.confine(state, repair, means, wanted), even)
    steps -= lost
    influence = weights.toward[:, None] * design
    direction = _adaptation.over_root(matmul(influence.T, points) - lost, jnp.sum(influence**2))
    slopes = jnp.where(weights.informative, matmul(transform, steps[1:]), 0)
    step = steps[0] - matmul(centre, slopes)
    move = _adaptation.adapt(state, repair.drawn, weights, step, direction, repair.narrowing)
    move = _strategy.settle(state, move, weights, told)
    state = _strategy.advance(state, move, told, None, gain=state.gain + factors.apply(state.factor, slopes))

    # Rewards say nothing of a mean beyond a bound, so the policy is refitted to its clipped means.
    means = _means(state, contexts)
    shifts = _regress(design, _repair.clip(repair, means) - means, even)
    slopes = matmul(transform, shifts[1:])
    mean = _parameters.flatten(state.mean) + shifts[0] - matmul(centre, slopes)
    state = dataclasses.replace(state, mean=_parameters.unflatten(mean, state.mean), gain=state.gain + slopes)
    return state, _strategy.report(state, told, weights)


def _whitening(contexts: Array, centre: Array) -> Array:
    """The matrix that gives the columns unit covariance, and nearly zeroes constant or redundant ones."""
    centred = contexts - centre[None]
    varies = jnp.ptp(contexts, axis=0) > 2 * epsilon(centre) * jnp.abs(centre)
    units = divide(1, jnp.where(varies, jnp.max(jnp.abs(centred), axis=0), 0))
    covariance = gram(centred * units[None]) / len(centred)
    ridge = epsilon(covariance) ** 0.5 * factors.identity(covariance)
    return units[:, None] * factors.inverse(factors.cholesky(covariance + ridge)).T


def _advantages(rewards: Array, moments: Array) -> Array:
    """The finite rewards less their least-squares prediction from the context, in an arbitrary unit."""
    finite = jnp.isfinite(rewards)
    gaps = _shaping.gaps_to_best(rewards, finite)
    unit = stop_gradient(_shaping.typical_gap(gaps, 0.5))
    scores = divide(jnp.maximum(gaps, -unit / epsilon(unit) ** 2), unit)
    ordinary = finite & (scores > -_OUTLYING)
    design = jnp.column_stack([jnp.ones_like(scores), moments])
    baseline = matmul(design, _regress(design, scores, ordinary.astype(scores.dtype) / len(scores)))
    return jnp.where(finite, scores - finite_or_zero(baseline), rewards)


def _regress(design: Array, values: Array, weights: Array) -> Array:
    """Weighted least squares, for columns of about unit size that may be redundant."""
    weighted = (weights[:, None] * design).T
    normal = matmul(weighted, design)
    factor = factors.cholesky(normal + epsilon(normal) ** 0.5 * factors.identity(normal))
    first = cho_solve((factor, True), matmul(weighted, values))
    # A second pass takes back the ridge's bias, which could hide small advantages.
    return first + cho_solve((factor, True), matmul(weighted, values - matmul(design, first)))
