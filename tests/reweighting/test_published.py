"""Results that other software has published, on real tables.

The NSW and CPS samples (LaLonde; Dehejia and Wahba) come from `causaldata`, and the STAR scores from
`statsmodels`. Tests that call `reference_table` need other people's files, and skip without them.
"""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from causaldata import cps_mixtape, nsw_mixtape
from statsmodels.datasets import star98

import relent
from tests.reweighting.support import margin, reference_table

BASICS = ["age", "education", "black", "hispanic", "married", "nodegree", "re74", "re75", "u74", "u75"]
IMPLIED = [
    ("black", "hispanic"),
    ("education", "nodegree"),
    ("re74", "re75"),
    ("re74", "u74"),
    ("re75", "u75"),
]


def moments(table):
    pairs = [pair for pair in itertools.combinations(BASICS, 2) if pair not in IMPLIED]
    products = {
        f"{a}*{b}": table[a] * table[b] for a, b in [("age", "age"), ("education", "education"), *pairs]
    }
    return pd.concat([table[BASICS], pd.DataFrame(products)], axis=1)


def lalonde(sample):
    table = sample.load_pandas().data.drop(columns="data_id").astype(float)
    table = table.rename(columns={"educ": "education", "hisp": "hispanic", "marr": "married"})
    return table.assign(u74=1.0 * (table.re74 == 0), u75=1.0 * (table.re75 == 0))


@pytest.fixture
def treated():
    return lalonde(nsw_mixtape).query("treat == 1")


def test_lalonde_entropy_balancing_and_chi_squared():
    table = pd.get_dummies(reference_table("lalonde_614.csv"))
    treated, controls = table.query("treat == 1"), table.query("treat == 0")
    values, target = controls.drop(columns=["treat", "re78"]), treated.drop(columns=["treat", "re78"]).mean()
    solution = relent.solve(values, target)
    assert solution.effective_size == pytest.approx(98.46, abs=0.005)
    assert treated.re78.mean() - np.dot(solution.weights, controls.re78) == pytest.approx(1273, abs=0.5)
    deviation = np.abs(relent.solve(values, target, divergence=relent.ChiSquared()).density - 1)
    assert (deviation.max(), deviation.mean()) == pytest.approx((5.002, 1.339), abs=5e-4)


@pytest.mark.parametrize(("x64", "error"), [(True, 0.005), (False, 0.5)])
def test_52_raw_moments(treated, x64, error):
    """Hainmueller's entropy balancing, for which the notebook of `empirical_calibration` gives 1571."""
    controls = lalonde(cps_mixtape)
    with jax.enable_x64(x64):
        weights = np.asarray(relent.solve(moments(controls), moments(treated).mean()).weights)
    assert weights.dtype == (np.float64 if x64 else np.float32)
    assert treated.re78.mean() - weights @ controls.re78 == pytest.approx(1571.37, abs=error)


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.slow
def test_psid_is_refuted_by_a_few_columns(treated, x64):
    values, target = moments(reference_table("lalonde_psid1.csv")), moments(treated).mean()
    with (
        jax.enable_x64(x64),
        pytest.raises(relent.SolveError, match=r"INFEASIBLE.*hispanic.*softness") as failure,
    ):
        relent.solve(values, target)
    certificate = np.asarray(failure.value.solution.certificate)
    assert margin(values, target, target, certificate) > 0 and np.count_nonzero(certificate) <= 10


@pytest.mark.parametrize(
    ("columns", "mean", "statistic"),
    [("AVYRSEXP", 14, 0.080675), (["AVYRSEXP", "AVSALK"], [14, 56], 0.7002663)],
)
@pytest.mark.slow
def test_empirical_likelihood_ratios(columns, mean, statistic):
    """`−2 log R` by Bruce Hansen's MATLAB code and Mai Zhou's `emplik`, as statsmodels' tests quote them."""
    solution = relent.solve(star98.load_pandas().exog[columns][:50], mean, divergence=relent.ReverseKL())
    assert 2 * 50 * solution.divergence == pytest.approx(statistic, abs=5e-7)


@pytest.mark.parametrize("method", ["raking", "lin", "logit"])
def test_calmar(method):
    table, margins = reference_table("calmar_full.csv"), reference_table("calmar_margins.csv")
    columns = [
        table[v] if np.isnan(level) else table[v] == level
        for v, level in zip(margins.variable, margins.level, strict=True)
    ]
    ratio = table.weight.sum() / 50_000
    divergence = {
        "raking": relent.KL(),
        "lin": relent.ChiSquared(),
        "logit": relent.Logit(0.2 * ratio, 1.3 * ratio),
    }
    solution = relent.solve(
        np.column_stack(columns),
        margins.total_1 / 50_000,
        base_weights=table.weight,
        divergence=divergence[method],
    )
    np.testing.assert_allclose(solution.weights * 50_000, table[f"weight_cal_{method}"], rtol=1e-6)


def test_kalton_raking():
    table = reference_table("kalton.csv")
    values, total = pd.get_dummies(table[["a", "b"]].astype(str)), table.population.sum()
    solution = relent.solve(values, table.population @ values / total, base_weights=table["sample"])
    published = [1.81, 1.08, 2.20, 1.83, 1.45, 0.87, 1.76, 1.47, 2.02, 1.21, 2.45, 2.04]
    np.testing.assert_allclose(np.asarray(solution.weights) * total / table["sample"], published, atol=0.005)
