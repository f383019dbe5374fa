import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

from relent.gaussian import Gaussian, Quadratic

MEAN = np.array([1.0, -2.0, 0.5])
FULL = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])
DIAGONAL = np.array([0.3, 2.0, 1.5])


def dense(covariance):
    return np.diag(covariance) if covariance.ndim == 1 else covariance


@pytest.mark.parametrize("covariance", [FULL, DIAGONAL])
def test_density_entropy_and_samples_match_scipy(covariance):
    policy, reference = Gaussian(MEAN, covariance), multivariate_normal(MEAN, dense(covariance))
    points = np.random.default_rng(0).normal(size=(4, 2, 3))
    assert_allclose(policy.log_prob(points), reference.logpdf(points), 1e-12)
    assert_allclose(policy.log_prob([0, 1, 2]), reference.logpdf([0, 1, 2]), 1e-12)
    assert_allclose(policy.entropy(), reference.entropy(), 1e-12)
    samples = np.asarray(policy.sample(jax.random.key(0), 100_000))
    assert_allclose(samples.mean(axis=0), MEAN, atol=0.02)
    assert_allclose(np.cov(samples.T), dense(covariance), atol=0.03)


@pytest.mark.parametrize("own", [FULL, DIAGONAL])
@pytest.mark.parametrize("other", [FULL[::-1, ::-1], DIAGONAL[::-1]])
def test_kl(own, other):
    ratio = np.linalg.solve(dense(other), dense(own))
    expected = (
        np.trace(ratio) - 3 - np.linalg.slogdet(ratio)[1] + MEAN @ np.linalg.solve(dense(other), MEAN)
    ) / 2
    assert_allclose(Gaussian(MEAN, own).kl(Gaussian([0, 0, 0], other)), expected, 1e-12)


def test_float32_stays_float32_beside_lists_and_numbers():
    policy = Gaussian(MEAN.astype(np.float32), [1, 2, 3])
    results = policy.sample(jax.random.key(0), 2), policy.entropy(), policy.log_prob([0, 0, 0])
    assert {result.dtype.name for result in results} == {"float32"}
    assert jax.jit(Gaussian)(policy.mean, 2.0).covariance.dtype == np.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Gaussian(MEAN, np.eye(2)), "covariance must have shape"),
        (lambda: Gaussian(FULL, FULL), "mean must have shape"),
        (lambda: Gaussian(MEAN, -FULL).entropy(), "positive definite"),
        (lambda: Gaussian(MEAN, [1, 0, 1]).sample(jax.random.key(0), 1), "positive definite"),
        (lambda: Gaussian(MEAN, FULL).log_prob([1, 2]), "x must have shape"),
        (lambda: Gaussian(MEAN, FULL).kl(Gaussian(0, 1)), "other has 1 dimensions"),
        (lambda: Quadratic(FULL, [1, 2]), "matrix must have shape"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
