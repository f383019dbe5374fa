"""The first stage, which solves ordinary problems quickly and gives up on all others."""

import functools
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from relent._dual.goal import Goal
from relent._dual.goals import Greedy
from relent._dual.joint import JointGoal, keeps_inverse, solve_jointly
from relent._dual.newton import solve_by_bfgs, subsample_stride
from relent._dual.options import Options
from relent._dual.problem import Answer, Problem
from relent._kernels import where_subsamples_pay


def has_attempt(goal: Goal, grouped: bool) -> bool:
    """Whether dense values with this goal have a `Stage.ATTEMPT`."""
    return isinstance(goal, JointGoal) and not isinstance(goal, Greedy) and not grouped


def is_worth_attempting(problem: Problem[Any, Any]) -> bool:
    """Whether a program that holds every stage should begin with the attempt.

    One column under KL has a search of its own, which runs faster and only takes longer to compile.
    """
    is_plain = problem.normalized and problem.offset is None and problem.values.by_column() is not None
    has_own = problem.generator.is_kl and not problem.has_columns and not problem.goal.is_range
    return is_plain and not has_own and has_attempt(problem.goal, grouped=False)


def attempt(problem: Problem[Any, Any], options: Options) -> Answer:
    """An answer whose status, unless it is `SOLVED`, calls for the safeguarded solvers."""
    jointly = functools.partial(solve_jointly, problem, options)
    if not problem.has_columns or problem.reward is not None or not subsample_stride(problem):
        return jointly()
    return where_subsamples_pay(
        lambda: like_attempt(problem, solve_by_bfgs(problem, options)), jointly, problem.measure.weights
    )


def like_attempt(problem: Problem[Any, Any], answer: Answer) -> Answer:
    """Another solver's `answer`, as a tree of the same form as the attempt's."""
    point, outcome = answer
    if not keeps_inverse(problem):
        return answer
    return point, replace(outcome, inverse=jnp.outer(outcome.edge, outcome.edge) * jnp.nan)
