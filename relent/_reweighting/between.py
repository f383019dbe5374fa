"""Targets that are ranges, or that may be missed at a price."""

import math
from typing import Any

import numpy as np

from relent._base import pytree
from relent._data import as_kept, named_entries, quote


@pytree
class Between:
    """The target `lower ≤ E[values] ≤ upper`, for each column.

    Each argument is one number for all columns, one per column, or a dict, Series or table of one row
    that is matched to the columns by name, also under `jit`. Limits may be infinite, and `lower == upper`
    is an equality. Where `softness > 0`, a miss of `v` adds `v² / (2·softness)` to the objective instead
    of being forbidden, so softness is in the column's units squared. A dict of softness may leave out the
    hard columns.

    >>> import relent
    >>> print(f"{relent.solve([1, 2, 3, 4, 5, 6], relent.Between(4.5, 5)).mean:.3f}")
    4.500
    """

    lower: Any
    upper: Any
    softness: Any

    def __init__(self, lower: Any = -math.inf, upper: Any = math.inf, softness: Any = 0.0) -> None:
        given = {"lower": lower, "upper": upper, "softness": softness}
        parts = {name: _read(x, f"the target's {name}") for name, x in given.items()}
        # Plain numbers take the arrays' shape, so that a batch of targets can be passed through `vmap`.
        shape = max((x.shape for x in parts.values() if hasattr(x, "shape")), default=())
        vars(self).update(
            {name: np.full(shape, x) if shape and type(x) is float else x for name, x in parts.items()}
        )


def _read(data: Any, argument: str) -> Any:
    """A copy of `data` that is a pytree: an array, or a dict if it has names."""
    if (entries := named_entries(data, argument)) is None:
        return as_kept(data, argument)
    return {name: as_kept(x, f"{argument}[{quote([name])}]") for name, x in entries.items()}
