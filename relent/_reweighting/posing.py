"""The function that every reweighting verb compiles."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from relent._columns import Dense, Values, Vector
from relent._data import as_float, cast_floats, working_dtype
from relent._divergences import KL, Divergence
from relent._dual import (
    Noise,
    Options,
    Problem,
    base_measure,
    encloses_mass,
    map_target,
    solve_dual,
    target_of,
)
from relent._kernels import Axis, stored
from relent._reweighting.groups import as_rows, in_shape
from relent._reweighting.padding import drop_groups, fill_groups, without_nan
from relent._reweighting.request import Request, Rounding
from relent._reweighting.solution import Solution, assemble

# Beyond this relative miss, a mistake in the target is likelier than rounding.
_LARGEST_SLACK = 3e-4


@functools.cache
def solver(to_base: bool, grouped: bool, axis_name: Hashable | None) -> Callable[[Request], Solution]:
    """One function for each static choice, which dispatches faster than static arguments do."""

    def solve(request: Request) -> Solution:
        problem, options, origin = pose(request, grouped, axis_name)
        return assemble(problem, *solve_dual(problem, options), origin, to_base)

    def reweight(request: Request) -> Solution:
        request = without_nan(request, grouped)
        if not grouped:
            return solve(request)
        rows, empty = fill_groups(as_rows(request), axis_name)
        return in_shape(drop_groups(solve(rows), empty), request.values)

    return reweight


def pose(
    request: Request, grouped: bool, axis_name: Hashable | None
) -> tuple[Problem[Values, Any], Options, Array | None]:
    """The problem in the dtype of the values, the solver's options, and what was subtracted from them.

    Any groups are `(groups, n)`, and their weights sum to 1.
    """
    request, generator = _in_one_dtype(request)
    array, goal, axis, rounding = request.values, request.goal, Axis(axis_name), request.rounding
    is_table = array.ndim == 2 and not grouped
    per_sample = array[:, 0] if is_table else array
    # Per-sample limits are sharded as the samples are.
    generator = generator.map_limits(lambda limit: limit * jnp.ones_like(per_sample))
    removes = goal.removes_minus_inf
    keep = None if removes is False else (per_sample != -jnp.inf) | jnp.logical_not(removes)
    bases = jax.tree.map(
        lambda x: jnp.expand_dims(x, tuple(range(per_sample.ndim - x.ndim))),
        (request.weights, request.log_weights),
    )
    measure = base_measure(per_sample, bases[0], bases[1], keep, axis)
    valid = jnp.logical_and(measure.valid, generator.is_valid(array)) & encloses_mass(generator, measure)

    values: Values = Dense(axis, array) if is_table else Vector(axis, array)
    shape, reward, origin = array.shape[1:], None, rounding.origin
    if request.constraints is not None:
        values, reward = Dense(axis, request.constraints.reshape(len(array), -1)), array
        shape, origin = values.shape[1:], _joint_origin(rounding, values.shape[1], array.dtype)
    goal = map_target(goal, lambda target: jax.tree.map(lambda x: jnp.broadcast_to(x, shape), target))
    problem = Problem(
        values=values,
        measure=replace(measure, valid=valid, shares=request.group_weights),
        generator=generator,
        goal=goal,
        reward=reward,
    )
    options = Options.of(array, request.tolerance, request.max_steps)
    return problem, replace(options, start=request.start, noise=_noise(request), stage=request.stage), origin


def _in_one_dtype(request: Request) -> tuple[Request, Divergence]:
    """`request` and its divergence as stored arrays of the samples' dtype."""
    dtype = working_dtype(*request.samples)
    generator = cast_floats(request.divergence or KL(), jnp.zeros((), dtype))
    slack = own_slack(request, dtype) if request.slack is None else request.slack
    given = jax.tree.map(lambda x: as_float(x, dtype), request._replace(divergence=None, slack=slack))
    return stored((given, generator))


def _joint_origin(rounding: Rounding, columns: int, dtype: DTypeLike) -> Array | None:
    """What was subtracted from the reward and from each column."""
    if rounding.origin is None and rounding.constraint_origin is None:
        return None
    origin = jnp.zeros(1 + columns, dtype).at[0].set(0 if rounding.origin is None else rounding.origin)
    return origin.at[1:].set(0 if rounding.constraint_origin is None else rounding.constraint_origin)


def _noise(request: Request) -> Noise:
    rounding, target = request.rounding, target_of(request.goal)
    is_equality = target is not None and target.upper is None
    known = {
        "slack": request.slack,
        "origin": rounding.origin if request.constraints is None else rounding.constraint_origin,
        "values": rounding.values,
        "values_remainder": rounding.values_remainder,
        "lower_remainder": rounding.lower_remainder,
        "upper_remainder": rounding.lower_remainder if is_equality else rounding.upper_remainder,
    }
    return Noise(**{name: x for name, x in known.items() if x is not None})


def target_slack(rows: int, table: DTypeLike, result: DTypeLike) -> float:
    """How far, relative to its size, a weighted mean of so many `rows` may be off from rounding alone.

    The weights may be a result, which sums to 1 within its tolerance, and the table may have been summed
    one row at a time.
    """
    coarse, own = (float(jnp.finfo(dtype).eps) for dtype in (result, table))
    return min(max(coarse**0.75, math.sqrt(rows) * coarse, rows * own / 4), _LARGEST_SLACK)


def own_slack(request: Request, dtype: DTypeLike) -> float:
    """`target_slack` for a request solved in `dtype`. A float32 target is no finer beside float64 values."""
    leaves = [jax.typeof(x) for x in jax.tree.leaves(request.goal)]
    narrow = any(x.dtype == jnp.float32 and not x.weak_type for x in leaves)
    return target_slack(len(request.values), dtype, jnp.float32 if narrow else dtype)
