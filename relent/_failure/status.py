"""How a solve ended."""

import enum

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


class Status(enum.IntEnum):
    """The outcome of a solve. Results hold it as an int32 array, which compares with these members.

    Attributes:
        SOLVED: The optimality conditions hold within the tolerance.
        BOUNDARY: The answer is a limit with finite divergence; the multiplier may be infinite.
        INFEASIBLE: No admissible weights meet the target, and `certificate` proves it.
        NOT_CONVERGED: Out of steps, or stalled at the precision of the dtype.
        INVALID_INPUT: The data do not state a problem, for example NaN under a positive weight.
    """

    SOLVED = 0
    BOUNDARY = 1
    INFEASIBLE = 2
    NOT_CONVERGED = 3
    INVALID_INPUT = 4


def is_ok(status: jax.Array) -> jax.Array:
    """Whether `status` stands for an answer."""
    return status <= Status.BOUNDARY.value


def verdict(
    *,
    valid: ArrayLike = True,
    infeasible: ArrayLike = False,
    converged: ArrayLike = True,
    boundary: ArrayLike = False,
) -> jax.Array:
    """The status, as int32. Earlier arguments take precedence."""
    status = jnp.where(boundary, Status.BOUNDARY.value, Status.SOLVED.value)
    status = jnp.where(converged, status, Status.NOT_CONVERGED.value)
    status = jnp.where(infeasible, Status.INFEASIBLE.value, status)
    return jnp.where(valid, status, Status.INVALID_INPUT.value).astype(jnp.int32)


def first_failure(earlier: jax.Array, later: jax.Array) -> jax.Array:
    """The status of two stages: that of the `earlier` if it failed, else that of the `later`."""
    return jnp.where(is_ok(earlier), later, earlier)
