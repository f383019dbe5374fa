"""Mirror descent and FTRL as optax transformations, and runs with their regret and its bound."""

from relent._online import (
    LearnerState,
    Trace,
    ftrl,
    inverse_sqrt,
    inverse_time,
    iterate,
    mirror_descent,
    play,
)

__all__ = [
    "LearnerState",
    "Trace",
    "ftrl",
    "inverse_sqrt",
    "inverse_time",
    "iterate",
    "mirror_descent",
    "play",
]
