"""The two keywords that say how hard a solver tries."""

import math

from jax import Array
from jax.typing import ArrayLike

from relent._data.arrays import as_number


def read_effort(
    tolerance: ArrayLike | None, max_steps: ArrayLike | None
) -> tuple[Array | float | None, Array | float | None]:
    """Both as numbers, or None for the default. Host numbers that are out of range raise `ValueError`."""
    error = None if tolerance is None else as_number(tolerance, "tolerance")
    if isinstance(error, float) and not 0 < error < math.inf:
        raise ValueError(f"tolerance must be positive and finite, not {error}.")
    steps = None if max_steps is None else as_number(max_steps, "max_steps")
    if isinstance(steps, float) and not steps >= 0:
        raise ValueError(f"max_steps must not be negative, but is {steps}.")
    return error, steps
