"""The tilted Gaussian as a differentiable function of its data.

Eigenvectors have no derivative where eigenvalues repeat, as at `σ²I`. So the axes found by the
search for λ are held fixed, and the formulas are those for a full matrix, which happens to be diagonal.
"""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from relent._failure import OnFailure, isolate, spoil
from relent._inputs import as_float
from relent._linalg import divide, matmul
from relent._pytree import select
from relent.gaussian import _spectrum, factors
from relent.gaussian.distribution import Gaussian, assemble, factorize
from relent.gaussian.quadratic import Quadratic, substitute
from relent.gaussian.tilted import Tilted
from relent.status import Status, is_ok

Goal = Literal["multiplier", "target", "radius"]
_SEARCHES = {
    "multiplier": _spectrum.at_multiplier,
    "target": _spectrum.for_target,
    "radius": _spectrum.for_radius,
}


class Outcome(NamedTuple):
    """A tilt, ψ at its multiplier, and whether the policy and the reward were valid."""

    tilted: Tilted
    log_partition: Array
    valid: Array


class _Moments(NamedTuple):
    """A tilt of `N(0, I)`, whose covariance is `rootᵀ root`."""

    shift: Array
    root: Array
    divergence: Array
    mean: Array
    log_partition: Array


@functools.partial(jax.jit, static_argnames=("kind", "on_failure"))
def compute(policy: Gaussian, reward: Quadratic, goal: Array, kind: Goal, on_failure: OnFailure) -> Outcome:
    """Tilt `policy` by `reward` until the quantity named by `kind` equals `goal`."""
    inputs = jax.tree.map(lambda x: as_float(x, policy.mean.dtype), (policy, reward, goal))
    spectrum, found, valid = _search(kind, *stop_gradient(inputs))
    status = jnp.where(valid, found.status, Status.INVALID_INPUT.value)
    ok = is_ok(status)

    policy, reward, goal = isolate(ok, inputs)
    factor = factorize(policy)[0]
    white = substitute(reward, policy.mean, factor)
    curvature, slope = -2 * white.matrix, white.vector
    if spectrum.axes is not None:
        factor = matmul(factors.dense(factor), spectrum.axes)
        turned = matmul(spectrum.axes.T, matmul(curvature, spectrum.axes))
        curvature = _with_value(jnp.diag(spectrum.curvature), turned)
        slope = _with_value(spectrum.slope, matmul(slope, spectrum.axes))
    moments_at = functools.partial(_moments, curvature, slope, white.constant)

    def miss(multiplier: Array) -> Array:
        moments = moments_at(multiplier)
        return (moments.mean if kind == "target" else moments.divergence) - goal

    def solve_tangent(linear: Callable[[Array], Array], change: Array) -> Array:
        return change * divide(1, jnp.where(found.free, linear(jnp.ones_like(goal)), 0))

    multiplier = goal
    if kind != "multiplier":
        multiplier = jax.lax.custom_root(miss, found.value, lambda _, root: root, solve_tangent)
    moments = moments_at(multiplier)
    precise = _spectrum.divergence(spectrum.curvature, spectrum.slope, found.value)
    spread = factors.product(factor, moments.root.T)
    tilted = assemble(policy.mean + factors.apply(factor, moments.shift), factors.product(spread, spread.T))
    answer = (tilted, multiplier, _with_value(precise, moments.divergence), moments.mean)

    if on_failure == "base":
        covariance = policy.covariance if spectrum.axes is None else factors.dense(policy.covariance)
        zero, base_mean = jnp.zeros_like(goal), spectrum.level - jnp.sum(spectrum.curvature) / 2
        answer = select(ok, answer, (assemble(policy.mean, covariance), zero, zero, base_mean))
    else:
        answer = spoil(ok, answer, inputs)
    diverges = valid & jnp.isfinite(goal)
    log_partition = spoil(ok, moments.log_partition, inputs, jnp.where(diverges, jnp.inf, jnp.nan))
    return Outcome(Tilted(*answer, status), log_partition, valid)


def _search(
    kind: Goal, policy: Gaussian, reward: Quadratic, goal: Array
) -> tuple[_spectrum.Spectrum, _spectrum.Multiplier, Array]:
    factor, valid = factorize(policy)
    white = substitute(reward, policy.mean, factor)
    for part in jax.tree.leaves(white):
        valid &= jnp.all(jnp.isfinite(part))
    spectrum = _spectrum.decompose(jax.tree.map(lambda part: jnp.where(valid, part, 0), white))
    return spectrum, _SEARCHES[kind](spectrum, goal), valid


def _moments(curvature: Array, slope: Array, level: Array, multiplier: Array) -> _Moments:
    precision = factors.cholesky(factors.identity(curvature) + multiplier * curvature)
    root, shrinkage = factors.inverse(precision), factors.log_determinant(precision)
    shift = factors.apply(root.T, factors.apply(root, multiplier * slope))
    climb = matmul(slope, shift)
    bend = matmul(shift, factors.apply(curvature, shift)) + jnp.sum(factors.product(root, curvature) * root)
    divergence = (jnp.sum(shift**2) + jnp.sum(root**2) - len(slope)) / 2 + shrinkage
    return _Moments(
        shift, root, divergence, level + climb - bend / 2, multiplier * (level + climb / 2) - shrinkage
    )


@jax.custom_jvp
def _with_value(value: Array, formula: Array) -> Array:
    """`value`, with the derivatives of a `formula` that gives it less precisely."""
    # Selecting, unlike returning `value`, gives the result every batch axis that its derivative has.
    return jnp.where(True, value, formula)


_with_value.defjvp(lambda primals, tangents: (_with_value(*primals), tangents[1]))
