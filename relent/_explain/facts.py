"""The parts of a failed request that messages speak of, as NumPy arrays."""

import numpy as np

from relent._inputs import quote
from relent._request import Request
from relent._tables import Names
from relent.dual.problem import Radius, Size, Target, Tilt

USE_FLOAT64 = "use float64 with jax.config.update('jax_enable_x64', True)"


def name_columns(chosen: np.ndarray, names: Names | None) -> str:
    indices = np.flatnonzero(chosen)
    labels = quote([names[j] for j in indices] if names else list(indices))
    return f"column{'s' if len(indices) > 1 else ''} {labels}"


def support_of(request: Request, grouped: bool = False) -> np.ndarray:
    """Which samples take part."""
    values, goal = request.values, request.goal
    support = np.ones(values.shape if grouped else len(values), bool)
    if request.weights is not None:
        support &= request.weights > 0
    if request.log_weights is not None:
        support &= request.log_weights > -np.inf
    favours_large = isinstance(goal, Tilt) and values.ndim == 1 and goal.multiplier > 0
    if isinstance(goal, Radius | Size) or favours_large:
        support &= values != -np.inf
    return support


def limits_of(request: Request, shape: tuple[int, ...] = ()) -> list[np.ndarray]:
    """The target's lower and upper limits and softness, of at least `shape`; empty if there is no target."""
    target = request.goal.target if isinstance(request.goal, Radius) else request.goal
    if not isinstance(target, Target):
        return []
    softness = 0.0 if target.softness is None else target.softness
    return list(np.broadcast_arrays(*target.limits, softness, np.zeros(shape)))[:3]
