"""Entropy on the simplex with linear losses, which is Hedge: each iterate is the softmax of a running sum.

Only the sums depend on earlier rounds, so the softmaxes of many rounds are taken at once.
"""

from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from relent._bregman import Geometry, Simplex
from relent._kernels import all_finite, map_running_sums
from relent._online.rule import Rule
from relent._online.state import LearnerState


def run_experts(
    rule: Rule, geometry: Geometry, first: LearnerState, losses: Array
) -> tuple[LearnerState, Array, Array]:
    """The last state, the iterates, and whether every round was good. If not, they mean nothing."""
    rounds, mass = len(losses), cast(Simplex, geometry.domain).total
    # Agile descent weighs each loss by its own step, and FTRL their sum by the latest.
    weighs_each = callable(rule.step_size) and not rule.lazy

    def steps(start: Array | int, length: int) -> Array:
        return rule.steps_at(start + jnp.arange(length, dtype=jnp.int32), losses)[:, None]

    def term(rows: Array, start: Array | int) -> Array:
        rows = geometry.centred(rows)
        return steps(start, len(rows)) * rows if weighs_each else rows

    def resolve(total: Array, carry: Array) -> Array:
        return geometry.centred(total) + carry

    def scores(sums: Array, start: Array | int) -> Array:
        return first.score[None] - (sums if weighs_each else steps(start, len(sums)) * sums)

    def finish(sums: Array, start: Array | int) -> Array:
        return mass * jax.nn.softmax(scores(sums, start))

    (total, carry), iterates = map_running_sums(losses, term=term, resolve=resolve, finish=finish)
    score = scores(resolve(total, carry)[None], rounds)[0]
    found = geometry.mirror(score, score)
    ledger = first.ledger and first.ledger._replace(total=total, carry=carry)
    last = first._replace(point=found.point, score=found.score, count=jnp.int32(rounds), ledger=ledger)
    used = steps(0, rounds + rule.lazy if callable(rule.step_size) else 1)
    return last, iterates, first.started & all_finite(score) & all_finite(used)
