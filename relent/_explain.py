"""Why a solve failed, in words. This runs on the host, and only on failure."""

from typing import Any

import jax
import numpy as np

from relent._compiled import DEFAULT_MAX_STEPS, compiled
from relent._inputs import Names, quote
from relent._request import Request, recentre
from relent.dual.problem import Radius, Size, Target, Tilt
from relent.errors import SolveError
from relent.generators import Bounded, Logit
from relent.solution import Solution
from relent.status import Status

USE_FLOAT64 = "use float64 with jax.config.update('jax_enable_x64', True)"


def explain(request: Request, solution: Solution, names: Names | None, grouped: bool) -> SolveError:
    """The error for a failed `solution`, with the cause, the columns involved and the remedy."""
    # Under `grad` the arrays are tracers that hold their values.
    request, solution = jax.tree.map(_concrete, (request, solution))
    status = Status(int(solution.status))
    if not getattr(request.values, "is_fully_addressable", True):
        return SolveError(f"{status.name}. For the cause, solve on one host's samples.", solution)
    request = jax.tree.map(np.asarray, request)
    if status == Status.INVALID_INPUT:
        message = _invalid_samples(request, names, grouped, solution.weights.dtype) or _invalid_setting(
            request, names
        )
    elif status == Status.INFEASIBLE:
        solution, message = _infeasible(request, solution, names)
    else:
        message = _unconverged(request, solution)
    return SolveError(f"{status.name}: {message}", solution)


def _concrete(x: Any) -> Any:
    return jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x


def _columns(chosen: np.ndarray, names: Names | None) -> str:
    indices = np.flatnonzero(chosen)
    labels = quote([names[j] for j in indices] if names else list(indices))
    return f"column{'s' if len(indices) > 1 else ''} {labels}"


def _support(request: Request, grouped: bool = False) -> np.ndarray:
    values = request.values
    support = np.ones(values.shape if grouped else len(values), bool)
    if request.weights is not None:
        support &= request.weights > 0
    if request.log_weights is not None:
        support &= request.log_weights > -np.inf
    goal = request.goal
    if isinstance(goal, Radius | Size) or (
        isinstance(goal, Tilt) and values.ndim == 1 and goal.multiplier > 0
    ):
        support &= values != -np.inf
    return support


def _invalid_samples(request: Request, names: Names | None, grouped: bool, dtype: Any) -> str | None:
    def first(bad: np.ndarray) -> str:
        index = np.argwhere(bad)[0].tolist()
        return f"{bad.sum()} of {bad.size} samples, first at position {tuple(index) if bad.ndim > 1 else index[0]}"

    if request.weights is not None and (bad := ~((request.weights >= 0) & (request.weights < np.inf))).any():
        return f"base_weights is negative, NaN or infinite for {first(bad)}. Use finite weights, and 0 to remove a sample."
    if request.log_weights is not None and (bad := ~(request.log_weights < np.inf)).any():
        return (
            f"base_log_weights is NaN or +inf for {first(bad)}. Use finite ones, and -inf to remove a sample."
        )
    support = _support(request, grouped)
    if not support.any(axis=-1).all():
        where = f" in group {np.argmin(support.any(axis=-1))}" if grouped else ""
        return f"no sample is left{where}: all have zero base weight or a reward of -inf. Keep at least one."
    argument = "rewards" if isinstance(request.goal, Radius | Size) else "values"
    for label, array in ((argument, request.values), ("the values of subject_to", request.constraints)):
        if array is None:
            continue
        has_columns = array.ndim > support.ndim
        bad = ~(np.abs(array.astype(float)) <= np.finfo(dtype).max) & (
            support[:, None] if has_columns else support
        )
        if bad.any():
            label += f", in {_columns(bad.any(axis=0), names)}," if has_columns else ""
            count = first(bad.any(axis=1) if has_columns else bad)
            if np.isfinite(array[bad]).all():
                return f"{label} is too large for {dtype} for {count}. Rescale it, or {USE_FLOAT64}."
            return (
                f"{label} is NaN or infinite for {count}. Fill or drop them, or give them zero base_weights."
            )
    return None


def _invalid_setting(request: Request, names: Names | None) -> str:
    goal, divergence = request.goal, request.divergence
    if isinstance(goal, Radius) and not goal.radius >= 0:
        return f"radius is {goal.radius}. It is a divergence, so pass a number that is at least 0."
    if isinstance(goal, Size) and not 0 <= goal.fraction <= 1:
        return f"fraction is {goal.fraction}. It is the effective size over n, so pass a number from 0 to 1."
    if isinstance(goal, Tilt) and (
        np.isnan(goal.multiplier).any() or np.isinf(goal.multiplier).any() * goal.multiplier.ndim
    ):
        return f"multiplier is {goal.multiplier}. Pass finite numbers."
    if target := _target_of(request):
        lower, upper, softness = _limits(target)
        faults = [
            (np.isnan(lower) | np.isnan(upper) | (lower == np.inf) | (upper == -np.inf), "is NaN or infinite",
             "Pass finite numbers; relent.Between(-inf, inf) leaves a column free."),
            (lower > upper, "has lower > upper", "Swap or correct the limits."),
            (~((softness >= 0) & (softness < np.inf)), "has a softness that is negative or not finite",
             "Use 0 for a hard target and a positive number for a soft one."),
            ((softness > 0) & isinstance(goal, Radius), "is soft", "subject_to takes hard targets: widen the range."),
        ]  # fmt: skip
        for bad, fault, remedy in faults:
            if bad.any():
                return f"the target {fault}{f' in {_columns(bad, names)}' if bad.ndim else ''}. {remedy}"
    if isinstance(divergence, Bounded | Logit):
        rule = "0 <= lower < 1 < upper < inf" if isinstance(divergence, Logit) else "lower <= 1 <= upper"
        return (
            f"{divergence} admits no weights. Its limits bound the ratio of the new weights to the base weights, "
            f"both summing to 1, so choose {rule}."
        )
    return (
        "the divergence is not valid. Alpha needs a finite exponent. Generator needs a strictly convex f that "
        "is finite near 1, and a conjugate that is the Legendre transform of that f."
    )


def _target_of(request: Request) -> Target | None:
    goal = request.goal
    return goal if isinstance(goal, Target) else goal.target if isinstance(goal, Radius) else None


def _limits(target: Target, shape: tuple[int, ...] = ()) -> tuple[np.ndarray, ...]:
    softness = 0.0 if target.softness is None else target.softness
    return np.broadcast_arrays(*target.limits, softness, np.zeros(shape))[:3]


def _infeasible(request: Request, solution: Solution, names: Names | None) -> tuple[Solution, str]:
    target, constrained = _target_of(request), request.constraints is not None
    assert target is not None
    values = request.constraints if constrained else request.values
    support, values = _support(request), values.reshape(len(values), -1).astype(float)
    limits = _limits(target, values.shape[1:])
    weights = None if request.weights is None else request.weights * support
    logs = (
        None
        if weights is not None
        else np.where(support, 0.0 if request.log_weights is None else request.log_weights, -np.inf)
    )
    plain = Request(
        values.astype(solution.weights.dtype) if jax.enable_x64.value else values,
        Target(*limits),
        weights,
        logs,
        request.divergence,
    )
    certificate = np.asarray(solution.certificate).ravel()[constrained:]
    if constrained:
        nearest = _solve(plain)
        if nearest.ok:
            return solution, (
                f"meeting subject_to, in {_columns(certificate != 0, names)}, takes a divergence of "
                f"{nearest.divergence:.6g}, but radius is {request.goal[0]:.6g}. Raise the radius or widen the target."
            )
    if np.count_nonzero(certificate) > 1:
        certificate = _shrink(plain, certificate, values[support].std(axis=0))
        whole = np.concatenate([[0.0] * constrained, certificate])
        solution = solution._replace(certificate=jax.numpy.asarray(whole, solution.certificate.dtype))

    involved, scores = certificate != 0, values[support] @ certificate
    wanted = np.where(certificate < 0, limits[1], limits[0])[involved]
    reaches = scores.max() >= wanted @ certificate[involved] - 1e-6 * np.ptp(scores) and np.ptp(scores) > 0
    if involved.sum() == 1:
        column = values[support][:, involved]
        place = f" for {_columns(involved, names)}" if solution.certificate.ndim else ""
        cause = f"the target{place} calls for a mean of {wanted[0]:.9g}, and the samples lie in [{column.min():.9g}, {column.max():.9g}]."
    else:
        cause = f"the targets of {_columns(involved, names)} cannot be met together."
    if reaches and isinstance(request.divergence, Bounded | Logit):
        cause += " The limits on the weights stand in the way, so widening them may help."
    elif reaches and request.divergence is not None and request.divergence.forbids_zero(solution.weights):
        cause += " That takes zero weights, which this divergence forbids and relent.KL() allows."
    remedy = (
        "widen it with relent.Between"
        if constrained
        else "allow a miss with relent.Between(lower, upper, softness=...)"
    )
    return (
        solution,
        f"{cause} Change the target, or {remedy}. The error's .solution.certificate is the proof.",
    )


def _solve(request: Request) -> Solution:
    return compiled(False, False, None)(recentre(request, False))


def _shrink(request: Request, certificate: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """A certificate with few columns: drop the least important ones while the rest still conflict."""
    lower, upper, softness = request.goal
    rows, columns = request.values.shape
    needed, chunk = np.zeros(columns, bool), columns
    # Large problems get fewer solves, and so perhaps a longer list.
    for _ in range(int(np.clip(1e10 / (rows * columns * (columns + 50)), 4, 100))):
        optional = [j for j in np.argsort(np.abs(certificate) * spread) if certificate[j] and not needed[j]]
        if not optional or np.count_nonzero(certificate) == 1:
            break
        chunk = max(min(chunk, len(optional) // 2), 1)
        kept = certificate != 0
        kept[optional[:chunk]] = False
        relaxed = Target(np.where(kept, lower, -np.inf), np.where(kept, upper, np.inf), softness)
        trial = _solve(request._replace(goal=relaxed))
        if trial.status == Status.INFEASIBLE.value:
            certificate, chunk = np.asarray(trial.certificate), chunk * 2
        else:
            needed[optional[0]] = chunk == 1
            chunk //= 2
    return certificate


def _unconverged(request: Request, solution: Solution) -> str:
    steps, dtype = int(solution.steps), solution.weights.dtype
    progress = f"the relative residual is {solution.residual:.1e} after {steps} steps"
    if steps >= (DEFAULT_MAX_STEPS if request.max_steps is None else request.max_steps):
        return f"{progress}, which is the limit. Raise max_steps, or loosen tolerance."
    remedy = f"Loosen tolerance{f', or {USE_FLOAT64}' if dtype == np.float32 else ''}."
    if _target_of(request):
        remedy += " If the target is at the edge of what can be met, give it softness with relent.Between."
    return f"{progress}, and has stalled at the precision of {dtype}. {remedy}"
