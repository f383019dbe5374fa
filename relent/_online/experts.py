"""Entropy on the simplex with linear losses, which is Hedge: each iterate is the softmax of a running sum.

Only the sums depend on earlier rounds, so the softmaxes of many rounds are taken at once.
"""

from typing import cast

import jax.numpy as jnp
from jax import Array

from relent._bregman import Geometry, Simplex
from relent._failure import verdict
from relent._kernels import RunningSoftmax, all_finite
from relent._online.rule import Rule
from relent._online.state import LearnerState


def run_experts(
    rule: Rule, geometry: Geometry, first: LearnerState, losses: Array
) -> tuple[LearnerState, Array, Array]:
    """The last state, the iterates and the rounds' statuses. Unless the state is ok, they mean nothing."""
    rounds, scheduled = len(losses), callable(rule.step_size)
    if scheduled:
        steps = rule.steps_at(jnp.arange(rounds + rule.lazy, dtype=jnp.int32), losses)
    else:
        steps = rule.step_at(first.count, losses)
    # Agile descent weighs each loss by its own step, and FTRL their sum by the latest.
    weights, scales = (steps, 1.0) if scheduled and not rule.lazy else (1.0, steps)
    mass = cast(Simplex, geometry.domain).total
    run = RunningSoftmax(costs=losses, prior=first.score, weights=weights, scales=scales, mass=mass)
    (total, carry), iterates = run.evaluate()

    score = run.scores((geometry.centred(total) + carry)[None], rounds)[0]
    found = geometry.mirror(score, score)
    ledger = first.ledger and first.ledger._replace(total=total, carry=carry)
    good = first.started & all_finite(score) & all_finite(steps)
    # Each constant result is one more kernel that is ready at once, and for nine of them XLA wakes a thread.
    count, status = jnp.where(good, jnp.int32(rounds), 0), verdict(valid=good)
    last = first._replace(point=found.point, score=found.score, count=count, status=status, ledger=ledger)
    return last, iterates, jnp.full(rounds, status)
