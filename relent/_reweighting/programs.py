"""The compiled programs that calls have left behind, of which only the most recent are kept.

Each kernel is a memory mapping, and Linux ends a process that has about 65,000. A program has up to 250, or
with the safeguards for several columns over 1,000. JAX frees it together with its function.
"""

import functools
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax

from relent._data import narrowed
from relent._dual import Stage
from relent._reweighting.request import Request

T = TypeVar("T")

_MOST_SMALL, _MOST_LARGE = 128, 24


def program(
    function: Callable[[Request], T], request: Request, has_columns: bool, narrows: bool = False
) -> Callable[[Request], T]:
    """`function`, jitted for requests of this form. If it `narrows`, it rounds its result to float32."""
    kept = _large if has_columns and request.stage is not Stage.ATTEMPT else _small
    return kept(function, narrows, (jax.tree.structure(request), request.table.shape, request.table.dtype))


def _new(function: Callable[[Request], T], narrows: bool, form: Hashable) -> Callable[[Request], T]:
    def reweight(request: Request) -> T:
        return function(request)

    return narrowed(reweight) if narrows else jax.jit(reweight)


_small, _large = functools.lru_cache(_MOST_SMALL)(_new), functools.lru_cache(_MOST_LARGE)(_new)
