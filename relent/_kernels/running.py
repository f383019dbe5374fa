"""Running sums of rows, whose rounding does not build up, and their softmaxes."""

import functools
import itertools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._base import record, two_sum
from relent._kernels.cpu import CACHE_BLOCK, FOLD, tuned_for_cpu
from relent._kernels.fusion import inside_loop

T = TypeVar("T")
# A sum as a float, and what its rounding dropped.
Sum = tuple[Array, Array]
# The sum so far, and the buffer of results.
_Progress = tuple[Sum, Array]

# Before JAX 0.12, only a tiny loop is compiled into one kernel. Others launch kernels in each step, which
# for rows of so many bytes costs more than their arithmetic.
_BLOCKED_BYTES = range(17, 1024) if jax.__version_info__ < (0, 12) else range(0)
# Up to this width, a loop reduces each row faster than XLA's kernel for a matrix does.
_NARROW = 32
# A block keeps about four arrays of its own size alive.
_BLOCK = CACHE_BLOCK // 4
# In a longer block, the sums of groups are grouped again.
_LONG_BLOCK = 4 * FOLD**2


def add_exactly(total: Array, carry: Array, addend: Array) -> Sum:
    """`total + carry + addend` as a float and what its rounding drops."""
    rough, dropped = two_sum(total, addend)
    carry += dropped
    total = rough + carry
    return total, carry - (total - rough)


@record
class RunningSoftmax:
    """Row `t` is `mass · softmax(prior − scales[t] · Σ_{s<t} weights[s] · costs[s])`, for `(T, d)` costs.

    Each row of costs, and each sum, is taken less its least, which changes no softmax and saves digits.
    `weights` and `scales` are one number, or one for each row.
    """

    costs: Array
    prior: Array
    weights: Array | float
    scales: Array | float
    mass: Array | float

    def evaluate(self) -> tuple[Sum, Array]:
        """The sum after the last row, and all the rows."""
        row_bytes = self.costs.shape[1] * self.costs.dtype.itemsize
        tuned = _in_blocks if row_bytes in _BLOCKED_BYTES else _by_rows
        return tuned_for_cpu(lambda: tuned(self), lambda: _at_once(self), self.costs)

    def terms(self, start: Array | int, size: int, least: Callable[[Array], Array]) -> Array:
        """What so many rows from `start` add to the sum."""
        costs = _rows(self.costs, start, size)
        return _factors(self.weights, start, size) * (costs - least(costs))

    def scores(self, sums: Array, start: Array | int) -> Array:
        """The logits of the rows from `start`, given the `sums` before each."""
        return self.prior[None] - _factors(self.scales, start, len(sums)) * sums

    def softmax(self, sums: Array, start: Array | int) -> Array:
        """The rows from `start`, given the `sums` before each."""
        return self.mass * jax.nn.softmax(self.scores(sums, start))


def _rows(x: Array, start: Array | int, size: int = 1) -> Array:
    return jax.lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False)


def _with_rows(x: Array, start: Array | int, rows: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(x, rows, start, 0, allow_negative_indices=False)


def _factors(factors: Array | float, start: Array | int, size: int) -> Array | float:
    return _rows(jnp.asarray(factors), start, size)[:, None] if np.ndim(factors) else factors


def _least(rows: Array) -> Array:
    return jnp.min(rows, -1, keepdims=True)


def _resolve(total: Array, carry: Array) -> Array:
    return (total - _least(total)) + carry


def _in_turn(step: Callable[[Array | int, int, T], T], count: int, size: int, state: T) -> T:
    """`step(start, size, state)` for each `size` of `count` rows, and then for the rest."""
    steps, rest = divmod(count, size)
    if steps:
        state = jax.lax.fori_loop(0, steps, lambda index, state: step(index * size, size, state), state)
    return step(steps * size, rest, state) if rest else state


def _nothing(costs: Array) -> _Progress:
    zeros = jnp.zeros_like(costs[0])
    return (zeros, zeros), jnp.zeros_like(costs)


def _at_once(run: RunningSoftmax) -> tuple[Sum, Array]:
    """With no loop: rounded running sums, corrected by the running sum of what each of their steps missed."""
    terms, zero = run.terms(0, len(run.costs), _least), jnp.zeros_like(run.costs[:1])
    totals = jnp.concatenate([zero, jnp.cumsum(terms, 0)])
    stepped, dropped = two_sum(totals[:-1], terms)
    carries = jnp.concatenate([zero, jnp.cumsum((stepped - totals[1:]) + dropped, 0)])
    return two_sum(totals[-1], carries[-1]), run.softmax(_resolve(totals[:-1], carries[:-1]), 0)


def _by_rows(run: RunningSoftmax) -> tuple[Sum, Array]:
    """Every score, and then every softmax, in the result's own buffer: a second one costs page faults."""
    if run.costs.shape[1] <= _NARROW:
        sums, scores = _scores_by_rows(run, lambda _, row: _least_of_narrow(row))
        scores = _in_place(lambda row: row + _least_of_narrow(-row), scores)
        # Exponentials fill the vector lanes only if they ignore the rows.
        weights = _in_place(jnp.exp, scores.ravel(), FOLD**2).reshape(scores.shape)
        return sums, _in_place(lambda row: row * (run.mass / jnp.sum(row)), weights)
    least = _least(run.costs)
    sums, scores = _scores_by_rows(run, lambda index, _: _rows(least, index))
    top = jnp.max(scores, 1, keepdims=True)
    total = jnp.sum(jnp.exp(scores - top), 1, keepdims=True)
    # Unless these exponentials look different from the first, XLA stores those.
    return sums, jnp.exp(scores - inside_loop(top, total)) * (run.mass / total)


def _scores_by_rows(run: RunningSoftmax, least: Callable[[Array, Array], Array]) -> tuple[Sum, Array]:
    """Rows are summed plainly in groups of `FOLD`, and the groups without rounding."""

    def group(start: Array | int, size: int, progress: _Progress) -> _Progress:
        sums, scores = progress
        base = _resolve(*sums)[None]

        def member(offset: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (partial, scores), index = state, start + offset
            scores = _with_rows(scores, index, run.scores(base + partial, index))
            return partial + run.terms(index, 1, functools.partial(least, index)), scores

        partial, scores = jax.lax.fori_loop(0, size, member, (jnp.zeros_like(base), scores))
        return add_exactly(*sums, partial[0]), scores

    return _in_turn(group, len(run.costs), FOLD, _nothing(run.costs))


def _least_of_narrow(rows: Array) -> Array:
    """`_least` in one instruction for each entry, which may pass over a NaN."""
    infinity = np.array(np.inf, rows.dtype)
    return jax.lax.reduce(rows, infinity, lambda a, b: jax.lax.select(a < b, a, b), (1,))[:, None]


def _in_place(function: Callable[[Array], Array], x: Array, size: int = 1) -> Array:
    """`x` with each `size` rows replaced by `function` of them."""
    return _in_turn(
        lambda start, size, x: _with_rows(x, start, function(_rows(x, start, size))), len(x), size, x
    )


def _in_blocks(run: RunningSoftmax) -> tuple[Sum, Array]:
    """Over blocks of rows that stay in cache, each in a few kernels."""
    count, width = run.costs.shape

    def block(start: Array | int, size: int, progress: _Progress) -> _Progress:
        sums, results = progress
        sums, before = _sums_before(sums, run.terms(start, size, _least), levels=1 + (size > _LONG_BLOCK))
        return sums, _with_rows(results, start, run.softmax(before, start))

    return _in_turn(block, count, max(_BLOCK // width // FOLD, 1) * FOLD, _nothing(run.costs))


def _sums_before(sums: Sum, rows: Array, levels: int) -> tuple[Sum, Array]:
    """`sums` with all the rows added, and its resolved value before each row.

    Rows are summed plainly in groups of `FOLD`, `levels` times over, and then one by one without rounding.
    """
    if not levels:
        sums, earlier = jax.lax.scan(lambda sums, row: (add_exactly(*sums, row), sums), sums, rows)
        return sums, _resolve(*earlier)
    groups = jnp.pad(rows, ((0, -len(rows) % FOLD), (0, 0))).reshape(-1, FOLD, rows.shape[1])
    members = jnp.unstack(groups, axis=1)
    sums, base = _sums_before(sums, functools.reduce(jnp.add, members), levels - 1)
    before = jnp.stack(list(itertools.accumulate([base, *members[:-1]])), 1)
    return sums, before.reshape(-1, rows.shape[1])[: len(rows)]
