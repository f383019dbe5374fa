"""The example μ = N(m, σ²), R(x) = −x², whose every quantity has a formula."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from relent import Status, gaussian

REWARD = gaussian.Quadratic([[-1.0]])
BASES = [(1.0, 1.0), (0.0, 2.0), (-3.0, 0.25)]
# Targets as multiples of the base mean −m² − σ²: below 1 is an improvement.
SHARES = [1e-4, 0.3, 0.999, 1.001, 2.0, 300.0]


def psi(multiplier, m, variance):
    precision = 2 * multiplier * variance + 1
    return -multiplier * m**2 / precision - mpmath.log(precision) / 2


def formulas(c, m, variance):
    """λ*(c), then ψ* in terms of λ*, in terms of c, and as a divergence between Gaussians."""
    with mpmath.workdps(40):
        c, m, variance = map(mpmath.mpf, (c, m, variance))
        root = mpmath.sqrt(1 - 4 * c * m**2 / variance**2)
        multiplier = -(1 / (2 * variance) + (1 + root) / (4 * c))
        p = 2 * multiplier * variance + 1
        by_multiplier = (
            2 * multiplier**2 * variance * m**2 / p**2 - multiplier * variance / p + mpmath.log(p) / 2
        )
        by_target = (m**2 - c) / (2 * variance) - root / 2 + mpmath.log((1 + root) * variance / (-2 * c)) / 2
        by_divergence = (m / p - m) ** 2 / (2 * variance) + (1 / p - 1 + mpmath.log(p)) / 2
        return [float(x) for x in (multiplier, by_multiplier, by_target, by_divergence)]


@pytest.mark.parametrize(("m", "variance"), BASES)
@pytest.mark.parametrize("multiplier", [-0.2, 0.0, 0.7, 1e4])
def test_log_partition_and_tilt(m, variance, multiplier):
    base, p = gaussian.Gaussian([m], [[variance]]), 2 * multiplier * variance + 1
    assert_allclose(
        gaussian.log_partition(base, REWARD, multiplier), float(psi(multiplier, m, variance)), 1e-10
    )
    tilted = gaussian.tilt(base, REWARD, multiplier)
    assert_allclose(tilted.policy.mean, [m / p], 1e-10)
    assert_allclose(tilted.policy.covariance, [[variance / p]], 1e-12)
    assert_allclose(tilted.mean, -(m**2) / p**2 - variance / p, 1e-9)


@pytest.mark.parametrize(("m", "variance"), BASES)
@pytest.mark.parametrize("share", SHARES)
def test_multiplier_and_rate_function_on_both_sides_of_the_base_mean(m, variance, share):
    base, c = gaussian.Gaussian([m], [[variance]]), -share * (m**2 + variance)
    multiplier, *rates = formulas(c, m, variance)
    solved = gaussian.solve(base, REWARD, c)
    assert solved.status == Status.SOLVED
    assert_allclose([solved.multiplier, solved.mean], [multiplier, c], 1e-10)
    for found in (solved.divergence, gaussian.rate_function(base, REWARD, c), solved.policy.kl(base)):
        assert_allclose(found, rates, 1e-8)
    assert_allclose(jax.grad(gaussian.rate_function, 2)(base, REWARD, c), multiplier, 1e-8)
    assert_allclose(jax.grad(gaussian.log_partition, 2)(base, REWARD, multiplier), c, 1e-8)
    if share < 1:
        assert_allclose(gaussian.maximize(base, REWARD, rates[0]).multiplier, multiplier, 1e-10)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-11)])
def test_radii_from_tiny_to_large(dtype, tolerance):
    radii = np.logspace(-14, 1.3, 30).astype(dtype)
    base = gaussian.Gaussian(np.zeros(1, dtype), 1.0)
    tilted = jax.vmap(lambda radius: gaussian.maximize(base, REWARD, radius))(radii)
    assert all(x.dtype == dtype for x in (tilted.multiplier, tilted.mean, tilted.policy.covariance))
    with mpmath.workdps(40):
        precisions = [1 + 2 * mpmath.mpf(float(multiplier)) for multiplier in tilted.multiplier]
        assert_allclose([float(1 / p - 1 + mpmath.log(p)) / 2 for p in precisions], radii, tolerance)
    assert_allclose(tilted.divergence, radii, tolerance)


def test_the_rate_function_is_infinite_from_the_rewards_maximum_on():
    base = gaussian.Gaussian(0.7, 0.3)
    rates = jax.vmap(lambda c: gaussian.rate_function(base, REWARD, c))(jnp.array([0, 1, jnp.inf, -jnp.inf]))
    assert np.all(np.isposinf(rates))
    assert np.isnan(gaussian.rate_function(base, REWARD, np.nan))
