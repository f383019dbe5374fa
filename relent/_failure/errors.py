"""The exception for a problem that has no answer, and when it can be raised."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._base import concrete, is_tracer
from relent._failure.status import Status

OnFailure = Literal["raise", "nan", "base"]


class SolveError(ValueError):
    """A solve failed. The message gives the cause and the remedy.

    Attributes:
        solution: The failed result, with its `status` and, if infeasible, its `certificate`.
    """

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution


def check_on_failure(on_failure: str) -> None:
    """Refuse an unknown failure mode."""
    if on_failure not in ("raise", "nan", "base"):
        raise ValueError(f"on_failure must be 'raise', 'nan' or 'base', not {on_failure!r}.")


def known_failure(status: Array) -> bool:
    """Whether `status` is concrete and is not ok. It is concrete under `grad`, but not `jit` or `vmap`."""
    value = concrete(status) if is_tracer(status) else status
    if value is None or np.asarray(value).item() <= Status.BOUNDARY:
        return False
    # A call on constants has run at once, even inside the caller's `jit`, where this sum is traced.
    return concrete(jnp.add(value, 0)) is not None


def failure(status: Array, cause: str, result: Any) -> SolveError:
    """The error for a `result` whose concrete `status` is not ok. `cause` also gives the remedy."""
    return SolveError(f"{Status(int(concrete(status))).name}: {cause}", concrete(result))
