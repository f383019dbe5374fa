"""Problems that have an answer get it, although rounding or limits stand in the way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import relent
from fuzz import exact
from tests.defaults.reference import distance, kl_ball, reference, tilted


def test_constant_column_float32():
    x = np.random.default_rng(0).normal(size=5000)
    values, weights = np.c_[x, np.full(5000, 2020.0)], tilted(x, 0.2)
    target = [weights @ x, np.nextafter(2020.0, 3000)]  # one float64 ulp: what `weights @ values` gives
    assert relent.solve(np.float32(values), target, on_failure="nan").ok  # this holds
    solution = relent.solve(values, target, on_failure="nan")
    assert solution.ok and distance(solution.weights, weights) < 1e-4


def test_constant_column_float64():
    values = np.c_[np.random.default_rng(0).normal(size=5000), np.full(5000, 0.1)]
    with jax.enable_x64(True):
        solution = relent.solve(values, values.mean(0), on_failure="nan")
        assert solution.ok and distance(solution.weights, 1 / 5000) < 1e-9


def test_an_absolute_cap_below_some_design_weight_is_not_called_impossible():
    rng = np.random.default_rng(0)
    design, x = rng.lognormal(3, 0.6, 600), rng.normal(size=600)
    total, cap = design.sum(), 60.0
    assert (
        optimize.linprog(np.zeros(600), A_eq=[np.ones(600), x], b_eq=[total, 0], bounds=(0, cap)).status == 0
    )
    try:
        solution = relent.solve(
            x, 0.0, base_weights=design, divergence=relent.Bounded(relent.KL(), 0, cap / design)
        )
    except relent.SolveError as error:  # at the least, a short and true refusal
        claims, length = "admits no weights" in str(error), len(str(error))
        assert not claims and length < 600, (claims, length)
    else:
        assert total * solution.weights.max() <= cap * (1 + 1e-5)


def test_a_padded_group_drops_out():
    q = np.random.default_rng(0).normal(size=(6, 10))
    padded = relent.maximize(q, 0.1, grouped=True, base_weights=np.ones_like(q) * (np.arange(6) < 5)[:, None])
    np.testing.assert_allclose(
        padded.weights[:5], relent.maximize(q[:5], 0.1, grouped=True).weights, atol=1e-5
    )


@pytest.mark.parametrize("hold", [np.asarray, jnp.asarray], ids=["host", "device"])
def test_a_weighted_mean_of_a_table_with_duplicates_is_reachable(hold):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = rng.normal(3, 1, 5000)
        values, weights = np.float32(np.c_[x, 1.8 * x + 32]), tilted(x, rng.normal())
        solution = relent.solve(hold(values), np.float32(weights) @ values)
        assert distance(solution.weights, weights) < 1e-3


@pytest.mark.parametrize("hold", [np.asarray, jnp.asarray], ids=["host", "device"])
def test_views_can_be_pooled_in_sequence(hold):
    """The second view pins the first one's mean, here on a column that has become constant."""
    for seed in range(10):
        rng = np.random.default_rng(seed)
        values = hold(np.c_[rng.choice([0.1, 0.3, 0.7], 5000), rng.normal(size=5000)])
        first = relent.solve(values, [values[:, 0].max(), 0.1])
        second = relent.solve(values, [first.mean[0], 0.2], base_weights=first.weights)
        kept = np.asarray(first.weights) > 0
        assert distance(second.weights[kept], reference(values[kept, 1], 0.2)) < 1e-3


def test_a_miss_beyond_rounding_is_still_infeasible():
    values = np.c_[np.random.default_rng(0).normal(size=5000), np.full(5000, 0.1)]
    assert relent.solve(values, [0, 0.1001], on_failure="nan").status == relent.Status.INFEASIBLE


class TestLimitsThatExcludeTheBaseWeights:
    rng = np.random.default_rng(0)
    values, base, caps = rng.normal(size=600), np.full(600, 1 / 600), rng.uniform(0.4, 4, 600)
    limits = 0.5 * caps * rng.random(600), caps
    ours, theirs = relent.Bounded(relent.KL(), *limits), exact.Alpha(1, *limits)

    @pytest.mark.parametrize("multiplier", [0.0, 0.7])
    def test_every_verb_finds_the_same_weights(self, multiplier):
        expected = exact.tilt(self.theirs, self.base, multiplier * self.values)
        goals = {
            relent.tilt: multiplier,
            relent.solve: expected @ self.values,
            relent.maximize: exact.divergence_of(self.theirs, self.base, expected),
            relent.temper: 1 / (600 * expected @ expected),
        }
        for verb, goal in goals.items():
            assert distance(verb(self.values, goal, divergence=self.ours).weights, expected) < 1e-4

    def test_a_goal_that_the_limits_rule_out_says_what_they_cost(self):
        nearest = exact.tilt(self.theirs, self.base, 0 * self.values)
        least = exact.divergence_of(self.theirs, self.base, nearest)
        with pytest.raises(relent.SolveError, match=f"INFEASIBLE.*divergence of {str(least)[:6]}"):
            relent.maximize(self.values, least / 2, divergence=self.ours)
        with pytest.raises(relent.SolveError, match=r"INFEASIBLE.*keep a fraction of 0\.9"):
            relent.temper(self.values, 1.0, divergence=self.ours)


def test_a_padded_group_counts_in_no_average_or_derivative():
    q, base = jax.random.normal(jax.random.key(0), (6, 10)), jnp.ones((6, 10)).at[2].set(0)

    def mean(q, **keywords):
        solution = relent.maximize(q, 0.1, grouped=True, **keywords)
        return solution.mean, solution

    slope, padded = jax.grad(mean, has_aux=True)(q.at[2].set(jnp.nan), base_weights=base)
    rows = np.arange(6) != 2
    expected = relent.maximize(np.asarray(q[rows], float), 0.1, grouped=True)
    assert not padded.weights[2].any() and (padded.log_weights[2] == -np.inf).all()
    np.testing.assert_allclose([padded.mean, padded.divergence], [expected.mean, 0.1], rtol=1e-5)
    # By the envelope theorem, the derivative of the largest mean is the weights.
    np.testing.assert_allclose(slope, padded.weights / 5, atol=1e-5)


@pytest.mark.slow
def test_a_small_softness_does_not_stall_where_few_samples_keep_weight():
    for seed in (7, 9, 13):
        rng = np.random.default_rng(seed)
        income = rng.lognormal(10.5, 1.2, 200)
        bands = np.eye(3)[np.digitize(income, [2e4, 6e4])]
        values = np.c_[bands * income[:, None], bands, income, rng.normal(size=200)]
        target, scale = np.r_[values.mean(0)[:7] * rng.uniform(0.9, 1.1, 7), 6], values.std(0)
        soft = relent.Between(target, target, (1e-5 * scale) ** 2)
        solution = relent.solve(values, soft, divergence=relent.ChiSquared())
        # So little softness leaves the nearest mean in the hull: least squares over the simplex.
        nearest = optimize.nnls(np.r_[((values - target) / scale).T, np.ones((1, 200))], np.eye(9)[8])[0]
        assert distance(solution.weights, nearest / nearest.sum()) < 1e-4


@pytest.mark.parametrize("far", [1e6, 1e12])
def test_a_tiny_weight_for_a_far_outlier_meets_the_target(far):
    for seed in range(20):
        values = np.random.default_rng(seed).normal(size=(200, 3))
        values[0, 0], target = far, np.array([3, 0.1, -0.2])
        with jax.enable_x64(True):
            weights = np.asarray(relent.solve(values, target, divergence=relent.Alpha(3)).weights)
        np.testing.assert_allclose(weights @ values, target, rtol=1e-9)
        # The outlier meets its column at almost no cost, so the others answer only to the rest.
        others = exact.meet(exact.Alpha(3), np.full(199, 1 / 199), values[1:, 1:], target[1:])[0]
        assert distance(weights[1:], others) < 1e-4


@pytest.mark.parametrize("a", [0.3, -1.0])
def test_temper_with_base_weights_over_sixty_decades(a):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        rewards, base = rng.normal(size=200), 10 ** rng.uniform(-60, 0, 200)
        with jax.enable_x64(True):
            solution = relent.temper(rewards, 0.1, base_weights=base, divergence=relent.Alpha(a))
        weights, base = np.asarray(solution.weights), base / base.sum()
        assert 1 / np.sum(weights**2 / base) == pytest.approx(0.1, rel=1e-9)
        scores = (weights / base) ** (a - 1) / (a - 1)
        assert np.ptp(scores - float(solution.multiplier) * rewards) < 1e-9 * np.ptp(scores)


def test_the_arrays_of_a_generator_are_not_per_sample_limits():
    own = relent.Generator(
        jax.tree_util.Partial(lambda c, x: c.sum() * x * jnp.log(x), jnp.array([0.3, 0.7]))
    )
    q, base = np.float32(np.random.default_rng(0).normal(size=(3, 5))), np.ones((3, 5)) * [[1], [1], [0]]
    solution = relent.maximize(q, 0.1, grouped=True, base_weights=base, divergence=own)
    assert distance(solution.weights[:2], kl_ball(q[:2], 0.1)) < 1e-4
