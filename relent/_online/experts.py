"""Entropy on the simplex with linear losses: each iterate is the softmax of a running sum.

Only the sums depend on earlier rounds, so the softmaxes of many rounds are taken at once.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import Array

from relent._bregman import Geometry, Simplex, all_finite
from relent._kernels import CACHE_BLOCK, FOLD
from relent._online.rounds import Rule, add_exactly, centred
from relent._online.state import LearnerState

Sums = tuple[Array, Array]


def run_experts(
    rule: Rule, geometry: Geometry, first: LearnerState, losses: Array
) -> tuple[LearnerState, Array, Array]:
    """The last state, the iterates, and whether every round was good. If not, they mean nothing."""
    assert isinstance(geometry.domain, Simplex)
    (rounds, size), mass = losses.shape, geometry.domain.total
    # Agile descent weighs each loss by its own step, and FTRL their sum by the latest.
    weighs_each = callable(rule.step_size) and not rule.lazy

    def steps(start: Array | int, length: int) -> Array:
        return jax.vmap(lambda count: rule.step_at(count, losses))(
            start + jnp.arange(length, dtype=jnp.int32)
        )[:, None]

    def scores(behind: Array, start: Array | int) -> Array:
        return first.score[None] - (behind if weighs_each else steps(start, len(behind)) * behind)

    def block(start: Array | int, length: int, sums: Sums, iterates: Array) -> tuple[Sums, Array]:
        rows = centred(geometry, jax.lax.dynamic_slice_in_dim(losses, start, length))
        rows = steps(start, length) * rows if weighs_each else rows
        sums, behind = _sums_before(geometry, sums, rows, levels=1 + (length > 4 * FOLD**2))
        played = mass * jax.nn.softmax(scores(behind, start))
        return sums, jax.lax.dynamic_update_slice_in_dim(iterates, played, start, 0)

    length = min(max(CACHE_BLOCK // 4 // size // FOLD, 1) * FOLD, rounds)
    zeros = jnp.zeros_like(first.score)
    found = jax.lax.fori_loop(
        jnp.int32(0),
        rounds // length,
        lambda i, state: block(i * length, length, *state),
        ((zeros, zeros), jnp.zeros_like(losses)),
    )
    (total, carry), iterates = (
        block(rounds - rounds % length, rounds % length, *found) if rounds % length else found
    )

    score = scores((centred(geometry, total) + carry)[None], rounds)[0]
    image = geometry.mirror(score, score)
    ledger = first.ledger and first.ledger._replace(total=total, carry=carry)
    last = first._replace(point=image.point, score=image.score, count=jnp.int32(rounds), ledger=ledger)
    good = (
        first.started
        & all_finite(score)
        & all_finite(steps(0, rounds + rule.lazy if callable(rule.step_size) else 1))
    )
    return last, iterates, good


def _sums_before(geometry: Geometry, sums: Sums, rows: Array, levels: int) -> tuple[Sums, Array]:
    """`sums` with all the rows added, and its value before each row, less a constant.

    Rows are summed plainly in groups of `FOLD`, `levels` times over, and then one by one without rounding.
    """
    if not levels:
        sums, earlier = jax.lax.scan(lambda sums, row: (add_exactly(*sums, row), sums), sums, rows)
        return sums, centred(geometry, earlier[0]) + earlier[1]
    groups = jnp.pad(rows, ((0, -len(rows) % FOLD), (0, 0))).reshape(-1, FOLD, rows.shape[1])
    members = jnp.unstack(groups, axis=1)
    sums, base = _sums_before(geometry, sums, functools.reduce(jnp.add, members), levels - 1)
    before = jnp.stack(list(itertools.accumulate([base, *members[:-1]])), 1)
    return sums, before.reshape(-1, rows.shape[1])[: len(rows)]
