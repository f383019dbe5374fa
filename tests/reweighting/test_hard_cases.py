"""Small problems solved at 100 digits: extreme scales, outliers, ties, edges and redundant columns."""

import json
from pathlib import Path

import numpy as np
import pytest

import relent
from tests.reweighting.support import distance, margin

CASES = [
    json.loads(line)
    for line in (Path(__file__).parents[1] / "data/hard_cases.jsonl").read_text().splitlines()
]


def solve_case(case, dtype):
    """Pads with NaN rows and constant columns, so that the cases share a few compiled shapes."""
    values = np.array(case["values"], dtype)
    count, keywords = len(values), {"divergence": relent.Alpha(case["alpha"]), "on_failure": "nan"}
    limits = [np.array(case[name], float) for name in ("target", "lower", "upper", "radius") if name in case]
    if values.ndim == 2:
        limits = [np.pad(x, (0, 8 - len(x))) for x in limits]
        values = np.pad(values, ((0, 0), (0, 8 - values.shape[1])))
    if case["weights"] or values.ndim == 2 or case["alpha"] != 1 or count != 50:
        keywords["base_weights"] = np.pad(case["weights"] or np.ones(count), (0, 300 - count))
        values = np.concatenate([values, np.full((300 - count, *values.shape[1:]), np.nan, dtype)])
    if case["mode"] == "radius":
        return relent.maximize(values, limits[0], **keywords)
    return relent.solve(
        values, relent.Between(*limits) if case["mode"] == "between" else limits[0], **keywords
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_hard_case(case, dtype):
    solution = solve_case(case, dtype)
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
