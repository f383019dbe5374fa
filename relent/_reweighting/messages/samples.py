"""The samples of a failed request and their target, in float64 on the host."""

import dataclasses

import numpy as np

from relent._data import Names
from relent._reweighting.messages.facts import base_of, density_limits, limits_of, support_of
from relent._reweighting.request import Request


@dataclasses.dataclass(frozen=True)
class Samples:
    """The samples that take part.

    Attributes:
        table: Their `(n, k)` values, or those of `subject_to`.
        base: `μ`, which sums to 1.
        floors: The least weight of each sample.
        caps: The largest.
        lower: The target's lower limits, and `−inf` where it is soft.
        upper: Its upper limits, and `inf` where it is soft.
        names: The columns' names.
        has_columns: Whether the values were a table, not `(n,)`.
    """

    table: np.ndarray
    base: np.ndarray
    floors: np.ndarray
    caps: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    names: Names | None
    has_columns: bool

    @classmethod
    def of(cls, request: Request, names: Names | None) -> "Samples":
        values = request.table
        support = support_of(request)
        table, base = values.reshape(len(values), -1)[support].astype(float), base_of(request)[support]
        # A base weight may have underflowed to 0 under an infinite limit.
        floors, caps = (
            np.minimum(np.maximum(base, 1e-300) * limit[support], 1)
            for limit in density_limits(request, support.shape)
        )
        lower, upper, softness = limits_of(request, table.shape[1:]) or (-np.inf, np.inf, 0)
        lower, upper = (np.where(softness > 0, free, x) for x, free in ((lower, -np.inf), (upper, np.inf)))
        return cls(
            table, base, floors, caps, lower.astype(float), upper.astype(float), names, values.ndim > 1
        )

    @property
    def centred(self) -> np.ndarray:
        """The table less its base means, with exact zeros in a constant column."""
        shifted = self.table - self.table[0]
        return shifted - self.base @ shifted

    @property
    def deviation(self) -> np.ndarray:
        """Each column's base standard deviation."""
        return np.sqrt(self.base @ self.centred**2)

    @property
    def extent(self) -> np.ndarray:
        """The `(2, k)` least and largest values."""
        return np.array([self.table.min(axis=0), self.table.max(axis=0)])

    def reach(self) -> np.ndarray:
        """The `(2, k)` least and largest means that the limits on the weights allow, column by column."""
        if not self.floors.any() and (self.caps == 1).all():
            return self.extent
        return np.array([[sign * self._largest_mean(sign * x) for x in self.table.T] for sign in (-1, 1)])

    def beyond(self, ends: np.ndarray, divisor: np.ndarray | float = 1.0) -> np.ndarray:
        """+1 where the target over `divisor` lies clearly above `(2, k)` ends, −1 where below, else 0."""
        rounding = 1e-5 * np.abs(ends).max(axis=0)
        rounding = np.where(ends[1] > ends[0], np.minimum(rounding, 1e-2 * (ends[1] - ends[0])), rounding)
        return 1.0 * (self.lower / divisor > ends[1] + rounding) - (self.upper / divisor < ends[0] - rounding)

    def _largest_mean(self, column: np.ndarray) -> float:
        """Every sample gets its floor, and the rest of the mass goes to the largest ones up to their caps."""
        order = np.argsort(-column)
        filled = np.minimum(np.cumsum((self.caps - self.floors)[order]), 1 - self.floors.sum())
        return self.floors @ column + np.diff(filled, prepend=0) @ column[order]
