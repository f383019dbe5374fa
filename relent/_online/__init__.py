"""Learners and their runs, behind `relent.online`."""

from relent._online.learners import ftrl, iterate, mirror_descent
from relent._online.playing import play
from relent._online.schedules import inverse_sqrt, inverse_time
from relent._online.state import LearnerState
from relent._online.trace import Trace
