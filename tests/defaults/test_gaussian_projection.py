"""`gaussian.project` in float32, against the same numbers solved by SciPy in float64."""

import jax
import numpy as np
import pytest
from scipy.linalg import eigh
from scipy.optimize import brentq

import relent
from relent.gaussian import Gaussian, project

DIMENSION = 4


def draw(rng, condition, full):
    """A policy and an anchor of this condition number, from nearly equal to far apart, and a radius."""
    axes = np.linalg.qr(rng.normal(size=(2, DIMENSION, DIMENSION)))[0] if full else [np.eye(DIMENSION)] * 2
    root = axes[0] * np.geomspace(1, condition, DIMENSION) ** -0.5 * 10 ** rng.uniform(-6, 6)
    reach = 10 ** rng.uniform(-3, 0.3)
    other = root @ axes[1] * np.exp(reach * rng.uniform(-1, 1, DIMENSION) / (1 if full else 0.2))
    covariances = [x @ x.T if full else np.diag(x @ x.T) for x in (other, root)]
    mean = root @ rng.normal(size=DIMENSION)
    numbers = mean + reach * root @ rng.normal(size=DIMENSION), mean, *covariances, 10 ** rng.uniform(-7, 1)
    return [np.float32(x) for x in numbers]


def exact(mean, centre, own, base, radius):
    """The mean, and coordinates in which the answer's covariance is the identity."""
    ratios, duals = eigh(own, base)

    def variances(log_multiplier):
        eta = np.exp(log_multiplier)
        return np.array([np.roots([eta, 1 - eta, -s]).max() for s in ratios])

    def excess(x):
        return np.sum(x - 1 - np.log(x)) / 2 - radius

    if excess(ratios) > 0:
        ratios = variances(brentq(lambda u: excess(variances(u)), -30, 60, xtol=1e-14))
    step = min(1, np.sqrt(2 * radius) / np.linalg.norm((mean - centre) @ duals))
    return centre + step * (mean - centre), duals / np.sqrt(ratios)


@jax.jit
@jax.vmap
def solve(mean, centre, own, base, radius):
    return project(Gaussian(mean, own), Gaussian(centre, base), radius, radius)


@pytest.mark.parametrize(
    ("full", "condition", "least_ok"), [(False, 1e12, 40), (True, 1, 40), (True, 1e4, 36), (True, 1e6, 10)]
)
def test_ok_means_exact_but_for_rounding_and_within_the_bound(full, condition, least_ok):
    rng = np.random.default_rng(0)
    cases = [draw(rng, condition, full) for _ in range(40)]
    found = jax.tree.map(np.asarray, solve(*map(np.stack, zip(*cases, strict=True))))
    assert found.ok.sum() >= least_ok
    for index in np.flatnonzero(found.ok):
        mean, centre, own, base, radius = (np.float64(x) for x in cases[index])
        own, base, covariance = (
            x if full else np.diag(x) for x in (own, base, np.float64(found.policy.covariance[index]))
        )
        best, duals = exact(mean, centre, own, base, radius)
        rounding = 2e-7 * np.abs(best) + 1e-4 * np.abs(best - centre).max()
        assert (np.abs(found.policy.mean[index] - best) <= rounding).all()
        rounding = 6e-8 * np.abs(duals.T) @ np.abs(covariance) @ np.abs(duals)
        allowed = rounding + 1e-3 * min(np.sqrt(radius), 1)
        assert (np.abs(duals.T @ covariance @ duals - np.eye(DIMENSION)) <= allowed).all()
        ratios = eigh(covariance, base, eigvals_only=True)
        assert np.sum(ratios - 1 - np.log(ratios)) / 2 <= radius + 1e-3 * (radius + 1e-3)


def test_a_covariance_that_float32_cannot_hold_is_refused_with_the_cause():
    anchor = Gaussian([0, 0], [[1, 1 - 2e-7], [1 - 2e-7, 1]])
    with pytest.raises(relent.SolveError, match=r"NOT_CONVERGED.*rounding it to float32"):
        project(Gaussian([0, 0], [[1.7, 1.3], [1.3, 1.1]]), anchor, 0.1, 1e-6)


def test_a_plain_call_keeps_the_digits_of_float64_data():
    # float32 has no numbers between 1e9 and 1e9 + 64: it would move from 1e9 to 1e9 + 5, and round back.
    mean = project(Gaussian(1e9 + 3000, 1.0), Gaussian(1e9 + 30, 1.0), 12.5, 0.1).policy.mean
    assert mean.dtype == np.float32 and mean.item() == 1e9 + 64
