"""Badly scaled Gaussians, and float64 host data, with x64 off."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from relent import SolveError, Status, gaussian
from relent._gaussian import maximize_roughly
from relent._gaussian.doubled import pair_matmul
from relent.gaussian import Gaussian, Quadratic

TURN = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
ZEROS, EYE = np.zeros(3), np.eye(3)


def rotated(*eigenvalues):
    matrix = TURN * eigenvalues @ TURN.T
    return (matrix + matrix.T) / 2


def plain(mean, covariance, matrix, vector, constant, target):
    return gaussian.solve(Gaussian(mean, covariance), Quadratic(matrix, vector, constant), target)


jitted = jax.jit(plain)


def single(*data):
    return [np.asarray(x, np.float32) for x in data]


def natural(mean, covariance, matrix, vector, constant, multiplier):
    """The tilt's mean, covariance and expected reward, by adding natural parameters in float64."""
    mean, covariance, matrix, vector = (np.asarray(x, float) for x in (mean, covariance, matrix, vector))
    tilted = np.linalg.inv(np.linalg.inv(covariance) - 2 * multiplier * matrix)
    mean = mean + tilted @ (multiplier * (vector + 2 * matrix @ mean))
    return mean, tilted, mean @ (matrix @ mean + vector) + float(constant) + np.sum(matrix * tilted)


@pytest.mark.parametrize("solve", [plain, jitted])
def test_solve_with_a_badly_scaled_full_covariance(solve):
    result = solve(ZEROS, np.diag([1, 2.5e-7, 2.5e-7]), -EYE, ZEROS, np.float32(0), np.float32(-2.5e-7))
    assert result.ok and np.trace(result.policy.covariance) == pytest.approx(2.5e-7, rel=1e-4)


UNITS = np.outer([1e-5, 1e4, 1], [1e-5, 1e4, 1])
SCALED = {
    "thin covariance": (ZEROS, rotated(1, 1e-3, 1e-6), -EYE, ZEROS, 0, 1e6),
    "graded covariance": (ZEROS, rotated(1, 2, 3) * UNITS, -rotated(3, 1, 2), ZEROS, 0, 1e10),
    "graded reward": (ZEROS, rotated(1, 2, 3), -rotated(3, 1, 2) * UNITS, ZEROS, 0, 3.0),
    "far from the peak": ([3e3, -1e3, 500], rotated(1, 2, 3), -rotated(3, 1, 2), ZEROS, 0, 1e5),
    "large mean and constant": ([1024.5, 1023, 1025], EYE, -EYE, np.full(3, 2048), -3 * 2**20, 2.0),
    "near the pole": (ZEROS, rotated(1, 2, 4), EYE, ZEROS, 0, 0.12499),
}


@pytest.mark.parametrize("name", SCALED)
def test_float32_solves_what_its_numbers_state(name):
    *data, multiplier = SCALED[name]
    data = single(*data)
    mean, covariance, reward = natural(*data, multiplier)
    result, deviation = jitted(*data, np.float32(reward)), np.sqrt(np.diag(covariance))
    assert result.ok
    assert_allclose(result.multiplier, multiplier, 1e-3)
    assert_allclose((result.policy.mean - mean) / deviation, 0, atol=1e-3)
    assert_allclose((result.policy.covariance - covariance) / np.outer(deviation, deviation), 0, atol=1e-3)


def test_the_expected_reward_far_from_the_base_mean():
    """The reward is −1e10 at the base mean and below 200 in size at the tilt's."""
    data = single([-5e4, 0, 0], EYE * 1e9, -EYE, [103_558, 0, 0], -(51_779**2))
    tilted = gaussian.tilt(Gaussian(*data[:2]), Quadratic(*data[2:]), jnp.float32(0.04))
    assert_allclose(tilted.mean, natural(*data, 0.04)[2], 1e-4)


@pytest.mark.parametrize("size", [5, 40])
def test_doubled_products_of_graded_matrices(size):
    rng = np.random.default_rng(0)
    left, right = single(*rng.normal(size=(2, size, size)) * 10 ** rng.uniform(-8, 8, (2, size, size)))
    high, low = (np.asarray(x, float) for x in jax.jit(pair_matmul)(left, right))
    error = high + low - left.astype(float) @ right.astype(float)
    assert (np.abs(error) <= 1e-12 * (np.abs(left) @ np.abs(right))).all()


@pytest.mark.parametrize("solve", [plain, jitted])
def test_a_problem_whose_products_are_sliced(solve):
    a, b = np.random.default_rng(0).normal(size=(2, 40, 40))
    data = single(a[0], a @ a.T + np.eye(40), -b @ b.T, b[0], 0)
    _, covariance, reward = natural(*data, 0.01)
    result = solve(*data, float(reward))
    assert_allclose(result.multiplier, 0.01, 1e-4)
    assert_allclose(result.policy.covariance, covariance, atol=1e-4)


def test_a_covariance_that_float32_cannot_hold_is_refused():
    data = ZEROS, EYE, -np.outer([1, 2, 3], [1, 2, 3]), ZEROS, 0
    assert jitted(*single(*data, -1e-9)).status == Status.NOT_CONVERGED
    with pytest.raises(SolveError, match="covariance that float32 cannot hold"):
        plain(*data, -1e-9)
    rate = gaussian.rate_function(Gaussian(*data[:2]), Quadratic(*data[2:]), -1e-9)
    assert rate == pytest.approx((np.log(14e9) - 1) / 2, rel=1e-6)


@pytest.mark.parametrize(
    ("target", "status"), [(0.9, Status.SOLVED), (1, Status.INFEASIBLE), (2, Status.INFEASIBLE)]
)
def test_a_narrow_direction_does_not_hide_the_peak(target, status):
    """−9x² + 6x peaks at 1, where the policy is a million deviations away."""
    covariance = np.diag([1e-13, 1, 1e4])
    assert jitted(*single(ZEROS, covariance, -9 * EYE, [6, 0, 0], 0, target)).status == status


def test_float64_host_data_is_used_as_given():
    centre = 1e9 + 0.25
    policy, reward = Gaussian(centre, 1e-4), Quadratic(0.0, 1.0, -1e9)
    result = gaussian.solve(policy, reward, 0.26)
    assert {x.dtype.name for x in (policy.mean, result.policy.mean, result.multiplier)} == {"float32"}
    assert_allclose([result.multiplier, result.divergence], [100, 0.5], 1e-6)
    assert_allclose(policy.log_prob([centre + 0.125]), norm.logpdf(0.125, 0, 0.01), 1e-6)
    assert_allclose(policy.kl(Gaussian(centre + 0.125, 1e-4)), 0.125**2 / 2e-4, 1e-6)
    assert reward([centre]) == 0.25
    assert_allclose(gaussian.maximize(Gaussian(0.0, 1.0), Quadratic(0.0, 1e60), 2).policy.mean, [2], 1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8", ">f8"])
def test_buffers_may_be_reused(dtype):
    memory = np.empty(200, np.uint8)
    buffer = np.ndarray(3, dtype, memory.data, offset=-memory.ctypes.data % 64)
    buffer[:] = 1
    policy, reward = Gaussian(buffer, buffer), Quadratic(0.0, buffer)
    buffer[:] = 7
    assert policy.mean.tolist() == [1, 1, 1]
    assert_allclose(gaussian.tilt(policy, reward, 0.5).policy.mean, 1.5)


def test_the_rough_step_agrees_on_a_well_scaled_problem():
    data = single([1, 2, 3], rotated(1, 2, 3), rotated(-3, 1, -2), [1, 0, -1], 0)
    result = maximize_roughly(Gaussian(*data[:2]), Quadratic(*data[2:]), 0.5)
    mean, covariance, _ = natural(*data, float(result.multiplier))
    assert_allclose(result.policy.mean, mean, 1e-5)
    assert_allclose(Gaussian(mean, covariance).kl(Gaussian(*data[:2])), 0.5, 1e-4)


def test_coordinates_whose_labels_disagree_are_refused():
    mean = pd.Series({"bonds": 1.0, "stocks": 5.0})
    covariance = pd.DataFrame(np.diag([1.0, 9]), mean.index, mean.index)
    policy = gaussian.Gaussian(mean, covariance)
    np.testing.assert_allclose(policy.covariance, covariance)
    with pytest.raises(ValueError, match="covariance has Labels"):
        gaussian.Gaussian(mean, covariance.iloc[::-1, ::-1])
    with pytest.raises(ValueError, match="same labels in the same order"):
        gaussian.tilt(policy, gaussian.Quadratic(0.0, mean.iloc[::-1]), 1.0)
