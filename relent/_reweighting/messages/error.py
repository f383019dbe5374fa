"""The error for each failed status."""

import jax
import numpy as np

from relent._base import concrete
from relent._data import Names
from relent._failure import SolveError, Status, failure
from relent._reweighting.evaluation import was_widened
from relent._reweighting.messages.conflict import beyond_limits, infeasible
from relent._reweighting.messages.invalid import invalid
from relent._reweighting.messages.stalled import unconverged
from relent._reweighting.padding import without_nan
from relent._reweighting.request import Request
from relent._reweighting.solution import Solution


def explain(request: Request, solution: Solution, names: Names | None, grouped: bool) -> SolveError:
    """The error for a failed `solution`, with the cause, the columns involved and the remedy."""
    status = Status(int(concrete(solution.status)))
    dtype = np.dtype(float if was_widened(request, status) else solution.weights.dtype)
    request, solution = concrete((request, solution))
    if not getattr(request.values, "is_fully_addressable", True):
        return failure(solution.status, "for the cause, solve on one host's samples.", solution)
    dropped = request.missing is not None
    request = without_nan(jax.tree.map(np.asarray, request), grouped, np)
    if status == Status.INVALID_INPUT:
        message = invalid(request, names, grouped, dropped, dtype)
    elif status == Status.INFEASIBLE and not np.any(solution.certificate):
        message = beyond_limits(request, grouped)
    elif status == Status.INFEASIBLE:
        solution, message = infeasible(request, solution, names)
    else:
        message = unconverged(request, solution, names, dtype)
    return failure(solution.status, message, solution)
