"""Regularizers that couple the coordinates: Newton's method, each step of which minimizes a quadratic.

In coordinates that whiten the Hessian, a quadratic on a polyhedron is a Euclidean projection onto a
polytope, which the shared dual solves and differentiates.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from relent._base import Probe, epsilon, find_root, iterate, matmul, when
from relent._bregman.arrays import all_finite
from relent._bregman.ball import newton_on_sphere, quadratic_onto_ball, shifted_solver
from relent._bregman.domains import Ball, Box, Domain, Polytope, Simplex
from relent._bregman.fixed_point import follow
from relent._bregman.image import Image, unless
from relent._bregman.polytope import pose
from relent._bregman.regularizers import Mahalanobis, Potential
from relent._divergences import Square
from relent._dual import Options, Outcome, Point, Problem, differentiable, solve_columns
from relent._failure import Status, is_ok, isolate

Dense = Mahalanobis | Potential


class _Model(NamedTuple):
    """The minimizer of a quadratic, its multipliers and, on a polyhedron, the dual's answer."""

    point: Array
    status: Array
    multiplier: Array | None = None
    dual: tuple[Point, Outcome] | None = None


class _Search(NamedTuple):
    point: Array
    gradient: Array
    model: _Model
    steps: Array
    converged: Array
    going: Array


def dense_image(
    regularizer: Dense, domain: Domain | None, score: Array, guess: Array, options: Options
) -> Image:
    """The minimizer of `R(x) − score·x`. A `Potential` is searched from `guess`, inside its own domain."""
    fixed = jax.lax.stop_gradient((regularizer, domain, score, guess, options))
    if isinstance(fixed[0], Mahalanobis):
        model = _minimize_quadratic(fixed[0].matrix, fixed[0].factor, fixed[1], fixed[2], fixed[4])
    else:
        model = _newton(fixed[0], *fixed[1:])
    status = jnp.where(
        is_ok(model.status), unless(all_finite(model.point), Status.INVALID_INPUT), model.status
    )
    data = isolate(is_ok(status), (regularizer, domain, score))
    point, multiplier = follow(_newton_step, data, (model.point, model.multiplier), model.dual)
    image = Image(point, data[0].score(point), status)
    if isinstance(domain, Polytope) and model.dual is not None:
        rows = len(domain.matrix)
        return image._replace(multiplier=multiplier[:rows], certificate=model.dual[1].certificate[:rows])
    return image


def _rows(domain: Domain, like: Array) -> Polytope:
    """A polyhedral domain as rows alone. Those for single coordinates, if any, come last."""
    blocks = []
    if isinstance(domain, Simplex):
        blocks.append((jnp.ones_like(like)[None], *[jnp.reshape(domain.total, 1)] * 2))
    if isinstance(domain, Polytope):
        blocks.append((domain.matrix, *domain.row_limits))
    if _has_box(domain):
        blocks.append(
            (jnp.eye(len(like), dtype=like.dtype), *(jnp.zeros_like(like) + x for x in domain.limits))
        )
    return Polytope(*(jnp.concatenate(parts) for parts in zip(*blocks, strict=True)))


def _has_box(domain: Domain) -> bool:
    return isinstance(domain, Box | Simplex) or (isinstance(domain, Polytope) and domain.box is not None)


def _whitened(factor: Array, domain: Domain, vector: Array) -> Problem:
    rows = _rows(domain, vector)
    matrix = solve_triangular(factor, rows.matrix.T, lower=True).T
    return pose(
        Polytope(matrix, rows.lower, rows.upper), Square(), solve_triangular(factor, vector, lower=True)
    )


def _unwhitened(factor: Array, point: Point) -> Array:
    return solve_triangular(factor, point.density, lower=True, trans="T")


def _minimize_quadratic(
    matrix: Array, factor: Array, domain: Domain | None, vector: Array, options: Options
) -> _Model:
    """Minimize `x·matrix·x/2 − vector·x`, where `factor` is the lower Cholesky factor of `matrix`."""
    if domain is None:
        return _Model(cho_solve((factor, True), vector), jnp.int32(Status.SOLVED.value))
    if isinstance(domain, Ball):
        x, pull, status = quadratic_onto_ball(matrix, jnp.asarray(domain.radius), vector)
        return _Model(x, status, pull)
    problem = _whitened(factor, domain, vector)
    start = options.start
    start = None if start is None else jnp.pad(start, (0, problem.values.shape[1] - len(start)))
    point, outcome = solve_columns(problem, options._replace(start=start))
    x = _unwhitened(factor, point)
    if _has_box(domain):
        (lower, upper), pressing = domain.limits, point.multiplier[-len(x) :]
        x = jnp.where(pressing > 0, lower, jnp.where(pressing < 0, upper, jnp.clip(x, lower, upper)))
    return _Model(x, outcome.status, point.multiplier, (point, outcome))


def _newton_step(data: Any, solution: tuple[Array, Any], dual: Any) -> tuple[Array, Any]:
    """Minimize the quadratic model at the solution again, with the same constraints binding."""
    (regularizer, domain, score), (x, multiplier) = data, solution
    hessian, residual = regularizer.hessian(x), score - regularizer.score(x)
    if isinstance(domain, Ball):
        solve, residual = shifted_solver(hessian, multiplier), residual - multiplier * x
        change = newton_on_sphere(solve, x, multiplier, jnp.asarray(domain.radius), residual)
        return jnp.where(domain.radius > 0, x + solve(residual - change * x), 0), multiplier + change
    factor = jnp.linalg.cholesky(hessian)
    if domain is None:
        return x + cho_solve((factor, True), residual), None
    point = dual[0]._replace(density=jax.lax.stop_gradient(matmul(factor.T, x)))
    problem = _whitened(factor, domain, residual + matmul(hessian, x))
    point = differentiable(problem, point._replace(weights=point.density), dual[1])
    return _unwhitened(factor, point), point.multiplier


def _newton(
    potential: Potential, domain: Domain | None, score: Array, guess: Array, options: Options
) -> _Model:
    """Damped Newton steps from `guess`, which need not lie in `domain`.

    The end of a full step is the exact answer for a `score` that is off by the model's error in the
    gradient there. The search ends when that error is negligible.
    """

    def model_at(x: Array, gradient: Array, start: Array | None) -> tuple[_Model, Array]:
        hessian, factor = _factored(potential.hessian(x))
        vector = score - gradient + matmul(hessian, x)
        model = _minimize_quadratic(hessian, factor, domain, vector, options._replace(start=start))
        return model._replace(status=unless(all_finite(factor), Status.INVALID_INPUT, model.status)), hessian

    def advance(search: _Search) -> _Search:
        x, warm = search.point, None if search.model.dual is None else search.model.multiplier
        model, hessian = model_at(x, search.gradient, warm)
        predicted = search.gradient + matmul(hessian, model.point - x)
        feasible = True if domain is None else domain.holds(x, options.tolerance)
        length, there, gradient = _line_search(
            potential, score, x, search.gradient, model.point, predicted, feasible
        )
        size = jnp.abs(gradient) + matmul(jnp.abs(hessian), jnp.abs(there))
        allowed = options.tolerance * size + epsilon(x) * (jnp.abs(score) + jnp.abs(search.gradient))
        converged = (length == 1) & jnp.all(jnp.abs(gradient - predicted) <= allowed) & is_ok(model.status)
        usable = is_ok(model.status) | (model.status == Status.NOT_CONVERGED.value)
        going = ~converged & usable & jnp.any(there != x) & (search.steps + 1 < options.max_steps)
        return _Search(there, gradient, model, search.steps + 1, converged, going)

    gradient = potential.score(guess)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(model_at, guess, gradient, None)[0])
    first = _Search(guess, gradient, nothing, jnp.int32(0), jnp.array(False), all_finite(score))
    last = iterate(lambda search: search.going, advance, first)
    status = jnp.where(
        is_ok(last.model.status), unless(last.converged, Status.NOT_CONVERGED), last.model.status
    )
    return last.model._replace(status=status)


def _factored(hessian: Array) -> tuple[Array, Array]:
    """`hessian` and its Cholesky factor, with the diagonal raised a little if rounding makes it singular."""
    factor = jnp.linalg.cholesky(hessian)
    raised = hessian + jnp.diag(jnp.diag(hessian)) * epsilon(hessian) ** 0.5
    return when(~all_finite(factor), lambda: (raised, jnp.linalg.cholesky(raised)), (hessian, factor))


def _line_search(
    potential: Potential,
    score: Array,
    x: Array,
    gradient: Array,
    goal: Array,
    predicted: Array,
    feasible: Array | bool,
) -> tuple[Array, Array, Array]:
    """A length up to 1 toward `goal` that nearly minimizes `R − predicted·x`, with its point and gradient."""
    step = goal - x
    descent = jnp.sum((predicted - gradient) * step)

    def probe(length: Array, best: tuple[Array, Array, Array]) -> Probe:
        there = jnp.where(length == 1, goal, x + length * step)
        value, slope = jax.value_and_grad(potential.evaluate)(there)
        inside = jnp.isfinite(value) & all_finite(slope)
        excess = jnp.where(inside, jnp.sum((slope - predicted) * step), jnp.nan)
        noise = 64 * epsilon(x) * jnp.sum(jnp.abs(slope * step))
        done = (excess <= 0.3 * descent + noise) & ((length == 1) | (excess >= -0.5 * descent))
        # Only a full step reaches a limit, so it is also taken if the objective still falls at its end,
        # or if it enters the domain without overshooting much.
        welcome = jnp.where(feasible, jnp.sum((slope - score) * step) <= 0, excess <= 4 * descent)
        done |= inside & (length == 1) & welcome
        best = jax.tree.map(
            lambda new, old: jnp.where(done | (excess < 0), new, old), (length, there, slope), best
        )
        secant = length * jnp.maximum(descent / (descent + excess), 0.1)
        # Near the edge of the domain, a step that is most of the way there is good enough.
        return Probe(
            excess=excess, proposal=secant, done=done | (length < 1.1 * best[0]) & ~(excess <= 0), memo=best
        )

    one = jnp.ones_like(descent)
    return find_root(probe, one, (0 * one, x, gradient), lower=0.0, upper=1.0, max_steps=60).memo
