"""Episode-based policy search by relative entropy. Everything here maximizes."""

from relent.search.contextual import ContextualReps, ContextualState
from relent.search.loop import Result, default_strategy, run
from relent.search.more import More, MoreState
from relent.search.refit import update
from relent.search.reps import Reps
from relent.search.state import Info, State

__all__ = [
    "ContextualReps",
    "ContextualState",
    "Info",
    "More",
    "MoreState",
    "Reps",
    "Result",
    "State",
    "default_strategy",
    "run",
    "update",
]
