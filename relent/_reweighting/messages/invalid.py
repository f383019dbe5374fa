"""Messages for input that states no problem."""

import numpy as np

from relent._data import Names
from relent._divergences import Bounded, Logit
from relent._dual import Radius, SubjectTo, Target, Tilt
from relent._reweighting.messages.facts import (
    USE_FLOAT64,
    apart,
    base_of,
    density_limits,
    limits_of,
    name_columns,
    support_of,
)
from relent._reweighting.request import Request

_IN_GENERATOR = (
    "the divergence is not valid. Alpha needs a finite exponent. Generator needs a strictly convex f "
    "that is finite near 1, and a conjugate that is the Legendre transform of that f."
)
_LIMITS_MEAN = "Its limits bound the ratio of the new weights to the base weights, both summing to 1"


def invalid(request: Request, names: Names | None, grouped: bool, dropped: bool, dtype: np.dtype) -> str:
    """The first fault found, and its remedy. `dropped` says that NaN has been given zero base weights."""
    return (
        _in_weights(request)
        or _in_group_weights(request)
        or _in_support(request, grouped, dropped)
        or _in_values(request, names, grouped, dtype)
        or _in_amount(request, names)
        or _in_target(request, names)
        or _in_limits(request, grouped)
        or _IN_GENERATOR
    )


def _count(bad: np.ndarray, things: str = "samples") -> str:
    return f"{bad.sum()} of {bad.size} {things}, first at position {_first(bad)}"


def _first(bad: np.ndarray) -> int | tuple[int, ...]:
    index = np.argwhere(np.atleast_1d(bad))[0].tolist()
    return tuple(index) if bad.ndim > 1 else index[0]


def _counted(request: Request) -> np.ndarray:
    """Which groups have a positive weight."""
    return np.asarray(True if request.group_weights is None else request.group_weights > 0)


def _in_weights(request: Request) -> str | None:
    weights, logs = request.weights, request.log_weights
    if weights is not None and (bad := ~((weights >= 0) & (weights < np.inf))).any():
        remedy = "Use finite weights, and 0 to remove a sample."
        return f"base_weights is negative, NaN or infinite for {_count(bad)}. {remedy}"
    if logs is not None and (bad := ~(logs < np.inf)).any():
        remedy = "Use finite ones, and -inf to remove a sample."
        return f"base_log_weights is NaN or +inf for {_count(bad)}. {remedy}"
    return None


def _in_group_weights(request: Request) -> str | None:
    if (weights := request.group_weights) is None:
        return None
    if (bad := ~((weights >= 0) & (weights < np.inf))).any():
        remedy = "Use finite weights, and 0 to leave a group out."
        return f"group_weights is negative, NaN or infinite for {_count(bad, 'groups')}. {remedy}"
    return (
        None
        if weights.any()
        else "group_weights is zero for every group. Give at least one a positive weight."
    )


def _in_support(request: Request, grouped: bool, dropped: bool) -> str | None:
    bare = ~support_of(request, grouped).any(axis=-1) & _counted(request)
    if (~bare & _counted(request)).any():
        bare &= support_of(request._replace(values=np.zeros_like(request.values)), grouped).any(axis=-1)
    if not bare.any():
        return None
    where, reward = f" in group {_first(bare)}" if grouped else "", "NaN or -inf" if dropped else "-inf"
    return f"no sample is left{where}: all have zero base weight or a reward of {reward}. Keep at least one."


def _in_values(request: Request, names: Names | None, grouped: bool, dtype: np.dtype) -> str | None:
    support = support_of(request, grouped) & _counted(request)[..., None]
    argument = "values" if request.goal.is_two_sided else "rewards"
    for label, array in ((argument, request.values), ("subject_to", request.constraints)):
        if array is None:
            continue
        has_columns = array.ndim > support.ndim
        bad = ~(np.abs(array.astype(float)) <= np.finfo(dtype).max)
        bad &= support[:, None] if has_columns else support
        if bad.any():
            label += f", in {name_columns(bad.any(axis=0), names)}," if has_columns else ""
            count = _count(bad.any(axis=1) if has_columns else bad)
            if np.isfinite(array[bad]).all():
                return f"{label} is too large for {dtype} for {count}. Rescale it, or {USE_FLOAT64}."
            remedy = "Fill or drop them, or give them zero base_weights."
            remedy += " drop_nan=True does that for NaN." * bool(np.isnan(array[bad]).any())
            return f"{label} is NaN or infinite for {count}. {remedy}"
    return None


def _in_amount(request: Request, names: Names | None) -> str | None:
    goal = Radius(request.goal.radius) if isinstance(request.goal, SubjectTo) else request.goal
    if isinstance(goal, Target) or goal.is_valid:
        return None
    if isinstance(goal, Tilt) and goal.multiplier.ndim:
        columns = name_columns(~np.isfinite(goal.multiplier), names)
        return f"multiplier is NaN or infinite in {columns}. Pass finite numbers."
    return goal.fault()


def _in_target(request: Request, names: Names | None) -> str | None:
    if not (limits := limits_of(request)):
        return None
    lower, upper, softness = limits
    faults = {
        "is NaN or infinite{}. Pass finite numbers; relent.Between(-inf, inf) leaves a column free.": (
            np.isnan(lower) | np.isnan(upper) | (lower == np.inf) | (upper == -np.inf)
        ),
        "has lower > upper{}. Swap or correct the limits.": lower > upper,
        "has a softness that is negative or not finite{}. Use 0 for hard and a positive number for soft.": (
            (softness < 0) | ~np.isfinite(softness)
        ),
        "is soft{}. subject_to takes hard targets, so widen the range instead.": (
            (softness > 0) & isinstance(request.goal, SubjectTo)
        ),
    }
    for fault, bad in faults.items():
        if bad.any():
            return "the target " + fault.format(f" in {name_columns(bad, names)}" if bad.ndim else "")
    return None


def _in_limits(request: Request, grouped: bool) -> str | None:
    divergence, base = request.divergence, base_of(request, grouped)
    while isinstance(divergence, Bounded | Logit):
        lower, upper = divergence.lower, divergence.upper
        if isinstance(divergence, Logit):
            if 0 <= lower < 1 < upper < np.inf:
                break
            return (
                f"Logit({lower:.6g}, {upper:.6g}) admits no weights. {_LIMITS_MEAN}, so choose "
                "0 <= lower < 1 < upper < inf."
            )
        if (bad := ~np.asarray(np.maximum(lower, 0) <= upper)).any():
            where = f" for {_count(bad)}" if bad.ndim else ""
            return f"Bounded has limits that are NaN or out of order{where}. Choose 0 <= lower <= upper."
        divergence = divergence.divergence

    least, most = (np.sum(base * np.where(base > 0, x, 0), -1) for x in density_limits(request, base.shape))
    for side, means, excess in (("lower", least, least - 1), ("upper", most, base.sum(-1) - most)):
        if excess.max() > 1e-13:
            where = f" in group {_first(excess == excess.max())}" if grouped else ""
            mean = apart(means.flat[excess.argmax()], 1)[0]
            return (
                f"Bounded admits no weights{where}, as the base-weighted mean of its {side} limit is {mean}. "
                f"{_LIMITS_MEAN}, so on average choose lower <= 1 <= upper."
            )
    return None
