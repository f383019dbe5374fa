"""Small problems solved at 100 digits: extreme scales, outliers, ties, edges and redundant columns."""

import json
from pathlib import Path

import numpy as np
import pytest

import relent
from tests.reweighting.exact import answer
from tests.reweighting.support import distance, margin

CASES = [
    json.loads(line)
    for line in (Path(__file__).parents[1] / "data/hard_cases.jsonl").read_text().splitlines()
]


def cases_where(condition):
    return pytest.mark.parametrize("case", list(filter(condition, CASES)), ids=lambda case: case["id"])


def solve_case(case, dtype, pad):
    """`pad` adds NaN rows and constant columns, so that the cases share a few compiled shapes."""
    values = np.array(case["values"], dtype)
    count, keywords = len(values), {"divergence": relent.Alpha(case["alpha"]), "on_failure": "nan"}
    limits = [np.array(case[name], float) for name in ("target", "lower", "upper", "radius") if name in case]
    if pad and values.ndim == 2:
        limits = [np.pad(x, (0, 8 - len(x))) for x in limits]
        values = np.pad(values, ((0, 0), (0, 8 - values.shape[1])))
    if pad and (case["weights"] or values.ndim == 2 or case["alpha"] != 1 or count != 50):
        keywords["base_weights"] = np.pad(case["weights"] or np.ones(count), (0, 300 - count))
        values = np.concatenate([values, np.full((300 - count, *values.shape[1:]), np.nan, dtype)])
    if case["mode"] == "radius":
        return relent.maximize(values, limits[0], **keywords)
    return relent.solve(
        values, relent.Between(*limits) if case["mode"] == "between" else limits[0], **keywords
    )


def check(case, dtype, pad):
    solution = solve_case(case, dtype, pad)
    assert solution.weights.dtype == dtype
    if not case["solvable"]:
        assert solution.status == relent.Status.INFEASIBLE.value
        assert np.isnan(solution.weights).all()
        limits = [case.get(name, case.get("target")) for name in ("lower", "upper")]
        certificate = np.atleast_1d(solution.certificate)[: np.size(limits[0])]
        gap = margin(case["values"], *limits, certificate)
        assert gap >= 0 and np.any(certificate != 0) if "infinite" in case["family"] else gap > 0
        return
    assert solution.ok
    weights_error, divergence_error = (1e-9, 1e-7) if dtype == "float64" else (2e-4, 2e-3)
    assert distance(solution.weights[: len(case["values"])], case["expected_weights"]) < weights_error
    assert solution.divergence == pytest.approx(case["expected_divergence"], rel=divergence_error, abs=1e-12)


@cases_where(lambda case: True)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_hard_case(case, dtype):
    check(case, dtype, pad=True)


@pytest.mark.slow
@cases_where(lambda case: not case["weights"])
def test_hard_case_without_base_weights_or_padding(case):
    """Each shape of table takes seconds to compile, so tables run only in the harder dtype."""
    check(case, "float32", pad=False)
    if np.ndim(case["values"]) == 1:
        check(case, "float64", pad=False)


@pytest.mark.slow
@cases_where(lambda case: case["solvable"])
def test_stored_answer_meets_the_optimality_conditions(case):
    """The other cases need no stored answer: `check` verifies their certificates."""
    weights, divergence = answer(case)
    np.testing.assert_allclose(case["expected_weights"], weights, rtol=1e-15, atol=1e-40)
    assert case["expected_divergence"] == pytest.approx(divergence, rel=1e-15, abs=1e-40)
