"""A call's arguments, checked and converted on the host before anything is traced."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple, TypedDict

import numpy as np

from relent._inputs import Names, as_array, as_number, by_name, column_names, is_labelled
from relent.dual.problem import Goal, Target
from relent.generators import Divergence
from relent.targets import Between

# The Hessian has k² entries and costs k³ to factor.
MOST_COLUMNS = 8192


class Base(TypedDict, total=False):
    """Keywords of every reweighting function."""

    base_weights: Any
    base_log_weights: Any
    axis_name: Hashable | None


class Rounding(NamedTuple):
    """What was done to float64 host data to pass it in float32. None stands for nothing.

    Attributes:
        origin: What was subtracted from the values.
        constraint_origin: What was subtracted from the constraints.
        values: The relative error of what was left of both.
        values_remainder: What rounding dropped from the columns that have a target or a multiplier.
        lower_remainder: What it dropped from the target's lower limit.
        upper_remainder: The same for the upper limit.
    """

    origin: Any = None
    constraint_origin: Any = None
    values: Any = None
    values_remainder: Any = None
    lower_remainder: Any = None
    upper_remainder: Any = None


class Request(NamedTuple):
    """The arrays of one call. None stands for a default.

    Attributes:
        values: The samples, or the rewards if there are `constraints`.
        goal: What fixes the multiplier.
        constraints: The `(n,)` or `(n, k)` values that `maximize` is subject to.
        slack: How far, relative to its size, a target that was computed from the values may be off.
    """

    values: Any
    goal: Goal
    weights: Any = None
    log_weights: Any = None
    divergence: Divergence | None = None
    constraints: Any = None
    rounding: Rounding = Rounding()
    start: Any = None
    tolerance: Any = None
    max_steps: Any = None
    slack: Any = None


def read_samples(data: Any, argument: str, ranks: tuple[int, ...], layout: str) -> tuple[Any, Names | None]:
    """The array of samples, and its column names if it has any."""
    array = as_array(data, argument)
    shape = getattr(array, "shape", ())
    if len(shape) not in ranks or 0 in shape:
        advice = "It holds no data." if 0 in shape else "Solve a batch with jax.vmap."
        raise ValueError(f"{argument} must have shape {layout}, not {shape}. {advice}")
    return array, column_names(data)


def read_per_column(data: Any, argument: str, values: Any, owner: Any, default: float | None = None) -> Any:
    """One number for each column of `values`, in their order. `owner` is the user's form of `values`."""
    if is_labelled(data):
        names = column_names(owner)
        if names is None and values.ndim == 1 and getattr(owner, "name", None) is not None:
            return by_name(data, (owner.name,), argument, default)[0]
        if names is not None:
            return by_name(data, names, argument, default)
        if isinstance(data, dict):
            raise ValueError(
                f"{argument} has names but values has none. Pass a data frame, or a dict of columns."
            )
    return as_array(data, argument)


def read_matching(data: Any, argument: str, values: Any, owner: Any) -> Any:
    """`read_per_column`, of exactly the shape of one sample."""
    array = read_per_column(data, argument, values, owner)
    _check_shape(array, argument, values, (values.shape[1:],))
    return array


def read_target(target: Any, values: Any, owner: Any) -> Target:
    """The target of `values`, whose limits are of the shape of one sample or are single numbers."""
    if values.ndim == 2 and values.shape[1] > MOST_COLUMNS:
        raise ValueError(
            f"values has {values.shape[1]} columns, and the limit is {MOST_COLUMNS}, because the Hessian is "
            "dense. Samples go in rows: transpose values if they are in columns, or else match fewer moments."
        )
    if not isinstance(target, Between):
        return Target(read_matching(target, "target", values, owner))
    parts = []
    for name, default in (("lower", None), ("upper", None), ("softness", 0.0)):
        argument = f"the target's {name}"
        parts.append(read_per_column(getattr(target, name), argument, values, owner, default))
        _check_shape(parts[-1], argument, values, (values.shape[1:], ()))
    return Target(*parts)


def read_base(base_weights: Any, base_log_weights: Any, rows: tuple[int, ...], owner: Any) -> tuple[Any, Any]:
    """The base weights and the base log weights, of which at most one is given."""
    if base_weights is None and base_log_weights is None:
        return None, None
    if base_weights is not None and base_log_weights is not None:
        raise ValueError("Pass base_weights or base_log_weights, not both.")
    in_logs = base_weights is None
    data, argument = (base_log_weights, "base_log_weights") if in_logs else (base_weights, "base_weights")
    check_same_rows(data, argument, owner)
    array = as_array(data, argument)
    if np.shape(array) not in (rows, rows[-1:]):
        raise ValueError(f"{argument} must have shape {rows}, one for each sample, not {np.shape(array)}.")
    return (None, array) if in_logs else (array, None)


def check_same_rows(data: Any, argument: str, owner: Any) -> None:
    """Refuse pandas objects whose rows are the same but in another order."""
    ours, theirs = (getattr(x, "index", None) if is_labelled(x) else None for x in (data, owner))
    if ours is not None and theirs is not None and not ours.equals(theirs) and set(ours) == set(theirs):
        raise ValueError(
            f"{argument} has the samples' index in another order. Use .reindex() to match them by label, "
            "or .to_numpy() to match them by position."
        )


def read_divergence(divergence: Any, rows: tuple[int, ...]) -> Divergence | None:
    if divergence is None:
        return None
    if not isinstance(divergence, Divergence):
        raise TypeError(
            f"divergence must be an instance such as relent.KL() or relent.Alpha(1.5), not {divergence!r}."
        )
    for limit in (divergence.lower, divergence.upper) if hasattr(divergence, "lower") else ():  # type: ignore[attr-defined]
        if np.shape(limit) not in ((), rows):
            raise ValueError(f"The limits of divergence must have shape () or {rows}, not {np.shape(limit)}.")
    return divergence


def read_effort(tolerance: Any, max_steps: Any) -> tuple[Any, Any]:
    if tolerance is not None:
        tolerance = as_number(tolerance, "tolerance")
        if isinstance(tolerance, float) and not 0 < tolerance < math.inf:
            raise ValueError(f"tolerance must be positive and finite, not {tolerance}.")
    if max_steps is not None:
        max_steps = as_number(max_steps, "max_steps")
        if isinstance(max_steps, float) and not max_steps >= 0:
            raise ValueError(f"max_steps must not be negative, but is {max_steps}.")
    return tolerance, max_steps


def _check_shape(array: Any, argument: str, values: Any, shapes: tuple[tuple[int, ...], ...]) -> None:
    shape = getattr(array, "shape", ())
    if shape not in shapes:
        raise ValueError(
            f"{argument} must have shape {shapes[0]} to match values of shape {values.shape}, not {shape}. "
            "Samples go in rows, and batches come from jax.vmap."
        )
