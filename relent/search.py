"""Episode-based policy search by relative entropy. Everything here maximizes."""

from relent._search import (
    ContextualReps,
    ContextualState,
    Info,
    More,
    MoreState,
    Reps,
    Restarts,
    RestartsState,
    Result,
    State,
    default_strategy,
    load,
    run,
    save,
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
    "Restarts",
    "RestartsState",
    "Result",
    "State",
    "default_strategy",
    "load",
    "run",
    "save",
    "smooth",
    "update",
]
