"""The log-partition function, its Legendre transform and the dual objective, as plain numbers."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from relent._columns import precise_dot
from relent._data import as_number
from relent._divergences import Divergence
from relent._dual import Tilt, dual, least_cost, log_partition_at, solve_dual
from relent._failure import Status, is_ok, spoil, verdict
from relent._reweighting.evaluation import evaluate
from relent._reweighting.posing import pose
from relent._reweighting.request import (
    Request,
    names_its_keywords,
    read_matching,
    read_target,
    read_values,
    with_base,
    with_effort,
)
from relent._reweighting.solution import assemble


class _Value(NamedTuple):
    value: Array
    status: Array


@names_its_keywords
def log_partition(
    values: Any,
    multiplier: Any,
    *,
    base_weights: Any = None,
    base_log_weights: Any = None,
    axis_name: Hashable | None = None,
) -> Array:
    """`ψ(λ) = log Σ μ_i exp(λ·R_i)`, with `μ` normalized to sum to 1.

    `values` is `(n,)` or `(n, k)` and `multiplier` is `()` or `(k,)`. The keywords are as for `solve`.
    Input that `tilt` refuses gives NaN. For `λ > 0` a value of `−inf` adds nothing to the sum, but keeps
    its share of `μ`.

    >>> print(f"{log_partition([-1.0, 1.0], 1.0):.5f}")  # log cosh 1
    0.43378
    """
    array, layout = read_values(values)
    goal = Tilt(read_matching(multiplier, "multiplier", layout))
    request = with_base(Request(array, goal), layout, base_weights, base_log_weights, None)
    return _evaluate(_log_partition, request, axis_name)


@names_its_keywords
def rate_function(
    values: Any,
    target: Any,
    *,
    base_weights: Any = None,
    base_log_weights: Any = None,
    divergence: Divergence | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> Array:
    """`ψ*(c)`: the least divergence at which the mean meets the target, and the optimal value of `solve`.

    It is finite on the edge of what the samples can reach, `+inf` beyond it, and NaN for invalid input
    or if the solve does not converge. For a soft target it includes the price of the miss. Its
    derivative in the target is the multiplier. The keywords are as for `solve`.

    >>> print(f"{rate_function([0, 1], 1):.5f} {rate_function([0, 1], 2)}")  # log 2
    0.69315 inf
    """
    array, layout = read_values(values)
    request = with_base(
        Request(array, read_target(target, layout)), layout, base_weights, base_log_weights, divergence
    )
    return _evaluate(_rate_function, with_effort(request, None, tolerance, max_steps), axis_name)


@names_its_keywords
def dual_value(
    values: Any,
    target: Any,
    multiplier: Any,
    normalizer: Any,
    divergence: Divergence | None = None,
    *,
    base_weights: Any = None,
    base_log_weights: Any = None,
    axis_name: Hashable | None = None,
) -> Array:
    """`g(λ, ν) = λ·c − ν − Σ μ_i f*(λ·R_i − ν)`, a lower bound on `rate_function` that a solution attains.

    For a `Between`, `λ·c` is its least value over the range, less `softness·λ²/2`. The result is `−inf`
    outside the dual's domain, and NaN for invalid input. `divergence` is `KL()` by default.
    """
    array, layout = read_values(values)
    duals = read_matching(multiplier, "multiplier", layout), as_number(normalizer, "normalizer")
    request = Request(array, read_target(target, layout), start=duals)
    return _evaluate(
        _dual_value, with_base(request, layout, base_weights, base_log_weights, divergence), axis_name
    )


def _evaluate(
    function: Callable[[Request, Hashable | None], _Value], request: Request, axis_name: Hashable | None
) -> Array:
    return evaluate(_bound(function, axis_name), request, False, axis_name).value


@functools.cache
def _bound(function: Callable[..., _Value], axis_name: Hashable | None) -> Callable[[Request], _Value]:
    return functools.partial(function, axis_name=axis_name)


def _log_partition(request: Request, axis_name: Hashable | None) -> _Value:
    problem, options, origin = pose(request, False, axis_name)
    point, outcome = solve_dual(problem, options)
    point = replace(point, normalizer=log_partition_at(problem, point, outcome))
    solution = assemble(problem, point, outcome, origin, False)
    if problem.has_columns:
        return _Value(solution.normalizer, solution.status)
    # The tilt normalizes μ over the samples that `−inf` has left in, and ψ over all of them.
    measure, removed = problem.measure, problem.values.any_in_row(lambda x: x == -jnp.inf)
    kept = ~removed | ~(problem.goal.multiplier > 0)
    if measure.kind == "uniform":
        count, total = measure.sum(kept.astype(measure.weights.dtype))[0], measure.count(len(kept))
        log_share = jnp.where(2 * count > total, jnp.log1p((count - total) / total), jnp.log(count / total))
        empty = count == 0
    else:
        whole = pose(request._replace(goal=Tilt(jnp.zeros(()))), False, axis_name)[0].measure
        log_share, empty = whole.log_share(kept), ~whole.any(whole.support & kept) & whole.valid
    return _Value(jnp.where(empty, -jnp.inf, solution.normalizer + log_share), solution.status)


def _rate_function(request: Request, axis_name: Hashable | None) -> _Value:
    problem, options, _ = pose(request, False, axis_name)
    point, outcome = solve_dual(problem, options)
    ok, target, value = is_ok(outcome.status), problem.goal, least_cost(problem, point, outcome)
    fill = jnp.where(outcome.status == Status.INFEASIBLE.value, jnp.inf, jnp.nan)
    inputs = problem.values, problem.measure.weights, problem.generator, target
    return _Value(spoil(ok, value, inputs, fill, axis_name), outcome.status)


def _dual_value(request: Request, axis_name: Hashable | None) -> _Value:
    problem, options, origin = pose(request, False, axis_name)
    multiplier, normalizer = jax.tree.leaves(options.start)
    if origin is not None:
        normalizer -= precise_dot(jnp.ravel(origin), jnp.ravel(multiplier))
    value = dual(problem, multiplier, normalizer)
    valid = problem.is_valid & problem.goal.is_valid
    return _Value(spoil(valid, value, request, jnp.nan, axis_name), verdict(valid=valid))
