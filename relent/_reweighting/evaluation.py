"""Running a function on a request, in the precision and the stages that its data need."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import jax
import numpy as np
from jax import Array

from relent._base import eagerly, is_traced, is_tracer
from relent._data import finished, in_float64, loses_precision, owned
from relent._dual import Stage, Tilt, has_attempt
from relent._failure import Status
from relent._kernels import ready_to_share
from relent._reweighting.posing import target_slack
from relent._reweighting.programs import program
from relent._reweighting.request import Request
from relent._reweighting.rounding import note_target_rounding, round_samples
from relent._reweighting.sharing import pad_rows

# For a float64 solve whose result is rounded to float32: well below that rounding.
_WIDENED_TOLERANCE = 1e-9
# Relative base weights below this are passed as logarithms, since float32 would lose their products.
_LEAST_WEIGHT = 1e-30
# From this length, the search for one multiplier takes a third of the attempt's time.
_LONG_COLUMN = 2**19
_NOT_CONVERGED = Status.NOT_CONVERGED.value


class _HasStatus(Protocol):
    @property
    def status(self) -> Array: ...


T = TypeVar("T", bound=_HasStatus)


def evaluate(
    function: Callable[[Request], T], request: Request, grouped: bool, axis_name: Hashable | None
) -> T:
    """`function(request)`, compiled, in the dtype that JAX gives the samples.

    Unless the call is traced, samples on the host are solved in float64 if they are float64, or if float32
    does not converge; each stage is compiled only if the one before it fails; and the result may have more
    rows than the request (see `sharing`). It is then ready, so the caller may reuse its buffers.
    """
    samples, (leaves, structure) = request.samples, jax.tree.flatten(request)
    single = not jax.enable_x64.value or all(x.dtype.itemsize <= 4 for x in samples)
    wide = any(map(loses_precision, samples))
    has_stages = request.has_columns(grouped) and not isinstance(request.goal, Tilt)
    if axis_name is not None or any(map(is_tracer, leaves)):
        request = round_samples(request, grouped) if wide else request
        request = owned(_for_float32(request) if single else request)
        return program(function, request, has_stages)(request)

    def run(stage: Stage | None, wide: bool) -> T:
        posed = shared._replace(stage=stage)
        if wide:
            posed = _widened(posed, len(request.table))
            return in_float64(program(function, posed, has_stages, narrows=True), posed)
        posed = _shareable(_for_float32(posed) if single else posed)
        # Even inside the caller's `jit`, so that the status can be read.
        with eagerly():
            return program(function, posed, has_stages)(posed)

    shared, direct = request if grouped else pad_rows(request, (function, structure)), None
    if has_attempt(request.goal, grouped) and not _has_faster_search(request, grouped):
        if not _is_unsolved(result := run(Stage.ATTEMPT, wide)):
            return result
        direct = Stage.DIRECT
    result = run(direct, wide)
    if not has_stages and not any(isinstance(x, np.ndarray) for x in leaves) and shared is request:
        return result
    if _is_unsolved(result) and single and not wide and _is_on_host(request):
        wide, result = True, run(direct, True)
    return finished(run(Stage.CAREFUL, wide)) if has_stages and _is_unsolved(result) else result


def was_widened(request: Request, status: Status) -> bool:
    """Whether `evaluate` solved in float64, whatever the dtype of the result."""
    retried = status == Status.NOT_CONVERGED and _is_on_host(request)
    return (retried or any(map(_is_float64, request.samples))) and not is_traced(request)


def _has_faster_search(request: Request, grouped: bool) -> bool:
    """Whether this is one column under KL, so long that its own search soon repays the extra compiling."""
    is_kl = request.divergence is None or request.divergence.is_kl
    return is_kl and not request.has_columns(grouped) and len(request.values) >= _LONG_COLUMN


def _is_on_host(request: Request) -> bool:
    return all(isinstance(x, np.ndarray) for x in request.samples)


def _is_unsolved(result: _HasStatus) -> bool:
    """Reading the status also waits until the inputs have been read."""
    return np.asarray(result.status).item() == _NOT_CONVERGED


def _shareable(request: Request) -> Request:
    values = ready_to_share(request.values)
    return request if values is request.values else request._replace(values=values)


def _for_float32(request: Request) -> Request:
    return _fit_base_weights(note_target_rounding(request))


def _widened(request: Request, rows: int) -> Request:
    return request._replace(
        values=ready_to_share(request.values.astype(float, copy=False), np.float64)
        if isinstance(request.values, np.ndarray)
        else request.values,
        tolerance=_WIDENED_TOLERANCE if request.tolerance is None else request.tolerance,
        slack=target_slack(rows, request.table.dtype, np.float32),
    )


def _fit_base_weights(request: Request) -> Request:
    """`request` with float64 base weights in a form that float32 can hold. Their scale is free."""
    weights, logs = request.weights, request.log_weights
    if _is_float64(weights):
        weights = weights / np.max(weights, -1, keepdims=True, where=np.isfinite(weights), initial=1e-300)
        if not np.any((weights > 0) & (weights < _LEAST_WEIGHT)):
            return request._replace(weights=weights)
        with np.errstate(divide="ignore", invalid="ignore"):
            return request._replace(weights=None, log_weights=np.log(weights))
    if _is_float64(logs):
        top = np.max(logs, -1, keepdims=True, where=np.isfinite(logs), initial=-1e300)
        return request._replace(log_weights=np.maximum(logs - top, np.where(np.isfinite(logs), -1e38, logs)))
    return request


def _is_float64(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == np.float64
