"""A message names the real cause, stays short, and gives a remedy that works."""

import ast
import re

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import relent
from relent import KL, Between, Bounded, SolveError
from relent._dual import Target
from relent._reweighting.messages import explain
from relent._reweighting.request import Request

N = 200
RNG = np.random.default_rng(0)
PEOPLE = pd.DataFrame({"sex": RNG.choice(["f", "m"], N), "region": RNG.choice(["east", "north", "west"], N)})
AGE, DESIGN, EQUAL = RNG.uniform(18, 80, N), RNG.uniform(20, 60, N), np.ones(N)
# Every table has six columns and every call has base weights, so that few programs are compiled.
TABLE = pd.get_dummies(PEOPLE).assign(age=AGE)
MEANS = pd.Series([0.52, 0.48, 0.3, 0.25, 0.45, 47.0], TABLE.columns)
AMOUNTS = pd.DataFrame(RNG.gamma(4, size=(N, 6)) * 10.0 ** np.arange(-4, 8, 2), columns=list("abcdef"))


def solve(values, target, base_weights=EQUAL, **keywords):
    target = target if isinstance(target, Between) else Between(target, target)
    return relent.solve(values, target, base_weights=base_weights, **keywords)


def message_of(function, *arguments, **keywords):
    with pytest.raises((ValueError, TypeError)) as failure:
        function(*arguments, **keywords)
    assert len(str(failure.value)) < 600
    return str(failure.value)


def figure(pattern, message):
    return float(re.search(pattern + r" (-?\d[\d.e+-]*\d)", message)[1])


@pytest.mark.parametrize(
    ("values", "means", "size", "base", "source"),
    [
        (TABLE, MEANS, 12_345, EQUAL, "one margin sum to"),
        (TABLE.iloc[:, [2, 0, 5, 3, 1, 4]], MEANS, 150, DESIGN, "one margin sum to"),
        (AMOUNTS.assign(a=1), AMOUNTS.assign(a=1).mean(), 3e6, EQUAL, "one margin sum to"),
        (AMOUNTS, 1.05 * AMOUNTS.mean(), DESIGN.sum(), DESIGN, "base weights sum to"),
        (AMOUNTS, 1.05 * AMOUNTS.mean(), N, EQUAL, "number of samples is"),
        (AMOUNTS, AMOUNTS.mean(), 5e4, EQUAL, "put it near"),
        (AGE, 47, DESIGN.sum(), DESIGN, "base weights sum to"),
        (AGE - 50, 2, DESIGN.sum(), DESIGN, "base weights sum to"),
        (AGE, AGE.mean(), 3e4, EQUAL, "put it near"),
    ],
)
def test_totals_are_to_be_divided_by_the_population(values, means, size, base, source):
    message = message_of(solve, values, size * means, base)
    assert "divide by N" in message and "softness" not in message
    assert figure(source, message) == pytest.approx(size)
    assert solve(values, size * means / figure(source, message), base).ok


def test_totals_in_subject_to():
    message = message_of(relent.maximize, AGE, 1, subject_to=(TABLE.region_east, 2400), base_weights=DESIGN)
    assert figure("divide by N.*sum to", message) == pytest.approx(DESIGN.sum())


@pytest.mark.parametrize(
    ("values", "target"), [(TABLE, MEANS * [*[100] * 5, 1]), (TABLE.sex_f, 52), (TABLE.sex_f, 8)]
)
def test_percentages_are_to_be_divided_by_100(values, target):
    message = message_of(solve, values, target)
    assert "so divide by 100" in message and "softness" not in message and "rescale" not in message


def test_percentages_that_sum_to_99_9():
    assert re.search("divide by 100.*rescale", message_of(solve, TABLE, [52, 48, 33.3, 33.3, 33.3, 47]))


@pytest.mark.parametrize(("values", "target"), [(AGE, 95), (TABLE.sex_f, 1.2), (AGE - 50, 40)])
def test_a_target_that_is_merely_too_large_is_no_total(values, target):
    assert "divide" not in message_of(solve, values, target)


@pytest.mark.parametrize("share", [0.333, 0.334])
def test_a_margin_that_does_not_sum_to_one(share):
    target = MEANS.mask(MEANS.index.str.startswith("region"), share)
    with pytest.raises(
        SolveError, match=r"'region_east', 'region_north', 'region_west' sum to.*Rescale"
    ) as failure:
        solve(TABLE, target)
    message, direction = str(failure.value), np.asarray(failure.value.solution.certificate, float)
    assert figure("sum to", message) == pytest.approx(3 * share) and "softness" not in message
    assert (TABLE.to_numpy(float) @ direction).max() < target @ direction
    target.iloc[2:5] /= figure("divide by", message)
    assert solve(TABLE, target).ok


def test_the_range_under_bounds_is_that_of_a_linear_program():
    floors, caps = RNG.uniform(0, 0.5, N), RNG.uniform(0.8, 2, N)
    bounds, divergence = np.c_[floors, caps] * DESIGN[:, None] / DESIGN.sum(), Bounded(KL(), floors, caps)
    expected = [s * optimize.linprog(s * AGE, A_eq=[EQUAL], b_eq=[1], bounds=bounds).fun for s in (1, -1)]
    for target in (25, 70, 90):
        message = message_of(solve, AGE, target, DESIGN, divergence=divergence)
        reach = ast.literal_eval(re.search(r"limits on the weights keep the mean in (\[.*?\])", message)[1])
        np.testing.assert_allclose(reach, expected, rtol=1e-5)
        assert ("widening" in message) == (target < 80)


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ((0, np.linspace(0.2, 1.4, N)), "mean of its upper limit is 0.8"),
        ((np.linspace(0.8, 1.6, N), 2), "mean of its lower limit is 1.2"),
        ((0.5, np.r_[2 * EQUAL[1:], 0.4]), "out of order for 1 of 200 samples, first at position 199"),
        ((0, np.r_[np.nan, 2 * EQUAL[1:]]), "NaN or out of order for 1 of 200"),
    ],
)
def test_limits_that_admit_no_weights(limits, cause):
    divergence = Bounded(KL(), *(limit * EQUAL for limit in limits))
    assert cause in message_of(solve, AGE, 47, divergence=divergence)


TWINS = AMOUNTS.assign(b=2 * AMOUNTS.a, f=3 * AMOUNTS.e)
CONFLICTS = {
    "one column": (AGE * 1e6, 9e7, 0),
    "out of reach": (AMOUNTS, AMOUNTS.mean() * [5, 1, 1, 1, 1, -1], 0),
    "two conflicts": (TWINS, TWINS.mean() * [1.1, 1, 1, 1, 1, 0.9], 0),
    "no names": (TWINS.to_numpy(), TWINS.mean().to_numpy() * [1.1, 1, 1, 1, 1, 0.9], 0),
    "already soft": (TWINS, TWINS.mean() * [1.1, 1, -1, 1, 1, 1], {"c": 0.5}),
    "constant": (AMOUNTS.assign(c=7.0), AMOUNTS.mean(), 0),
    "braces": (TWINS.add_prefix("{0} '"), TWINS.add_prefix("{0} '").mean() * [1.1, 1, 1, 1, 1, 1], 0),
}


@pytest.mark.parametrize("case", CONFLICTS)
def test_the_suggested_softness_works(case):
    values, target, softness = CONFLICTS[case]
    message = message_of(solve, values, Between(target, target, softness))
    softness = ast.literal_eval(re.search(r"softness=(.*?)\)\.", message)[1])
    solution = solve(values, Between(target, target, softness))
    assert solution.ok
    if case == "two conflicts":
        assert softness == pytest.approx(dict(TWINS.var()[list("abef")] / 10), rel=0.06)


def test_softness_for_columns_too_long_to_list():
    values = TWINS.add_prefix("answer to a long question " * 40)
    target = values.mean() * [1.1, 1, 1, 1, 1, 0.9]
    share = figure("softness is", message_of(solve, values, target))
    assert solve(values, Between(target, target, share * values.var())).ok


@pytest.mark.slow
def test_no_message_grows_with_the_data():
    long = AMOUNTS.add_prefix("question " * 500)
    wide = pd.DataFrame(np.ones((2, 500))).add_prefix("question " * 20)
    bounded = Bounded(KL(), 0 * EQUAL, 2 * EQUAL)
    for call in (
        lambda: solve(long * np.nan, long.mean()),
        lambda: solve(long, Between(long.max(), long.min())),
        lambda: solve(long, long.mean() * 1e4),
        lambda: solve(long, long.quantile(0.7), divergence=bounded),
        lambda: solve(long.astype(str), long.mean()),
        lambda: solve(wide, wide.add_suffix("?").mean()),
        lambda: solve(wide.to_numpy(), wide.mean()),
        lambda: solve({str(n): np.ones(n) for n in range(500)}, 1),
        lambda: solve(AGE, 47, divergence=[bounded]),
        lambda: solve(long.T.iloc[:, 0], 1, long.add_suffix("?").mean()),
        lambda: Bounded(AGE),
        lambda: relent.tilt(wide, np.full(500, np.nan)),
    ):
        message_of(call)


def test_a_stalled_solve_names_nearly_dependent_columns_and_the_precision():
    year = np.round(2020 - AGE)
    table = TABLE.iloc[:, :2].assign(year=year, square=year**2, cube=year**3, other=DESIGN)
    stalled = solve(TABLE, MEANS)._replace(status=jnp.int32(relent.Status.NOT_CONVERGED))

    def message(values):
        return str(explain(Request(values, Target(table.mean().to_numpy())), stalled, tuple(table), False))

    single = message(jnp.asarray(table.to_numpy(float)))
    assert re.search(r"columns 'year', 'square', 'cube' are nearly dependent.*centre.*use float64", single)
    assert re.search(
        r"better\. Try to centre the columns, or use float64", message(jnp.asarray(AMOUNTS.to_numpy()))
    )
    assert "use float64" not in message(table.to_numpy(float))
