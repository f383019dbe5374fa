"""Seeded properties of problems with one multiplier."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import logsumexp, rel_entr, softmax

import relent
from relent import Status
from tests.reweighting.support import DIVERGENCES, alpha_f, convex_program, distance

RNG = np.random.default_rng(1)
VALUES, BASE = RNG.normal(size=40), RNG.uniform(0.2, 2, 40)
# The awkward rows that float32 need not solve, by verb, exponent and whether base weights span 30 decades.
MAY_BE_REFUSED = {(relent.solve, 2.0, True): {118, 119, 191, 214}}


def awkward_rows(count, size, seed):
    """Rows exact in float32: heavy tails, outliers on either side, ties, offsets and extreme scales."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(count, size))
    rows[1::8] = rng.standard_cauchy(rows[1::8].shape) ** 3
    rows[2::8, 0] = 10 ** rng.uniform(2, 12, len(rows[2::8]))
    rows[3::8, 0] = -(10 ** rng.uniform(2, 12, len(rows[3::8])))
    rows[4::8] = np.arange(size) % 3
    rows[5::8] += 10 ** rng.uniform(2, 5, (len(rows[5::8]), 1))
    rows[6::8] *= 10 ** rng.uniform(-25, 25, (len(rows[6::8]), 1))
    rows[7::8] = -(2.0 ** -(np.arange(size) % 50))
    return rows.astype(np.float32).astype(float)


def bracketed_tilt(values, excess):
    """KL weights by Brent's method, where `excess(weights)` grows with the multiplier."""
    gaps = (values - values.max()) / np.std(values)
    return softmax(brentq(lambda t: excess(softmax(t * gaps)), -1, 5, xtol=1e-14) * gaps)


@pytest.mark.parametrize("a", [1.0, 0.0, 2.0, -1.0])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.slow
def test_awkward_rows_meet_their_conditions_and_float32_agrees(a, weighted):
    rng, rows = np.random.default_rng(2), awkward_rows(240, 50, 3)
    base = (10 ** rng.uniform(-30, 0, rows.shape)).astype(np.float32) if weighted else np.ones(rows.shape)
    mu = base / base.sum(1, keepdims=True, dtype=float)
    targets = np.array(
        [np.mean(np.unique(row)[-2:] if i % 3 else np.unique(row)[:2]) for i, row in enumerate(rows)]
    )
    targets = np.where(np.arange(240) % 5, targets, rows.mean(1)).astype(np.float32).astype(float)
    inside, radii = (rows.min(1) < targets) & (targets < rows.max(1)), 10 ** rng.uniform(-3, 0, 240)

    def run(verb, goals, dtype):
        def one(row, goal, weights):
            return verb(
                row, goal, divergence=relent.Alpha(a), base_weights=weights if weighted or a != 1 else None
            )

        return jax.tree.map(
            np.asarray, jax.vmap(one)(rows.astype(dtype), goals.astype(dtype), base.astype(dtype))
        )

    for verb, goals in ((relent.solve, targets), (relent.maximize, radii)):
        double, single = run(verb, goals, np.float64), run(verb, goals, np.float32)
        solved = inside & (double.status == Status.SOLVED)
        assert double.ok[inside].all() and solved.mean() > 0.8
        refused = np.flatnonzero(inside & ~single.ok)
        assert set(refused.tolist()) <= MAY_BE_REFUSED.get((verb, a, weighted), set())
        assert np.all(single.status[refused] == Status.NOT_CONVERGED)
        np.testing.assert_allclose(double.weights[inside].sum(1), 1, rtol=1e-11)
        if verb is relent.solve:
            terms = (double.weights * (rows - goals[:, None]))[solved]
            assert np.all(np.abs(terms.sum(1)) <= 1e-11 * np.abs(terms).sum(1))
        else:
            np.testing.assert_allclose(
                (mu * alpha_f(a, double.weights / mu)).sum(1)[solved], goals[solved], rtol=1e-8
            )
        assert np.abs(single.weights - double.weights).sum(1)[single.ok & inside].max() < 2e-3


@pytest.mark.parametrize(
    ("verb", "goal"), [(relent.solve, 0.6), (relent.maximize, 0.4), (relent.temper, 0.3)]
)
def test_scale_offset_order_and_padding_change_nothing(verb, goal):
    expected, order = verb(VALUES, goal, base_weights=BASE), RNG.permutation(40)
    for scale, offset in ((1e-100, 0), (1e100, 0), (3.0, 1e4)):
        moved = goal * scale + offset if verb is relent.solve else goal
        found = verb(VALUES[order] * scale + offset, moved, base_weights=BASE[order] / scale)
        np.testing.assert_allclose(found.weights, expected.weights[order], rtol=1e-9)
        assert found.multiplier * scale == pytest.approx(float(expected.multiplier), rel=1e-9)
    logs = np.r_[np.log(BASE) - 1e4, [-np.inf] * 4]
    padded = verb(np.r_[VALUES, np.nan, np.inf, 1e300, 0.0], goal, base_log_weights=logs)
    for name in ("weights", "density", "log_weights"):
        filler = [-np.inf if name == "log_weights" else 0] * 4
        np.testing.assert_allclose(getattr(padded, name), np.r_[getattr(expected, name), filler], rtol=1e-9)
    for name in ("multiplier", "normalizer", "divergence", "mean", "effective_size"):
        assert getattr(padded, name) == pytest.approx(float(getattr(expected, name)), rel=1e-9)


@pytest.mark.parametrize("size", [7, 33, 131, 8200, 131_101, 2_100_001])
@pytest.mark.slow
def test_every_arrangement_of_the_passes(size):
    rows = np.sort(np.random.default_rng(size).gamma(2.0, size=(max(1, 9000 // size), size)), axis=1)
    targets = 0.8 * rows.mean(1) + 0.2 * np.quantile(rows, 0.99, axis=1)
    solved, best = (
        jax.vmap(relent.solve)(rows, targets),
        jax.vmap(lambda row: relent.maximize(row, 0.3))(rows),
    )
    np.testing.assert_allclose((solved.weights * rows).sum(1), targets, rtol=1e-11)
    np.testing.assert_allclose(rel_entr(best.weights, 1 / size).sum(1), 0.3, rtol=1e-10)
    for solution in (solved, best):
        np.testing.assert_allclose(
            solution.weights, softmax(np.asarray(solution.multiplier)[:, None] * rows, 1), rtol=1e-10
        )


def test_long_odd_row_in_float32_with_a_tiny_radius():
    row = np.sort(np.random.default_rng(0).gamma(2.0, size=131_101)).astype(np.float32)
    for radius in (1e-8, 0.5):
        solution = relent.maximize(row, radius)
        exact = bracketed_tilt(
            row.astype(float),
            lambda w, r=radius: np.sign(w @ row - row.mean(dtype=float)) * rel_entr(w, 1 / len(w)).sum() - r,
        )
        assert distance(solution.weights, exact) < 1e-5
        assert solution.divergence == pytest.approx(radius, rel=1e-4)


@pytest.mark.parametrize("name", DIVERGENCES)
def test_solve_and_maximize_agree_with_clarabel(name):
    keywords = {"base_weights": BASE, "divergence": DIVERGENCES[name][0]}
    weights, value = convex_program(name, BASE, VALUES[:, None], ([0.3], [0.3], [0]))
    solution = relent.solve(VALUES, 0.3, **keywords)
    assert distance(solution.weights, weights) < 1e-4 and solution.divergence == pytest.approx(
        value, rel=1e-6
    )
    weights, value = convex_program(name, BASE, rewards=VALUES, radius=0.1)
    solution = relent.maximize(VALUES, 0.1, **keywords)
    assert distance(solution.weights, weights) < 1e-4 and solution.mean == pytest.approx(value, rel=1e-6)


@pytest.mark.parametrize("name", ["kl", "chi", "alpha-1", "bounded"])
def test_temper_reaches_the_fraction_by_a_tilt(name):
    keywords = {"base_weights": BASE, "divergence": DIVERGENCES[name][0]}
    solution = relent.temper(VALUES, 0.8, **keywords)
    assert solution.multiplier > 0 and 1 / (solution.weights @ solution.density) == pytest.approx(
        0.8, rel=1e-10
    )
    np.testing.assert_allclose(
        solution.weights, relent.tilt(VALUES, solution.multiplier, **keywords).weights, atol=1e-12
    )
    assert relent.temper(VALUES, 1, **keywords).multiplier == 0
    assert relent.temper(VALUES, 0, **keywords).status == Status.BOUNDARY.value


def test_limits_are_the_base_weights_on_the_best_samples():
    rewards, base = np.array([0.0, 3, 1, 3, -np.inf]), np.array([1.0, 1, 1, 3, 5])
    greedy = [
        relent.maximize(rewards, 10, base_weights=base),
        relent.maximize(rewards, np.inf, base_weights=base, divergence=relent.Hellinger()),
        relent.temper(rewards, 0.5, base_weights=base),
        relent.tilt(rewards, np.inf, base_weights=base),
        relent.solve(rewards, 3, base_weights=base * np.isfinite(rewards)),
    ]
    for solution in greedy:
        assert solution.status == Status.BOUNDARY.value and solution.multiplier == np.inf
        assert solution.mean == pytest.approx(3, rel=1e-14)
        np.testing.assert_allclose(solution.weights, [0, 0.25, 0, 0.75, 0])
    assert greedy[0].divergence == pytest.approx(np.log(1.5))
    np.testing.assert_allclose(relent.maximize(rewards, 0, base_weights=base).weights, np.r_[base[:4] / 6, 0])


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min])
def test_masked_rewards_get_no_weight(mask):
    rewards = np.r_[VALUES, [mask] * 10].astype(np.float32)
    radius = 0.5 if mask == -np.inf else 0.5 + np.log(50 / 40)
    expected = np.r_[relent.maximize(VALUES, 0.5).weights, np.zeros(10)]
    assert distance(relent.maximize(rewards, radius).weights, expected) < 1e-5
    assert distance(relent.tilt(rewards, 2.0).weights, np.r_[softmax(2 * VALUES), np.zeros(10)]) < 1e-6


def test_log_weights_far_below_the_smallest_float():
    logs = np.where(VALUES > 1, -2000.0, 0.0)
    solution = relent.solve(VALUES, 1.1, base_log_weights=logs)
    tilted = logs + solution.multiplier * VALUES
    np.testing.assert_allclose(solution.log_weights, tilted - logsumexp(tilted), rtol=1e-9)
    assert solution.weights @ VALUES == pytest.approx(1.1, rel=1e-11)


@pytest.mark.parametrize("level", [0.1, 0.33])
def test_bounded_weights_give_cvar(level):
    solution = relent.maximize(VALUES, np.inf, divergence=relent.Bounded(relent.KL(), 0, 1 / level))
    cvar = min(t + np.maximum(VALUES - t, 0).mean() / level for t in VALUES)
    assert solution.status == Status.BOUNDARY.value and solution.mean == pytest.approx(cvar, rel=1e-12)


@pytest.mark.parametrize("a", [1.0, 2.0, 0.0])
def test_groups_share_a_multiplier_and_average_their_divergence(a):
    q, base = RNG.normal(size=(5, 40)) + 100 * RNG.normal(size=(5, 1)), RNG.uniform(0.2, 2, (5, 40))
    q[0], q[1, :5], divergence = 7.0, -np.inf, relent.Alpha(a)
    solution = relent.maximize(q, 0.4, grouped=True, base_weights=base, divergence=divergence)
    total = 0
    for row, weights, found in zip(q, base * np.isfinite(q), solution.weights, strict=True):
        alone = relent.tilt(row, solution.multiplier, base_weights=weights, divergence=divergence)
        np.testing.assert_allclose(found, alone.weights, atol=1e-12)
        mu = weights[weights > 0] / weights.sum()
        total += mu @ alpha_f(a, np.asarray(found)[weights > 0] / mu) / 5
    assert total == pytest.approx(0.4, rel=1e-10) and solution.normalizer.shape == (5,)


def test_batches_of_groups_and_nested_batches():
    q, radii = RNG.normal(size=(2, 3, 64, 32)), np.array([0.1, 0.5, 9.0])
    inner = jax.vmap(lambda q, radius: relent.maximize(q, radius, grouped=True))
    solution = jax.vmap(inner, (0, None))(q, radii)
    np.testing.assert_allclose(
        rel_entr(solution.weights, 1 / 32).sum(-1).mean(-1), [[0.1, 0.5, np.log(32)]] * 2
    )


@pytest.mark.parametrize("name", ["kl", "reverse"])
def test_warm_starts_save_steps_and_do_no_harm(name):
    keywords = {"base_weights": BASE, "divergence": DIVERGENCES[name][0]}
    cold = relent.solve(VALUES, 1.7, **keywords)
    assert relent.solve(VALUES, 1.7, init=cold, **keywords).steps < cold.steps
    for start in (np.inf, np.nan, -1e200, 1e200):
        warm = relent.solve(VALUES, 1.7, init=cold._replace(multiplier=jnp.asarray(start, float)), **keywords)
        assert distance(warm.weights, cold.weights) < 1e-10
