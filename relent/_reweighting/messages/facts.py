"""The parts of a failed request that messages speak of, as NumPy arrays."""

import jax
import numpy as np

from relent._data import Names, quote
from relent._dual import target_of
from relent._reweighting.request import Request

USE_FLOAT64 = "use float64 with jax.config.update('jax_enable_x64', True)"


def name_columns(chosen: np.ndarray, names: Names | None) -> str:
    indices = np.flatnonzero(chosen)
    labels = quote([names[j] for j in indices] if names else list(indices))
    return f"column{'s' if len(indices) > 1 else ''} {labels}"


def apart(*numbers: float) -> list[str]:
    """`numbers` to six digits, or as many as show their differences."""
    gaps = np.diff(np.unique(numbers))
    digits = np.clip(np.log10(np.max(np.abs(numbers)) / gaps.min()) + 3, 6, 16) if gaps.size else 6
    return [f"{x + 0.0:.{int(digits)}g}" for x in numbers]


def support_of(request: Request, grouped: bool = False) -> np.ndarray:
    """Which samples take part."""
    values = request.values
    support = np.ones(values.shape if grouped else len(values), bool)
    if request.weights is not None:
        support &= request.weights > 0
    if request.log_weights is not None:
        support &= request.log_weights > -np.inf
    if request.goal.removes_minus_inf:
        support &= values != -np.inf
    return support


def base_of(request: Request, grouped: bool = False) -> np.ndarray:
    """`μ`, which sums to 1 over the samples that take part, and to 0 in an empty group."""
    support = support_of(request, grouped)
    if request.log_weights is None:
        base = np.where(support, 1 if request.weights is None else request.weights, 0).astype(float)
    else:
        logs = np.where(support, request.log_weights, -np.inf).astype(float)
        base = np.exp(logs - logs.max(axis=-1, keepdims=True, initial=-1e308))
    base /= base.max(axis=-1, keepdims=True, initial=np.finfo(float).tiny)
    return base / np.maximum(base.sum(axis=-1, keepdims=True), np.finfo(float).tiny)


def density_limits(request: Request, shape: tuple[int, ...]) -> list[np.ndarray]:
    """The least and the largest density of each sample."""
    with jax.enable_x64(True):
        limits = (0.0, np.inf) if request.divergence is None else request.divergence.limits
    return [np.broadcast_to(np.asarray(limit, float), shape) for limit in limits]


def limits_of(request: Request, shape: tuple[int, ...] = ()) -> list[np.ndarray]:
    """The target's lower and upper limits and softness, of at least `shape`; empty if there is no target."""
    if (target := target_of(request.goal)) is None:
        return []
    softness = 0.0 if target.soft is None else target.soft
    return list(np.broadcast_arrays(*target.limits, softness, np.zeros(shape)))[:3]
