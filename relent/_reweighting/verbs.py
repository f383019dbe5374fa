"""The reweighting verbs.

Each finds weights `π_i = μ_i ξ_i` of the form `ξ_i = f*'(λ·R_i − ν)`, and they differ in what fixes `λ`.
"""

import math
from collections.abc import Hashable
from typing import Any

from jax.typing import ArrayLike

from relent._data import Layout, Names, as_number
from relent._divergences import Divergence
from relent._dual import Greedy, Radius, Size, SubjectTo, Target, Tilt
from relent._failure import OnFailure, check_on_failure, known_failure
from relent._reweighting.evaluation import evaluate
from relent._reweighting.messages import explain
from relent._reweighting.posing import solver
from relent._reweighting.request import (
    Numbers,
    Request,
    names_its_keywords,
    read_matching,
    read_rewards,
    read_samples,
    read_target,
    read_values,
    with_base,
    with_effort,
    with_options,
)
from relent._reweighting.sharing import trim_rows
from relent._reweighting.solution import Solution


@names_its_keywords
def solve(
    values: Any,
    target: Any,
    *,
    base_weights: Any = None,
    base_log_weights: Any = None,
    divergence: Divergence | None = None,
    drop_nan: bool = False,
    init: Solution | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    on_failure: OnFailure = "raise",
    axis_name: Hashable | None = None,
) -> Solution:
    """The weights of least divergence whose mean meets the target.

        minimize Σ μ_i f(ξ_i)   subject to   Σ π_i R_i = c,   Σ π_i = 1,   ξ ≥ 0

    Args:
        values: `R`, of shape `(n,)` or `(n, k)` with `k ≤ 8192`. Its dtype is that of the result.
        target: `c`, of shape `()` or `(k,)`, or a `Between`. If `values` has column names, a dict,
            Series or table of one row is matched to them by name. If it has none, names are refused.
        base_weights: `μ`, one for each sample, at any scale; equal by default. A zero removes the
            sample even if its value is NaN.
        base_log_weights: `log μ`, instead of `base_weights`.
        divergence: What to keep small; `KL()` by default.
        drop_nan: Whether a sample with a NaN among its values gets a base weight of zero, instead of
            making the input invalid.
        init: An earlier `Solution` to start from.
        tolerance: The relative residual that counts as solved; by default `ε^¾` of the dtype.
        max_steps: The most iterations; 200 by default.
        on_failure: `"raise"` raises `SolveError`, and under `jit` or `vmap` acts as `"nan"`. `"nan"`
            gives NaN weights. `"base"` gives the base weights, with zero derivatives.
        axis_name: The `shard_map` axis over which the samples are split.

    A target on the edge of what the samples can reach is `BOUNDARY`, and one beyond it `INFEASIBLE`.

    >>> print(solve([1, 2, 3, 4, 5, 6], 4.5).weights.round(3))
    [0.054 0.079 0.114 0.165 0.24  0.347]
    """
    array, layout = read_values(values)
    request = with_base(
        Request(array, read_target(target, layout)), layout, base_weights, base_log_weights, divergence
    )
    request = with_options(request, layout, False, None, drop_nan)
    return reweight(with_effort(request, init, tolerance, max_steps), layout.names, on_failure, axis_name)


@names_its_keywords
def maximize(
    rewards: Any,
    radius: Any,
    *,
    subject_to: tuple[Any, Any] | None = None,
    grouped: bool = False,
    group_weights: Any = None,
    base_weights: Any = None,
    base_log_weights: Any = None,
    divergence: Divergence | None = None,
    drop_nan: bool = False,
    init: Solution | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    on_failure: OnFailure = "raise",
    axis_name: Hashable | None = None,
) -> Solution:
    """The weights of largest mean reward within a divergence ball.

        maximize Σ π_i R_i   subject to   Σ μ_i f(ξ_i) ≤ radius,   Σ π_i = 1,   ξ ≥ 0

    Args:
        rewards: `R`, of shape `(n,)`. A reward of `−inf` removes its sample.
        radius: A number, at least 0.
        subject_to: `(values, target)` as for `solve`, to be met exactly. `multiplier`, `mean` and
            `certificate` then have shape `(1 + k,)`, with the reward's entry first.
        grouped: Whether `rewards` is `(..., n)`. Each row is then a group that is normalized by itself,
            all share one multiplier, and the mean and the divergence are averaged over them. A group
            whose base weights are all zero drops out.
        group_weights: The weights of those averages, at any scale, which broadcast to `(...)`. A group
            of zero weight counts in neither, and is still tilted if its rewards are valid.

    The other keywords are those of `solve`. A radius that admits the greedy weights, which are `μ`
    restricted to the best samples, is `BOUNDARY`.

    >>> print(f"{maximize([0.0, 1.0, 2.0], radius=0.1).divergence:.3f}")
    0.100
    """
    array, layout = read_rewards(rewards, grouped)
    radius = as_number(radius, "radius")
    goal = (Greedy if type(radius) is float and radius == math.inf else Radius)(radius)
    request, names = Request(array, goal), None
    if subject_to is not None:
        columns, target, names = _read_constraints(subject_to, layout, grouped)
        request = Request(array, SubjectTo(radius, target), constraints=columns)
    request = with_base(request, layout, base_weights, base_log_weights, divergence, grouped)
    request = with_options(request, layout, grouped, group_weights, drop_nan)
    request = with_effort(request, init, tolerance, max_steps, grouped)
    return reweight(request, names, on_failure, axis_name, grouped)


def _read_constraints(subject_to: Any, layout: Layout, grouped: bool) -> tuple[Numbers, Target, Names | None]:
    if grouped or not isinstance(subject_to, tuple | list) or len(subject_to) != 2:
        raise ValueError(
            "subject_to must be a pair (values, target), and cannot be combined with grouped=True."
        )
    columns, table = read_values(subject_to[0], "the table of subject_to")
    if len(columns) != layout.shape[0]:
        raise ValueError(
            f"The values of subject_to have {len(columns)} rows, but there are {layout.shape[0]} rewards."
        )
    return layout.align(columns, table.axes[:1], "subject_to"), read_target(subject_to[1], table), table.names


@names_its_keywords
def temper(
    rewards: Any,
    fraction: Any,
    *,
    grouped: bool = False,
    group_weights: Any = None,
    base_weights: Any = None,
    base_log_weights: Any = None,
    divergence: Divergence | None = None,
    drop_nan: bool = False,
    init: Solution | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    on_failure: OnFailure = "raise",
    axis_name: Hashable | None = None,
) -> Solution:
    """The largest `λ ≥ 0` whose weights keep `1 / Σ μ_i ξ_i² ≥ fraction`.

    For equal base weights that is the effective size over `n`.

    Args:
        rewards: `R`, of shape `(n,)`. A reward of `−inf` removes its sample.
        fraction: A number from 0 to 1. If even the greedy weights keep it, the status is `BOUNDARY`.

    The other keywords are those of `maximize`. With groups, `Σ μ ξ²` is averaged over them, so that
    `fraction` is the harmonic mean of their own fractions.

    >>> print(f"{temper([0.0, 1.0, 2.0, 3.0], fraction=0.5).effective_size:.3f}")
    2.000
    """
    array, layout = read_rewards(rewards, grouped)
    goal = Size(as_number(fraction, "fraction"))
    request = with_base(Request(array, goal), layout, base_weights, base_log_weights, divergence, grouped)
    request = with_options(request, layout, grouped, group_weights, drop_nan)
    request = with_effort(request, init, tolerance, max_steps, grouped)
    return reweight(request, None, on_failure, axis_name, grouped)


@names_its_keywords
def tilt(
    values: Any,
    multiplier: Any,
    *,
    grouped: bool = False,
    group_weights: Any = None,
    base_weights: Any = None,
    base_log_weights: Any = None,
    divergence: Divergence | None = None,
    drop_nan: bool = False,
    init: Solution | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    on_failure: OnFailure = "raise",
    axis_name: Hashable | None = None,
) -> Solution:
    """The weights at a given `λ`, the inverse of a temperature. Under KL, `π ∝ μ·exp(λ·R)`.

    Args:
        values: `R`, of shape `(n,)` or `(n, k)`. For `(n,)` and `λ > 0`, `−inf` removes a sample.
        multiplier: `λ`, of shape `()` or `(k,)`. A single infinite one gives the greedy weights.

    The other keywords are those of `maximize`. With groups, `values` is `(..., n)` and `multiplier` one
    number, and `group_weights` changes only `mean` and `divergence`.

    >>> print(tilt([0.0, 1.0], 2.0).weights.round(3))
    [0.119 0.881]
    """
    form = "(n,) or (n, k), or (..., n) with grouped=True"
    array, layout = read_samples(values, "values", (1, 2), form, grouped)
    goal = Tilt(
        as_number(multiplier, "multiplier") if grouped else read_matching(multiplier, "multiplier", layout)
    )
    request = with_base(Request(array, goal), layout, base_weights, base_log_weights, divergence, grouped)
    request = with_options(request, layout, grouped, group_weights, drop_nan)
    request = with_effort(request, init, tolerance, max_steps, grouped)
    return reweight(request, layout.names, on_failure, axis_name, grouped)


def reweight(
    request: Request,
    names: Names | None = None,
    on_failure: OnFailure = "raise",
    axis_name: Hashable | None = None,
    grouped: bool = False,
) -> Solution:
    """What every verb does once its arguments are read. `names` are those of the columns, for messages."""
    check_on_failure(on_failure)
    solution = evaluate(solver(on_failure == "base", grouped, axis_name), request, grouped, axis_name)
    solution = solution if grouped else trim_rows(solution, len(request.values))
    if on_failure == "raise" and axis_name is None and known_failure(solution.status):
        raise explain(request, solution, names, grouped)
    return solution
