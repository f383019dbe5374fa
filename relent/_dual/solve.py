"""The dual's entry point: choose a solver, and attach the derivative rule to its answer."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from relent._base import rarely, when
from relent._columns import Dense, Values, Vector
from relent._dual.attempt import attempt, is_worth_attempting, like_attempt
from relent._dual.derivative import differentiable
from relent._dual.goal import Goal
from relent._dual.goals import SubjectTo, Target, Tilt
from relent._dual.newton import solve_columns, solve_constrained
from relent._dual.options import Options, Stage
from relent._dual.problem import Answer, Problem
from relent._dual.scalar import solve_general, solve_kl
from relent._dual.tilting import tilt_columns, tilt_general, tilt_kl
from relent._failure import is_ok, isolate


def solve_dual(problem: Problem[Values, Goal], options: Options) -> Answer:
    """Solve `problem`. The point is differentiable in it, and passes it no derivative on failure."""
    # The noise has no derivative, and its plain zeros must stay known while tracing.
    fixed, effort = stop_gradient((problem, options))
    point, outcome = _solve(fixed, replace(effort, noise=options.noise))
    return differentiable(isolate(is_ok(outcome.status), problem), point, outcome), outcome


def _solve(problem: Problem[Any, Any], options: Options) -> Answer:
    """The attempt, where it is worth making, and the safeguarded solvers unless it succeeds."""
    if options.stage is Stage.ATTEMPT:
        return attempt(problem, options)
    if options.stage is not None or not is_worth_attempting(problem):
        return _with_safeguards(problem, options)
    first = attempt(problem, options)
    # Members of a batch that share sums over an axis must stay together.
    recover = rarely if problem.measure.name is None else when
    return recover(
        ~is_ok(first[1].status), lambda: like_attempt(problem, _with_safeguards(problem, options)), first
    )


def _with_safeguards(problem: Problem[Any, Any], options: Options) -> Answer:
    goal, is_kl = problem.goal, problem.generator.is_kl
    if isinstance(goal, Tilt):
        return (tilt_columns if problem.has_columns else tilt_kl if is_kl else tilt_general)(problem, options)
    if isinstance(goal, SubjectTo):
        return solve_constrained(problem, options)
    if problem.has_columns:
        if not isinstance(goal, Target):
            raise TypeError(f"{type(goal).__name__} sets one multiplier, so it takes one column of values.")
        return solve_columns(problem, options)
    if goal.is_range:
        return _as_table(problem, options)
    if is_kl and (equation := goal.under_kl()) is not None:
        return solve_kl(problem, equation, options)
    return solve_general(problem, options)


def _as_table(problem: Problem[Vector, Target], options: Options) -> Answer:
    goal, start = jax.tree.map(jnp.atleast_1d, (problem.goal, options.start))
    table = Dense(problem.values.axis, problem.values.array[:, None])
    posed = Problem(values=table, measure=problem.measure, generator=problem.generator, goal=goal)
    point, outcome = solve_columns(posed, replace(options, start=start))
    numbers = {name: getattr(outcome, name)[0] for name in ("free", "edge", "certificate", "unit")}
    return replace(point, multiplier=point.multiplier[0], mean=point.mean[0]), replace(outcome, **numbers)
