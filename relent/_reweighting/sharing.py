"""Padding the samples of a plain call to a common number of rows, so that it shares a compiled program.

Padding takes about half a millisecond, and compiling a thousand times as long. So a number of rows gets a
program of its own only if it is the first of its order of magnitude. A loop over tables of one size then runs
at full speed.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from relent._data import working_dtype
from relent._reweighting.posing import own_slack
from relent._reweighting.request import Request
from relent._reweighting.solution import Solution

# Numbers of rows within this factor of one that has a program are padded.
_NEAR = 4
# Up to so many rows, they are padded to a power of two. Beyond, there are four sizes to each doubling.
_COARSE = 2**13
# The most entries that are padded. Those of JAX arrays pass through the host, and all are copied.
_MOST_ON_DEVICE, _MOST_ON_HOST = 2**17, 2**24


def pad_rows(request: Request, kind: Hashable) -> Request:
    """`request`, with any rows that it needs in order to share a program. They have zero base weights.

    Calls can share only if they are of one `kind`.
    """
    table, rows = request.table, len(request.values)
    own = _own_row_counts(kind, table.shape[1:], table.dtype)
    if rows in own:
        return request
    if not any(count < _NEAR * rows and rows < _NEAR * count for count in own):
        own.append(rows)
        return request
    on_device = [x for x in jax.tree.leaves(request) if isinstance(x, jax.Array)]
    if table.size > (_MOST_ON_DEVICE if isinstance(table, jax.Array) else _MOST_ON_HOST):
        return request
    if any(x.committed for x in on_device):
        return request
    step = 1 << max((rows - 1).bit_length() - (0 if rows <= _COARSE else 3), 0)
    return _padded(request, -rows % step)


def trim_rows(solution: Solution, rows: int) -> Solution:
    """`solution` for the first `rows` samples. Slicing on the device would compile for each number."""
    if solution.weights.shape == (rows,):
        return solution
    whole = solution.weights, solution.log_weights, solution.density
    weights, log_weights, density = jax.device_put([np.asarray(x)[:rows] for x in whole])
    return solution._replace(weights=weights, log_weights=log_weights, density=density)


@functools.lru_cache(maxsize=1024)
def _own_row_counts(*form: Hashable) -> list[int]:
    return []


def _padded(request: Request, extra: int) -> Request:
    def pad(x: Any, fill: float | None = None) -> Any:
        if x is None:
            return None
        x = np.asarray(x)
        x = x.astype(float) if fill is not None and x.dtype.kind != "f" else x
        return np.concatenate([x, np.full((extra, *x.shape[1:]), x[-1] if fill is None else fill, x.dtype)])

    weights = request.weights
    if weights is None and request.log_weights is None:
        weights = np.ones(len(request.values), np.float32)
    return request._replace(
        values=pad(request.values),
        constraints=pad(request.constraints),
        weights=pad(weights, 0),
        log_weights=pad(request.log_weights, -np.inf),
        divergence=request.divergence and request.divergence.map_limits(pad),
        slack=own_slack(request, working_dtype(*request.samples)),
    )
