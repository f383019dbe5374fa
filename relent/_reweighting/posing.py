"""The jitted function behind every reweighting verb."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from relent._base import default_tolerance
from relent._data import as_float, cast_floats
from relent._divergences import KL
from relent._dual import (
    Noise,
    Options,
    Problem,
    Radius,
    Size,
    Target,
    Tilt,
    base_measure,
    encloses_mass,
    solve_dual,
)
from relent._kernels import Axis, stored
from relent._reweighting.padding import drop_groups, empty_groups, fill_groups
from relent._reweighting.request import Request
from relent._reweighting.solution import Solution, assemble

DEFAULT_MAX_STEPS = 200


@functools.cache
def compiled(to_base: bool, grouped: bool, axis_name: Hashable | None) -> Callable[[Request], Solution]:
    """One jitted function for each static choice, which dispatches faster than static arguments do."""

    @jax.jit
    def reweight(request: Request) -> Solution:
        empty = empty_groups(request, axis_name) if grouped else None
        problem, options, origin = pose(
            request if empty is None else fill_groups(request, empty), grouped, axis_name
        )
        solution = assemble(problem, *solve_dual(problem, options), origin, to_base)
        return solution if empty is None else drop_groups(solution, empty)

    return reweight


def pose(
    request: Request, grouped: bool, axis_name: Hashable | None
) -> tuple[Problem, Options, Array | None]:
    """The problem in the dtype of the values, the solver's options, and the values' origin."""
    samples = [x for x in (request.values, request.constraints) if x is not None]
    floats = [as_float(x) for x in samples if jnp.issubdtype(x.dtype, jnp.floating)] or [as_float(samples[0])]
    widest = max(floats, key=lambda x: x.dtype.itemsize)
    dtype, generator = widest.dtype, cast_floats(request.divergence or KL(), widest)
    if request.slack is None:
        request = request._replace(slack=_own_slack(request, dtype))
    request = jax.tree.map(lambda x: as_float(x, dtype), request._replace(divergence=None))
    given, (request, generator) = request.goal, stored((request, generator))
    if isinstance(given, Radius):
        # Its last bit does not matter, and XLA drops the search if it sees a constant infinite radius.
        request = request._replace(goal=request.goal._replace(radius=given.radius))  # type: ignore[call-arg]
    values, constraints = request.values, request.constraints
    weights, log_weights = request.weights, request.log_weights
    goal, (origin, constraint_origin, *errors) = request.goal, request.rounding

    rewards = values if grouped or values.ndim == 1 else values[:, 0]
    # Per-sample limits are sharded as the samples are.
    generator = generator.map_limits(lambda limit: limit * jnp.ones_like(rewards))
    keep = None
    if isinstance(goal, Radius | Size):
        keep = rewards != -jnp.inf
    elif isinstance(goal, Tilt) and values.ndim == 1:
        keep = (rewards != -jnp.inf) | ~(goal.multiplier > 0)
    measure = base_measure(rewards, *_per_sample((weights, log_weights), rewards), keep, Axis(axis_name))

    if isinstance(goal, Target):
        goal = _per_column(goal, values.shape[1:])
    if isinstance(goal, Radius) and goal.target is not None:
        constraints = constraints.reshape(len(values), -1)
        goal = goal._replace(target=_per_column(goal.target, constraints.shape[1:]))
        values = jnp.concatenate([values[:, None], constraints], axis=1)
        if origin is not None or constraint_origin is not None:
            zero = jnp.zeros(values.shape[1], dtype)
            origin = zero.at[0].set(0 if origin is None else origin)
            origin = origin.at[1:].set(0 if constraint_origin is None else constraint_origin)

    tolerance = default_tolerance(values) if request.tolerance is None else request.tolerance
    max_steps = DEFAULT_MAX_STEPS if request.max_steps is None else jnp.minimum(request.max_steps, 1e9)
    target_origin = origin if constraints is None else constraint_origin
    if isinstance(target := getattr(goal, "target", goal), Target) and target.upper is None:
        errors[-1] = errors[-2]
    noise = Noise(*(0.0 if x is None else x for x in (request.slack, target_origin, *errors)))
    options = Options(
        jnp.asarray(tolerance, dtype),
        jnp.asarray(max_steps).astype(jnp.int32),
        request.start,
        noise,
        request.stage,
    )
    valid = measure.valid & generator.is_valid(values) & encloses_mass(generator, measure)
    return Problem(values, dataclasses.replace(measure, valid=valid), generator, goal), options, origin


def target_slack(rows: int, table: DTypeLike, result: DTypeLike) -> float:
    """How far, relative to its size, a weighted mean of so many `rows` may be off from rounding alone.

    The weights may be a result, which sums to 1 within its tolerance, and the table may have been summed
    one row at a time. Beyond the cap, a miss is more likely a mistake in the target.
    """
    coarse, own = (float(jnp.finfo(dtype).eps) for dtype in (result, table))
    return min(max(coarse**0.75, math.sqrt(rows) * coarse, rows * own / 4), 3e-4)


def _own_slack(request: Request, dtype: DTypeLike) -> float:
    """`target_slack` for a request solved in `dtype`. A float32 target is no finer beside float64 values."""
    leaves = [jax.typeof(x) for x in jax.tree.leaves(request.goal)]
    narrow = any(x.dtype == jnp.float32 and not x.weak_type for x in leaves)
    return target_slack(len(request.values), dtype, jnp.float32 if narrow else dtype)


def _per_sample(arrays: tuple[Array | None, Array | None], like: Array) -> tuple[Array | None, Array | None]:
    return jax.tree.map(lambda x: jnp.expand_dims(x, tuple(range(like.ndim - x.ndim))), arrays)


def _per_column(target: Target, shape: tuple[int, ...]) -> Target:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, shape), target)
