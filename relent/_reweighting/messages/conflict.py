"""Messages for a target that cannot be met, which name few columns."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from relent._data import Names
from relent._dual import Radius, Size, SubjectTo, Target
from relent._failure import Status
from relent._reweighting.evaluation import evaluate
from relent._reweighting.messages.facts import apart, limits_of, name_columns, support_of
from relent._reweighting.messages.samples import Samples
from relent._reweighting.messages.units import wrong_sum, wrong_unit
from relent._reweighting.posing import solver
from relent._reweighting.request import Request
from relent._reweighting.solution import Solution

# The softness to suggest, in base variances. A miss of one deviation then costs five nats.
_SOFTNESS = 0.1
_PROOF = "The error's .solution.certificate is the proof."


def infeasible(request: Request, solution: Solution, names: Names | None) -> tuple[Solution, str]:
    """`solution` with a sparser certificate, and what that says."""
    constrained, dtype = request.constraints is not None, solution.weights.dtype
    samples, alone = Samples.of(request, names), _alone(request, dtype)
    limits = limits_of(request, alone.values.shape[1:])
    certificate = np.ravel(solution.certificate)[constrained:]
    reach = samples.reach()
    beyond, unit = samples.beyond(reach), None

    def proved_by(certificate: np.ndarray) -> Solution:
        whole = np.r_[[0] * constrained, certificate].reshape(solution.certificate.shape)
        return solution._replace(certificate=jnp.asarray(whole, dtype))

    if beyond.any():
        certificate = np.where(np.arange(len(beyond)) == np.argmax(beyond != 0), beyond, 0)
        unit = wrong_unit(samples, 1.0 if request.weights is None else float(alone.weights.sum(dtype=float)))
    elif (margin := wrong_sum(samples)) is not None:
        return proved_by(margin[0]), margin[1]
    elif isinstance(request.goal, SubjectTo) and (nearest := _solve(alone, *limits)).ok:
        return solution, (
            f"meeting subject_to, in {name_columns(certificate != 0, names)}, takes a divergence of "
            f"{nearest.divergence:.6g}, but radius is {request.goal.radius:.6g}. Raise the radius or "
            "widen the target."
        )
    elif np.count_nonzero(certificate) > 1:
        certificate = _shrink(alone, limits, certificate, samples.deviation)

    cause = _cause(samples, certificate, reach, request, solution)
    if unit is not None:
        return proved_by(certificate), f"{cause} {unit}"
    remedy = "widen it with relent.Between"
    if not constrained:
        softness = _softness(samples, alone, limits, (certificate != 0) | (beyond != 0))
        remedy = f"allow a miss with relent.Between(lower, upper, {softness}"
    return proved_by(certificate), f"{cause} Change the target, or {remedy}. {_PROOF}"


def beyond_limits(request: Request, grouped: bool) -> str:
    """What the limits of `Bounded` cost by themselves, where that is more than the goal allows."""
    goal, present = request.goal, support_of(request, grouped)
    flat = request._replace(values=np.where(present, 0.0, -np.inf), constraints=None, start=None)
    nearest = evaluate(
        solver(False, grouped, None), flat._replace(goal=Radius(jnp.asarray(np.inf))), grouped, None
    )
    cause = "the limits of Bounded exclude the base weights, and the nearest weights within them"
    if isinstance(goal, Radius | SubjectTo):
        least, radius = apart(float(nearest.divergence), float(goal.radius))
        return f"{cause} have a divergence of {least}, but radius is {radius}. Raise it or widen the limits."
    if not isinstance(goal, Size):
        return f"{cause} go beyond the goal. Loosen it or widen the limits."
    most, fraction = apart(1 / float(np.sum(nearest.weights * nearest.density)), float(goal.fraction))
    return f"{cause} keep a fraction of {most}, but fraction is {fraction}. Lower it or widen the limits."


def _cause(
    samples: Samples, certificate: np.ndarray, reach: np.ndarray, request: Request, solution: Solution
) -> str:
    involved, scores = certificate != 0, samples.table @ certificate
    wanted, first = np.where(certificate < 0, samples.upper, samples.lower)[involved], np.argmax(involved)
    columns, is_single = name_columns(involved, samples.names), involved.sum() == 1
    cause = f"the targets of {columns} cannot be met together."
    if is_single:
        target, low, high = apart(wanted[0], *samples.extent[:, first])
        place = f" for {columns}" * samples.has_columns
        cause = f"the target{place} calls for a mean of {target}, and the samples lie in [{low}, {high}]."
    in_hull = scores.max() > wanted @ certificate[involved] - 1e-6 * np.ptp(scores)
    if request.divergence is not None and request.divergence.is_bounded and (is_single or in_hull):
        _, low, high = apart(wanted[0], *reach[:, first])
        mean = "the mean" if is_single else "the first one's mean, even alone,"
        cause += f" The limits on the weights keep {mean} in [{low}, {high}]"
        cause += ", so widening them may help." if in_hull else "."
    elif in_hull and request.divergence is not None and request.divergence.forbids_zero(solution.weights):
        cause += " That takes zero weights, which this divergence forbids and relent.KL() allows."
    return cause


def _softness(samples: Samples, request: Request, limits: list[np.ndarray], soft: np.ndarray) -> str:
    """The rest of a call of `Between`, with softness for the `soft` columns and those of other conflicts."""
    deviation = samples.deviation
    scale = np.array([float(f"{x:.2g}") for x in np.where(deviation > 0, _SOFTNESS * deviation**2, 1)])
    # Each round adds a column or more, so the list soon fits all of them or is too long to print.
    while len(text := _literal(softness := np.where(soft, scale, limits[2]), samples)) <= 100:
        if soft.all() or (trial := _solve(request, *limits[:2], softness)).status != Status.INFEASIBLE.value:
            return f"softness={text})"
        more = _shrink(request, [*limits[:2], softness], np.asarray(trial.certificate), deviation) != 0
        soft = soft | more if (more & ~soft).any() else np.ones_like(soft)
    return f"softness), where softness is {_SOFTNESS} times each column's variance, or 1 if it is constant"


def _literal(softness: np.ndarray, samples: Samples) -> str:
    """`softness` as the user would type it."""
    if not samples.has_columns:
        return f"{softness[0]:.6g}"
    if samples.names is None or len(set(samples.names)) < len(softness):
        return f"[{', '.join(f'{x:.6g}' for x in softness)}]"
    names = (name.item() if isinstance(name, np.generic) else name for name in samples.names)
    return "{" + ", ".join(f"{name!r}: {x:.6g}" for name, x in zip(names, softness, strict=True) if x) + "}"


def _alone(request: Request, dtype: np.dtype) -> Request:
    """The request for the target alone, as a table, over the samples that the rewards left in."""
    support, values = support_of(request), request.table
    values = values.reshape(len(values), -1).astype(float if values.dtype == float else dtype)
    alone = request._replace(values=values, constraints=None, start=None, tolerance=None, max_steps=None)
    if request.log_weights is None:
        return alone._replace(weights=np.where(support, 1.0 if alone.weights is None else alone.weights, 0))
    return alone._replace(log_weights=np.where(support, request.log_weights, -np.inf))


def _solve(request: Request, *limits: Any) -> Solution:
    return evaluate(solver(False, False, None), request._replace(goal=Target(*limits)), False, None)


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
