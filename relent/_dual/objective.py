"""The mathematics, written as it is stated.

    minimize Σ μ_i f(ξ_i)   subject to   Σ μ_i ξ_i R_i = c,   Σ μ_i ξ_i = 1

The Lagrangian is least at `ξ* = f*'(λ·R − ν)`, where `f*` is the Legendre transform of `f`. That leaves the
concave dual `g(λ, ν)`, whose maximum is at `λ*(c)`. For KL, `f*(y) = eʸ − 1`, so the best `ν` is `ψ(λ)`, the
dual is `λ·c − ψ(λ)`, and its maximum is the Legendre transform `ψ*(c)`.

The solvers fuse these sums and guard them against rounding, and `tests/dual` holds them to this page.
"""

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import logsumexp

from relent._columns import Columns, Values
from relent._dual.goals import Target
from relent._dual.problem import Problem

TargetProblem = Problem[Values, Target]


def optimal_density(problem: TargetProblem, multiplier: Array, normalizer: Array) -> Array:
    """`ξ*(λ, ν) = f*'(λ·R − ν)`."""
    f = problem.generator
    return f.density(_scores(problem, multiplier, normalizer) - f.origin)


def psi(problem: TargetProblem, multiplier: Array) -> Array:
    """`ψ(λ) = log Σ μ_i exp(λ·R_i)`, the log-partition function."""
    return logsumexp(problem.measure.log_weights + problem.values.finite().scores(multiplier))


def dual(problem: TargetProblem, multiplier: Array, normalizer: Array) -> Array:
    """`g(λ, ν) = λ·c − ν − Σ μ_i f*(λ·R_i − ν)`.

    For a range, `c` is the limit with the least `λ·c`. Softness subtracts `softness·λ²/2`.
    """
    target, scores = problem.goal, _scores(problem, multiplier, normalizer)
    price = jnp.sum(target.softness * multiplier**2) / 2
    return target.least(multiplier) - price - normalizer - _expected_conjugate(problem, scores)


def dual_gradient(problem: TargetProblem, multiplier: Array, normalizer: Array) -> tuple[Array, Array]:
    """`∂g/∂λ = c − Σ π_i R_i` and `∂g/∂ν = Σ π_i − 1`, for `π = μ ξ*`: the constraints' residuals."""
    target, measure = problem.goal, problem.measure
    weights = measure.weights * optimal_density(problem, multiplier, normalizer)
    wanted = target.binding(multiplier) - target.softness * multiplier
    return wanted - problem.values.finite().sums(weights), measure.total(weights) - 1


def dual_hessian(problem: Problem[Columns, Target], multiplier: Array, normalizer: Array) -> Array:
    """`∂²g/∂λ² = −Σ h_i (R_i − R̄)(R_i − R̄)ᵀ`, where `ν` follows `λ` so that the mass stays the same.

    The Hessian's weights are `h = μ f*''`, and `R̄` is the mean under them. For KL `h = π`, so that this
    is minus the covariance, `−ψ''(λ)`.
    """
    values, measure, zero = problem.values.finite(), problem.measure, jnp.zeros_like(multiplier)
    h = measure.weights * problem.generator.density_slope(optimal_density(problem, multiplier, normalizer))
    covariance = values.gram(h, values.sums(h) / measure.total(h), zero, zero + 1, None)
    return -covariance - jnp.diag(problem.goal.softness)


def _scores(problem: TargetProblem, multiplier: Array, normalizer: Array) -> Array:
    return problem.values.finite().scores(multiplier) - normalizer


def _expected_conjugate(problem: TargetProblem, scores: Array) -> Array:
    """`Σ μ_i f*(y_i)`."""
    measure, f = problem.measure, problem.generator
    # A sample of zero weight is kept for the derivative in that weight, unless its term is infinite.
    counted = measure.support | (problem.finite_rows & jnp.isfinite(f.conjugate(stop_gradient(scores))))
    scores = jnp.where(counted, scores, 0)
    if f.is_kl and measure.kind == "log":
        return measure.total(jnp.exp(measure.log_weights + scores)) - 1
    return measure.total(measure.weights * f.conjugate(scores))
