"""The reweighting verbs.

Each finds weights `π_i = μ_i ξ_i` of the form `ξ_i = f*'(λ·R_i − ν)`, and they differ in what fixes `λ`.
"""

from collections.abc import Mapping
from typing import Any, Unpack

from relent._data import Layout, Names, as_number
from relent._divergences import Divergence
from relent._dual import Radius, Size, Tilt
from relent._failure import OnFailure, check_on_failure, known_failure
from relent._reweighting.evaluation import evaluate
from relent._reweighting.messages import explain
from relent._reweighting.posing import compiled
from relent._reweighting.request import (
    Base,
    Request,
    check_keywords,
    read_base,
    read_divergence,
    read_effort,
    read_matching,
    read_samples,
    read_target,
    read_values,
)
from relent._reweighting.solution import Solution


class Keywords(Base, total=False):
    """Keywords of `solve`, `maximize`, `temper` and `tilt`.

    Attributes:
        base_weights: `μ`, one for each sample, at any scale; equal by default. A zero removes the
            sample even if its value is NaN.
        base_log_weights: `log μ`, instead of `base_weights`.
        divergence: What to keep small; `KL()` by default.
        init: An earlier `Solution` to start from.
        tolerance: The relative residual that counts as solved: 6.4e-6 in float32, 1.8e-12 in float64.
        max_steps: The most iterations; 200 by default.
        on_failure: `"raise"` (the default) raises `SolveError`, and under `jit` or `vmap` acts as
            `"nan"`. `"nan"` gives NaN weights. `"base"` gives the base weights, with zero derivatives.
        axis_name: The `shard_map` axis over which the samples are split.
    """

    divergence: Divergence
    init: Solution | None
    tolerance: Any
    max_steps: Any
    on_failure: OnFailure


def solve(values: Any, target: Any, **keywords: Unpack[Keywords]) -> Solution:
    """The weights of least divergence whose mean meets the target.

        minimize Σ μ_i f(ξ_i)   subject to   Σ π_i R_i = c,   Σ π_i = 1,   ξ ≥ 0

    Args:
        values: `R`, of shape `(n,)` or `(n, k)` with `k ≤ 8192`. Its dtype is that of the result.
        target: `c`, of shape `()` or `(k,)`, or a `Between`. If `values` has column names, a dict,
            Series or table of one row is matched to them by name. If it has none, names are refused.
        **keywords: See `Keywords`.

    A target on the edge of what the samples can reach is `BOUNDARY`, and one beyond it `INFEASIBLE`.

    >>> print(solve([1, 2, 3, 4, 5, 6], 4.5).weights.round(3))
    [0.054 0.079 0.114 0.165 0.24  0.347]
    """
    array, layout = read_values(values)
    return _run("solve", Request(array, read_target(target, layout)), layout, layout.names, False, keywords)


def maximize(
    rewards: Any,
    radius: Any,
    *,
    subject_to: tuple[Any, Any] | None = None,
    grouped: bool = False,
    **keywords: Unpack[Keywords],
) -> Solution:
    """The weights of largest mean reward within a divergence ball.

        maximize Σ π_i R_i   subject to   Σ μ_i f(ξ_i) ≤ radius,   Σ π_i = 1,   ξ ≥ 0

    Args:
        rewards: `R`, of shape `(n,)`. A reward of `−inf` removes its sample.
        radius: A number, at least 0.
        subject_to: `(values, target)` as for `solve`, to be met exactly. `multiplier`, `mean` and
            `certificate` then have shape `(1 + k,)`, with the reward's entry first.
        grouped: Whether `rewards` is `(groups, n)`. Each row is then normalized by itself, all share
            one multiplier, and the divergence is averaged over rows.
        **keywords: See `Keywords`.

    A radius that admits the greedy weights, which are `μ` restricted to the best samples, is `BOUNDARY`.

    >>> print(f"{maximize([0.0, 1.0, 2.0], radius=0.1).divergence:.3f}")
    0.100
    """
    form = "(groups, n)" if grouped else "(n,), or (groups, n) with grouped=True"
    array, layout = read_samples(rewards, "rewards", (2 if grouped else 1,), form, grouped)
    radius = as_number(radius, "radius")
    if subject_to is None:
        return _run("maximize", Request(array, Radius(radius)), layout, None, grouped, keywords)
    if grouped or not isinstance(subject_to, tuple | list) or len(subject_to) != 2:
        raise ValueError(
            "subject_to must be a pair (values, target), and cannot be combined with grouped=True."
        )
    columns, table = read_values(subject_to[0], "the table of subject_to")
    if len(columns) != len(array):
        raise ValueError(
            f"The values of subject_to have {len(columns)} rows, but there are {len(array)} rewards."
        )
    columns = layout.align(columns, table.axes[:1], "subject_to")
    goal = Radius(radius, read_target(subject_to[1], table))
    return _run("maximize", Request(array, goal, constraints=columns), layout, table.names, False, keywords)


def temper(rewards: Any, fraction: Any, **keywords: Unpack[Keywords]) -> Solution:
    """The largest `λ ≥ 0` whose weights keep `1 / Σ μ_i ξ_i² ≥ fraction`.

    For equal base weights that is the effective size over `n`.

    Args:
        rewards: `R`, of shape `(n,)`. A reward of `−inf` removes its sample.
        fraction: A number from 0 to 1. If even the greedy weights keep it, the status is `BOUNDARY`.
        **keywords: See `Keywords`.

    >>> print(f"{temper([0.0, 1.0, 2.0, 3.0], fraction=0.5).effective_size:.3f}")
    2.000
    """
    array, layout = read_samples(rewards, "rewards", (1,), "(n,)")
    return _run(
        "temper", Request(array, Size(as_number(fraction, "fraction"))), layout, None, False, keywords
    )


def tilt(values: Any, multiplier: Any, **keywords: Unpack[Keywords]) -> Solution:
    """The weights at a given `λ`, the inverse of a temperature. Under KL, `π ∝ μ·exp(λ·R)`.

    Args:
        values: `R`, of shape `(n,)` or `(n, k)`. For `(n,)` and `λ > 0`, `−inf` removes a sample.
        multiplier: `λ`, of shape `()` or `(k,)`. A single infinite one gives the greedy weights.
        **keywords: See `Keywords`.

    >>> print(tilt([0.0, 1.0], 2.0).weights.round(3))
    [0.119 0.881]
    """
    array, layout = read_values(values)
    goal = Tilt(read_matching(multiplier, "multiplier", layout))
    return _run("tilt", Request(array, goal), layout, layout.names, False, keywords)


def _run(
    verb: str,
    request: Request,
    layout: Layout,
    names: Names | None,
    grouped: bool,
    keywords: Mapping[str, Any],
) -> Solution:
    on_failure, axis_name = keywords.get("on_failure", "raise"), keywords.get("axis_name")
    if keywords:
        request = _with_keywords(verb, request, layout, grouped, keywords)
    solution = evaluate(compiled(on_failure == "base", grouped, axis_name), request, grouped, axis_name)
    if on_failure == "raise" and axis_name is None and known_failure(solution.status):
        raise explain(request, solution, names, grouped)
    return solution


def _with_keywords(
    verb: str, request: Request, layout: Layout, grouped: bool, keywords: Mapping[str, Any]
) -> Request:
    check_keywords(verb, keywords, Keywords.__optional_keys__)
    check_on_failure(keywords.get("on_failure", "raise"))
    rows = request.values.shape if grouped else request.values.shape[:1]
    weights, log_weights = read_base(
        keywords.get("base_weights"), keywords.get("base_log_weights"), rows, layout
    )
    tolerance, max_steps = read_effort(keywords.get("tolerance"), keywords.get("max_steps"))
    return request._replace(
        weights=weights,
        log_weights=log_weights,
        divergence=read_divergence(keywords.get("divergence"), rows, layout),
        start=_read_start(keywords.get("init"), request, grouped),
        tolerance=tolerance,
        max_steps=max_steps,
    )


def _read_start(init: Solution | None, request: Request, grouped: bool) -> Any:
    if init is None:
        return None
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
