"""The error for each failed status."""

import jax
import numpy as np

from relent._compiled import DEFAULT_MAX_STEPS
from relent._explain.conflict import infeasible
from relent._explain.facts import USE_FLOAT64, limits_of
from relent._explain.invalid import invalid
from relent._failure import concrete
from relent._request import Request
from relent._tables import Names
from relent.errors import SolveError
from relent.solution import Solution
from relent.status import Status


def explain(request: Request, solution: Solution, names: Names | None, grouped: bool) -> SolveError:
    """The error for a failed `solution`, with the cause, the columns involved and the remedy."""
    request, solution = concrete((request, solution))
    status = Status(int(solution.status))
    if not getattr(request.values, "is_fully_addressable", True):
        return SolveError(f"{status.name}. For the cause, solve on one host's samples.", solution)
    request = jax.tree.map(np.asarray, request)
    if status == Status.INVALID_INPUT:
        message = invalid(request, names, grouped, solution.weights.dtype)
    elif status == Status.INFEASIBLE:
        solution, message = infeasible(request, solution, names)
    else:
        message = _unconverged(request, solution)
    return SolveError(f"{status.name}: {message}", solution)


def _unconverged(request: Request, solution: Solution) -> str:
    steps, dtype = int(solution.steps), solution.weights.dtype
    progress = f"the relative residual is {solution.residual:.1e} after {steps} steps"
    if steps >= (DEFAULT_MAX_STEPS if request.max_steps is None else request.max_steps):
        return f"{progress}, which is the limit. Raise max_steps, or loosen tolerance."
    remedy = f"Loosen tolerance{f', or {USE_FLOAT64}' if dtype == np.float32 else ''}."
    if limits_of(request):
        remedy += " If the target is at the edge of what can be met, give it softness with relent.Between."
    return f"{progress}, and has stalled at the precision of {dtype}. {remedy}"
