"""The identities of exponential tilting."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy.special import logsumexp

import relent
from tests.reweighting.support import DIVERGENCES, alpha_f

RNG = np.random.default_rng(0)
VALUES, BASE, TARGET = RNG.normal(size=40), RNG.uniform(0.2, 2, 40), 0.7
MU = BASE / BASE.sum()


def psi(multiplier):
    return relent.log_partition(VALUES, multiplier, base_weights=BASE)


def rate(target):
    return relent.rate_function(VALUES, target, base_weights=BASE)


@pytest.fixture(scope="module")
def solution():
    return relent.solve(VALUES, TARGET, base_weights=BASE)


def test_jaynes_dice():
    dice = relent.solve([1, 2, 3, 4, 5, 6], 4.5)
    np.testing.assert_allclose(
        dice.weights, [0.05435, 0.07877, 0.11416, 0.16545, 0.23977, 0.34749], atol=5e-6
    )
    exact = mpmath.findroot(
        lambda t: mpmath.fsum((face - 4.5) * mpmath.exp(t * face) for face in range(1, 7)), 0.4
    )
    assert dice.multiplier == pytest.approx(float(exact), rel=1e-11)


@pytest.mark.parametrize("multiplier", [-1e4, -2.0, 0.0, 1e-3, 3.0, 1e4])
def test_log_partition_is_a_stable_logsumexp(multiplier):
    assert psi(multiplier) == pytest.approx(logsumexp(multiplier * VALUES, b=MU), rel=1e-11, abs=1e-15)


def test_slope_of_log_partition_is_the_target(solution):
    assert jax.grad(psi)(solution.multiplier) == pytest.approx(TARGET, rel=1e-11)
    assert solution.normalizer == pytest.approx(logsumexp(solution.multiplier * VALUES, b=MU), rel=1e-11)


def test_rate_function_is_the_divergence_and_the_dual(solution):
    weights = np.asarray(solution.weights)
    dual = relent.dual_value(VALUES, TARGET, solution.multiplier, solution.normalizer, base_weights=BASE)
    for value in (
        rate(TARGET),
        solution.divergence,
        dual,
        solution.multiplier * TARGET - psi(solution.multiplier),
    ):
        assert value == pytest.approx(weights @ np.log(weights / MU), rel=1e-10)


def test_slope_of_rate_function_is_the_multiplier(solution):
    assert jax.grad(rate)(TARGET) == pytest.approx(float(solution.multiplier), rel=1e-11)
    variance = solution.weights @ (VALUES - TARGET) ** 2
    assert jax.hessian(rate)(TARGET) == pytest.approx(float(1 / variance), rel=1e-10)


def test_density_is_the_rate_less_its_bregman_divergence(solution):
    rates = jax.vmap(rate)(VALUES)
    bregman = rates - rate(TARGET) - jax.grad(rate)(TARGET) * (VALUES - TARGET)
    np.testing.assert_allclose(solution.density, jnp.exp(rates - bregman), rtol=1e-9)


def test_rate_function_on_and_beyond_the_edge():
    assert rate(VALUES.max()) == pytest.approx(-np.log(MU[VALUES.argmax()]))
    assert rate(np.nextafter(VALUES.max(), np.inf)) == rate(VALUES.max())  # as a computed mean may be
    assert rate(VALUES.max() + 1e-10) == np.inf
    assert np.isnan(rate(np.nan))


def test_log_partition_of_columns_has_the_mean_and_covariance_as_derivatives():
    values, multiplier = RNG.normal(size=(30, 3)) + np.array([0, 1e3, 0]), np.array([0.3, -0.5, 1.0])
    weights = np.exp(values @ multiplier - logsumexp(values @ multiplier))
    np.testing.assert_allclose(relent.tilt(values, multiplier).weights, weights, rtol=1e-11)
    assert relent.log_partition(values, multiplier) == pytest.approx(
        logsumexp(values @ multiplier) - np.log(30)
    )
    np.testing.assert_allclose(jax.grad(relent.log_partition, 1)(values, multiplier), weights @ values)
    covariance = np.cov(values.T, aweights=weights, ddof=0)
    np.testing.assert_allclose(jax.hessian(relent.log_partition, 1)(values, multiplier), covariance)


@pytest.mark.parametrize("name", DIVERGENCES)
@pytest.mark.slow
def test_duality_and_tilt_for_each_divergence(name):
    keywords = {"base_weights": BASE, "divergence": DIVERGENCES[name][0]}
    solution = relent.solve(VALUES, 0.25, **keywords)

    def dual(multiplier, normalizer):
        return relent.dual_value(VALUES, 0.25, multiplier, normalizer, **keywords)

    value, slopes = jax.value_and_grad(dual, (0, 1))(solution.multiplier, solution.normalizer)
    assert value == pytest.approx(float(solution.divergence), rel=1e-9)
    np.testing.assert_allclose(slopes, 0, atol=1e-10)
    assert jax.value_and_grad(dual, (0, 1))(solution.multiplier * 0.9, solution.normalizer)[0] < value
    np.testing.assert_allclose(
        relent.tilt(VALUES, solution.multiplier, **keywords).weights, solution.weights, atol=1e-12
    )


def test_dual_is_minus_infinity_past_a_pole():
    assert relent.dual_value(VALUES, 0.25, 5.0, 0.0, relent.ReverseKL(), base_weights=BASE) == -np.inf


@pytest.mark.parametrize("a", [1.0, 0.0, 2.0, 0.5])
def test_traced_exponent_agrees_with_the_named_member(a):
    traced = relent.solve(VALUES, 0.25, base_weights=BASE, divergence=relent.Alpha(jnp.asarray(a)))
    named = relent.solve(VALUES, 0.25, base_weights=BASE, divergence=relent.Alpha(a))
    np.testing.assert_allclose(traced.weights, named.weights, atol=1e-12)
    assert traced.divergence == pytest.approx(MU @ alpha_f(a, np.asarray(traced.density)), rel=1e-10)


@pytest.mark.parametrize(
    ("f", "conjugate", "member"),
    [
        (lambda x: x * jnp.log(x), None, relent.KL()),
        (lambda x: (x - 1) ** 2 / 2, lambda y: y + y**2 / 2, relent.ChiSquared()),
        (lambda x: -jnp.log(x), lambda y: -1 - jnp.log(-y), relent.ReverseKL()),
    ],
)
@pytest.mark.slow
def test_generator_agrees_with_the_named_member(f, conjugate, member):
    for target in (0.25, 1.2, VALUES.max(), 5.0):
        found, expected = (
            relent.solve(VALUES, target, base_weights=BASE, divergence=divergence, on_failure="nan")
            for divergence in (relent.Generator(f, conjugate), member)
        )
        assert found.status == expected.status
        np.testing.assert_allclose(found.weights, expected.weights, atol=1e-11)
        np.testing.assert_allclose(found.divergence, expected.divergence, rtol=1e-9)
