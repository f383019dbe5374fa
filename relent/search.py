"""Episode-based policy search by relative entropy. Everything here maximizes."""

from relent._search import (
    ContextualReps,
    ContextualState,
    Info,
    More,
    MoreState,
    Reps,
    Result,
    State,
    default_strategy,
    run,
    smooth,
    update,
)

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
    "smooth",
    "update",
]
