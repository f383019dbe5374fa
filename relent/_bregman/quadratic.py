"""The minimizer of a strictly convex quadratic over a domain.

In coordinates that whiten the Hessian, a quadratic on a polyhedron is a Euclidean projection onto a
polytope, which the dual solves and differentiates.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from relent._base import matmul, record
from relent._bregman.ball import quadratic_onto_ball
from relent._bregman.domains import Ball, Box, Domain, Polytope, Simplex
from relent._bregman.dual import DualAnswer, Separable
from relent._divergences import Square
from relent._dual import Options
from relent._failure import verdict


@record
class QuadraticAnswer:
    """The minimizer, its multipliers and, on a polyhedron, the dual's answer in whitened coordinates."""

    point: Array
    status: Array
    multiplier: Array | None = None
    dual: DualAnswer | None = None


def minimize_quadratic(
    matrix: Array, factor: Array, domain: Domain | None, vector: Array, effort: Options
) -> QuadraticAnswer:
    """Minimize `x·matrix·x/2 − vector·x`, given the lower Cholesky `factor`. There are no derivatives."""
    if domain is None:
        return QuadraticAnswer(point=cho_solve((factor, True), vector), status=verdict())
    if isinstance(domain, Ball):
        found = quadratic_onto_ball(matrix, jnp.asarray(domain.radius), vector)
        return QuadraticAnswer(point=found.solution, status=found.status, multiplier=found.multiplier)
    problem, rows = _whitened(factor, domain, vector)
    start = None if effort.start is None else jnp.pad(effort.start, (0, len(rows.matrix) - len(effort.start)))
    dual = problem.solve(rows, replace(effort, start=start))
    x = _unwhitened(factor, dual.point)
    if _has_box(domain):
        # Whitening rounds, so put the coordinates whose limits bind exactly on them.
        (lower, upper), on_box = domain.limits, dual.multiplier[-len(x) :]
        x = jnp.where(on_box > 0, lower, jnp.where(on_box < 0, upper, jnp.clip(x, lower, upper)))
    return QuadraticAnswer(point=x, status=dual.status, multiplier=dual.multiplier, dual=dual)


def step_on_polyhedron(
    hessian: Array, domain: Domain, x: Array, residual: Array, dual: DualAnswer
) -> tuple[Array, Array]:
    """The Newton step from the minimizer `x`, and its multipliers, with the constraints of `dual` binding."""
    factor = jnp.linalg.cholesky(hessian)
    problem, rows = _whitened(factor, domain, residual + matmul(hessian, x))
    found = problem.differentiable(rows, dual.with_point(jax.lax.stop_gradient(matmul(factor.T, x))))
    return _unwhitened(factor, found.point), found.multiplier


def _whitened(factor: Array, domain: Domain, vector: Array) -> tuple[Separable, Polytope]:
    """The problem in the coordinates `factorᵀ·x`."""
    rows = _as_rows(domain, vector)
    matrix = solve_triangular(factor, rows.matrix.T, lower=True).T
    problem = Separable(generator=Square(), offset=solve_triangular(factor, vector, lower=True))
    return problem, Polytope(matrix, rows.lower, rows.upper)


def _unwhitened(factor: Array, point: Array) -> Array:
    return solve_triangular(factor, point, lower=True, trans="T")


def _as_rows(domain: Domain, like: Array) -> Polytope:
    """A polyhedral domain as rows alone. Those for single coordinates, if any, come last."""
    blocks = []
    if isinstance(domain, Simplex):
        total = jnp.reshape(domain.total, 1)
        blocks.append((jnp.ones_like(like)[None], total, total))
    if isinstance(domain, Polytope):
        blocks.append((domain.matrix, *domain.row_limits))
    if _has_box(domain):
        lower, upper = (jnp.zeros_like(like) + limit for limit in domain.limits)
        blocks.append((jnp.eye(len(like), dtype=like.dtype), lower, upper))
    return Polytope(*(jnp.concatenate(parts) for parts in zip(*blocks, strict=True)))


def _has_box(domain: Domain) -> bool:
    return isinstance(domain, Box | Simplex) or (isinstance(domain, Polytope) and domain.box is not None)
