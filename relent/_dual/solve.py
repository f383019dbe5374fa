"""The dual's entry point: choose a solver, and attach the derivative rule to its answer."""

import dataclasses

import jax
import jax.numpy as jnp

from relent._dual.columns import solve_columns
from relent._dual.constrained import solve_constrained
from relent._dual.exponential import solve_exponential
from relent._dual.implicit import differentiable
from relent._dual.problem import Options, Outcome, Point, Problem, Radius, Target, Tilt
from relent._dual.ray import solve_ray
from relent._dual.tilting import tilt_columns, tilt_exponential
from relent._failure import is_ok, isolate


def solve_dual(problem: Problem, options: Options) -> tuple[Point, Outcome]:
    """Solve `problem`. The point is differentiable in it, and passes it no derivative on failure."""
    # The noise has no derivative, and its plain zeros must stay known while tracing.
    fixed, effort = jax.lax.stop_gradient((problem, options))
    point, outcome = _solve(fixed, effort._replace(noise=options.noise))
    return differentiable(isolate(is_ok(outcome.status), problem), point, outcome), outcome


def _solve(problem: Problem, options: Options) -> tuple[Point, Outcome]:
    goal = problem.goal
    if problem.has_columns:
        if isinstance(goal, Tilt):
            return tilt_columns(problem, options)
        return (solve_constrained if isinstance(goal, Radius) else solve_columns)(problem, options)
    if isinstance(goal, Target) and (goal.upper is not None or goal.softness is not None):
        return _as_one_column(problem, options)
    if not problem.generator.is_kl:
        return solve_ray(problem, options)
    return (tilt_exponential if isinstance(goal, Tilt) else solve_exponential)(problem, options)


def _as_one_column(problem: Problem, options: Options) -> tuple[Point, Outcome]:
    goal, start = jax.tree.map(jnp.atleast_1d, (problem.goal, options.start))
    column = dataclasses.replace(problem, values=problem.values[:, None], goal=goal)
    point, outcome = solve_columns(column, options._replace(start=start))
    numbers = {name: getattr(outcome, name)[0] for name in ("free", "edge", "certificate", "unit")}
    return point._replace(multiplier=point.multiplier[0], mean=point.mean[0]), outcome._replace(**numbers)
