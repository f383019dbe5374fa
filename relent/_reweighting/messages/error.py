"""The error for each failed status."""

import jax
import numpy as np

from relent._data import Names, is_traced
from relent._failure import SolveError, Status, concrete
from relent._reweighting.messages.conflict import beyond_limits, infeasible
from relent._reweighting.messages.invalid import invalid
from relent._reweighting.messages.stalled import unconverged
from relent._reweighting.request import Request
from relent._reweighting.solution import Solution


def explain(request: Request, solution: Solution, names: Names | None, grouped: bool) -> SolveError:
    """The error for a failed `solution`, with the cause, the columns involved and the remedy."""
    status = Status(int(concrete(solution.status)))
    dtype = _working_dtype(request, solution, status)
    request, solution = concrete((request, solution))
    if not getattr(request.values, "is_fully_addressable", True):
        return SolveError(f"{status.name}. For the cause, solve on one host's samples.", solution)
    request = jax.tree.map(np.asarray, request)
    if status == Status.INVALID_INPUT:
        message = invalid(request, names, grouped, dtype)
    elif status == Status.INFEASIBLE and not np.any(solution.certificate):
        message = beyond_limits(request, grouped)
    elif status == Status.INFEASIBLE:
        solution, message = infeasible(request, solution, names)
    else:
        message = unconverged(request, solution, names, dtype)
    return SolveError(f"{status.name}: {message}", solution)


def _working_dtype(request: Request, solution: Solution, status: Status) -> np.dtype:
    """The dtype that `evaluate` solved in, which for samples on the host can be wider than the result's."""
    samples = [x for x in (request.values, request.constraints) if x is not None]
    on_host = [x for x in samples if isinstance(x, np.ndarray)]
    retried = status == Status.NOT_CONVERGED and len(on_host) == len(samples)
    widened = (retried or any(x.dtype == float for x in on_host)) and not is_traced(request)
    return np.dtype(float if widened else solution.weights.dtype)
