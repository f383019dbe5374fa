"""The log-partition function, its Legendre transform and the dual objective, as plain numbers."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import finite_or_zero
from relent._data import Layout, as_number
from relent._divergences import Divergence
from relent._dual import Measure, Target, Tilt, combine, solve_dual
from relent._failure import Status, is_ok, isolate, spoil, verdict
from relent._reweighting.evaluation import evaluate
from relent._reweighting.posing import pose
from relent._reweighting.request import (
    Base,
    Request,
    check_keywords,
    read_base,
    read_divergence,
    read_matching,
    read_target,
    read_values,
)
from relent._reweighting.solution import assemble


class _Value(NamedTuple):
    value: Array
    status: Array


def log_partition(values: Any, multiplier: Any, **base: Unpack[Base]) -> Array:
    """`ψ(λ) = log Σ μ_i exp(λ·R_i)`, with `μ` normalized to sum to 1.

    `values` is `(n,)` or `(n, k)` and `multiplier` is `()` or `(k,)`. The keywords are `base_weights`,
    `base_log_weights` and `axis_name`, as for `solve`. Input that `tilt` refuses gives NaN. For
    `λ > 0` a value of `−inf` adds nothing to the sum, but keeps its share of `μ`.

    >>> print(f"{log_partition([-1.0, 1.0], 1.0):.5f}")  # log cosh 1
    0.43378
    """
    array, layout = read_values(values)
    goal = Tilt(read_matching(multiplier, "multiplier", layout))
    request, axis_name = _request("log_partition", Request(array, goal), layout, None, base)
    return _evaluate(_log_partition, request, axis_name)


def rate_function(
    values: Any, target: Any, *, divergence: Divergence | None = None, **base: Unpack[Base]
) -> Array:
    """`ψ*(c)`: the least divergence at which the mean meets the target, and the optimal value of `solve`.

    It is finite on the edge of what the samples can reach, `+inf` beyond it, and NaN for invalid input
    or if the solve does not converge. For a soft target it includes the price of the miss. Its
    derivative in the target is the multiplier.

    >>> print(f"{rate_function([0, 1], 1):.5f} {rate_function([0, 1], 2)}")  # log 2
    0.69315 inf
    """
    array, layout = read_values(values)
    request, axis_name = _request(
        "rate_function", Request(array, read_target(target, layout)), layout, divergence, base
    )
    return _evaluate(_rate_function, request, axis_name)


def dual_value(
    values: Any,
    target: Any,
    multiplier: Any,
    normalizer: Any,
    divergence: Divergence | None = None,
    **base: Unpack[Base],
) -> Array:
    """`g(λ, ν) = λ·c − ν − Σ μ_i f*(λ·R_i − ν)`, a lower bound on `rate_function` that a solution attains.

    For a `Between`, `λ·c` is its least value over the range, less `softness·λ²/2`. The result is `−inf`
    outside the dual's domain, and NaN for invalid input. `divergence` is `KL()` by default.
    """
    array, layout = read_values(values)
    duals = read_matching(multiplier, "multiplier", layout), as_number(normalizer, "normalizer")
    request, axis_name = _request(
        "dual_value", Request(array, read_target(target, layout)), layout, divergence, base
    )
    return _evaluate(_dual_value, request._replace(start=duals), axis_name)


def _request(
    function: str, request: Request, layout: Layout, divergence: Divergence | None, base: Mapping[str, Any]
) -> tuple[Request, Hashable | None]:
    check_keywords(function, base, Base.__optional_keys__)
    rows = request.values.shape[:1]
    weights, log_weights = read_base(base.get("base_weights"), base.get("base_log_weights"), rows, layout)
    generator = read_divergence(divergence, rows, layout)
    request = request._replace(weights=weights, log_weights=log_weights, divergence=generator)
    return request, base.get("axis_name")


def _evaluate(
    function: Callable[[Request, Hashable | None], _Value], request: Request, axis_name: Hashable | None
) -> Array:
    return evaluate(_compiled(function, axis_name), request, False, axis_name).value


@functools.cache
def _compiled(function: Callable[..., _Value], axis_name: Hashable | None) -> Callable[[Request], _Value]:
    return jax.jit(functools.partial(function, axis_name=axis_name))


def _log_partition(request: Request, axis_name: Hashable | None) -> _Value:
    problem, options, origin = pose(request, False, axis_name)
    solution = assemble(problem, *solve_dual(problem, options), origin, False)
    if problem.has_columns:
        return _Value(solution.normalizer, solution.status)
    # The tilt normalizes μ over the samples that `−inf` has left in, and ψ over all of them.
    kept = (problem.values != -jnp.inf) | ~(problem.goal[0] > 0)
    if problem.measure.kind == "uniform":
        count = problem.measure.sum(kept.astype(problem.values.dtype))[0]
        total = len(kept) * (1 if axis_name is None else jax.lax.axis_size(axis_name))
        log_share = jnp.where(2 * count > total, jnp.log1p((count - total) / total), jnp.log(count / total))
        empty = count == 0
    else:
        whole = pose(request._replace(goal=Tilt(0.0)), False, axis_name)[0].measure  # type: ignore[arg-type]
        log_share, empty = _log_share(whole, kept), ~whole.any(whole.support & kept) & whole.valid
    return _Value(jnp.where(empty, -jnp.inf, solution.normalizer + log_share), solution.status)


def _log_share(measure: Measure, kept: Array) -> Array:
    """`log Σ μ` over the `kept` samples: exactly 0 if that is all of them, and 0 if it is none."""
    if measure.kind == "log":
        logs = jnp.where(kept, measure.log_weights, -jnp.inf)
        top = finite_or_zero(measure.max(jax.lax.stop_gradient(logs)))
        inside, outside = (
            measure.total(jnp.exp(logs - top)),
            measure.total(jnp.where(kept, 0, measure.weights)),
        )
    else:
        top = jnp.zeros(1, measure.weights.dtype)
        inside, outside = (measure.total(jnp.where(x, measure.weights, 0)) for x in (kept, ~kept))
    most = outside < 0.5
    return jnp.where(
        most, jnp.log1p(-jnp.where(most, outside, 0)), top[0] + jnp.log(jnp.where(inside > 0, inside, 1))
    )


def _rate_function(request: Request, axis_name: Hashable | None) -> _Value:
    problem, options, _ = pose(request, False, axis_name)
    point, outcome = solve_dual(problem, options)
    ok, target = is_ok(outcome.status), problem.goal
    assert isinstance(target, Target)
    value = point.divergence
    if target.softness is not None:
        value += jnp.sum(isolate(ok, target.softness) * point.multiplier**2) / 2
    fill = jnp.where(outcome.status == Status.INFEASIBLE.value, jnp.inf, jnp.nan)
    inputs = problem.values, problem.measure.weights, problem.generator, target
    return _Value(spoil(ok, value, inputs, fill, axis_name), outcome.status)


def _dual_value(request: Request, axis_name: Hashable | None) -> _Value:
    problem, options, origin = pose(request, False, axis_name)
    measure, generator, target = problem.measure, problem.generator, problem.goal
    assert isinstance(target, Target)
    multiplier, normalizer = options.start  # type: ignore[misc]
    normalizer -= 0 if origin is None else jnp.sum(multiplier * origin)
    slope = combine(finite_or_zero(problem.values), multiplier) - normalizer
    # A sample of zero weight is kept for the derivative in that weight, unless its term is infinite.
    counted = measure.support | (
        problem.finite_rows & jnp.isfinite(generator.conjugate(jax.lax.stop_gradient(slope)))
    )
    slope = jnp.where(counted, slope, 0)
    if generator.is_kl and measure.kind == "log":
        expected = measure.total(jnp.exp(measure.log_weights + slope)) - 1
    else:
        expected = measure.total(measure.weights * generator.conjugate(slope))
    value = target.least(multiplier) - jnp.sum(target.give * multiplier**2) / 2 - normalizer - expected
    valid = problem.is_valid & target.is_valid
    return _Value(
        spoil(valid, value, request, jnp.nan, axis_name),
        verdict(valid=valid, infeasible=False, boundary=False, converged=True),
    )
