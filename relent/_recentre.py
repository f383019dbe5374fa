"""Subtracting large offsets from float64 host data, before JAX rounds it to float32.

Without this, timestamps or prices that differ only in their last digits would become equal.
"""

from typing import Any

import jax
import numpy as np

from relent._request import Request, loses_precision
from relent.dual.problem import Radius, Size, Target


def recentre(request: Request, grouped: bool) -> Request:
    """`request` with an origin subtracted from those columns that need one, and from their targets."""
    goal = request.goal
    if (origin := _origin(request, request.values, goal, grouped)) is not None:
        goal = _shift(goal, origin) if isinstance(goal, Target) else goal
        request = request._replace(values=request.values - origin, goal=goal, origins=(origin, None))
    if isinstance(goal, Radius) and goal.target is not None:
        origin = _origin(request, request.constraints, goal.target, False)
        if origin is not None:
            goal, origins = goal._replace(target=_shift(goal.target, origin)), (request.origins[0], origin)
            request = request._replace(constraints=request.constraints - origin, goal=goal, origins=origins)
    return request


def _origin(request: Request, values: Any, goal: Any, grouped: bool) -> Any:
    """For each column, the value where the weights need precision most, or 0; None if all are 0."""
    if not loses_precision(values):
        return None
    shape = () if grouped else values.shape[1:]
    table = values.reshape(-1, shape[0] if shape else 1)
    # A few rows tell whether the whole table is worth reading.
    typical = [_offset(column) for column in table[:: len(table) // 16 + 1 | 1].T.tolist()]
    if not any(typical):
        return None

    used = np.isfinite(table) & _present(request, values.shape if grouped else values.shape[:1]).reshape(
        -1, 1
    )
    low, high = table.min(0, where=used, initial=np.inf), table.max(0, where=used, initial=-np.inf)
    size = np.maximum(high, -low)
    if np.any((size > 0) & (size < 1e-30)):
        raise ValueError(
            f"Values of at most {size[size > 0].min():.1e} are too small for float32. Rescale them, or use "
            "float64 with jax.config.update('jax_enable_x64', True)."
        )
    if isinstance(goal, Radius | Size):
        focus = high
    elif isinstance(goal, Target) and not any(isinstance(x, jax.core.Tracer) for x in goal):
        focus = np.clip(typical, *map(np.asarray, goal.limits))
    else:
        focus = np.clip(0, low, high)
    # Moving to a focus far from the typical value would cost the typical samples their digits.
    origin = np.where((np.abs(focus - typical) <= np.abs(typical) / 2) & (np.abs(focus) < 1e38), focus, 0)
    return origin.astype(np.float32).astype(float).reshape(shape) if origin.any() else None


def _offset(sample: list[float]) -> float:
    """The median, if the sample is tiny or its quartiles lie close together beside it; else 0."""
    # Zeros and NaN are often padding, and say nothing about an offset.
    data = sorted([x for x in sample if x and x - x == 0])
    if not data or (data[0] == data[-1] == 1):
        return 0.0
    median, spread = data[len(data) // 2], data[-1 - len(data) // 4] - data[len(data) // 4]
    return median if 64 * spread < abs(median) or abs(median) < 1e-30 else 0.0


def _present(request: Request, shape: tuple[int, ...]) -> np.ndarray:
    """The samples that are not known to be padding."""
    for base, removed in ((request.weights, 0), (request.log_weights, -np.inf)):
        if base is not None and not isinstance(base, jax.core.Tracer):
            return np.broadcast_to(np.asarray(base) != removed, shape)
    return np.ones(shape, bool)


def _shift(target: Target, origin: Any) -> Target:
    upper = None if target.upper is None else target.upper - origin
    return target._replace(lower=target.lower - origin, upper=upper)
