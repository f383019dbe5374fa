"""Calling a learner's compiled functions in the precision that their data need."""

from collections.abc import Callable
from typing import Any, TypeVar

from jax import Array

from relent._bregman import call, call_wide, may_be_rounding, needs_float64
from relent._data import is_traced
from relent._online.rounds import Rule

T = TypeVar("T", bound=tuple[Any, ...])


def call_rule(
    function: Callable[..., T], rule: Rule, arguments: tuple[Any, ...], first: Array | int, rounds: int
) -> tuple[Rule, T]:
    """The rule that was used, and `function(rule, *arguments)`, whose last result is a status.

    The call plays so many `rounds` after the count `first`.
    """
    if needs_float64(rule, arguments):
        wide = rule.widened(first, rounds)
        # A schedule may close over traced values.
        if not is_traced(wide):
            result = call_wide(function, wide, *arguments)
            if not may_be_rounding(result[-1], rule.domain):
                return wide, result
    return rule, call(function, rule, *arguments)
