"""Why a projection or a learner's step failed, in words. Everything here runs on concrete values."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from relent._bregman.domains import Ball, Domain, Polytope, Simplex
from relent._bregman.geometry import Geometry
from relent._bregman.powers import Power
from relent._bregman.regularizers import Euclidean, Mahalanobis, Potential, Regularizer
from relent._data import as_float, quote
from relent._failure import Status

# A row whose weight in a certificate is below this share of the largest is there by rounding.
_NEGLIGIBLE_WEIGHT = 1e-6
# A message shows the first few of a list of indices, and only counts a very long one.
_SHOWN_INDICES, _LISTED_INDICES = 5, 1000


class Diagnosis:
    """The faults of a regularizer and a domain as the user gave them. A method gives None if it sees none."""

    def __init__(self, regularizer: Regularizer, domain: Domain | None) -> None:
        self.regularizer, self.domain = regularizer, domain

    @staticmethod
    def of_numbers(x: ArrayLike, argument: str) -> str | None:
        """Where `x` is not finite."""
        bad = ~np.isfinite(x)
        return f"{argument} is NaN or infinite at {_where(bad)}." if bad.any() else None

    def of_pair(self, like: ArrayLike) -> str | None:
        """What is wrong with the two for any point with the shape and dtype of `like`."""
        regularizer, domain, like = self.regularizer, self.domain, as_float(like)
        geometry = Geometry.of(regularizer, domain, like)
        if not geometry.regularizer.is_valid():
            if isinstance(regularizer, Mahalanobis):
                return f"Mahalanobis needs a finite matrix that is positive definite in {like.dtype}."
            positive = ", positive" * isinstance(regularizer, Euclidean)
            return f"{regularizer!r} needs a finite{positive} parameter."
        if domain is None or int(geometry.status) == Status.SOLVED:
            return None
        name = type(domain).__name__
        if int(geometry.status) == Status.INVALID_INPUT:
            return f"The {name} has a NaN parameter, or an infinite one that is not a limit."
        if reason := _emptiness(domain, *(np.broadcast_to(np.asarray(x), like.shape) for x in domain.limits)):
            return f"The {name} is empty: {reason}."
        return f"The {name} is empty where {regularizer!r} is defined, which is for {self._own_domain}."

    def of_point(self, point: ArrayLike, argument: str, strictly: bool = False) -> str | None:
        """Why `point` is outside the regularizer's own domain, or on its edge if `strictly`."""
        point = as_float(point)
        x, prepared = np.asarray(point), self.regularizer.prepare(point)
        if fault := self.of_numbers(x, argument):
            return fault
        if isinstance(prepared, Power):
            outside = ~np.isfinite(prepared.score(point)) if strictly or prepared.generator.a <= 0 else x < 0
            if outside.any():
                need = "positive coordinates" if (x[outside] == 0).any() else self._own_domain
                found = f"{x[outside][0]:g} at {_where(outside)}"
                return f"{argument} is {found}, but {self.regularizer!r} needs {need}."
        if prepared.admits(point):
            return None
        return f"{argument} is outside the Potential's own domain: its value or gradient there is not finite."

    def of_search(self, status: int, certificate: Array | None = None) -> str:
        """Why a search failed although its inputs looked right."""
        if status == Status.INFEASIBLE:
            return self._infeasible(certificate)
        if status == Status.INVALID_INPUT:
            concave = ", or the Potential is not strictly convex" * isinstance(self.regularizer, Potential)
            return (
                "There is no minimizer: the objective falls without end on the domain, or the numbers leave "
                f"the dtype's range{concave}."
            )
        return (
            "The search did not converge: the domain may only touch the edge of the regularizer's own, or "
            "the problem may have no minimizer. Otherwise use float64, or rescale the coordinates."
        )

    def _infeasible(self, certificate: Array | None) -> str:
        regularizer, domain = self.regularizer, self.domain
        if not isinstance(domain, Polytope) or (certificate is not None and not np.any(certificate)):
            cause = f"under {regularizer!r}, a zero in y stays zero"
            return f"The domain has no point at a finite divergence: {cause}."
        rows = "its rows"
        if certificate is not None:
            weights = np.abs(np.asarray(certificate))
            rows = f"rows {quote(list(np.flatnonzero(weights > _NEGLIGIBLE_WEIGHT * weights.max())))}"
        within = f" with {self._own_domain}" if isinstance(regularizer, Power) else ""
        within += " inside its box" * (domain.box is not None)
        return f"The Polytope is empty: no point{within} meets {rows}. Widen the limits or drop a row."

    @property
    def _own_domain(self) -> str:
        strict = isinstance(self.regularizer, Power) and self.regularizer.generator.a <= 0
        return "positive coordinates" if strict else "non-negative coordinates"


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


def _where(mask: np.ndarray) -> str:
    indices = np.flatnonzero(mask)
    if len(indices) > _LISTED_INDICES:
        return f"{len(indices)} indices, from index {indices[0]}"
    return f"index {quote(list(indices), _SHOWN_INDICES)}"
