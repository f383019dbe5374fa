"""Problems with several multipliers."""

import jax
import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.special import softmax

import relent
from relent import Between, Status
from tests.reweighting.support import DIVERGENCES, convex_program, distance, margin

ROWS, COLUMNS = 48, 6
KINDS = [
    "scales",
    "heavy",
    "dummies",
    "duplicates",
    "few rows",
    "outlier",
    "zero target",
    "oblique face",
    "apart",
]


def awkward_table(kind, seed):
    """Values exact in float32, base weights and a target, which is out of reach for `apart`."""
    rng = np.random.default_rng(seed)
    values, base = np.round(rng.normal(size=(ROWS, COLUMNS)) * 64) / 64, rng.uniform(0.1, 2, ROWS)
    planted = rng.dirichlet(np.full(ROWS, 0.7))
    if kind == "scales":
        values *= 2.0 ** rng.integers(-40, 40, COLUMNS)
    elif kind == "heavy":
        values = values**7
    elif kind == "dummies":
        values[:, :5] = np.c_[np.eye(3)[np.arange(ROWS) % 3], np.eye(2)[np.arange(ROWS) % 2]]
    elif kind == "duplicates":
        values[:, 2:5] = np.c_[values[:, 0] + 2 * values[:, 1], values[:, 0], np.full(ROWS, 0.1)]
    elif kind == "few rows":
        base[4:] = planted[4:] = 0
    elif kind == "outlier":
        values[0, 0], planted[0] = -1e9, 1e-12
    elif kind == "zero target":
        values[:, 0] = np.maximum(values[:, 0], 0)
        values[:, 1] = np.where(values[:, 0] > 0, values[:, 1], values[:, 1] > 0.5)
        planted[(values[:, 0] > 0) | (values[:, 1] > 0)] = 0
    elif kind == "oblique face":
        values[:, 1], planted[::3] = values[:, 0] + (np.arange(ROWS) % 3 == 0), 0
    values = values.astype(np.float32).astype(float)
    target = planted @ values / planted.sum()
    if kind == "apart":
        direction = rng.normal(size=COLUMNS)
        target += (
            direction * ((values @ direction).max() - target @ direction + 0.01) / (direction @ direction)
        )
    return values, base, target


@pytest.mark.parametrize("name", ["kl", "reverse", "chi", "hellinger"])
@pytest.mark.slow
def test_awkward_tables_are_solved_or_refuted(name):
    kinds, divergence = np.repeat(KINDS, 6), DIVERGENCES[name][0]
    tables = [
        np.array(x) for x in zip(*(awkward_table(kind, seed) for seed, kind in enumerate(kinds)), strict=True)
    ]
    batch = jax.vmap(
        lambda values, base, target: relent.solve(values, target, base_weights=base, divergence=divergence)
    )
    double, single = (
        jax.tree.map(np.asarray, batch(*(x.astype(dtype) for x in tables))) for dtype in (float, np.float32)
    )
    on_face = np.isin(kinds, ["zero target", "oblique face"])
    refuted = (kinds == "apart") | (on_face & (name == "reverse"))
    np.testing.assert_array_equal(double.status == Status.INFEASIBLE, refuted)
    np.testing.assert_array_equal(single.status == Status.INFEASIBLE, refuted)
    assert double.ok[~refuted].all() and single.ok[~refuted].all()
    for i, (values, base, target) in enumerate(zip(*tables, strict=True)):
        if refuted[i]:
            assert margin(values, target, target, double.certificate[i]) > (-1e-13 if on_face[i] else 0)
            continue
        weights, centred = double.weights[i], values - target
        assert np.all(
            np.abs(weights @ centred) <= 1e-11 * (weights @ np.abs(centred)) + 1e-15 * np.abs(target)
        )
        assert distance(single.weights[i], weights) < 2e-3
        if name == "kl" and not on_face[i]:
            tilted = softmax(centred[base > 0] @ double.multiplier[i] + np.log(base[base > 0]))
            assert distance(weights[base > 0], tilted) < 1e-9


def mixed_target(rng, values, soft=True):
    middle = values.mean(0) + 0.12 * rng.choice([-1, 1], COLUMNS)
    lower, upper = (
        middle - np.array([0, 0, np.inf, 0.05, 1, 0]),
        middle + np.array([0, np.inf, 0, 0.05, 1, 0]),
    )
    return lower, upper, np.array([0, 0, 0, 0.3, 0, 0.5]) * soft


@pytest.mark.parametrize("name", DIVERGENCES)
def test_every_kind_of_target_agrees_with_clarabel(name):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        values, base = rng.normal(size=(ROWS, COLUMNS)), rng.uniform(0.5, 1.5, ROWS)
        values[:, 1] += values[:, 0]
        lower, upper, softness = target = mixed_target(rng, values, soft=seed % 2)
        weights, value = convex_program(name, base, values, target)
        solution = relent.solve(values, Between(*target), base_weights=base, divergence=DIVERGENCES[name][0])
        miss = np.asarray(solution.mean - np.clip(solution.mean, lower, upper))[softness > 0]
        assert distance(solution.weights, weights) < 1e-4
        assert solution.divergence + np.sum(miss**2 / softness[softness > 0]) / 2 == pytest.approx(
            value, rel=1e-6
        )


def test_one_column_takes_ranges_and_far_soft_targets():
    values = np.array([0.0, 1, 2, 4])
    assert relent.solve(values, Between(0, 4)).multiplier == 0
    assert relent.solve(values, Between(4, 5)).status == Status.BOUNDARY.value
    assert relent.solve(values, Between(5, 6), on_failure="nan").status == Status.INFEASIBLE.value
    far = relent.solve(values, Between(1e9, 1e9, 1e-3))
    np.testing.assert_allclose([far.mean, far.multiplier], [4, (1e9 - 4) / 1e-3], rtol=1e-10)


def test_soft_rate_function_and_dual_include_the_price():
    rng = np.random.default_rng(1)
    values, base = rng.normal(size=(ROWS, COLUMNS)), np.ones(ROWS)
    limits = mixed_target(rng, values)
    target, value = Between(*limits), convex_program("kl", base, values, limits)[1]
    solution = relent.solve(values, target, base_weights=base, divergence=relent.KL())
    assert relent.rate_function(values, target) == pytest.approx(value, rel=1e-7)
    assert relent.dual_value(values, target, solution.multiplier, solution.normalizer) == pytest.approx(
        value, rel=1e-7
    )


@pytest.mark.parametrize("name", ["kl", "chi", "reverse", "bounded"])
@pytest.mark.slow
def test_subject_to_agrees_with_clarabel(name):
    rng = np.random.default_rng(5)
    values, base, rewards = (
        rng.normal(size=(ROWS, COLUMNS)),
        rng.uniform(0.5, 1.5, ROWS),
        rng.normal(size=ROWS),
    )
    limits = mixed_target(rng, values, soft=False)
    keywords = {
        "subject_to": (values, Between(*limits)),
        "base_weights": base,
        "divergence": DIVERGENCES[name][0],
    }
    for radius in (0.15, 0.6, 3.0) + (np.inf,) * (name != "reverse"):
        weights, value = convex_program(name, base, values, limits, rewards, radius)
        solution = relent.maximize(rewards, radius, **keywords)
        assert distance(solution.weights, weights) < 1e-4 and solution.mean[0] == pytest.approx(
            value, rel=1e-6
        )
        assert solution.multiplier.shape == (1 + COLUMNS,)
        assert (solution.status == Status.BOUNDARY.value) == (solution.divergence < radius - 1e-9)
    with pytest.raises(
        relent.SolveError, match=r"INFEASIBLE.*takes a divergence of .* radius is 0.001"
    ) as failure:
        relent.maximize(rewards, 0.001, **keywords)
    y = np.asarray(failure.value.solution.certificate[1:])
    reachable = convex_program(name, base, rewards=values @ y, radius=0.001)[1]
    assert reachable < y @ np.where(y > 0, limits[0], np.where(y < 0, limits[1], 0))


def test_bounded_weights_have_their_own_certificates():
    rng = np.random.default_rng(0)
    values, base, target = rng.normal(size=(ROWS, COLUMNS)), np.ones(ROWS), np.full(COLUMNS, 0.25)
    keywords = {"base_weights": base, "divergence": DIVERGENCES["bounded"][0], "on_failure": "nan"}
    solution = relent.solve(values, Between(target, target, 0 * target), **keywords)
    y = np.asarray(solution.certificate)
    best = -linprog(-values @ y, A_eq=base[None], b_eq=[1], bounds=(0.5 / ROWS, 1.8 / ROWS)).fun
    assert solution.status == Status.INFEASIBLE.value and best < y @ target


def test_certificate_covers_samples_that_a_zero_target_removed():
    values, base, target = awkward_table("zero target", 0)
    kept = (values[:, 0] == 0) & (values[:, 1] == 0)
    target[2:4] = values[kept, 2:4].max(0) - 0.01
    solution = relent.solve(values, target, base_weights=base, divergence=relent.KL(), on_failure="nan")
    assert (
        solution.status == Status.INFEASIBLE.value
        and margin(values, target, target, solution.certificate) > 0
    )


@pytest.mark.slow
def test_nearly_equal_columns_are_told_apart():
    rng = np.random.default_rng(0)
    plain, base, planted = rng.normal(size=(ROWS, COLUMNS)), np.ones(ROWS), rng.dirichlet(np.ones(ROWS))
    expected = relent.solve(plain, planted @ plain, base_weights=base, divergence=relent.KL())
    for dtype, gap, error in ((np.float64, 1e-9, 1e-5), (np.float32, 3e-4, 2e-3)):
        values = np.c_[plain[:, 0] + gap * plain[:, 1], plain[:, 0], plain[:, 2:]].astype(dtype)
        solution = relent.solve(values, planted @ values, base_weights=base, divergence=relent.KL())
        assert distance(solution.weights, expected.weights) < error


def test_shares_that_sum_to_one_only_up_to_rounding():
    group = np.arange(ROWS) % 3
    values = np.eye(3, dtype=np.float32)[group]
    for shares in ([0.2, 0.3, 0.5], [0.9989, 0.001, 0.0001], [0.7, 0.3, 0.0]):
        solution = relent.solve(values, shares)
        np.testing.assert_allclose(solution.weights, np.array(shares)[group] / 16, rtol=1e-4)
    assert relent.solve(values, [0.2, 0.3, 0.5001], on_failure="nan").status == Status.INFEASIBLE.value


@pytest.mark.slow
def test_a_stall_ends_quickly_and_warm_starts_do_no_harm():
    values, base, target = awkward_table("heavy", 0)
    keywords = {"base_weights": base, "divergence": relent.KL(), "on_failure": "nan", "tolerance": 1e-12}
    cold = relent.solve(values, target, **keywords)
    stalled = relent.solve(values, target, **keywords | {"tolerance": 1e-30})
    assert stalled.status == Status.NOT_CONVERGED.value and stalled.steps < cold.steps + 20
    assert relent.solve(values, target, init=cold, **keywords).steps < cold.steps
    wild = relent.solve(values, target, init=cold._replace(multiplier=cold.multiplier * -1e30), **keywords)
    assert distance(wild.weights, cold.weights) < 1e-10


@pytest.mark.parametrize(("a", "dtype"), [(1, np.float64), (1, np.float32), (2, np.float64)])
def test_many_rows_give_the_planted_weights_whether_or_not_the_subsample_helps(a, dtype):
    rng, rows = np.random.default_rng(0), 60_001
    plain = np.c_[np.sort(rng.gamma(2.0, size=rows)), rng.normal(size=(rows, 2)), rng.random(rows) < 0.3]
    rare, offset, padded = plain.copy(), plain + np.array([0, 1e4, 0, 0]), plain.copy()
    rare[:, 3] = np.isin(np.arange(rows), [1, 2, 3])
    padded[-5:] = np.nan
    for values, strength in ((plain, 1), (plain, 8), (rare, 1), (offset, 1), (padded, 1)):
        values = values.astype(dtype)
        base, table = np.isfinite(values[:, 0]), np.nan_to_num(values.astype(float))
        score = (table - table.mean(0)) @ np.array([0.1, -0.2, 0.3, 0.4]) * strength
        planted = base * (np.exp(score) if a == 1 else np.maximum(1 + score, 0))
        planted /= planted.sum()
        solution = relent.solve(values, planted @ table, base_weights=base, divergence=relent.Alpha(a))
        assert distance(solution.weights, planted) < (1e-9 if dtype == np.float64 else 1e-3)
    padded[-5:] = 0
    failed = relent.solve(
        padded.astype(dtype), [1, 0, 0, 2], base_weights=base, divergence=relent.Alpha(a), on_failure="nan"
    )
    assert failed.status == Status.INFEASIBLE.value


def test_memory_is_linear_in_the_table_for_the_gradient_too():
    def planned(rows, columns):
        gradient = jax.jit(
            jax.grad(lambda values, target: relent.solve(values, target).effective_size, (0, 1))
        )
        shapes = (
            jax.ShapeDtypeStruct((rows, columns), np.float32),
            jax.ShapeDtypeStruct((columns,), np.float32),
        )
        return gradient.lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert planned(20_000, 300) < 8 * 4 * 20_000 * 300
