"""Each recipe of docs/fields.md, against the field's own formula."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import relent
from relent import KL, Between, Bounded, ChiSquared, Logit
from tests.defaults.reference import distance

# Calls share their shapes, and pass equal base weights, where that saves compiling a program.
N = 200
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, N))
PAIR, DESIGN, EQUAL = np.c_[X, Y], RNG.uniform(20, 60, N), np.ones(N)
POPULATION, TOTALS = 10_000, np.array([2500.0, -1500.0])
# A normal prior with mean 0 and deviation 0.2, on a grid.
GRID = np.linspace(-3, 3, N)
PRIOR = stats.norm(0, 0.2).pdf(GRID) / stats.norm(0, 0.2).pdf(GRID).sum()


def assert_weights(weights, expected):
    assert distance(weights, expected / expected.sum()) < 1e-5


def calibrated(ratio):
    """Deville and Särndal's `w = d·ratio(a + b·x)`, which meets the population's size and totals."""
    design, totals = np.c_[EQUAL, PAIR], np.r_[POPULATION, TOTALS]
    found = optimize.root(lambda b: DESIGN * ratio(design @ b) @ design / totals - 1, np.zeros(3))
    assert found.success
    return DESIGN * ratio(design @ found.x)


def least_over_temperatures(rewards, radius):
    """The dual of REPS, `η·ε + η·log mean exp(R/η)`, averaged over rows."""

    def dual(eta):
        return eta * (radius + special.logsumexp(rewards / eta, axis=-1, b=1 / rewards.shape[-1]).mean())

    return optimize.minimize_scalar(dual, bounds=(0.01, 100), options={"xatol": 1e-9})


@pytest.fixture(scope="module")
def page():
    """The variables that the page's own code leaves."""
    text, variables = (Path(__file__).parents[2] / "docs/fields.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), variables)
    return variables


def test_entropy_balancing_on_strata_is_poststratification():
    stratum, treated = np.digitize(X, [-0.5, 0.5]), np.repeat([0, 1, 2], [10, 15, 25])
    controls, others = (pd.DataFrame({"low": s == 0, "high": s == 2}) for s in (stratum, treated))
    solution = relent.solve(controls, others.mean(), base_weights=EQUAL)
    assert_weights(solution.weights, (np.bincount(treated) / np.bincount(stratum))[stratum])


def test_stable_balancing_weights_have_the_least_variance():
    centre, tolerance = PAIR.mean(0) + np.array([0.25, 0.0]), 0.1
    target = Between(centre - tolerance, centre + tolerance)
    solution = relent.solve(PAIR, target, base_weights=EQUAL, divergence=ChiSquared())
    # Only the first column binds, at the nearer end of its range.
    assert_weights(solution.weights, 1 + 0.15 * (X - X.mean()) / X.var())


def test_matching_adjusted_indirect_comparison():
    centred = PAIR - [0.3, -0.2]
    found = optimize.root(lambda b: np.exp(centred @ b) @ centred, np.zeros(2))
    assert_weights(relent.solve(PAIR, [0.3, -0.2], base_weights=EQUAL).weights, np.exp(centred @ found.x))


def test_raking_is_iterative_proportional_fitting(page):
    sample, totals, weights = page["sample"], page["totals"], np.ones(200)
    for name in ["sex", "region"] * 50:
        levels = name + "_" + sample[name]
        weights *= (levels.map(totals) / pd.Series(weights).groupby(levels).transform("sum")).to_numpy()
    np.testing.assert_allclose(page["weights"], weights, rtol=1e-4)


def test_linear_calibration_is_greg_with_kishs_effective_size():
    design, totals = np.c_[EQUAL, PAIR], np.r_[POPULATION, TOTALS / 2]
    greg = DESIGN * (1 + design @ np.linalg.solve(design.T * DESIGN @ design, totals - DESIGN @ design))
    means = TOTALS / 2 / POPULATION
    solution = relent.solve(PAIR, Between(means, means), base_weights=DESIGN, divergence=ChiSquared())
    np.testing.assert_allclose(POPULATION * solution.weights, greg, rtol=1e-4)
    assert solution.effective_size == pytest.approx(greg.sum() ** 2 / (greg @ greg), rel=1e-5)


def test_bounds_on_the_ratio_to_the_design_weights():
    low, high, r = 0.7, 1.8, DESIGN.sum() / POPULATION
    steepness = (high - low) / ((1 - low) * (high - 1))

    def logit(u):
        growth = np.exp(steepness * u)
        return (low * (high - 1) + high * (1 - low) * growth) / (high - 1 + (1 - low) * growth)

    for divergence, ratio in [
        (Logit(low * r, high * r), logit),
        (Bounded(ChiSquared(), low * r, high * r), lambda u: np.clip(1 + u, low, high)),
    ]:
        solution = relent.solve(PAIR, TOTALS / POPULATION, base_weights=DESIGN, divergence=divergence)
        np.testing.assert_allclose(POPULATION * solution.weights, calibrated(ratio), rtol=1e-4)


def test_empirical_likelihood_ratio():
    gap = X - 0.2
    slope = optimize.brentq(lambda t: np.sum(gap / (1 + t * gap)), -0.99 / gap.max(), -0.99 / gap.min())
    solution = relent.solve(X, 0.2, divergence=relent.ReverseKL())
    assert 2 * N * solution.divergence == pytest.approx(2 * np.log1p(slope * gap).sum(), rel=1e-4)


def test_cressie_read_statistics():
    # With two values, the target fixes the counts.
    p, flags = 2 / 3, np.arange(N) < 60
    for a, counts in [(1 + p, ([90, 110], [60, 140])), (-p, ([60, 140], [90, 110]))]:
        solution = relent.solve(flags, 90 / N, divergence=relent.Alpha(a))
        statistic = stats.power_divergence(*counts, lambda_=p).statistic
        assert 2 * N * solution.divergence == pytest.approx(statistic, rel=1e-4)


def test_tilting_cumulants_and_cramers_rate_of_a_normal():
    assert_weights(relent.tilt(GRID, 5.0, base_weights=PRIOR).weights, stats.norm(0.2, 0.2).pdf(GRID))
    assert relent.log_partition(GRID, 3.0, base_weights=PRIOR) == pytest.approx(0.6**2 / 2, rel=1e-4)
    assert relent.rate_function(GRID, 0.3, base_weights=PRIOR) == pytest.approx(1.5**2 / 2, rel=1e-4)


def test_adaptive_tempering_keeps_the_conditional_effective_size():
    # For a normal log-likelihood of deviation s, that is exp(−(s·increment)²).
    increment = relent.temper(GRID, 0.5, base_weights=PRIOR).multiplier
    assert increment == pytest.approx(np.sqrt(np.log(2)) / 0.2, rel=1e-4)


def test_views_on_a_mean():
    def view(target):
        return relent.solve(GRID, target, base_weights=PRIOR)

    assert_weights(view(Between(0.1)).weights, stats.norm(0.1, 0.2).pdf(GRID))
    assert_weights(view(Between(-0.1)).weights, PRIOR)
    # Black and Litterman's mean weighs the prior and the view by their precisions.
    assert view(Between(0.1, 0.1, softness=0.01)).mean == pytest.approx(0.1 * 100 / (100 + 25), rel=1e-4)
    pooled = 0.25 * view(Between(0.1, 0.1)).weights + 0.75 * PRIOR
    assert pooled @ GRID == pytest.approx(0.025, rel=1e-4)


def test_a_view_on_a_probability_rescales_both_sides():
    loss = GRID < -0.2
    solution = relent.solve(loss, Between(0.3, 0.3), base_weights=PRIOR)
    assert_weights(
        solution.weights, PRIOR * np.where(loss, 0.3 / PRIOR[loss].sum(), 0.7 / PRIOR[~loss].sum())
    )


def test_a_view_on_a_volatility(page):
    returns, weights = page["returns"], np.asarray(page["posterior"].weights, float)
    assert weights @ returns == pytest.approx(returns.mean(), abs=1e-5)
    assert np.sqrt(weights @ returns**2 - (weights @ returns) ** 2) == pytest.approx(0.3, rel=1e-4)
    solution = relent.solve(np.c_[GRID, (GRID - 0.1) ** 2], [0.1, 0.3**2], base_weights=PRIOR)
    assert_weights(solution.weights, stats.norm(0.1, 0.3).pdf(GRID))


def test_entropic_value_at_risk_of_a_normal():
    risk = relent.maximize(GRID, -np.log(0.05), base_weights=PRIOR).mean
    assert risk == pytest.approx(0.2 * np.sqrt(-2 * np.log(0.05)), rel=1e-4)


def test_cvar_is_the_mean_of_the_worst_losses():
    risk = relent.maximize(X, np.inf, divergence=Bounded(KL(), 0, 1 / 0.05)).mean
    assert risk == pytest.approx(np.sort(X)[-10:].mean(), rel=1e-5)


def test_robust_risk_and_the_temperature_of_reps():
    solution, dual = relent.maximize(X, 0.5, base_weights=EQUAL), least_over_temperatures(X, 0.5)
    np.testing.assert_allclose([solution.mean, 1 / solution.multiplier], [dual.fun, dual.x], rtol=1e-4)


def test_contextual_reps():
    rewards, features = X + Y**2 + np.sin(3 * X), PAIR

    def dual(point):
        eta, baseline = np.exp(point[0]), (features - features.mean(0)) @ point[1:]
        return eta * (0.3 + special.logsumexp((rewards - baseline) / eta, b=1 / N))

    found = optimize.minimize(
        dual, np.zeros(3), method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-14}
    )
    solution = relent.maximize(rewards, 0.3, subject_to=(features, features.mean(0)))
    assert 1 / solution.multiplier[0] == pytest.approx(np.exp(found.x[0]), rel=1e-4)
    assert_weights(solution.weights, np.exp((rewards - features @ found.x[1:]) / np.exp(found.x[0])))


def test_the_e_step_of_mpo():
    q = X.reshape(10, 20)
    expected = special.softmax(q / least_over_temperatures(q, 0.1).x, axis=1)
    np.testing.assert_allclose(relent.maximize(q, 0.1, grouped=True).weights, expected, rtol=1e-4)


def test_mppi():
    assert_weights(relent.tilt(-X, 1 / 0.5, base_weights=EQUAL).weights, np.exp(-X / 0.5))
