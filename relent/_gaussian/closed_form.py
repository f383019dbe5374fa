"""The tilted Gaussian as a differentiable function of its data.

Eigenvectors have no derivative where eigenvalues repeat, as at `σ²I`. So the frame found by the
search for λ is held fixed, and the formulas are those for full matrices, which happen to be diagonal.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._base import dense, divide, matmul, partial_jvp, record, select, with_derivative
from relent._data import as_float
from relent._failure import Status, is_ok, isolate, spoil, verdict
from relent._gaussian.distribution import Gaussian, assemble
from relent._gaussian.factors import (
    as_full,
    congruent,
    from_diagonal,
    identity_like,
    inverse,
    matrix_product,
    matvec,
    symmetric,
)
from relent._gaussian.quadratic import Quadratic
from relent._gaussian.settings import Settings
from relent._gaussian.solver import Found, find_tilt
from relent._gaussian.tilted import Tilted
from relent._kernels import stored

T = TypeVar("T")


@record
class Outcome:
    """A tilt, ψ at its multiplier and ψ* at its mean. The rest is as in `Found`."""

    tilted: Tilted
    log_partition: Array
    rate: Array
    valid: Array
    status: Array


@record
class _Framed:
    """A problem in a frame: μ's covariance and mean, and the reward's `h`, `g` and level."""

    covariance: Array
    origin: Array
    curvature: Array
    slope: Array
    level: Array


@record
class _Moments:
    """A tilt in a frame."""

    centre: Array
    covariance: Array
    divergence: Array
    mean: Array
    log_partition: Array


@functools.cache
def compiled(settings: Settings, to_base: bool) -> Callable[[Gaussian, Quadratic, Array], Outcome]:
    """The function that tilts a policy by a reward until the quantity named in `settings` equals a goal."""

    @jax.jit
    def tilt(policy: Gaussian, reward: Quadratic, goal: Array) -> Outcome:
        policy, reward, goal = jax.tree.map(lambda x: as_float(x, policy.mean.dtype), (policy, reward, goal))
        if 2 in (policy.covariance.ndim, reward.matrix.ndim):
            policy = assemble(policy.mean, symmetric(as_full(policy.covariance)))
            reward = Quadratic(as_full(reward.matrix), reward.vector, reward.constant)
        return _outcome(settings, to_base, *stored((policy, reward, goal)))

    return tilt


def _outcome(settings: Settings, to_base: bool, policy: Gaussian, reward: Quadratic, goal: Array) -> Outcome:
    inputs = policy, reward, goal
    found = find_tilt(settings, *stop_gradient(inputs))
    solved = is_ok(found.status)
    status = jnp.where(solved & ~found.fits, verdict(converged=False), found.status)

    policy, reward, goal = isolate(solved, inputs)
    framed, multiplier = _framed(policy, reward, found), goal
    if settings.kind != "multiplier":
        rule = functools.partial(_multiplier_rule, settings.kind == "target")
        multiplier = with_derivative(rule, (framed, goal, found), found.attempt.tilt.multiplier)
    moments, frame = _moments(framed, multiplier, found), found.attempt.frame
    mean = frame.centre + matvec(frame.axes, moments.centre)
    formulas = mean, congruent(moments.covariance, frame.axes.T)
    gaussian = assemble(*with_value((found.attempt.mean, found.covariance), formulas))
    answer = gaussian, multiplier, moments.divergence, moments.mean

    if to_base:
        zero = jnp.zeros_like(goal)
        answer = select(is_ok(status), answer, (stop_gradient(policy), zero, zero, found.base_reward))
    else:
        answer = spoil(is_ok(status), answer, inputs)
    diverges = found.valid & jnp.isfinite(goal) & (found.status == Status.INVALID_INPUT.value)
    log_partition = spoil(solved, moments.log_partition, inputs, jnp.where(diverges, jnp.inf, jnp.nan))
    rate = spoil(solved, moments.divergence, inputs)
    rate = jnp.where(found.status == Status.INFEASIBLE.value, jnp.inf, rate)
    gaussian, multiplier, divergence, mean = answer
    tilted = Tilted(policy=gaussian, multiplier=multiplier, divergence=divergence, mean=mean, status=status)
    return Outcome(
        tilted=tilted, log_partition=log_partition, rate=rate, valid=found.valid, status=found.status
    )


def _framed(policy: Gaussian, reward: Quadratic, found: Found) -> _Framed:
    """The diagonal problem that was solved, with the derivatives of the full one."""
    frame, spectrum = found.attempt.frame, found.attempt.restated.spectrum
    matrix = reward.matrix + reward.matrix.T
    added_slope = matvec(matrix, frame.centre)
    formulas = _Framed(
        covariance=congruent(policy.covariance, frame.duals),
        origin=matvec(frame.duals.T, policy.mean - frame.centre),
        curvature=-congruent(matrix, frame.axes),
        slope=matvec(frame.axes.T, reward.vector + added_slope),
        level=matmul(frame.centre, reward.vector + added_slope / 2) + reward.constant,
    )
    values = _Framed(
        covariance=identity_like(frame.axes),
        origin=spectrum.origin,
        curvature=from_diagonal(spectrum.curvature, frame.axes),
        slope=spectrum.slope,
        level=spectrum.level.high,
    )
    return with_value(values, formulas)


def _multiplier_rule(
    by_target: bool, inputs: tuple[_Framed, Array, Found], multiplier: Array, tangents: Any
) -> Array:
    """The change of λ that keeps the goal met."""
    framed, goal, found = inputs

    def miss(data: tuple[_Framed, Array], multiplier: Array) -> Array:
        moments = _moments(data[0], multiplier, found)
        return (moments.mean if by_target else moments.divergence) - data[1]

    change = partial_jvp(lambda data: miss(data, multiplier), (framed, goal), tangents[:2])[1]
    slope = jax.jvp(functools.partial(miss, (framed, goal)), (multiplier,), (jnp.ones_like(multiplier),))[1]
    return -change * divide(1, jnp.where(found.free, slope, 0))


def _moments(framed: _Framed, multiplier: Array, found: Found) -> _Moments:
    """The tilt that adds `λh` to the precision and `λg` to the precision times the mean."""
    base, origin, curvature, slope = framed.covariance, framed.origin, framed.curvature, framed.slope
    spectrum, tilt = found.attempt.restated.spectrum, found.attempt.tilt
    base_precision, base_log_determinant = inverse(base)
    precision = from_diagonal(tilt.precision, base)
    covariance, log_determinant = inverse(with_value(precision, base_precision + multiplier * curvature))
    centre = matvec(covariance, matvec(base_precision, origin) + multiplier * slope)
    shift = matvec(covariance, multiplier * (slope - matvec(curvature, origin)))
    distance = matmul(shift, matvec(base_precision, shift))
    at_centre = framed.level + matmul(centre, slope - matvec(curvature, centre) / 2)

    # tr X − log det X has the gradient I − X⁻¹, which for the ratio X of the covariances does not cancel.
    ratio = matrix_product(base_precision, covariance)
    spread = _with_gradient(-multiplier * matrix_product(base, curvature), ratio)
    formulas = (
        (distance + spread) / 2,
        at_centre - jnp.sum(curvature * covariance) / 2,
        multiplier * at_centre - (distance + log_determinant + base_log_determinant) / 2,
    )
    values = tilt.divergence(spectrum), tilt.reward(spectrum), tilt.log_partition(spectrum)
    divergence, mean, log_partition = with_value(values, formulas)
    return _Moments(
        centre=centre, covariance=covariance, divergence=divergence, mean=mean, log_partition=log_partition
    )


def with_value(value: T, formula: T) -> T:
    """`value`, with the derivatives of a `formula` that gives it less precisely."""
    return with_derivative(lambda _, __, tangent: dense(tangent), formula, value)


def _with_gradient(gradient: Array, x: Array) -> Array:
    """A stand-in for the function of `x` that has this `gradient`. Only its derivatives mean anything."""

    def rule(inputs: tuple[Array, Array], _: Array, tangents: tuple[Any, Any]) -> Array:
        return jnp.sum(inputs[0] * dense(tangents[1]))

    return with_derivative(rule, (gradient, x), jnp.zeros_like(x, shape=()))
