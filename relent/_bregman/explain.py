"""Why a projection or a learner's step failed, in words. Everything here runs on concrete values."""

from typing import Any

import numpy as np

from relent._bregman.domains import Ball, Domain, Polytope, Simplex
from relent._bregman.geometry import Geometry
from relent._bregman.powers import Power
from relent._bregman.regularizers import Euclidean, Mahalanobis, Potential, Regularizer
from relent._data import as_float, quote
from relent._failure import Status


def pair_fault(regularizer: Regularizer, domain: Domain | None, like: Any) -> str | None:
    """What is wrong with the regularizer or the domain before any point is looked at."""
    like = as_float(like)
    geometry = Geometry.of(regularizer, domain, like)
    if not geometry.regularizer.is_valid():
        if isinstance(regularizer, Mahalanobis):
            return f"Mahalanobis needs a finite matrix that is positive definite in {like.dtype}."
        return f"{regularizer!r} needs a finite{', positive' * isinstance(regularizer, Euclidean)} parameter."
    if domain is None or int(geometry.status) == Status.SOLVED:
        return None
    name = type(domain).__name__
    if int(geometry.status) == Status.INVALID_INPUT:
        return f"The {name} has a NaN parameter, or an infinite one that is not a limit."
    reason = _emptiness(domain, *(np.broadcast_to(np.asarray(x), like.shape) for x in domain.limits))
    if reason:
        return f"The {name} is empty: {reason}."
    return f"The {name} is empty where {regularizer!r} is defined, which is for {_own_domain(regularizer)}."


def point_fault(regularizer: Regularizer, point: Any, argument: str, strictly: bool = False) -> str | None:
    """Why `point` is outside the regularizer's own domain, or on its edge if `strictly`."""
    point = as_float(point)
    x, prepared = np.asarray(point), regularizer.prepare(point)
    if not np.isfinite(x).all():
        return f"{argument} is NaN or infinite at {_where(~np.isfinite(x))}."
    if isinstance(prepared, Power):
        outside = ~np.isfinite(prepared.score(point)) if strictly or prepared.generator.a <= 0 else x < 0
        if outside.any():
            need = "positive coordinates" if (x[outside] == 0).any() else _own_domain(regularizer)
            return f"{argument} is {x[outside][0]:g} at {_where(outside)}, but {regularizer!r} needs {need}."
    if not prepared.admits(point):
        return f"{argument} is outside the Potential's own domain: its value or gradient there is not finite."
    return None


def search_fault(
    regularizer: Regularizer, domain: Domain | None, status: int, certificate: Any = None
) -> str:
    """Why a search failed although its inputs looked right."""
    if status == Status.INFEASIBLE:
        within = f" with {_own_domain(regularizer)}" if isinstance(regularizer, Power) else ""
        if isinstance(domain, Polytope) and (certificate is None or np.any(certificate)):
            weights = None if certificate is None else np.abs(np.asarray(certificate))
            rows = (
                "its rows"
                if weights is None
                else f"rows {quote(list(np.flatnonzero(weights > 1e-6 * weights.max())))}"
            )
            box = " inside its box" * (domain.box is not None)
            return (
                f"The Polytope is empty: no point{within}{box} meets {rows}. Widen the limits or drop a row."
            )
        return (
            f"The domain has no point at a finite divergence: under {regularizer!r}, a zero in y stays zero."
        )
    potential = isinstance(regularizer, Potential)
    if status == Status.INVALID_INPUT:
        concave = ", or the Potential is not strictly convex" * potential
        cause = "the objective falls without end on the domain, or the numbers leave the dtype's range"
        return f"There is no minimizer: {cause}{concave}."
    causes = (
        "the domain may only touch the edge of the regularizer's own, or the problem may have no minimizer"
    )
    return f"The search did not converge: {causes}. Otherwise use float64, or rescale the coordinates."


def _emptiness(domain: Domain, lower: np.ndarray, upper: np.ndarray) -> str | None:
    if isinstance(domain, Ball):
        return f"its radius is {domain.radius:g}" if domain.radius < 0 else None
    pairs = [("", lower, upper)]
    if isinstance(domain, Polytope):
        pairs.append(("row ", np.asarray(domain.row_limits[0]), np.asarray(domain.row_limits[1])))
    for kind, low, high in pairs:
        if (crossed := (low > high) | (low == np.inf) | (high == -np.inf)).any():
            return f"no number lies between lower and upper at {kind}{_where(crossed)}"
    if isinstance(domain, Simplex) and not lower.sum() <= domain.total <= upper.sum():
        return f"its limits allow totals from {lower.sum():g} to {upper.sum():g}, not {domain.total:g}"
    return None


def _own_domain(regularizer: Regularizer) -> str:
    strict = isinstance(regularizer, Power) and regularizer.generator.a <= 0
    return "positive coordinates" if strict else "non-negative coordinates"


def _where(mask: np.ndarray) -> str:
    return (
        f"index {quote(list(np.flatnonzero(mask)[:1000]), 5)}"
        if mask.sum() <= 1000
        else f"{mask.sum()} indices"
    )
