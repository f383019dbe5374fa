"""The one derivative rule: the implicit function theorem at the solution.

The data first move the weights at a fixed multiplier. The goal then says how the multiplier must
move to make up for that, which is one solve with the dual's Hessian. The rule is written in terms
of the solution, so differentiating it again gives higher derivatives.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import (
    dense,
    divide,
    epsilon,
    finite_or_zero,
    huge,
    is_zero,
    matmul,
    tiny,
    when,
    with_derivative,
)
from relent._dual.hessian import Design, decompose
from relent._dual.measure import combine
from relent._dual.problem import Outcome, Point, Problem, Radius, Size, Target, Tilt


def differentiable(problem: Problem, point: Point, outcome: Outcome) -> Point:
    """`point`, which solves `problem`, as a differentiable function of it."""
    return with_derivative(_rule, (problem, outcome), point)


def _rule(inputs: tuple[Problem, Outcome], point: Point, tangents: tuple[Problem, Any]) -> Point:
    problem, outcome = inputs
    return _tangent(problem, tangents[0], _without_far_padding(problem, point, outcome), outcome)


class _Geometry(NamedTuple):
    """How the weights answer to the scores, and the scores to `λ·unit`."""

    curvature: Array
    stiffness: Array
    unit: Array
    centre: Array
    lever: Array


class _Push(NamedTuple):
    """What the data do at fixed `λ` and `ν`, to the scores and directly to other things."""

    score: Array
    bent: Array
    density: Array
    weights: Array
    mean: Array
    divergence: Array


def _without_far_padding(problem: Problem, point: Point, outcome: Outcome) -> Point:
    """Leave out samples of zero base weight whose one-sided derivatives would overflow."""
    if problem.measure.kind != "linear":
        return point
    bound = huge(point.mean) ** 0.25
    if problem.has_columns:
        far = jnp.any(jnp.abs(problem.values - outcome.centre[None]) > bound * _unit(outcome)[None], axis=1)
    else:
        far = jnp.abs(problem.values - outcome.centre) > bound * _unit(outcome)
    far = ~problem.measure.support & (far | (point.density > bound))
    return point._replace(
        density=jnp.where(far, 0, point.density), score=jnp.where(far, -jnp.inf, point.score)
    )


def _unit(outcome: Outcome) -> Array:
    return jnp.where(outcome.unit > tiny(outcome.unit), outcome.unit, 1)


def _tangent(problem: Problem, change: Problem, point: Point, outcome: Outcome) -> Point:
    measure, goal = problem.measure, problem.goal
    shape = _geometry(problem, point, outcome)
    push = _push(problem, change, point)

    def rebalance(score: Array) -> tuple[Array, Array, Array]:
        """The changes in `ν`, the densities and the weights that keep the mass at 1."""
        shift = jnp.zeros_like(point.normalizer)
        left = score - push.bent
        density, weights = push.density + shape.curvature * left, push.weights + shape.stiffness * left
        # Twice where one sample can be so stiff that the first correction cancels in it.
        for _ in range(0 if not problem.normalized else 1 if problem.generator.is_kl else 2):
            excess = divide(measure.sum(weights), measure.sum(shape.stiffness))
            density, weights = density - shape.curvature * excess, weights - shape.stiffness * excess
            shift += excess
        return shift, density, weights

    # The change of the mean at fixed λ. The shift in ν drops out, because levers average to zero.
    pushed = push.weights + shape.stiffness * (push.score - push.bent)
    coasting = push.mean + shape.unit * measure.weigh(pushed, shape.lever)
    d_goal = dense(change.goal)
    aim, held = coasting, jnp.zeros_like(outcome.free)
    if isinstance(goal, Tilt):
        move = jnp.where(outcome.free, d_goal.multiplier, 0) * shape.unit
    elif isinstance(goal, Size):
        density = jnp.where(measure.support, point.density, 0)
        by_weights = push.weights - measure.weights * push.density
        miss = -d_goal.fraction / goal.fraction**2 - measure.total(
            point.density * (2 * rebalance(push.score)[2] - by_weights)
        )
        move = divide(
            miss, jnp.where(outcome.free, 2 * measure.total(shape.stiffness * shape.lever * density), 0)
        )
    else:
        aim, give = _aim(goal, d_goal, point, outcome, push)
        move = _solve(
            problem, shape, outcome, give, jnp.where(outcome.free, (aim - coasting) / shape.unit, 0)
        )
        held = outcome.free & (give == 0)

    turned = combine(shape.lever, move)
    shift, density, weights = rebalance(push.score + turned)
    mean = coasting + shape.unit * measure.weigh(shape.stiffness * turned, shape.lever)
    # Where the goal fixes a mean, using that spares the envelope theorem the Hessian's rounding.
    exact_mean = jnp.where(held, aim, mean)
    divergence = push.divergence + jnp.sum(point.multiplier * (exact_mean - push.mean))
    if problem.offset is not None:
        divergence += measure.total(finite_or_zero(problem.offset) * weights)
    if isinstance(goal, Radius) and goal.target is not None:
        # At a vertex of the constraints the multipliers are left out, and the scores act as an offset.
        divergence += jnp.where(
            outcome.edge[0] != 0, measure.total(finite_or_zero(stop_gradient(point.score)) * weights), 0
        )
    multiplier = move / shape.unit
    normalizer = shift + (
        jnp.sum(multiplier * shape.centre) if problem.has_columns else multiplier * shape.centre
    )
    score = jnp.where(point.score > -jnp.inf, push.score + turned - shift, 0)
    mean = mean if problem.has_columns else exact_mean
    return Point(multiplier, normalizer, score, density, weights, mean, divergence)


def _geometry(problem: Problem, point: Point, outcome: Outcome) -> _Geometry:
    measure, generator = problem.measure, problem.generator
    curvature = point.density if generator.is_kl else generator.curvature(point.density)
    curvature = curvature if generator.is_kl else jnp.where(point.score > -jnp.inf, curvature, 0)
    stiffness = point.weights if generator.is_kl else measure.weights * curvature
    unit = _unit(outcome)

    def row(x: Array) -> Array:
        return x[None] if problem.has_columns else x

    # Levers of samples this far out only ever multiply a zero weight.
    bound = huge(unit) ** 0.45
    lever = (finite_or_zero(problem.values) - row(outcome.centre)) * row(1 / unit)
    lever = jnp.clip(lever, -bound, bound)
    if not problem.normalized:
        return _Geometry(curvature, stiffness, unit, outcome.centre, lever)
    share = stiffness if generator.is_kl else divide(stiffness, measure.sum(stiffness))
    rest = measure.weigh(share, lever) if problem.has_columns else measure.sum(share * lever)
    return _Geometry(curvature, stiffness, unit, outcome.centre + rest * unit, lever - row(rest))


def _push(problem: Problem, change: Problem, point: Point) -> _Push:
    """Terms of inputs that do not move are left out, so that they cost nothing."""
    measure, generator, zero = problem.measure, problem.generator, jnp.zeros_like(point.weights)
    score, bent, density, weights = zero, zero, zero, zero
    mean, cost = jnp.zeros_like(point.mean), jnp.zeros_like(point.divergence)
    if _moves(change.offset):
        score = jnp.where(jnp.isfinite(problem.offset), change.offset, 0)  # type: ignore[arg-type]
    if _moves(change.values):
        values = jnp.where(jnp.isfinite(problem.values), change.values, 0)
        score, mean = score + combine(values, point.multiplier), measure.weigh(point.weights, values)
    if _moves(change.generator):
        parameters = dense(change.generator)
        density, bent = generator.drift(parameters, point.density)
        density = jnp.where(point.score > -jnp.inf, density, 0)
        weights = measure.weights * density
        present = jnp.where(measure.support, point.density, 1)
        cost = measure.total(
            measure.weights * jax.jvp(lambda g: g.value(g.pin(present)), (generator,), (parameters,))[1]
        )
    if _moves(change.measure.weights) or _moves(change.measure.log_weights):
        if measure.kind == "log":
            base = point.weights * dense(change.measure.log_weights)
        else:
            base = point.density * dense(change.measure.weights)
        weights = weights + base
        if generator.is_kl:
            # f(ξ) − y·ξ is 1 − ξ, and the base weights keep their sum.
            return _Push(score, bent, density, weights, mean, -measure.total(base))
        cost += measure.total(dense(change.measure.weights) * finite_or_zero(generator.value(point.density)))
    return _Push(
        score, bent, density, weights, mean, cost - measure.total(finite_or_zero(point.score) * weights)
    )


def _aim(
    goal: Target | Radius, change: Any, point: Point, outcome: Outcome, push: _Push
) -> tuple[Array, Array]:
    """How the means must move, less what soft columns give way by; and their softness."""
    multiplier = point.multiplier
    if isinstance(goal, Target):
        return change.binding(multiplier) - change.give * multiplier, goal.give
    if goal.target is None:
        return push.mean + divide(change.radius - push.divergence, multiplier), jnp.zeros_like(multiplier)
    # The divergence changes by λ·(change of the means), which fixes that of the reward.
    others = change.target.binding((multiplier + outcome.edge)[1:])
    left = change.radius - push.divergence - jnp.sum(multiplier[1:] * (others - push.mean[1:]))
    reward = push.mean[:1] + divide(left, multiplier[:1])
    return jnp.concatenate([reward, others]), jnp.zeros_like(multiplier)


def _solve(problem: Problem, shape: _Geometry, outcome: Outcome, give: Array, right: Array) -> Array:
    """Apply the pseudo-inverse of the Hessian of the free multipliers, in `λ·unit`."""
    measure, free = problem.measure, outcome.free
    ridge = jnp.where(free & (give > 0), (jnp.sqrt(jnp.where(give > 0, give, 1)) / shape.unit) ** 2, 0)
    if not problem.has_columns:
        return divide(right, measure.total(shape.stiffness * jnp.square(shape.lever)) + ridge)

    def hessian(move: Array) -> Array:
        turned = matmul(shape.lever, jnp.where(free, move, 0))
        return jnp.where(free, measure.weigh(shape.stiffness * turned, shape.lever), 0) + ridge * move

    zero = jnp.zeros_like(ridge)
    design = Design(shape.lever, shape.stiffness, zero, zero, free.astype(ridge.dtype), measure)
    # With a margin, so that no direction that the solver left out comes back in.
    noise = zero if outcome.noise is None else 2 * outcome.noise / shape.unit
    basis = decompose(*stop_gradient((design, ridge, noise))).root

    weak = jnp.max(jnp.abs(basis)) > epsilon(basis) ** -0.5

    def solve(hessian: Callable[[Array], Array], right: Array) -> Array:
        def inverse(x: Array) -> Array:
            return matmul(basis, matmul(basis.T, x))

        # The factor's rounding leaks a share of each strong direction into a very weak one.
        move = inverse(right)
        return when(weak, lambda: move + inverse(right - hessian(move)), move)

    # Under `shard_map`, the right side must vary between shards as the solution does.
    move = jax.lax.custom_linear_solve(hessian, right * jnp.ones_like(basis[0]), solve, symmetric=True)
    # Every shard has the same move, but `shard_map` only knows that of a mean over them.
    return move if measure.name is None else jax.lax.pmean(move, measure.name)


def _moves(tangent: Any) -> bool:
    return not all(map(is_zero, jax.tree.leaves(tangent)))
