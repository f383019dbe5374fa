"""A call's arguments, checked and converted on the host before anything is traced."""

import math
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple, TypedDict

import numpy as np

from relent._data import Layout, as_array, as_number, axes_of, quote, shorten
from relent._divergences import Bounded, Divergence, Logit
from relent._dual import Goal, Stage, Target
from relent._reweighting.between import Between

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
        stage: The only stage of the method to run.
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
    stage: Stage | None = None


def check_keywords(function: str, keywords: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuse a keyword that is not among the `known` ones."""
    if unknown := sorted(keywords.keys() - known):
        advice = " Only maximize takes groups: solve a batch with jax.vmap." if "grouped" in unknown else ""
        raise TypeError(
            f"{function}() got an unexpected keyword argument {quote(unknown[:1])}. "
            f"It takes {', '.join(sorted(known))}.{advice}"
        )


def read_samples(
    data: Any, argument: str, ranks: tuple[int, ...], form: str, grouped: bool = False
) -> tuple[Any, Layout]:
    """The array of samples, and its labels. `form` describes the shapes of those `ranks`."""
    array = as_array(data, argument, -1 if grouped else 0)
    shape = getattr(array, "shape", ())
    if len(shape) not in ranks or 0 in shape:
        advice = "It holds no data." if 0 in shape else "Solve a batch with jax.vmap."
        raise ValueError(f"{argument} must have shape {form}, not {shape}. {advice}")
    layout = Layout(data, argument, shape)
    if grouped:
        layout.check_order("the samples of a group would change places", "Pass")
    return array, layout


def read_values(data: Any, argument: str = "values") -> tuple[Any, Layout]:
    """`read_samples` for one column or a table."""
    return read_samples(data, argument, (1, 2), "(n,) or (n, k)")


def read_matching(data: Any, argument: str, layout: Layout) -> Any:
    """One number for each column, in exactly the shape of one sample."""
    array = layout.per_column(data, argument)
    _check_shape(array, argument, layout, (layout.shape[1:],))
    return array


def read_target(target: Any, layout: Layout) -> Target:
    """The target of the samples, whose limits are of the shape of one sample or are single numbers."""
    if len(layout.shape) == 2 and layout.shape[1] > MOST_COLUMNS:
        raise ValueError(
            f"values has {layout.shape[1]} columns, and the limit is {MOST_COLUMNS}, because the Hessian is "
            "dense. Samples go in rows: transpose values if they are in columns, or else match fewer moments."
        )
    if not isinstance(target, Between):
        return Target(read_matching(target, "target", layout))
    parts = []
    for name, default in (("lower", None), ("upper", None), ("softness", 0.0)):
        argument = f"the target's {name}"
        parts.append(layout.per_column(getattr(target, name), argument, default))
        _check_shape(parts[-1], argument, layout, (layout.shape[1:], ()))
    return Target(*parts)


def read_per_sample(data: Any, argument: str, rows: tuple[int, ...], layout: Layout) -> Any:
    """One number for each sample, in the samples' order. Groups may share one row of them."""
    array = as_array(data, argument)
    if np.shape(array) not in (rows, rows[-1:]):
        raise ValueError(f"{argument} must have shape {rows}, one for each sample, not {np.shape(array)}.")
    return layout.align(array, axes_of(data, argument), argument, len(rows) - array.ndim)


def read_base(
    base_weights: Any, base_log_weights: Any, rows: tuple[int, ...], layout: Layout
) -> tuple[Any, Any]:
    """The base weights and the base log weights, of which at most one is given."""
    if base_weights is None and base_log_weights is None:
        return None, None
    if base_weights is not None and base_log_weights is not None:
        raise ValueError("Pass base_weights or base_log_weights, not both.")
    in_logs = base_weights is None
    data, argument = (base_log_weights, "base_log_weights") if in_logs else (base_weights, "base_weights")
    array = read_per_sample(data, argument, rows, layout)
    return (None, array) if in_logs else (array, None)


def read_divergence(divergence: Any, rows: tuple[int, ...], layout: Layout) -> Divergence | None:
    """The divergence, with any per-sample limits in the samples' order and without their labels."""
    if divergence is None:
        return None
    if not isinstance(divergence, Divergence):
        raise TypeError(
            "divergence must be an instance such as relent.KL() or relent.Alpha(1.5), not "
            f"{shorten(repr(divergence))}."
        )
    if not isinstance(divergence, Bounded | Logit):
        return divergence
    limits = divergence.lower, divergence.upper
    for limit in limits:
        if np.shape(limit) not in ((), rows):
            raise ValueError(f"The limits of divergence must have shape () or {rows}, not {np.shape(limit)}.")
    if isinstance(divergence, Logit):
        return divergence
    # `vmap` may have taken leading axes from a limit.
    lower, upper = (
        layout.align(limit, axes[len(axes) - np.ndim(limit) :], f"the {side} limit of divergence")
        for limit, axes, side in zip(limits, divergence.axes, ("lower", "upper"), strict=True)
    )
    return Bounded(read_divergence(divergence.divergence, rows, layout), lower, upper)  # type: ignore[arg-type]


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


def _check_shape(array: Any, argument: str, layout: Layout, shapes: tuple[tuple[int, ...], ...]) -> None:
    shape = getattr(array, "shape", ())
    if shape not in shapes:
        raise ValueError(
            f"{argument} must have shape {shapes[0]} to match values of shape {layout.shape}, not {shape}. "
            "Samples go in rows, and batches come from jax.vmap."
        )
