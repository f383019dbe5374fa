"""The tilted Gaussian as a differentiable function of its data.

Eigenvectors have no derivative where eigenvalues repeat, as at `σ²I`. So the frame found by the
search for λ is held fixed, and the formulas are those for full matrices, which happen to be diagonal.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import dense, divide, matmul, partial_jvp, select, with_derivative
from relent._data import as_float
from relent._failure import Status, is_ok, isolate, spoil
from relent._gaussian import factors
from relent._gaussian.distribution import Gaussian, assemble
from relent._gaussian.quadratic import Quadratic
from relent._gaussian.search import Found, Question, search
from relent._gaussian.tilted import Tilted
from relent._kernels import stored


class Outcome(NamedTuple):
    """A tilt, ψ at its multiplier and ψ* at its mean. The rest is as in `Found`."""

    tilted: Tilted
    log_partition: Array
    rate: Array
    valid: Array
    status: Array


class _Framed(NamedTuple):
    """A problem in a frame: μ's covariance and mean, and the reward's `h`, `g` and level."""

    covariance: Array
    origin: Array
    curvature: Array
    slope: Array
    level: Array


class _Moments(NamedTuple):
    """A tilt in a frame."""

    centre: Array
    covariance: Array
    divergence: Array
    mean: Array
    log_partition: Array


@functools.cache
def compiled(question: Question, to_base: bool) -> Callable[[Gaussian, Quadratic, Any], Outcome]:
    """The function that tilts a policy by a reward until the quantity named in `question` equals a goal."""

    @jax.jit
    def tilt(policy: Gaussian, reward: Quadratic, goal: Array) -> Outcome:
        policy, reward, goal = jax.tree.map(lambda x: as_float(x, policy.mean.dtype), (policy, reward, goal))
        if 2 in (policy.covariance.ndim, reward.matrix.ndim):
            covariance = factors.dense(policy.covariance)
            policy = assemble(policy.mean, covariance / 2 + covariance.T / 2)
            reward = Quadratic(factors.dense(reward.matrix), reward.vector, reward.constant)
        return _outcome(question, to_base, *stored((policy, reward, goal)))

    return tilt


def _outcome(question: Question, to_base: bool, policy: Gaussian, reward: Quadratic, goal: Array) -> Outcome:
    inputs = policy, reward, goal
    found = search(question, *stop_gradient(inputs))
    solved = is_ok(found.status)
    status = jnp.where(solved & ~found.fits, Status.NOT_CONVERGED.value, found.status)

    policy, reward, goal = isolate(solved, inputs)
    framed, multiplier = _framed(policy, reward, found), goal
    if question.kind != "multiplier":
        rule = functools.partial(_multiplier_rule, question.kind == "target")
        multiplier = with_derivative(rule, (framed, goal, found), found.tilt.multiplier)
    moments, (centre, axes, _) = _moments(framed, multiplier, found), found.frame
    tilted = centre + factors.apply(axes, moments.centre), factors.congruent(moments.covariance, axes.T)
    answer = assemble(*_with_value(found.policy, tilted)), multiplier, moments.divergence, moments.mean

    if to_base:
        zero = jnp.zeros_like(goal)
        answer = select(is_ok(status), answer, (stop_gradient(policy), zero, zero, found.base_reward))
    else:
        answer = spoil(is_ok(status), answer, inputs)
    diverges = found.valid & jnp.isfinite(goal) & (found.status == Status.INVALID_INPUT.value)
    log_partition = spoil(solved, moments.log_partition, inputs, jnp.where(diverges, jnp.inf, jnp.nan))
    rate = spoil(solved, moments.divergence, inputs)
    rate = jnp.where(found.status == Status.INFEASIBLE.value, jnp.inf, rate)
    return Outcome(Tilted(*answer, status), log_partition, rate, found.valid, found.status)


def _framed(policy: Gaussian, reward: Quadratic, found: Found) -> _Framed:
    (centre, axes, duals), spectrum = found.frame, found.reading.spectrum
    matrix = reward.matrix + reward.matrix.T
    half = reward.vector + factors.apply(matrix, centre) / 2
    formulas = _Framed(
        factors.congruent(policy.covariance, duals),
        factors.apply(duals.T, policy.mean - centre),
        -factors.congruent(matrix, axes),
        factors.apply(axes.T, reward.vector + factors.apply(matrix, centre)),
        matmul(centre, half) + reward.constant,
    )
    curvature = factors.from_diagonal(spectrum.curvature, axes)
    values = _Framed(factors.identity(axes), spectrum.origin, curvature, spectrum.slope, spectrum.level.high)
    return _with_value(values, formulas)


def _multiplier_rule(by_target: bool, inputs: Any, multiplier: Array, tangents: Any) -> Array:
    """The change of λ that keeps the goal met."""
    framed, goal, found = inputs

    def miss(data: tuple[_Framed, Array], multiplier: Array) -> Array:
        moments = _moments(data[0], multiplier, found)
        return (moments.mean if by_target else moments.divergence) - data[1]

    change = partial_jvp(lambda data: miss(data, multiplier), (framed, goal), tangents[:2])[1]
    slope = jax.jvp(functools.partial(miss, (framed, goal)), (multiplier,), (jnp.ones_like(multiplier),))[1]
    return -change * divide(1, jnp.where(found.free, slope, 0))


def _moments(framed: _Framed, multiplier: Array, found: Found) -> _Moments:
    (base, origin, curvature, slope, level), spectrum, tilt = framed, found.reading.spectrum, found.tilt
    base_precision, base_log_determinant = _inverse(base)
    precision = factors.from_diagonal(tilt.precision, base)
    covariance, log_determinant = _inverse(_with_value(precision, base_precision + multiplier * curvature))
    centre = factors.apply(covariance, factors.apply(base_precision, origin) + multiplier * slope)
    shift = factors.apply(covariance, multiplier * (slope - factors.apply(curvature, origin)))
    distance = matmul(shift, factors.apply(base_precision, shift))
    at_centre = level + matmul(centre, slope - factors.apply(curvature, centre) / 2)

    # tr X − log det X has the gradient I − X⁻¹, which for the ratio X of the covariances does not cancel.
    ratio = factors.product(base_precision, covariance)
    spread = _with_gradient(-multiplier * factors.product(base, curvature), ratio)
    formulas = (
        (distance + spread) / 2,
        at_centre - jnp.sum(curvature * covariance) / 2,
        multiplier * at_centre - (distance + log_determinant + base_log_determinant) / 2,
    )
    values = tilt.divergence(spectrum), tilt.reward(spectrum), tilt.log_partition(spectrum)
    return _Moments(centre, covariance, *_with_value(values, formulas))


def _inverse(matrix: Array) -> tuple[Array, Array]:
    """The inverse of a positive definite matrix, and the logarithm of the matrix's determinant."""
    factor = factors.cholesky(matrix)
    root = factors.inverse(factor)
    return factors.product(root.T, root), 2 * factors.log_determinant(factor)


def _with_value(value: Any, formula: Any) -> Any:
    """`value`, with the derivatives of a `formula` that gives it less precisely."""
    return with_derivative(lambda _, __, tangent: dense(tangent), formula, value)


def _with_gradient(gradient: Array, x: Array) -> Array:
    """A stand-in for the function of `x` that has this `gradient`. Only its derivatives mean anything."""

    def rule(inputs: tuple[Array, Array], _: Array, tangents: tuple[Any, Any]) -> Array:
        return jnp.sum(inputs[0] * dense(tangents[1]))

    return with_derivative(rule, (gradient, x), jnp.zeros_like(x, shape=()))
