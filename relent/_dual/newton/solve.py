"""`λ*(c)` for several columns: from the raw data to an answer."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, record
from relent._dual.goals import Target
from relent._dual.newton.accuracy import verify
from relent._dual.newton.bfgs import quasi_newton, subsample_stride
from relent._dual.newton.damped import damped_newton
from relent._dual.newton.iterate import Iterate, Result, TableProblem, first_iterate, hessian_centre
from relent._dual.newton.presolve import Face, presolve
from relent._dual.newton.stages import Found, in_stages
from relent._dual.options import Options
from relent._dual.primal import divergence_of
from relent._dual.problem import Answer, Outcome
from relent._failure import verdict


@record
class _Solved:
    """A search's result on its `face`, and what became known of the data on the way."""

    result: Result
    face: Face
    valid: Array
    finite_rows: Array
    noise: Array
    on_edge: Array


def solve_columns(problem: TableProblem, options: Options) -> Answer:
    """Solve a problem with several columns and a `Target`. The answer has no derivatives."""
    return _answer(problem, _by_newton(problem, options))


def solve_by_bfgs(problem: TableProblem, options: Options) -> Answer:
    """The attempt for a table that has a `subsample_stride`. A failure says nothing about the problem."""
    result, face = quasi_newton(problem, options, subsample_stride(problem)), Face.whole(problem)
    solved = _Solved(
        result=result,
        face=face,
        valid=problem.measure.valid & problem.goal.is_valid,
        finite_rows=jnp.isfinite(result.iterate.primal.score),
        noise=epsilon(face.normal) * result.iterate.magnitude,
        on_edge=jnp.array(False),
    )
    return _answer(problem, solved)


def _answer(problem: TableProblem, solved: _Solved) -> Answer:
    result, face, here = solved.result, solved.face, solved.result.iterate
    boundary = solved.on_edge | jnp.any(face.normal != 0)
    status = verdict(
        valid=solved.valid, infeasible=result.is_refuted, converged=result.converged, boundary=boundary
    )
    return here.point(problem, solved.finite_rows & face.holds, status), Outcome(
        status=status,
        steps=result.steps,
        residual=result.residual,
        free=free_multipliers(problem.goal, here, face),
        edge=jnp.sign(face.normal),
        certificate=result.certificate,
        centre=hessian_centre(replace(problem, values=problem.values.finite()), here),
        unit=here.spread,
        noise=solved.noise,
    )


def _by_newton(problem: TableProblem, options: Options) -> _Solved:
    """Presolve, then search."""
    clean, face, noise = presolve(problem, options.noise)
    valid, active, on_face = problem.is_valid & problem.goal.is_valid, face.varies, face.restrict(clean)
    if (start := options.start) is not None and problem.offset is None:
        start = _if_better(on_face, start, active)
    options = replace(options, start=start, noise=noise)
    wanted = valid & ~face.is_refuted

    def search(posed: TableProblem, moving: Array, careful: Array) -> tuple[Result, None]:
        return verify(
            posed, options, damped_newton(posed, options, moving, wanted, active), moving, careful
        ), None

    if problem.normalized:
        found = in_stages(on_face, options, active, wanted, search)
        result = replace(found.result, iterate=_price_constants(problem.goal, found.result.iterate, active))
    else:
        result = damped_newton(on_face, options, active, wanted, active)
        found = Found(result=result, memo=None, noise=jnp.zeros_like(face.normal), on_edge=jnp.array(False))
    result = replace(result, certificate=face.lift(clean, result.certificate))
    return _Solved(
        result=result,
        face=face,
        valid=valid,
        finite_rows=problem.finite_rows,
        noise=found.noise,
        on_edge=found.on_edge,
    )


def free_multipliers(target: Target, here: Iterate, face: Face) -> Array:
    """Which multipliers move with the data: those of equalities, and of limits that bind."""
    lower, upper = target.limits
    return (face.varies | (target.softness > 0)) & ((lower == upper) | (here.multiplier != 0))


def _price_constants(target: Target, here: Iterate, varies: Array) -> Iterate:
    """`here` with the multipliers of soft columns that are constant, which move no weight."""
    lower, upper = ((limit - here.anchor) - here.from_anchor for limit in target.limits)
    price = jnp.where(varies, 0, divide(jnp.clip(0, lower, upper), target.softness))
    return replace(
        here, multiplier=here.multiplier + price, normalizer=here.normalizer + jnp.sum(price * here.mean)
    )


def _if_better(problem: TableProblem, start: Array, active: Array) -> Array:
    """`start` if the dual is higher there than at zero, so that a warm start can do no harm."""
    here, target = first_iterate(problem, start, active), problem.goal
    dual = divergence_of(problem.generator, problem.measure, here.primal)
    dual += jnp.sum(here.multiplier * (here.miss(target, active) + target.softness * here.multiplier / 2))
    return jnp.where(here.primal.converged & (dual >= 0), here.multiplier, 0)
