"""A call's arguments, checked and converted on the host before anything is traced."""

import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np
from jax import Array

from relent._data import Layout, as_array, axes_of, quote, read_effort, shorten
from relent._divergences import Bounded, Divergence, Logit
from relent._dual import Goal, Stage, Target
from relent._reweighting.between import Between
from relent._reweighting.solution import Solution

# The Hessian has k² entries and costs k³ to factor.
MOST_COLUMNS = 8192
_ABOUT_GROUPS = (
    " Only maximize, temper and tilt take groups, and tilt's normalizer is each group's log_partition. "
    "Solve a batch with jax.vmap."
)


P = ParamSpec("P")
T = TypeVar("T")
# An array on the host or a device, or a Python number, that has been checked.
Numbers = Any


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

    origin: Numbers = None
    constraint_origin: Numbers = None
    values: float | None = None
    values_remainder: Numbers = None
    lower_remainder: Numbers = None
    upper_remainder: Numbers = None


@jax.tree_util.register_static
class Missing(enum.Enum):
    """What becomes of a sample that has a NaN, if that is not an error."""

    DROP = enum.auto()


class Request(NamedTuple):
    """The arrays of one call. None stands for a default. `jit` takes a tuple apart faster than a record.

    Attributes:
        values: The samples, or the rewards if there are `constraints`.
        goal: What fixes the multiplier.
        constraints: The `(n,)` or `(n, k)` values that `maximize` is subject to.
        slack: How far, relative to its size, a target that was computed from the values may be off.
        stage: The only stage of the method to run.
        group_weights: How much each group counts, in a shape that broadcasts to the leading axes of `values`.
    """

    values: Numbers
    goal: Goal
    weights: Numbers = None
    log_weights: Numbers = None
    divergence: Divergence | None = None
    constraints: Numbers = None
    rounding: Rounding = Rounding()
    start: Numbers = None
    tolerance: Array | float | None = None
    max_steps: Array | float | None = None
    slack: float | None = None
    stage: Stage | None = None
    group_weights: Numbers = None
    missing: Missing | None = None

    @property
    def samples(self) -> tuple[Numbers, ...]:
        return (self.values,) if self.constraints is None else (self.values, self.constraints)

    @property
    def table(self) -> Numbers:
        """The values that a target or a multiplier applies to."""
        return self.samples[-1]

    def has_columns(self, grouped: bool) -> bool:
        """Whether the solver for several columns takes it."""
        return not grouped and (self.values.ndim == 2 or self.constraints is not None or self.goal.is_range)


def names_its_keywords(function: Callable[P, T]) -> Callable[P, T]:
    """Refuse an unknown keyword with a list of the known ones, which Python's own message lacks."""
    parameters = inspect.signature(function).parameters
    known = frozenset(parameters)
    listed = ", ".join(sorted(name for name, x in parameters.items() if x.kind is x.KEYWORD_ONLY))

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
        if not known.issuperset(keywords):
            unknown = sorted(keywords.keys() - known)
            advice = _ABOUT_GROUPS * ("grouped" in unknown)
            raise TypeError(
                f"{function.__name__}() got an unexpected keyword argument {quote(unknown[:1])}. "
                f"It takes {listed}.{advice}"
            )
        return function(*arguments, **keywords)

    return checked


def read_samples(
    data: Any, argument: str, ranks: tuple[int, ...], form: str, grouped: bool = False
) -> tuple[Numbers, Layout]:
    """The array of samples, and its labels. `form` describes the shapes of those `ranks`.

    Groups lie along any number of leading axes instead.
    """
    array = as_array(data, argument, -1 if grouped else 0)
    shape = getattr(array, "shape", ())
    if not (shape if grouped else len(shape) in ranks) or 0 in shape:
        form = "(..., n)" if grouped else form
        advice = "It holds no data." if 0 in shape else "Solve a batch with jax.vmap."
        raise ValueError(f"{argument} must have shape {form}, not {shape}. {advice}")
    layout = Layout(data, argument, shape)
    if grouped:
        layout.check_order("the samples of a group would change places", "Pass")
    return array, layout


def read_values(data: Any, argument: str = "values") -> tuple[Numbers, Layout]:
    """`read_samples` for one column or a table."""
    return read_samples(data, argument, (1, 2), "(n,) or (n, k)")


def read_rewards(data: Any, grouped: bool) -> tuple[Numbers, Layout]:
    """`read_samples` for one column or for groups."""
    return read_samples(data, "rewards", (1,), "(n,), or (..., n) with grouped=True", grouped)


def read_matching(data: Any, argument: str, layout: Layout) -> Numbers:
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


def read_per_sample(data: Any, argument: str, rows: tuple[int, ...], layout: Layout) -> Numbers:
    """One number for each sample, in the samples' order. Groups may share rows of them, by broadcasting."""
    array = as_array(data, argument)
    if np.shape(array)[-1:] != rows[-1:] or not _broadcasts(np.shape(array), rows):
        raise ValueError(f"{argument} must have shape {rows}, one for each sample, not {np.shape(array)}.")
    return layout.align(array, axes_of(data, argument), argument, len(rows) - array.ndim)


def with_base(
    request: Request, layout: Layout, weights: Any, log_weights: Any, divergence: Any, grouped: bool = False
) -> Request:
    """`request` with the base weights or their logarithms, and the divergence from them."""
    if weights is None and log_weights is None and divergence is None:
        return request
    if weights is not None and log_weights is not None:
        raise ValueError("Pass base_weights or base_log_weights, not both.")
    rows = request.values.shape if grouped else request.values.shape[:1]
    return request._replace(
        weights=None if weights is None else read_per_sample(weights, "base_weights", rows, layout),
        log_weights=None
        if log_weights is None
        else read_per_sample(log_weights, "base_log_weights", rows, layout),
        divergence=None if divergence is None else _read_divergence(divergence, rows, layout),
    )


def with_options(
    request: Request, layout: Layout, grouped: bool, group_weights: Any, drop_nan: bool
) -> Request:
    """`request` with the weights of its groups, and with what to do about NaN."""
    if not isinstance(drop_nan, bool | np.bool_):
        raise TypeError(
            f"drop_nan must be True or False, not {shorten(repr(drop_nan))}. It cannot be traced."
        )
    request = request._replace(missing=Missing.DROP) if drop_nan else request
    if group_weights is None:
        return request
    if not grouped:
        raise ValueError("group_weights needs grouped=True. To weigh single samples, pass base_weights.")
    weights, groups = as_array(group_weights, "group_weights"), layout.shape[:-1]
    if not _broadcasts(np.shape(weights), groups):
        raise ValueError(
            f"group_weights must have shape {groups}, one for each group, or broadcast to it. "
            f"It has {np.shape(weights)}."
        )
    axes = axes_of(group_weights, "group_weights")
    weights = layout.align(weights, axes, "group_weights", len(groups) - np.ndim(weights))
    if not isinstance(weights, Array):
        # Their scale is free, and may be beyond float32.
        weights = np.asarray(weights, float)
        weights = np.asarray(weights / np.max(np.abs(weights), where=np.isfinite(weights), initial=1e-300))
    return request._replace(group_weights=weights)


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


def _read_divergence(divergence: Any, rows: tuple[int, ...], layout: Layout) -> Divergence:
    """The divergence, with any per-sample limits in the samples' order and without their labels."""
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
    return Bounded(_read_divergence(divergence.divergence, rows, layout), lower, upper)


def with_effort(
    request: Request, init: Any, tolerance: Any, max_steps: Any, grouped: bool = False
) -> Request:
    """`request` with an earlier `Solution` to start from, and with when to stop."""
    if init is None and tolerance is None and max_steps is None:
        return request
    tolerance, max_steps = read_effort(tolerance, max_steps)
    start = None if init is None else _read_start(init, request, grouped)
    return request._replace(start=start, tolerance=tolerance, max_steps=max_steps)


def _read_start(init: Any, request: Request, grouped: bool) -> Array:
    if not isinstance(init, Solution):
        raise TypeError(f"init must be an earlier Solution, not {type(init).__name__}.")
    shape = () if grouped else request.values.shape[1:]
    if request.constraints is not None:
        shape = (1 + request.constraints.size // len(request.constraints),)
    if init.multiplier.shape != shape:
        raise ValueError(
            f"init has a multiplier of shape {init.multiplier.shape}, but this problem's is {shape}."
        )
    return init.multiplier


def _check_shape(array: Any, argument: str, layout: Layout, shapes: tuple[tuple[int, ...], ...]) -> None:
    shape = getattr(array, "shape", ())
    if shape not in shapes:
        raise ValueError(
            f"{argument} must have shape {shapes[0]} to match values of shape {layout.shape}, not {shape}. "
            "Samples go in rows, and batches come from jax.vmap."
        )
