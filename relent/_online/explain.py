"""Why a learner could not start or step, in words. Everything here runs on concrete values."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._bregman import Diagnosis, Potential
from relent._failure import Status
from relent._online.rule import Rule

_SKIP = "Pass on_failure='skip' to leave such rounds out."


def start_fault(rule: Rule, start: Array | None, like: Array, status: int) -> str:
    """Why `begin` failed."""
    diagnosis = Diagnosis(rule.regularizer, rule.domain)
    if fault := diagnosis.of_pair(like) or _step_fault(rule, 0, like):
        return fault
    if start is not None:
        return diagnosis.of_point(start, "The start", strictly=True) or (
            f"The start is outside the {type(rule.domain).__name__}, or that is empty. "
            "Move it inside with bregman.project(regularizer, domain, start).point."
        )
    if status == Status.INFEASIBLE:
        return diagnosis.of_search(status)
    interior = ", or give the Potential an interior= point" * isinstance(rule.regularizer, Potential)
    name = type(rule.regularizer).__name__
    return f"{name} has no minimum on this domain that could be found. Pass start={interior}."


def round_fault(rule: Rule, loss: Array, count: int, status: int) -> str:
    """Why the step after `count` good ones failed."""
    diagnosis = Diagnosis(rule.regularizer, rule.domain)
    if fault := diagnosis.of_numbers(loss, f"The loss of round {count}"):
        return f"{fault} {_SKIP}"
    if fault := diagnosis.of_pair(loss) or _step_fault(rule, count + rule.lazy, loss):
        return fault
    remedy = "" if status == Status.INFEASIBLE else f" Use a smaller step or a bounded domain. {_SKIP}"
    return f"The step of round {count} failed. {diagnosis.of_search(status)}{remedy}"


def _step_fault(rule: Rule, count: int, like: Array) -> str | None:
    if rule.step_size is None or np.isfinite(rule.step_at(jnp.int32(count), like)):
        return None
    if callable(rule.step_size):
        return f"step_size({count}) must be finite and not negative. Schedules count from 0."
    return f"step_size must be finite and not negative, but it is {rule.step_size}."
