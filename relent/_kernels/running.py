"""Running sums of rows, whose rounding does not build up."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import two_sum
from relent._kernels.cpu import CACHE_BLOCK, FOLD, tuned_for_cpu

# A sum as a float, and what its rounding dropped.
Sum = tuple[Array, Array]
# A function of consecutive rows and the index of the first.
_OfRows = Callable[[Array, Array | int], Array]
_Resolve = Callable[[Array, Array], Array]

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


def map_running_sums(rows: Array, *, term: _OfRows, resolve: _Resolve, finish: _OfRows) -> tuple[Sum, Array]:
    """The sum of the `term`s of `(T, d)` rows, and for each row `finish` of the sum of those before it.

    `term` and `finish` act on each row by itself, and keep its shape. `resolve(total, carry)` rounds sums to
    one float each, and may first subtract anything that `finish` ignores.
    """
    arguments = rows, term, resolve, finish
    return tuned_for_cpu(lambda: _in_blocks(*arguments), lambda: _at_once(*arguments), rows)


def _at_once(rows: Array, term: _OfRows, resolve: _Resolve, finish: _OfRows) -> tuple[Sum, Array]:
    """With no loop: rounded running sums, corrected by the running sum of what each of their steps missed."""
    terms, zero = term(rows, 0), jnp.zeros_like(rows[:1])
    totals = jnp.concatenate([zero, jnp.cumsum(terms, 0)])
    stepped, dropped = two_sum(totals[:-1], terms)
    carries = jnp.concatenate([zero, jnp.cumsum((stepped - totals[1:]) + dropped, 0)])
    return two_sum(totals[-1], carries[-1]), finish(resolve(totals[:-1], carries[:-1]), 0)


def _in_blocks(rows: Array, term: _OfRows, resolve: _Resolve, finish: _OfRows) -> tuple[Sum, Array]:
    """In order, over blocks of rows that stay in cache."""
    count, width = rows.shape
    size = min(max(_BLOCK // width // FOLD, 1) * FOLD, count)

    def block(start: Array | int, size: int, sums: Sum, results: Array) -> tuple[Sum, Array]:
        terms = term(jax.lax.dynamic_slice_in_dim(rows, start, size), start)
        sums, before = _sums_before(sums, terms, resolve, levels=1 + (size > _LONG_BLOCK))
        return sums, jax.lax.dynamic_update_slice_in_dim(results, finish(before, start), start, 0)

    zeros = jnp.zeros_like(rows[0])
    first = (zeros, zeros), jnp.zeros_like(rows)
    found = jax.lax.fori_loop(
        jnp.int32(0), count // size, lambda i, last: block(i * size, size, *last), first
    )
    return block(count - count % size, count % size, *found) if count % size else found


def _sums_before(sums: Sum, rows: Array, resolve: _Resolve, levels: int) -> tuple[Sum, Array]:
    """`sums` with all the rows added, and its resolved value before each row.

    Rows are summed plainly in groups of `FOLD`, `levels` times over, and then one by one without rounding.
    """
    if not levels:
        sums, earlier = jax.lax.scan(lambda sums, row: (add_exactly(*sums, row), sums), sums, rows)
        return sums, resolve(*earlier)
    groups = jnp.pad(rows, ((0, -len(rows) % FOLD), (0, 0))).reshape(-1, FOLD, rows.shape[1])
    members = jnp.unstack(groups, axis=1)
    sums, base = _sums_before(sums, functools.reduce(jnp.add, members), resolve, levels - 1)
    before = jnp.stack(list(itertools.accumulate([base, *members[:-1]])), 1)
    return sums, before.reshape(-1, rows.shape[1])[: len(rows)]
