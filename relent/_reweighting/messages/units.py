"""Messages for targets that are not means: totals, percentages, and shares that do not sum to 1."""

import numpy as np

from relent._reweighting.messages.facts import name_columns
from relent._reweighting.messages.samples import Samples

# A target this many times its column's typical value may be a total or a percentage.
_FAR = 10
# The base means tell the population's size within this factor, and a margin within its rounding.
_MEANS_FACTOR, _MARGIN_FACTOR = 3, 1.01
# The solver forgives shares that sum to 1 this closely in float32.
_ROUNDING = 7e-6
# The search for margins starts from at most so many columns, as each start reads the table.
_MOST_STARTS = 100
_PERCENTAGE = "That looks like a percentage, and shares run from 0 to 1, so divide by 100."


def wrong_unit(samples: Samples, base_total: float) -> str | None:
    """The remedy, if the targets look like totals or percentages. `base_total` is the base weights' sum."""
    extent, count = samples.extent, len(samples.table)
    # The column of a level that no sample has says nothing about the unit.
    telling = extent.any(axis=0)
    beyond = (samples.beyond(extent) != 0) & telling
    if not beyond.any():
        return None

    def fits(divisor: np.ndarray | float) -> bool:
        return not samples.beyond(extent, divisor)[telling].any()

    may_be_percent = fits(np.where((extent[0] >= 0) & (extent[1] <= 1), 100, 1))
    sums = [samples.lower[x].sum() for x in _margins(samples) if (samples.lower == samples.upper)[x].all()]
    if sums and sums[0] > 2:
        is_percent = may_be_percent and _misfit(sums[0], 100) < _MARGIN_FACTOR
        uneven = any(abs(total / (100 if is_percent else sums[0]) - 1) > _ROUNDING for total in sums)
        remedy = _PERCENTAGE if is_percent else _total("the targets of one margin sum to", sums[0])
        return remedy + " Then rescale each margin to sum to 1." * uneven

    guess, is_estimate = _size_from_means(samples, beyond)
    if guess < _FAR:
        return None
    sizes = {base_total: "the base weights sum to", count: "the number of samples is"}
    size = min((x for x in sizes if x >= _FAR and fits(x)), key=lambda x: _misfit(x, guess), default=np.inf)
    if not is_estimate:
        return _total(sizes[size], size) if count < size < np.inf else None
    are_flags = np.isin(samples.table[:, beyond], (0, 1)).all()
    if _misfit(size, guess) < min(_MEANS_FACTOR, _misfit(100, guess) if may_be_percent else np.inf):
        return _total(sizes[size], size) + " If it is a percentage, divide by 100." * may_be_percent
    if may_be_percent and (are_flags or _misfit(100, guess) < _MEANS_FACTOR):
        return f"{_PERCENTAGE} If it is a total, divide by N, the population's size."
    # One amount that is ten times too large may be any mistake.
    if fits(guess) and (are_flags or beyond.sum() > 1 or guess > _FAR**2):
        return _total("the base means put it near", float(f"{guess:.2g}"))
    return None


def wrong_sum(samples: Samples) -> tuple[np.ndarray, str] | None:
    """A certificate and a message, if the shares of some margin cannot sum to 1."""
    sums = [(x, np.clip(1, samples.lower[x].sum(), samples.upper[x].sum())) for x in _margins(samples)]
    wrong = [(margin, total) for margin, total in sums if abs(total - 1) > _ROUNDING and margin.sum() > 1]
    if not wrong:
        return None
    margin, total = wrong[0]
    bound = "" if (samples.lower == samples.upper)[margin].all() else "at least " if total > 1 else "at most "
    others = f" Do the same for the {len(wrong) - 1} more whose sums are off." * (len(wrong) > 1)
    return np.sign(total - 1) * margin, (
        f"the targets of {name_columns(margin, samples.names)} sum to {bound}{total:.7g}, but each sample is "
        f"in exactly one of these columns. Rescale this margin to sum to 1: divide by {total:.7g}.{others}"
    )


def _total(source: str, size: float) -> str:
    remedy = "That looks like a total, and targets are means, so divide by N, the population's size"
    return f"{remedy}: {source} {size:.10g}."


def _misfit(size: float, guess: float) -> float:
    return max(size / guess, guess / size)


def _size_from_means(samples: Samples, chosen: np.ndarray) -> tuple[float, bool]:
    """The population's size if the `chosen` targets are totals, and whether that is more than a lower bound.

    It is the ratio of target to base mean, which says little for a column whose mean is near zero.
    """
    table = samples.table[:, chosen]
    mean, typical = samples.base @ table, samples.base @ np.abs(table)
    stated = np.clip(mean, samples.lower[chosen], samples.upper[chosen])
    clear = (np.abs(mean) > typical / 2) & (stated * mean > 0)
    if clear.any():
        return float(np.median(stated[clear] / mean[clear])), True
    return float(np.max(np.abs(stated) / typical)), False


def _margins(samples: Samples) -> list[np.ndarray]:
    """Sets of 0/1 columns of which each sample is in exactly one, as masks over the columns."""
    ones = samples.table == 1
    unused = np.flatnonzero((ones | (samples.table == 0)).all(axis=0) & ones.any(axis=0))
    counts, bits, margins = ones.sum(axis=0), np.packbits(ones, axis=0).T, []
    for _ in range(_MOST_STARTS):
        if not unused.size:
            break
        margin, disjoint = np.zeros(len(counts), bool), unused
        while disjoint.size:
            margin[disjoint[0]] = True
            disjoint = disjoint[~(bits[disjoint] & bits[disjoint[0]]).any(axis=1)]
        if counts[margin].sum() == len(ones):
            margins.append(margin)
            unused = unused[~margin[unused]]
        else:
            unused = unused[1:]
    return margins
