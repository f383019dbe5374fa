"""Regularizers that couple the coordinates. `Mahalanobis` is one quadratic, and a `Potential` a sequence."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from relent._bregman.ball import newton_on_sphere, shifted_solver
from relent._bregman.domains import Ball, Domain, Polytope
from relent._bregman.dual import DualAnswer
from relent._bregman.fixed_point import fixed_point
from relent._bregman.minimizer import Minimizer
from relent._bregman.newton import proximal_newton
from relent._bregman.quadratic import QuadraticAnswer, minimize_quadratic, step_on_polyhedron
from relent._bregman.regularizers import Mahalanobis, Potential
from relent._dual import Options
from relent._failure import first_failure, is_ok, isolate, verdict
from relent._kernels import all_finite

_Dense = Mahalanobis | Potential
_Solution = tuple[Array, Array | None]


def dense_minimizer(
    regularizer: _Dense, domain: Domain | None, score: Array, guess: Array, effort: Options
) -> Minimizer:
    """The minimizer of `R(x) − score·x`. A `Potential` is searched from `guess`, inside its own domain."""
    found = _search(*jax.lax.stop_gradient((regularizer, domain, score, guess, effort)))
    status = first_failure(found.status, verdict(valid=all_finite(found.point)))
    regularizer, domain, score = data = isolate(is_ok(status), (regularizer, domain, score))
    point, multiplier = fixed_point(_newton_step, data, (found.point, found.multiplier), found.dual)
    minimizer = Minimizer(point=point, score=regularizer.score(point), status=status)
    if isinstance(domain, Polytope) and multiplier is not None and found.dual is not None:
        rows = len(domain.matrix)
        return replace(minimizer, multiplier=multiplier[:rows], certificate=found.dual.certificate[:rows])
    return minimizer


def _search(
    regularizer: _Dense, domain: Domain | None, score: Array, guess: Array, effort: Options
) -> QuadraticAnswer:
    if isinstance(regularizer, Mahalanobis):
        return minimize_quadratic(regularizer.matrix, regularizer.factor, domain, score, effort)
    return proximal_newton(regularizer, domain, score, guess, effort)


def _newton_step(
    data: tuple[_Dense, Domain | None, Array], solution: tuple[Array, Array], dual: DualAnswer
) -> _Solution:
    """Minimize the quadratic model at the solution again, with the same constraints binding."""
    (regularizer, domain, score), (x, multiplier) = data, solution
    hessian, residual = regularizer.hessian(x), score - regularizer.score(x)
    if domain is None:
        return x + cho_solve((jnp.linalg.cholesky(hessian), True), residual), None
    if isinstance(domain, Ball):
        solve, residual = shifted_solver(hessian, multiplier), residual - multiplier * x
        change = newton_on_sphere(solve, x, multiplier, jnp.asarray(domain.radius), residual)
        return jnp.where(domain.radius > 0, x + solve(residual - change * x), 0), multiplier + change
    return step_on_polyhedron(hessian, domain, x, residual, dual)
