"""The two classic step-size schedules. Any optax schedule, or function of the count, works as well."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from relent._data import as_float, as_number

Schedule = Callable[[Array], ArrayLike]


def inverse_sqrt(first: ArrayLike) -> Schedule:
    """The steps `first / √t` for rounds `t = 1, 2, …`: regret of order `√T` without knowing `T`.

    `first` is traced, so changing it does not recompile.
    """
    return Partial(_inverse_sqrt, as_number(first, "first"))


def inverse_time(first: ArrayLike) -> Schedule:
    """The steps `first / t` for rounds `t = 1, 2, …`: regret of order `log T` on strongly convex losses."""
    return Partial(_inverse_time, as_number(first, "first"))


def is_classic(schedule: Schedule) -> bool:
    """Whether `schedule` is one of these two, which close over nothing."""
    return getattr(schedule, "func", None) in (_inverse_sqrt, _inverse_time)


def _inverse_sqrt(first: Array, count: Array) -> Array:
    return first / jnp.sqrt(_round(first, count))


def _inverse_time(first: Array, count: Array) -> Array:
    return first / _round(first, count)


def _round(first: Array, count: Array) -> Array:
    return as_float(count, as_float(first).dtype) + 1
