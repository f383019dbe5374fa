"""Mirror descent and FTRL as optax transformations, and runs with their regret and its bound."""

from relent.online.learners import ftrl, iterate, mirror_descent
from relent.online.playing import play
from relent.online.schedules import inverse_sqrt, inverse_time
from relent.online.state import LearnerState
from relent.online.trace import Trace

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
