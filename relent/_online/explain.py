"""Why a learner could not start or step, in words. Everything here runs on concrete values."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._bregman import Potential, pair_fault, point_fault, search_fault
from relent._data import quote
from relent._failure import Status
from relent._online.rounds import Rule


def start_fault(rule: Rule, start: Array | None, like: Array, status: int) -> str:
    """Why `begin` failed."""
    regularizer, domain = rule.regularizer, rule.domain
    if fault := pair_fault(regularizer, domain, like) or _step_fault(rule, 0, like):
        return fault
    if start is not None:
        outside = (
            f"The start is outside the {type(domain).__name__}, or that is empty. "
            "Move it inside with bregman.project(regularizer, domain, start).point."
        )
        return point_fault(regularizer, start, "The start", strictly=True) or outside
    if status == Status.INFEASIBLE:
        return search_fault(regularizer, domain, status)
    interior = ", or give the Potential an interior= point" * isinstance(regularizer, Potential)
    name = type(regularizer).__name__
    return f"{name} has no minimum on this domain that could be found. Pass start={interior}."


def round_fault(rule: Rule, loss: Array, count: int, status: int) -> str:
    """Why the step after `count` good ones failed."""
    skip = "Pass on_failure='skip' to leave such rounds out."
    if (bad := np.flatnonzero(~np.isfinite(loss))).size:
        return f"The loss of round {count} is NaN or infinite at index {quote(list(bad[:1000]), 5)}. {skip}"
    if fault := pair_fault(rule.regularizer, rule.domain, loss) or _step_fault(rule, count + rule.lazy, loss):
        return fault
    cause = search_fault(rule.regularizer, rule.domain, status)
    remedy = "" if status == Status.INFEASIBLE else f" Use a smaller step or a bounded domain. {skip}"
    return f"The step of round {count} failed. {cause}{remedy}"


def _step_fault(rule: Rule, count: int, like: Array) -> str | None:
    if rule.step_size is None or np.isfinite(rule.step_at(jnp.int32(count), like)):
        return None
    if callable(rule.step_size):
        return f"step_size({count}) must be finite and not negative. Schedules count from 0."
    return f"step_size must be finite and not negative, but it is {rule.step_size}."
