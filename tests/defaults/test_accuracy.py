"""An ok status means accurate weights: in float32, on host data and on values made in the caller's `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special
from scipy.optimize import brentq

import relent
from fuzz import exact, reweighting
from tests.defaults.reference import distance, kl_ball, reference, right_or_refused, tilted


def years(seed, first, last, bend):
    """`year` and `year**2` with a target, all exact in float32."""
    year = np.random.default_rng(seed).integers(first, last + 1, 2000) * 1.0
    z = (year - year.mean()) / year.std()
    weights = np.exp(0.2 * z - bend * z * z)
    weights /= weights.sum()
    mean = np.round(weights @ year * 4) / 4
    return np.float32(np.c_[year, year**2]), np.float32([mean, mean**2 + weights @ (year - mean) ** 2])


@pytest.mark.parametrize("case", [(2019, 2021, 0.4), (2015, 2024, 0.1), (2000, 2020, 0.1)], ids=str)
def test_year_and_its_square(case):
    for seed in range(12):
        values, target = years(seed, *case)
        solution = relent.solve(values, target, on_failure="nan")
        assert not solution.ok or distance(solution.weights, reference(values, target)) < 2e-3


@pytest.mark.slow
def test_year_and_its_square_has_a_finite_derivative():
    values, target = years(4, 2018, 2022, 0.1)
    solve = jax.jit(lambda c: relent.solve(values, c))
    assert not solve(target).ok or np.isfinite(jax.grad(lambda c: solve(c).weights[0])(target)).all()


def test_conflicting_soft_targets_are_right_or_not_ok_in_float32():
    """Band amounts disagree with their total. SOLVED, with weights 0.3 off in L1."""
    rng = np.random.default_rng(2)
    income = rng.lognormal(10.5, 1.2, 2000)
    bands = np.eye(5)[np.digitize(income, [2e4, 5e4, 1e5, 3e5])]
    values = np.c_[bands * income[:, None], bands, income]
    target = values.mean(0) * rng.uniform(0.9, 1.1, 11)
    softness = (1e-4 * target) ** 2
    # Round first, so that both solves see the same numbers.
    values, target, softness = (a.astype(np.float32).astype(float) for a in (values, target, softness))
    with jax.enable_x64(True):  # agrees with a plain NumPy Newton solve to 1e-8
        expected = np.asarray(relent.solve(values, relent.Between(target, target, softness)).weights)
    solution = relent.solve(values, relent.Between(target, target, softness), on_failure="nan")
    distance = np.abs(np.asarray(solution.weights) - expected).sum()
    assert not solution.ok or distance < 1e-2, distance


@pytest.mark.slow
def test_neyman_weights_float32():
    rng, n = np.random.default_rng(49), 400
    age = rng.integers(18, 90, n)
    income = rng.lognormal(10, rng.uniform(0.5, 1.5), n) * (rng.random(n) < 0.8)
    group = rng.choice(3, n, p=[0.7, 0.27, 0.03])
    group[:3] = 0, 1, 2
    values = np.c_[age, age**2, income, np.eye(3)[group]].astype("f4").astype(float)
    base = rng.lognormal(0, rng.choice([0, 0.5, 1.5]), n).astype("f4").astype(float)
    z = (values[:, [0, 3, 5]] - values[:, [0, 3, 5]].mean(0)) / values[:, [0, 3, 5]].std(0)
    score = z @ rng.normal(size=3) * rng.choice([0.1, 0.4, 1]) + rng.normal() * 0.3 * np.log1p(income / 1e4)
    target = np.average(values, 0, base * np.exp(score))
    solution = relent.solve(
        values, target, base_weights=base, divergence=relent.Alpha(-1.0), on_failure="nan"
    )
    assert (
        not solution.ok or distance(solution.weights, reference(values[:, :5], target[:5], base, -1.0)) < 1e-3
    )


def test_tilt_under_a_large_alpha_keeps_a_small_weight():
    """SOLVED with residual 0 and weights [0, 1]; the answer is [0.0152, 0.9848]."""
    a, gap = 6.0, -0.1853
    expected = optimize.brentq(lambda p: p ** (a - 1) - (1 - p) ** (a - 1) - (a - 1) * gap, 0, 1)
    solution = relent.tilt([gap, 0.0], 2 ** (a - 1), divergence=relent.Alpha(a), on_failure="nan")
    assert not solution.ok or abs(solution.weights[0] - expected) < 1e-3, (solution.weights, expected)


@pytest.mark.parametrize("target", [1.2, 1.5])
def test_small_float64_base_weights(target):
    x = np.random.default_rng(0).normal(size=2000)
    logs = -0.5 * (x / 0.1) ** 2

    def weights(multiplier):
        return tilted(logs + multiplier * x, 1)

    want = weights(brentq(lambda m: weights(m) @ x - target, 0, 1e3))
    assert distance(relent.solve(x, target, base_log_weights=logs).weights, want) < 1e-3  # this holds
    solution = relent.solve(x, target, base_weights=np.exp(logs), on_failure="nan")
    assert solution.ok and distance(solution.weights, want) < 1e-3


def test_grouped_rows_with_their_own_offsets():
    rng = np.random.default_rng(0)
    rewards = 0.1 * rng.normal(size=(8, 20)) + rng.uniform(0, 1e6, (8, 1))
    right_or_refused(lambda: relent.maximize(rewards, 0.1, grouped=True), kl_ball(rewards, 0.1), 1e-3)


def test_log_partition_counts_samples_of_zero_likelihood():
    """log(½·e⁰ + ½·0) is −0.693, as -1e30 gives; -inf gives 0."""
    values = np.array([0.0, -np.inf])
    np.testing.assert_allclose(
        relent.log_partition(values, 1.0), special.logsumexp(values) - np.log(2), rtol=1e-5
    )


def test_greedy_weights_of_a_product_made_in_the_same_jit():
    """NaN under BOUNDARY on JAX 0.10. XLA seems to fuse `a * b - top` into one operation, which is not 0."""
    weights = jax.jit(lambda a, b: relent.tilt(a * b, jnp.inf).weights)(jnp.array([1.0, 2, 3]), 0.1)
    np.testing.assert_allclose(weights, [0, 0, 1])


@pytest.mark.parametrize("span", [(2019, 2021), (2015, 2024), (1950, 2020)], ids=str)
def test_year_and_its_square_is_solved_without_float64(span):
    for seed in range(6):
        values, target = years(seed, *span, 0.1)
        solution = relent.solve(jnp.asarray(values), target)
        assert distance(solution.weights, reference(values, target)) < 1e-3


def test_start_and_end_times_on_the_host():
    rng = np.random.default_rng(0)
    start, length = 1_700_000_000 + rng.integers(0, 3 * 10**7, 2000), rng.integers(1, 60, 2000)
    weights = tilted(length, 0.02)
    solution = relent.solve(np.c_[start, start + length], weights @ np.c_[start, start + length])
    assert solution.weights.dtype == np.float32
    assert distance(solution.weights, weights) < 1e-4


@pytest.mark.slow
def test_cubics_of_a_birth_year_on_the_host():
    year = np.random.default_rng(0).integers(1940, 2005, 2000)
    weights, values = tilted(((year - 1970) / 30) ** 3, 0.5), year[:, None] ** np.arange(1, 4)
    assert distance(relent.solve(values, weights @ values).weights, weights) < 1e-4


@pytest.mark.parametrize("a", [3.0, 6.0, 12.0])
def test_weights_that_are_about_to_vanish_under_a_large_alpha(a):
    rng, base = np.random.default_rng(0), np.full(2, 0.5)
    for multiplier in np.float32(2 ** (a - 1) / (a - 1) * rng.uniform(0.8, 1.01, 30)):
        values = np.float32([-1, 0])
        # The two densities sum to 2, and their powers differ by the scaled gap.
        gap = (a - 1) * float(multiplier)
        low = brentq(lambda x, gap=gap: (2 - x) ** (a - 1) - x ** (a - 1) - min(gap, 2 ** (a - 1)), 0, 1)
        solution = relent.tilt(jnp.asarray(values), multiplier, divergence=relent.Alpha(a))
        assert distance(solution.weights, base * [low, 2 - low]) < 1e-4


def test_ties_at_the_boundary_share_as_evenly_as_their_caps_allow():
    caps = np.array([9, 9, 0.5, 2, 3, 9])
    solution = relent.maximize([0, 1, 2, 2, 2, 2], np.inf, divergence=relent.Bounded(relent.KL(), 0, caps))
    np.testing.assert_allclose(6 * solution.weights, [0, 0, 0.5, 11 / 6, 11 / 6, 11 / 6], atol=1e-6)


def test_a_capped_sample_may_lie_past_the_pole():
    values, caps = np.linspace(0, 1, 6), np.array([np.inf] * 4 + [1.5, 1.2])
    expected = exact.tilt(exact.Alpha(0, 0.0, caps), np.full(6, 1 / 6), 8 * values)
    solution = relent.tilt(values, 8.0, divergence=relent.Bounded(relent.ReverseKL(), 0, caps))
    assert distance(solution.weights, expected) < 1e-5


def test_log_partition_keeps_the_base_weight_of_impossible_samples():
    values, base = np.array([0.5, -np.inf, 2.0]), np.array([1.0, 5.0, 2.0])
    expected = special.logsumexp(2 * values, b=base / 8)
    assert relent.log_partition(values, 2.0, base_weights=base) == pytest.approx(expected, rel=1e-6)
    assert relent.log_partition(np.full(3, -np.inf), 2.0, base_weights=base) == -np.inf


@pytest.mark.parametrize(
    "call",
    [
        lambda x: relent.maximize(x, jnp.inf),
        lambda x: relent.solve(x, x.max()),
        lambda x: relent.temper(x, 0.0),
    ],
    ids=["maximize", "solve", "temper"],
)
def test_every_boundary_of_a_product_made_in_the_same_jit(call):
    weights, values = jax.jit(lambda a, b: call(a * b).weights), jnp.arange(1.0, 65)
    for factor in np.random.default_rng(0).uniform(0.1, 3, 20):
        np.testing.assert_allclose(weights(values, factor), np.arange(64) == 63, atol=1e-6)


HARD_SEEDS = {
    "a total that is redundant across the axes": 393,
    "large multipliers in subject_to": 2770,
    "a derivative beside a redundant column": 2771,
    "a derivative along a very weak direction": 3625,
    "a singular value of exactly zero": 5551,
    "refinement near a pole": 12723,
    "a certificate within rounding": 16277,
    "a derivative beside a column in other units": 28901,
    "offsets that cancel in the log-partition function": 37798,
    "an edge that rounding has put just outside": 38597,
    "a share that the limits only just allow": 81180,
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", HARD_SEEDS.values(), ids=HARD_SEEDS.keys())
def test_hard_random_problems(seed):
    verdict, description = reweighting.trial(seed)
    assert verdict == "right", description


@pytest.mark.slow
def test_a_direction_that_heavy_tailed_weights_hide_is_not_taken_for_redundant():
    verdict, description = reweighting.trial(36028)
    assert verdict in ("right", "unresolvable"), description
