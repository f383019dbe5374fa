"""Messages for a solve that did not converge."""

import numpy as np

from relent._data import Names
from relent._dual import DEFAULT_MAX_STEPS
from relent._reweighting.messages.facts import USE_FLOAT64, limits_of, name_columns
from relent._reweighting.messages.samples import Samples
from relent._reweighting.request import Request
from relent._reweighting.solution import Solution

# Beyond this many multiplications, looking for dependent columns would take longer than the solve.
_MOST_WORK = 1e10


def unconverged(request: Request, solution: Solution, names: Names | None, dtype: np.dtype) -> str:
    """The cause and the remedy. `dtype` is the one that the solver worked in."""
    steps = int(solution.steps)
    progress = f"the relative residual is {solution.residual:.1e} after {steps} steps"
    if steps >= (DEFAULT_MAX_STEPS if request.max_steps is None else request.max_steps):
        message = f"{progress}, which is the limit. Raise max_steps, or loosen tolerance."
        if request.max_steps is not None:
            return message
    else:
        message = f"{progress}, and {dtype} cannot resolve the weights any better."
    has_target, wider = bool(limits_of(request)), f", or {USE_FLOAT64}" * (dtype == np.float32)
    if has_target and (request.constraints is not None or request.values.ndim == 2):
        samples = Samples.of(request, names)
        if (dependent := _nearly_dependent(samples, dtype)).any():
            cause = f"The {name_columns(dependent, names)} are nearly dependent."
            return (
                f"{message} {cause} Use their differences, or centre the columns before taking powers{wider}."
            )
        message += f" Try to centre the columns{wider}."
    else:
        message += f" Loosen tolerance{wider}."
    edge = " If the target is at the edge of what can be met, give it softness with relent.Between."
    return message + edge * (has_target and request.constraints is None)


def _nearly_dependent(samples: Samples, dtype: np.dtype) -> np.ndarray:
    """The columns of combinations that vary by more than rounding, but too little for `dtype` to resolve."""
    deviation = samples.deviation
    varies, chosen = deviation > 0, np.zeros(len(deviation), bool)
    if varies.sum() < 2 or samples.table.size * varies.sum() > _MOST_WORK:
        return chosen
    standard = np.sqrt(samples.base)[:, None] * samples.centred[:, varies] / deviation[varies]
    _, spreads, directions = np.linalg.svd(np.linalg.qr(standard, mode="r"), full_matrices=False)
    # Exact dependence, as in a full set of dummies, does no harm. The Hessian squares the spreads.
    weak = (spreads > 1e-13 * spreads[0]) & (spreads < 30 * np.sqrt(np.finfo(dtype).eps))
    if weak.any():
        shares = np.linalg.norm(directions[weak], axis=0)
        chosen[varies] = shares > 0.1 * shares.max()
    return chosen
