"""Strategies and their loop, behind `relent.search`."""

from relent._search.contextual import ContextualReps, ContextualState
from relent._search.loop import Result, default_strategy, run
from relent._search.more import More, MoreState
from relent._search.refit import smooth, update
from relent._search.reps import Reps
from relent._search.restarts import Restarts, RestartsState
from relent._search.state import Info, State
from relent._search.storage import load, save
