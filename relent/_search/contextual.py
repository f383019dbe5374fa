"""Policy search for parameters that depend on a context."""

import sys
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import cho_solve

from relent._base import divide, epsilon, finite_or_zero, gram, matmul, pytree, record
from relent._data import as_array, as_float, axes_of, flatten, owned, unflatten
from relent._gaussian import cholesky, identity_like, invert_factor, matvec
from relent._kernels import stored
from relent._search.adaptation import adapt, base_population, divide_by_root
from relent._search.generation import Generation, clean_generation, layout_of, read_generation
from relent._search.parameters import read_mean
from relent._search.repair import Repair, detect_repair
from relent._search.sampling import candidates
from relent._search.shaping import gaps_to_best, normal_scores, typical_gap, unit_scores
from relent._search.state import Info, State
from relent._search.step import advance, describe, informed_move
from relent._search.strategy import Strategy
from relent._search.weights import Weights, weights_by_score

# A reward this many median gaps below the best is a penalty, which would swamp a least-squares baseline.
_OUTLYING = 100


@record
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
        means = means if self.bounds is None else jnp.clip(means, *self.bounds[:, None])
        return unflatten(means[0] if one else means, self.mean)


@record
class _Design:
    """A generation's contexts, for regression on them.

    Attributes:
        contexts: `(n, k)`, with `centre` in place of any that is not finite.
        centre: Their mean.
        whitening: The `(k, k)` matrix that gives them unit covariance.
        white: The contexts, centred and whitened.
        matrix: The same after a column of ones, `(n, 1 + k)`.
    """

    contexts: Array
    centre: Array
    whitening: Array
    white: Array
    matrix: Array

    def fit_evenly(self, values: Array) -> Array:
        """The `(1 + k, d)` least-squares coefficients of `(n, d)` `values`."""
        return _regress(self.matrix, values, jnp.full(len(values), 1 / len(values), values.dtype))


@pytree
class ContextualReps(Strategy):
    """`Reps` for parameters that are linear in a context which the task, not the learner, chooses.

    As in contextual REPS (Kupcsik and others, 2013), weights come from `relent.maximize` subject to the
    contexts keeping their means, and here their second moments too when there are at least
    `2(k + 1)(k + 2)` candidates. So the reward cannot be raised by favouring easy contexts. The part of the
    rewards that those moments explain is removed before shaping. For a nonlinear policy, pass features of
    the context.

    The options are those of `Reps`. Each row of `contexts` gets one candidate, so `population` need
    not be given; if it is, the number of rows must match.
    """

    def population_size(self, dimension: int, context_size: int) -> int:
        """`population`, or else a number of contexts per generation that works well."""
        least = base_population(dimension) * (context_size + 1)
        return self.population or max(least, _enough_for_second_moments(context_size))

    def _default_population(self, dimension: int) -> int:
        # Each context needs candidates of its own, so all of them count.
        return sys.maxsize

    def init(
        self, mean: Any, std: Any = None, context_size: int = 0, bounds: Any = None, *, covariance: Any = None
    ) -> ContextualState:
        """Start at `mean` in every context. The other arguments are those of `Reps.init`.

        Without `context_size` the state takes its final shape at the first `tell`, so give it if the
        state is to be carried by `lax.scan`.
        """
        state = self._start(read_mean(mean), std, bounds, covariance, None, context_size + 1)
        return jax.tree.map(jnp.copy, ContextualState(**vars(state), gain=state.scale_path[1:]))

    def ask(self, key: Array, state: ContextualState, contexts: Any) -> Any:
        """Draw one candidate for each row of `contexts`, `(n, k)` or `(n,)`, with noise in mirrored pairs."""
        self._check_state(state, ContextualState)
        return _ask(*owned((key, state)), _read_contexts(contexts, state))

    def tell(
        self, state: ContextualState, samples: Any, rewards: Any, contexts: Any, valid: Any = None
    ) -> tuple[ContextualState, Info]:
        """Learn from the candidates, their rewards and the `contexts` that were given to `ask`.

        Failures, repairs and `valid` count as in `Reps.tell`. A context that is not finite fails its episode.
        """
        self._check_state(state, ContextualState)
        state, layout = owned(state), layout_of(samples)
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
            state = replace(state, gain=paths[1:], scale_path=paths, shape_path=paths)
        return _tell(self, state, contexts, *read_generation(state, samples, rewards, valid, n, layout))


def _enough_for_second_moments(k: int) -> int:
    """Four candidates for each coefficient of a quadratic in the context, so that the weights stay free."""
    return 2 * (k + 1) * (k + 2)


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
    return flatten(state.mean)[None] + shifts


@jax.jit
def _ask(key: Array, state: ContextualState, contexts: Array) -> Any:
    means = _means(state, contexts)
    return candidates(key, state, means, len(means))


@jax.jit
def _tell(
    strategy: ContextualReps,
    state: ContextualState,
    contexts: Array,
    parts: list[Array],
    rewards: Array,
    valid: Array | None,
) -> tuple[ContextualState, Info]:
    contexts = as_float(contexts, state.factor.dtype)
    known = jnp.all(jnp.isfinite(contexts), axis=1)
    generation = clean_generation(state, parts, rewards, valid, known)
    design = _design(contexts, known & generation.counted)
    weights, means = _weights(strategy, generation, design.white), _means(state, design.contexts)
    repair = detect_repair(state, generation, means, weights, lambda repair: repair)

    # Row 0 is the step at the average context, and the others are its slopes in the whitened context.
    steps = _regress(design.matrix, repair.targets, weights.positive)
    wanted = matmul(design.matrix, steps)
    lost = design.fit_evenly(wanted - repair.confine(state, means, wanted))
    steps -= lost
    influence = weights.positive[:, None] * design.matrix
    direction = divide_by_root(matmul(influence.T, repair.targets) - lost, jnp.sum(influence**2))
    slopes = jnp.where(weights.informative, matmul(design.whitening, steps[1:]), 0)
    step = steps[0] - matmul(design.centre, slopes)

    move = adapt(state, repair.drawn, weights, step=step, direction=direction, narrowing=repair.narrowing)
    moved = advance(state, informed_move(state, move, weights, generation), generation, None)
    state = _within_bounds(replace(moved, gain=state.gain + matvec(state.factor, slopes)), design, repair)
    return state, describe(state, generation, weights)


def _design(contexts: Array, known: Array) -> _Design:
    total = jnp.sum(jnp.where(known[:, None], contexts, 0), axis=0)
    centre = divide(total, jnp.sum(known, dtype=contexts.dtype))
    contexts = jnp.where(known[:, None], contexts, centre[None])
    whitening = _whitening(contexts, centre)
    white = matmul(contexts - centre[None], whitening)
    matrix = jnp.column_stack([jnp.ones(len(white), white.dtype), white])
    return _Design(contexts=contexts, centre=centre, whitening=whitening, white=white, matrix=matrix)


def _weights(strategy: ContextualReps, generation: Generation, white: Array) -> Weights:
    """The weights of the advantages that keep the moments of the whitened contexts."""
    (n, k), moments = white.shape, white
    if n >= _enough_for_second_moments(k):
        first, second = np.triu_indices(k)
        moments = jnp.column_stack([white, white[:, first] * white[:, second]])
    advantages, valid = _advantages(generation.centred, moments), generation.valid
    radius = strategy._radius(n, generation.rows.shape[1])
    scores = (
        normal_scores(advantages, valid)
        if strategy.shaping == "rank"
        else unit_scores(stored(advantages), radius)
    )
    kept = finite_or_zero(jnp.mean(moments, axis=0, where=None if valid is None else valid[:, None]))
    return weights_by_score(scores, radius, strategy.divergence, valid, (moments, kept))


def _within_bounds(state: ContextualState, design: _Design, repair: Repair) -> ContextualState:
    """The policy refitted to its clipped means. Rewards say nothing of a mean beyond a bound."""
    means = _means(state, design.contexts)
    shifts = design.fit_evenly(repair.clip(means) - means)
    slopes = matmul(design.whitening, shifts[1:])
    mean = flatten(state.mean) + shifts[0] - matmul(design.centre, slopes)
    return replace(state, mean=unflatten(mean, state.mean), gain=state.gain + slopes)


def _whitening(contexts: Array, centre: Array) -> Array:
    """The matrix that gives the columns unit covariance, and nearly zeroes constant or redundant ones."""
    centred = contexts - centre[None]
    varies = jnp.ptp(contexts, axis=0) > 2 * epsilon(centre) * jnp.abs(centre)
    units = divide(1, jnp.where(varies, jnp.max(jnp.abs(centred), axis=0), 0))
    covariance = gram(centred * units[None]) / len(centred)
    ridge = epsilon(covariance) ** 0.5 * identity_like(covariance)
    return units[:, None] * invert_factor(cholesky(covariance + ridge)).T


def _advantages(rewards: Array, moments: Array) -> Array:
    """The finite rewards less their least-squares prediction from the context, in an arbitrary unit."""
    finite = jnp.isfinite(rewards)
    gaps = gaps_to_best(rewards, finite)
    unit = stop_gradient(typical_gap(gaps, 0.5))
    scores = divide(jnp.maximum(gaps, -unit / epsilon(unit) ** 2), unit)
    ordinary = finite & (scores > -_OUTLYING)
    design = jnp.column_stack([jnp.ones_like(scores), moments])
    baseline = matmul(design, _regress(design, scores, ordinary.astype(scores.dtype) / len(scores)))
    return jnp.where(finite, scores - finite_or_zero(baseline), rewards)


def _regress(design: Array, values: Array, weights: Array) -> Array:
    """Weighted least squares, for columns of about unit size that may be redundant."""
    weighted = (weights[:, None] * design).T
    normal = matmul(weighted, design)
    factor = cholesky(normal + epsilon(normal) ** 0.5 * identity_like(normal))
    first = cho_solve((factor, True), matmul(weighted, values))
    # A second pass takes back the ridge's bias, which could hide small advantages.
    return first + cho_solve((factor, True), matmul(weighted, values - matmul(design, first)))
