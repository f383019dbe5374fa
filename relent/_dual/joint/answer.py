"""From a problem to its joint conditions, and from their solution to an answer that has been checked."""

from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._base import epsilon, finite_or_zero
from relent._columns import Values
from relent._dual.goal import Goal
from relent._dual.goals import Radius, SubjectTo, Target, target_of
from relent._dual.joint.newton import Conditions, Standing
from relent._dual.options import FLOAT32_SPACING, Options
from relent._dual.primal import Primal, kink_error, point_of
from relent._dual.problem import Answer, Outcome, Problem
from relent._failure import verdict
from relent._kernels import Design, diagonal_of, over_design

JointGoal = Target | Radius | SubjectTo


def solve_jointly(problem: Problem[Values, JointGoal], options: Options) -> Answer:
    """An answer that is `SOLVED`, or else `NOT_CONVERGED`, which says nothing about the problem.

    It fails on edges, redundant columns, invalid input and whatever else needs a safeguard.
    """
    measure, generator = problem.measure, problem.generator
    parts, anchor, target = _centred(problem)
    radius = None if isinstance(problem.goal, Target) else problem.goal.radius

    def solve(design: Design) -> Answer:
        conditions = Conditions(
            design=design, measure=measure, generator=generator, target=target, radius=radius, options=options
        )
        return _answer(problem, conditions, anchor)

    in_logs = generator.is_kl and measure.kind == "log"
    base, filler = (measure.log_weights, -np.inf) if in_logs else (measure.weights, 0.0)
    return over_design(solve, parts, base, filler, problem.values.axis, in_order=generator.is_per_sample)


def _answer(problem: Problem[Values, JointGoal], conditions: Conditions, anchor: Array) -> Answer:
    goal, options = problem.goal, conditions.options
    # Means that are not valid spoil every sum, so only ranges need a check.
    wanted, radius = jnp.asarray(problem.measure.valid), conditions.radius
    wanted = wanted if conditions.target.upper is None else wanted & goal.is_valid
    wanted = wanted if radius is None else wanted & (radius > 0) & (radius < jnp.inf)
    last, steps = conditions.solve(_start(conditions), wanted)
    theta, (checked, mean) = last.theta + last.step, _checked(conditions, last)
    primal, hessian, spread = conditions.primal(theta), last.hessian, cast(Array, checked.sums.spread)
    magnitude = jnp.abs(anchor) + spread
    residual, error = _errors(conditions, checked, primal, magnitude, problem.has_columns)
    solved = wanted & last.converged & (residual <= options.tolerance) & (error <= options.allowed_error)

    def per_column(x: Array) -> Array:
        return x[1:] if problem.has_columns else x[1]

    status, zero, (lower, upper) = verdict(converged=solved), jnp.zeros_like(theta), conditions.target.limits
    point = point_of(
        problem,
        primal,
        usable=problem.finite_rows if problem.measure.may_remove else jnp.array(True),
        multiplier=per_column(theta),
        normalizer=jnp.sum(theta * anchor) - theta[:1] - problem.generator.origin,
        mean=per_column(anchor + mean),
        status=status,
    )
    return point, Outcome(
        status=status,
        steps=steps,
        residual=residual,
        free=per_column((lower == upper) | (theta != 0)),
        edge=per_column(zero),
        certificate=per_column(zero),
        centre=(anchor + hessian[0] / hessian[0, 0])[1:],
        unit=per_column(spread),
        noise=epsilon(theta) * magnitude[1:] if problem.has_columns or goal.is_range else None,
        inverse=last.inverse[1:, 1:] if keeps_inverse(problem) else None,
    )


def keeps_inverse(problem: Problem[Values, object]) -> bool:
    """Whether the Hessian is smooth, so that the last one is nearly that of the answer."""
    target = target_of(cast(Goal, problem.goal))
    return problem.has_columns and problem.generator.is_kl and not (target and target.is_range)


def _centred(problem: Problem[Values, JointGoal]) -> tuple[list[Array], Array, Target]:
    """The design's rows of values; and for each row of the design, what was subtracted and its target."""
    goal, measure = problem.goal, problem.measure
    parts = [cast(Array, problem.values.by_column())]
    parts = parts if problem.reward is None else [problem.reward[None], *parts]
    if measure.may_remove:
        # A value that is not finite spoils every sum, unless its sample is removed.
        parts = [jnp.where(measure.support[None], x, finite_or_zero(x)) for x in parts]
    anchors = [measure.sum(measure.weights[None] * x)[:, 0] for x in parts]
    ones = jnp.asarray(np.eye(1, 1 + sum(map(len, parts)), dtype=parts[0].dtype)[0])
    target = Target(ones)
    if (given := target_of(goal)) is not None:
        given = jax.tree.map(jnp.ravel, given)
        anchors[-1] = _anchor(given, anchors[-1])
        target = _for_design(given, anchors[-1], ones) if given.is_range else target

    parts = [x - anchor[:, None] for x, anchor in zip(parts, anchors, strict=True)]
    return parts, jnp.concatenate([np.zeros(1, ones.dtype), *anchors]), target


def _for_design(target: Target, anchor: Array, ones: Array) -> Target:
    """The columns' `target` as one for all the rows of the design."""

    def padded(x: Array) -> Array:
        return jnp.pad(x, (len(ones) - len(x), 0))

    lower, upper = (padded(limit - anchor) + ones for limit in target.limits)
    return Target(lower=lower, upper=upper, soft=padded(target.softness))


def _checked(conditions: Conditions, last: Standing) -> tuple[Standing, Array]:
    """A point at or next to the answer that has all its sums, and `Z π` at the answer."""
    if last.sums.spread is not None:
        # Each pass was also a check, so the last step is within the tolerance.
        return last, last.sums.first + jnp.sum(last.hessian * last.step[None], axis=1)
    theta = last.theta + last.step
    sums = replace(conditions.design.check(theta, conditions.weigh), second=last.hessian)
    return replace(last, theta=theta, sums=sums), sums.first


def _anchor(target: Target, base_mean: Array) -> Array:
    """Near where each mean will be."""
    if not target.is_range:
        return target.lower
    return jnp.where(target.softness > 0, base_mean, jnp.clip(base_mean, *target.limits))


def _start(conditions: Conditions) -> Array:
    """The earlier multipliers as a step, or none if they cannot be this problem's."""
    if (start := conditions.options.start) is None:
        return jnp.asarray(0 * conditions.unit(0))
    start = jnp.pad(jnp.ravel(start), (1, 0))
    start = jnp.where(jnp.isfinite(conditions.target.binding(start)), start, 0)
    return jnp.where(jnp.all(jnp.isfinite(start)) & ((conditions.radius is None) | (start[1] > 0)), start, 0)


def _errors(
    conditions: Conditions,
    at: Standing,
    primal: Primal,
    magnitude: Array,
    may_be_redundant: bool,
) -> tuple[Array, Array]:
    """The largest relative residual, and a bound on the weights' error in total variation.

    A miss `r` calls for a change `e` in the scores with `Σ h e² = rᵀH⁻¹r`. By Cauchy and Schwarz, that moves
    a weight of at most `√(Σh · Σh e²)`. The bound is infinite if columns may differ only by their rounding.
    """
    generator, noise, radius = conditions.generator, conditions.options.noise, conditions.radius
    theta, rounding, hessian = at.theta, epsilon(at.theta), at.hessian
    miss, size = conditions.residuals(theta, at.sums)
    relative, miss = jnp.where(miss == 0, 0, miss / size), miss + rounding * size
    if noise.is_rounded:
        columns = len(miss) - 1 - (radius is not None)
        blur = noise.target + noise.values * magnitude[len(miss) - columns :]
        miss += jnp.pad(blur, (len(miss) - columns, 0))
    if radius is not None:
        # What the divergence and the other misses leave open of the mean reward.
        reward = conditions.unit(1) > 0
        open_ = jnp.sum(
            jnp.where(reward, miss, jnp.abs(theta + generator.origin * conditions.unit(0)) * miss)
        )
        miss = jnp.where(reward, jnp.where(theta > 0, open_ / theta, jnp.inf), miss)
    mass, leverage = hessian[0, 0], diagonal_of(at.inverse)
    blurs = jnp.abs(theta) * (2 * rounding * jnp.sqrt(diagonal_of(hessian) / mass) + noise.values * magnitude)
    errors = miss * jnp.sqrt(mass * leverage) + mass * blurs
    if may_be_redundant:
        lost = len(theta) * (4 * FLOAT32_SPACING * magnitude * jnp.sqrt(leverage)) ** 2 >= 1
        errors = jnp.where(lost & (conditions.unit(0) == 0), jnp.inf, errors)
    error = jnp.sum(errors) + kink_error(generator, conditions.measure, primal, jnp.sum(blurs))
    if (upper := conditions.target.upper) is not None:
        # The bound leaves out the limits that do not bind, so no error may reach them.
        slack = jnp.minimum(at.sums.first - conditions.target.lower, upper - at.sums.first)
        reach = 4 * miss + error * jnp.sqrt(diagonal_of(hessian) / mass)
        error = jnp.where(jnp.all((leverage > 0) | (slack > reach)), error, jnp.inf)
    return jnp.max(relative), error
