"""Messages for a target that cannot be met, which name few columns."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relent._compiled import compiled
from relent._evaluate import evaluate
from relent._explain.facts import limits_of, name_columns, support_of
from relent._request import Request
from relent._tables import Names
from relent.dual.problem import Target
from relent.solution import Solution
from relent.status import Status


def infeasible(request: Request, solution: Solution, names: Names | None) -> tuple[Solution, str]:
    """`solution` with a sparser certificate, and what that says."""
    constrained, dtype = request.constraints is not None, solution.weights.dtype
    support, values = support_of(request), request.constraints if constrained else request.values
    values = values.reshape(len(values), -1).astype(dtype if jax.enable_x64.value else float)
    limits, certificate = limits_of(request, values.shape[1:]), np.ravel(solution.certificate)[constrained:]
    # The target alone, over the samples that the rewards left in.
    alone = request._replace(values=values, constraints=None, start=None, tolerance=None, max_steps=None)
    if request.log_weights is None:
        alone = alone._replace(weights=np.where(support, 1.0 if alone.weights is None else alone.weights, 0))
    else:
        alone = alone._replace(log_weights=np.where(support, request.log_weights, -np.inf))

    if constrained and (nearest := _solve(alone, *limits)).ok:
        return solution, (
            f"meeting subject_to, in {name_columns(certificate != 0, names)}, takes a divergence of "
            f"{nearest.divergence:.6g}, but radius is {request.goal[0]:.6g}. Raise the radius or widen the "
            "target."
        )
    present = values[support].astype(float)
    if np.count_nonzero(certificate) > 1:
        certificate = _shrink(alone, limits, certificate, present.std(axis=0))
        solution = solution._replace(certificate=jnp.asarray(np.r_[[0] * constrained, certificate], dtype))

    involved, scores = certificate != 0, present @ certificate
    wanted = np.where(certificate < 0, limits[1], limits[0])[involved]
    cause = f"the targets of {name_columns(involved, names)} cannot be met together."
    if involved.sum() == 1:
        place = f" for {name_columns(involved, names)}" if solution.certificate.ndim else ""
        reach = f"[{present[:, involved].min():.9g}, {present[:, involved].max():.9g}]"
        cause = f"the target{place} calls for a mean of {wanted[0]:.9g}, and the samples lie in {reach}."
    in_hull = scores.max() > wanted @ certificate[involved] - 1e-6 * np.ptp(scores)
    if in_hull and request.divergence is not None and request.divergence.is_bounded:
        cause += " The limits on the weights stand in the way, so widening them may help."
    elif in_hull and request.divergence is not None and request.divergence.forbids_zero(solution.weights):
        cause += " That takes zero weights, which this divergence forbids and relent.KL() allows."
    remedy = "allow a miss with relent.Between(lower, upper, softness=...)"
    remedy = "widen it with relent.Between" if constrained else remedy
    return (
        solution,
        f"{cause} Change the target, or {remedy}. The error's .solution.certificate is the proof.",
    )


def _solve(request: Request, *limits: Any) -> Solution:
    return evaluate(compiled(False, False, None), request._replace(goal=Target(*limits)), False, None)


def _shrink(
    request: Request, limits: list[np.ndarray], certificate: np.ndarray, spread: np.ndarray
) -> np.ndarray:
    """A certificate with few columns: drop the least important ones while the rest still conflict."""
    lower, upper, softness = limits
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
        trial = _solve(request, np.where(kept, lower, -np.inf), np.where(kept, upper, np.inf), softness)
        if trial.status == Status.INFEASIBLE.value:
            certificate, chunk = np.asarray(trial.certificate), chunk * 2
        else:
            needed[optional[0]] = chunk == 1
            chunk //= 2
    return certificate
