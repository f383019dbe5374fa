"""A labelled summary of a solution, to print or to plot."""

import dataclasses
from typing import Any

import numpy as np

from relent._failure import Status
from relent._reweighting.request import read_per_sample, read_target, read_values
from relent._reweighting.solution import Solution


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What reweighting did to each column. Print it for a table.

    Attributes:
        names: The columns' labels.
        base_mean: The means under the base weights.
        base_deviation: The standard deviations under the base weights.
        lower: The target's lower limits, or None if no target was given.
        upper: Its upper limits, equal to `lower` for an equality.
        achieved_mean: The means under the new weights.
        multiplier: `λ`, or NaN if the columns are not those that were solved for.
        status: The solution's status.
        divergence: Its divergence from the base weights.
        size: The number of samples that took part.
        effective_size: `1 / Σ π²`.
        weight_range: The least and the largest weight among those samples.
    """

    names: tuple[Any, ...]
    base_mean: np.ndarray
    base_deviation: np.ndarray
    lower: np.ndarray | None
    upper: np.ndarray | None
    achieved_mean: np.ndarray
    multiplier: np.ndarray
    status: Status
    divergence: float
    size: int
    effective_size: float
    weight_range: tuple[float, float]

    def __repr__(self) -> str:
        table = {"column": [str(name) for name in self.names], "base mean": _numbers(self.base_mean)}
        if self.lower is not None and self.upper is not None:
            pairs = zip(_numbers(self.lower), _numbers(self.upper), strict=True)
            table["target"] = [low if low == high else f"[{low}, {high}]" for low, high in pairs]
        table |= {"achieved mean": _numbers(self.achieved_mean), "multiplier": _numbers(self.multiplier)}
        columns: list[list[str]] = []
        for heading, cells in table.items():
            width = max(map(len, [heading, *cells]))
            columns.append(
                [cell.rjust(width) if columns else cell.ljust(width) for cell in [heading, *cells]]
            )
        summary = (
            f"{self.status.name}: divergence {self.divergence:.4g}, "
            f"effective size {self.effective_size:.2f} of {self.size}, "
            f"weights from {self.weight_range[0]:.3g} to {self.weight_range[1]:.3g}"
        )
        return "\n".join([*("  ".join(row) for row in zip(*columns, strict=True)), summary])

    def plot(self, ax: Any = None) -> Any:
        """Draw each column's distance from its target before and after, and return the matplotlib axes.

        Distances are in base standard deviations. Without a target they are from the achieved means.
        """
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("Plotting a report needs matplotlib: pip install matplotlib") from error
        if ax is None:
            ax = pyplot.subplots(figsize=(6.5, 1.5 + 0.22 * len(self.names)), layout="constrained")[1]
        lower, upper = (self.achieved_mean,) * 2 if self.lower is None else (self.lower, self.upper)
        unit, rows = np.where(self.base_deviation > 0, self.base_deviation, 1), np.arange(len(self.names))
        before, after = (
            (mean - np.clip(mean, lower, upper)) / unit for mean in (self.base_mean, self.achieved_mean)
        )
        ax.axvline(0, color="0.6", linewidth=1)
        ax.hlines(rows, before, after, color="0.85", zorder=1)
        ax.scatter(before, rows, facecolors="white", edgecolors="C1", label="before", zorder=2)
        ax.scatter(after, rows, color="C0", label="after", zorder=3)
        ax.set_yticks(rows, [str(name) for name in self.names], parse_math=False, usetex=False)
        ax.set_ylim(len(rows) - 0.5, -0.5)
        ax.set_xlabel(
            f"mean − {'achieved mean' if self.lower is None else 'target'}, in base standard deviations"
        )
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
        return ax


def report(values: Any, solution: Solution, target: Any = None, *, base_weights: Any = None) -> Report:
    """Summarize `solution` for each column of `values`: base mean, target, achieved mean and multiplier.

    `values` and `target` are as for `solve`. The base weights are recovered from the solution, as
    `π/ξ`. A zero weight hides its base weight, which is then taken to be the others' mean: pass
    `base_weights` if they were unequal or padded. A failed or batched solution raises `ValueError`.
    """
    array, layout = read_values(values)
    weights = np.asarray(solution.weights, float)
    if weights.shape != array.shape[:1]:
        raise ValueError(
            f"solution has weights of shape {weights.shape}, but values has {len(array)} samples."
        )
    status = Status(int(solution.status))
    if not np.isfinite(weights).all():
        raise ValueError(f"solution has no weights to report, as its status is {status.name}.")
    table = np.asarray(array, float).reshape(len(array), -1)
    lower = upper = None
    if target is not None:
        limits = read_target(target, layout).limits
        lower, upper = (np.broadcast_to(np.asarray(x, float), table.shape[1:]) for x in limits)
    if base_weights is None:
        base = _base_weights(solution, table)
    else:
        base = np.asarray(read_per_sample(base_weights, "base_weights", weights.shape, layout), float)
        if not (np.all((base >= 0) & (base < np.inf)) and base.any()):
            raise ValueError("base_weights must be finite, not negative and not all zero.")
    present = base > 0
    table, base, weights = table[present], base[present] / base.sum(), weights[present]
    multiplier = _own_multipliers(solution, table, weights, weights / base, layout.orders())
    return Report(
        names=layout.names or (tuple(range(table.shape[1])) if layout.name is None else (layout.name,)),
        base_mean=base @ table,
        base_deviation=np.sqrt(base @ (table - base @ table) ** 2),
        lower=lower,
        upper=upper,
        achieved_mean=weights @ table / weights.sum(),
        multiplier=multiplier,
        status=status,
        divergence=float(solution.divergence),
        size=int(present.sum()),
        effective_size=float(solution.effective_size),
        weight_range=(float(weights.min()), float(weights.max())),
    )


def _base_weights(solution: Solution, table: np.ndarray) -> np.ndarray:
    weights, density = np.asarray(solution.weights, float), np.asarray(solution.density, float)
    seen = (weights > 0) & (density > 0)
    base = np.divide(weights, density, out=np.zeros_like(weights), where=seen)
    # The mass that is missing belongs to samples that lost their weight, not to padding.
    hidden, missing = ~seen & np.isfinite(table).all(axis=1), 1 - base.sum()
    if hidden.any() and missing > 1e-5:
        base[hidden] = missing / hidden.sum()
    return base


def _own_multipliers(
    solution: Solution, table: np.ndarray, weights: np.ndarray, density: np.ndarray, orders: list[np.ndarray]
) -> np.ndarray:
    """The multipliers, if the table's columns are the last ones that were solved for, in one of `orders`."""
    count = table.shape[1]
    multiplier, mean = (
        np.atleast_1d(np.asarray(x, float))[-count:] for x in (solution.multiplier, solution.mean)
    )
    achieved, slack = weights @ table, 1e-3 * (weights @ np.abs(table))
    found = [
        multiplier[order]
        for order in orders
        if len(mean) == count and np.all(np.abs(achieved - mean[order]) <= slack)
    ]

    def descents(candidate: np.ndarray) -> float:
        """How far the density falls as `λ·R` rises, which for the right `λ` it never does."""
        return np.maximum(
            -np.diff(density[np.argsort(table @ np.nan_to_num(candidate, posinf=0, neginf=0))]), 0
        ).sum()

    return min(found, key=descents, default=np.full(count, np.nan))


def _numbers(array: np.ndarray) -> list[str]:
    return [f"{x:.6g}" for x in array]
