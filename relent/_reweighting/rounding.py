"""Rounding float64 host data for a float32 solve, and telling the solver what that cost.

Plain calls solve such data in float64 instead. A trace cannot: its precision is the caller's.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from relent._base import is_tracer
from relent._data import loses_precision
from relent._dual import Target, Tilt, map_target, target_of
from relent._reweighting.request import Request, Rounding

# Rows enough to show a column's typical value and the columns' dependencies.
_SAMPLE = 2000
# Standardized columns that vary less than this along some direction lose it in float32.
_FAINTEST = 1e-5


def round_samples(request: Request, grouped: bool) -> Request:
    """`request` in float32, with large offsets subtracted from its samples and their targets first."""
    goal, constrained = request.goal, request.constraints is not None
    present = _present(request, request.values.shape if grouped else request.values.shape[:1])
    values, origin = _round(request.values, present, grouped)
    constraints, constraint_origin = _round(request.constraints, present, False)
    table, rounded, shift = (
        request.table,
        *((constraints, constraint_origin) if constrained else (values, origin)),
    )
    goal = map_target(goal, lambda target: _shift(target, shift))
    error, remainder = float(np.finfo(np.float32).eps) / 2, None
    # Only the solver for columns can use the remainder.
    if request.has_columns(grouped) and shift is not None:
        with np.errstate(invalid="ignore"):
            remainder = np.where(np.isfinite(rounded), (table - shift) - rounded, 0).reshape(len(table), -1)
        error = np.inf if not isinstance(goal, Tilt) and _loses_a_direction(table, present) else error
    rounding = Rounding(
        origin=origin, constraint_origin=constraint_origin, values=error, values_remainder=remainder
    )
    return request._replace(values=values, constraints=constraints, goal=goal, rounding=rounding)


def note_target_rounding(request: Request) -> Request:
    """`request` with what float32 will drop from a float64 target."""
    if (target := target_of(request.goal)) is None:
        return request
    lower, upper = _remainder(target.lower), _remainder(target.upper)
    if lower is None and upper is None:
        return request
    return request._replace(rounding=request.rounding._replace(lower_remainder=lower, upper_remainder=upper))


def _remainder(limit: Any) -> Any:
    if type(limit) is float:
        return limit - float(np.float32(limit)) if abs(limit) < 1e38 else 0.0
    if not isinstance(limit, np.ndarray | np.float64) or limit.dtype != np.float64:
        return None
    limit = np.where(np.abs(limit) < 1e38, limit, 0)
    return limit - limit.astype(np.float32)


def _round(values: Any, present: np.ndarray, grouped: bool) -> tuple[Any, Any]:
    """`values − origin` in float32, and that origin: one for each column or group."""
    if not loses_precision(values):
        return values, None
    table = values.reshape(-1, values.shape[-1]).T if grouped else values.reshape(len(values), -1)
    used = np.isfinite(table) & (present.reshape(table.T.shape).T if grouped else present[:, None])
    size = np.abs(table).max(0, where=used, initial=0)
    if np.any((size > 0) & (size < 1e-30)):
        raise ValueError(
            f"Values of at most {size[size > 0].min():.1e} are too small for float32, which jit, vmap and "
            "grad use. Rescale them, or use float64 with jax.config.update('jax_enable_x64', True)."
        )
    origin = _offsets(table, used)
    with np.errstate(over="ignore"):
        rounded = (table - origin).astype(np.float32)
    for sign in (1, -1):
        # Values that rounding tied with the extreme one would share its weight at a boundary.
        extreme = sign * (sign * table).max(0, where=used, initial=-np.inf)
        with np.errstate(over="ignore"):
            tied = used & (rounded == (extreme - origin).astype(np.float32)) & (table != extreme)
        rounded[tied] = np.nextafter(rounded[tied], np.float32(-sign * np.inf))
    # An offset must not magnify what is only the rounding of a constant.
    constant = np.abs(table - origin).max(0, where=used, initial=0) > 0
    constant &= _spans(table, used) <= 4 * np.finfo(float).eps * size
    rounded = np.where(constant & used, (np.copysign(size, origin) - origin).astype(np.float32), rounded)
    if grouped:
        return rounded.T.reshape(values.shape), origin.reshape(*values.shape[:-1], 1)
    return rounded.reshape(values.shape), origin.reshape(values.shape[1:])


def _offsets(table: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Each column's median as a float32 number, if that is far from zero beside its quartiles; else 0."""
    stride = len(table) // _SAMPLE | 1
    ordered = np.sort(np.where(used[::stride], table[::stride], np.inf), axis=0)
    count = used[::stride].sum(0)
    places = np.stack([count // 4, count // 2, np.maximum(count - 1 - count // 4, 0)])
    low, median, high = np.where(count > 0, np.take_along_axis(ordered, places, 0), 0)
    far = (np.abs(median) / 8 > high / 2 - low / 2) & (np.abs(median) < 1e38)
    return np.where(far, median, 0).astype(np.float32).astype(float)


def _spans(table: np.ndarray, used: np.ndarray) -> np.ndarray:
    return table.max(0, where=used, initial=-np.inf) - table.min(0, where=used, initial=np.inf)


def _loses_a_direction(table: Any, present: np.ndarray) -> bool:
    """Whether the columns really vary along a direction that would look redundant in float32."""
    if not loses_precision(table) or table.ndim == 1:
        return False
    stride = len(table) // (_SAMPLE + 4 * table.shape[1]) | 1
    rows = table[::stride][present[::stride] & (np.abs(table[::stride]) < 1e38).all(1)]
    rows = rows[:, rows.min(0, initial=np.inf) < rows.max(0, initial=-np.inf)]
    if not rows.size:
        return False
    centred = rows - rows[0]
    centred -= centred.mean(0)
    lengths = np.linalg.norm(centred, axis=0)
    _, variation, directions = np.linalg.svd(centred / lengths, full_matrices=False)
    # Columns that were float32 once have its rounding.
    spacing = np.where((rows == rows.astype(np.float32)).all(0) & (rows != rows.round()).any(0), 1e-7, 1e-14)
    noise = np.linalg.norm(directions * spacing * np.linalg.norm(rows, axis=0) / lengths, axis=1)
    return bool(np.any((variation > noise + 1e-13) & (variation < _FAINTEST)))


def _present(request: Request, shape: tuple[int, ...]) -> np.ndarray:
    """The samples that are not known to be padding."""
    for base, removed in ((request.weights, 0), (request.log_weights, -np.inf)):
        if base is not None and not is_tracer(base):
            return np.broadcast_to(np.asarray(base) != removed, shape)
    return np.ones(shape, bool)


def _shift(target: Target, origin: Any) -> Target:
    if origin is None:
        return target
    upper = None if target.upper is None else target.upper - origin
    return replace(target, lower=target.lower - origin, upper=upper)
