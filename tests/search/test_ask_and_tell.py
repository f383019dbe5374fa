"""The strategies driven from plain Python, with NumPy rewards."""

import dataclasses
import io

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import lsq_linear
from scipy.stats import norm

import relent
from relent import search
from tests.search.support import START, STRATEGIES, each_strategy, go, sphere


def test_candidates_follow_the_policy():
    strategy = search.Reps(40_001)
    factor = np.array([[1.0, 0, 0], [2, 1, 0], [-1, 0.5, 0.3]])
    state = dataclasses.replace(strategy.init([1, 2, 3], 1), factor=factor)
    samples = np.asarray(strategy.ask(jax.random.key(0), state))
    assert samples.shape == (40_001, 3)
    assert_allclose(samples[::2].mean(axis=0), [1, 2, 3], atol=0.04)
    assert_allclose(np.cov(samples.T), state.policy.covariance, atol=0.08)
    assert_allclose(np.mean((samples[:, 0] - 1) ** 4), 3, atol=0.15)


@pytest.mark.parametrize(("population", "divergence"), [(8, relent.ChiSquared()), (600, relent.KL())])
def test_the_mean_moves_to_the_reweighted_candidates(population, divergence):
    strategy = search.Reps(population, 0.3, divergence=divergence)
    state = strategy.init(START.tolist(), 1)
    samples = strategy.ask(jax.random.key(0), state)
    rewards = np.round(sphere(samples) / 4)
    quantiles = norm.ppf((np.arange(population) + 0.625) / (population + 0.25))
    by_rank = np.asarray(relent.maximize(quantiles, 0.3, divergence=divergence).weights)
    weights = np.array([by_rank[np.sort(rewards) == reward].mean() for reward in rewards])
    assert_allclose(strategy.tell(state, samples, sphere(samples))[1].divergence, 0.3, 1e-9)
    state, info = strategy.tell(state, samples, rewards)
    assert_allclose(state.mean, weights @ samples, 1e-9)
    assert_allclose(
        [info.effective_size, info.entropy], [1 / np.sum(weights**2), state.policy.entropy()], 1e-9
    )
    assert_array_equal(state.best, samples[np.argmax(rewards)])


@each_strategy
def test_a_saved_state_resumes_exactly(strategy):
    halfway, _ = go(strategy, strategy.init(START, 1), sphere, 3)
    file = io.BytesIO()
    np.savez(file, *jax.tree.leaves(halfway))
    file.seek(0)
    restored = jax.tree.structure(strategy.init(START, 1)).unflatten(np.load(file).values())
    jax.tree.map(assert_array_equal, go(strategy, restored, sphere, 3), go(strategy, halfway, sphere, 3))


@each_strategy
def test_the_rewards_unit_and_offset_do_not_matter(strategy):
    plain, _ = go(strategy, strategy.init(START, 1), sphere, 3)
    for scale, offset in ((1e-20, 0), (1e20, 0), (1, 1e9)):
        state, _ = go(strategy, strategy.init(START, 1), lambda x: scale * sphere(x) + offset, 3)  # noqa: B023
        assert_allclose(state.mean, plain.mean, atol=2e-3)


@each_strategy
def test_hostile_rewards_leave_a_finite_state_that_still_learns(strategy):
    random = np.random.default_rng(0)
    hostile = [np.nan, np.inf, -np.inf, 0.0, 3e38, -3e38, 1e-44, 1.0, 1e300]
    state = strategy.init(START, 1)
    for _ in range(40):
        pool = random.choice(hostile, random.integers(1, 4))
        state, info = go(strategy, state, lambda x: random.choice(pool, len(x)), 1)  # noqa: B023
        assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves((state, info)))
    assert all(leaf.dtype != np.float64 for leaf in jax.tree.leaves((state, info)))
    assert np.abs(go(strategy, state, sphere, 150)[0].mean).max() < 1e-3


@each_strategy
def test_failures_count_as_the_worst(strategy):
    def walled(samples):
        return np.where(samples[:, 0] < 0.5, np.nan, sphere(samples))

    first = strategy.init(START, 1)
    assert_allclose(go(strategy, first, walled, 250)[0].mean, [0.5, 0, 0, 0], atol=0.02)
    state, info = go(strategy, first, lambda x: np.full(len(x), np.nan), 2)
    assert info.failures == 8 and info.episodes == 16 and state.best_reward == -np.inf
    jax.tree.map(assert_array_equal, state.policy, first.policy)


@each_strategy
def test_a_plateau_widens_the_search_up_to_its_peak_entropy(strategy):
    first = strategy.init(START, 1)
    narrow, _ = go(strategy, first, sphere, 15)
    state, info = go(strategy, narrow, lambda x: np.ones(len(x)), 200)
    assert narrow.policy.entropy() < first.policy.entropy() - 1
    assert_allclose(info.entropy, narrow.peak_entropy, 1e-4)
    assert narrow.peak_entropy >= first.policy.entropy() - 1e-4
    assert_array_equal(state.mean, narrow.mean)


@each_strategy
@pytest.mark.parametrize(
    ("mean", "std", "spread", "low"),
    [
        (0.5, 0.25, 1, 0),
        (0.999, 0.01, 1, 0),
        (0.3, 5, 1, 0),
        (3, 0.3, 100, 0),
        (0.5, 0.25, 0, 0),
        (0.5, 0.25, 1, 10),
    ],
    ids=["centre", "near-a-bound", "wide", "outside", "peak-on-a-bound", "few-digits"],
)
def test_clipped_candidates_lead_to_an_optimum_on_the_bounds(strategy, mean, std, spread, low):
    random = np.random.default_rng(1)
    rotation = np.linalg.qr(random.normal(size=(4, 4)))[0] if strategy.covariance == "full" else np.eye(4)
    matrix = np.logspace(0, 2, 4)[:, None] * rotation
    peak = low + np.array([0, 1, 0.3, 1]) + spread * random.normal(size=4)
    best = lsq_linear(matrix, matrix @ peak, (low, low + 1), method="bvls").x
    assert np.isin(best.round(9), [low, low + 1]).any()
    state = strategy.init(np.full(4, low + mean, np.float32), std)
    state, _ = go(
        strategy, state, lambda x: sphere((x - peak) @ matrix.T), 200, lambda x: x.clip(low, low + 1)
    )
    assert_allclose(state.mean, best, atol=2e-3)


@pytest.mark.parametrize("strategy", STRATEGIES[:2], ids=["reps", "more"])
def test_projected_candidates_lead_to_the_optimum_on_a_ball(strategy):
    def project(x):
        return x / np.maximum(1, np.linalg.norm(x, axis=1, keepdims=True))

    state, _ = go(strategy, strategy.init(0 * START, 0.3), lambda x: sphere(x - 1), 200, project)
    assert_allclose(state.mean, 0.5, atol=5e-3)


def test_candidates_out_of_order_are_not_taken_for_repaired_ones():
    strategy = search.Reps()
    state = strategy.init(START, 1)
    shuffled, _ = go(strategy, state, sphere, 5, lambda x: np.roll(x, 1, axis=0))
    assert_allclose(shuffled.factor, go(strategy, state, sphere, 5)[0].factor, atol=1e-4)


@each_strategy
def test_host_rewards_beyond_float32_give_the_same_search(strategy):
    def whole(x):
        return np.round(1000 * sphere(x))

    plain, _ = go(strategy, strategy.init(START, 1), whole, 4)
    for reward in (
        lambda x: 1e60 * whole(x),
        lambda x: 1e-300 * whole(x),
        lambda x: np.float32(2.0**-140 * whole(x)),
        lambda x: 1e15 + whole(x),
        lambda x: 2**62 + whole(x).astype(np.int64),
    ):
        state, _ = go(strategy, strategy.init(START, 1), reward, 4)
        assert_allclose(state.mean, plain.mean, atol=2e-3)
        assert np.isfinite(state.best_reward)


@each_strategy
def test_a_huge_penalty_does_not_hide_the_other_rewards(strategy):
    def penalized(x):
        return np.where(sphere(x) == sphere(x).min(), -1e300, sphere(x))

    assert_allclose(go(strategy, strategy.init(START, 1), penalized, 120)[0].mean, 0, atol=1e-2)


@each_strategy
def test_late_episodes_are_left_out_whatever_they_hold(strategy):
    state = strategy.init(START, 1)
    samples, valid = np.array(strategy.ask(jax.random.key(0), state)), np.arange(8) % 3 > 0
    rewards = 1e9 + sphere(samples)
    expected = strategy.tell(state, samples, rewards, valid)
    for filler in (np.nan, 1e300, -np.inf):
        told = (
            np.where(valid[:, None], samples, np.float32(np.sign(filler))),
            np.where(valid, rewards, filler),
        )
        jax.tree.map(assert_array_equal, strategy.tell(state, *told, valid=valid.tolist()), expected)
    assert expected[1].failures == 0 and expected[1].effective_size < 5

    narrow, _ = go(strategy, state, sphere, 10)
    nobody, _ = strategy.tell(narrow, samples, rewards, np.zeros(8, bool))
    jax.tree.map(assert_array_equal, nobody.policy, narrow.policy)


def test_the_valid_candidates_share_the_quantiles_weights():
    strategy = search.Reps()
    state = strategy.init(START, 1)
    samples, valid = np.asarray(strategy.ask(jax.random.key(0), state)), np.arange(8) < 4
    quantiles = norm.ppf((np.arange(8) + 0.625) / 8.25)
    by_rank = np.asarray(relent.maximize(quantiles, np.log(8) ** 2 / 8).weights).reshape(4, 2).sum(axis=1)
    found, _ = strategy.tell(state, samples, sphere(samples), valid)
    assert_allclose(found.mean, by_rank @ samples[np.argsort(sphere(samples)[:4])], atol=1e-5)


def test_a_search_starts_from_a_full_covariance():
    covariance = np.array([[4.0, 1.9], [1.9, 1.0]])
    for strategy in (search.Reps(), search.More(), search.ContextualReps(), search.Restarts(search.More())):
        assert_allclose(
            strategy.init({"a": 1.0, "b": 2.0}, covariance=covariance).policy.covariance, covariance
        )


@each_strategy
@pytest.mark.parametrize(("peak", "offset"), [(0, 0), (3, 0), (3, -50)])
def test_converged_is_said_once_nothing_changes(strategy, peak, offset):
    def reward(x):
        return np.float32(offset + sphere(x - peak))

    state, info = go(strategy, strategy.init(START, 1), reward, 1)
    while not info.converged and state.generation < 600:
        state, info = go(strategy, state, reward, 1)
    later, last = go(strategy, state, reward, 50)
    assert info.converged and last.converged
    assert_allclose([state.mean, later.mean], peak, atol=2e-2 if offset else 1e-5)


def test_a_plateau_is_not_convergence_at_the_start_or_once_it_is_left():
    strategy = search.Reps()
    state = strategy.init(START, 1)
    for reward, generations, converged in (
        (np.zeros_like, 40, False),
        (lambda r: r + 99, 45, False),
        (np.ones_like, 1, True),
        (lambda r: 1e3 * (r + 1), 2, False),
    ):
        state, info = go(strategy, state, lambda x, reward=reward: reward(sphere(x)), generations)
        assert info.converged == converged


@pytest.mark.parametrize(
    ("maker", "user", "message"),
    [
        (search.Reps(), search.More(), "State, but More takes the MoreState"),
        (search.More(), search.Reps(), "MoreState, but Reps"),
        (search.Reps(), search.Reps(covariance="diagonal"), "covariance='diagonal'"),
        (search.More(), search.More(16), "population of 8, but this strategy's is 16"),
        (search.ContextualReps(), search.Reps(), "ContextualState"),
        (search.Reps(), search.Restarts(search.Reps()), "Restarts takes"),
        (search.Restarts(search.Reps(12)), search.Restarts(search.Reps()), "population of 12"),
    ],
)
def test_a_state_of_another_search_is_refused(maker, user, message):
    state = maker.init(START, 1)
    with pytest.raises(ValueError, match=message):
        user.ask(jax.random.key(0), state)
    with pytest.raises(ValueError, match=message):
        user.tell(state, np.ones((8, 4)), np.ones(8))


def test_more_loses_no_more_entropy_than_allowed():
    for bound in (0.1, 1.0):
        strategy = search.More(max_entropy_loss=bound)
        state = strategy.init(START, 1)
        entropies = [state.policy.entropy()]
        for _ in range(8):
            state, info = go(strategy, state, sphere, 1)
            entropies.append(info.entropy)
        assert_allclose(np.min(np.diff(entropies)), -4 * bound, 1e-4)


def test_more_trusts_a_model_only_if_it_predicts():
    random, more = np.random.default_rng(0), search.More()
    assert go(more, more.init(START, 1), sphere, 6)[1].trust == 1
    state, trusts = more.init(START, 1), []
    for _ in range(100):
        state, info = go(more, state, lambda x: random.normal(size=len(x)), 1)
        trusts.append(info.trust)
    assert np.median(trusts) == 0 and np.mean(trusts) < 0.03


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: search.Reps(1), "population"),
        (lambda: search.Reps(radius=-1), "radius"),
        (lambda: search.Reps(shaping="ranks"), "shaping"),
        (lambda: search.More(covariance="diagonal"), "covariance='full'"),
        (lambda: search.Reps().init(START, 0), "std must be positive"),
        (lambda: search.Reps().init(START, [1, 2]), "std must be one number"),
        (lambda: search.Reps().init([np.nan], 1), "mean must be finite"),
        (lambda: search.Reps().init(START), "either std or covariance"),
        (lambda: search.Reps().init([0, 0], covariance=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: search.Reps().init([0, 0], covariance=[[1, 0], [0.5, 1]]), "symmetric"),
        (lambda: search.Reps(covariance="diagonal").init([0, 0], covariance=np.eye(2)), "starts from std"),
        (lambda: search.Reps().init(START, 1, bounds=(0, [1, 1, -1, 1])), "no room for parameter 2"),
        (lambda: search.Reps().init(START, 1, bounds=(np.nan, 1)), "no room"),
        (lambda: search.Reps().init(START, 1, bounds=([0, 0], 1)), "lower bound must be one number"),
        (lambda: search.Reps().init(START, 1, bounds=[(0, 1)] * 4), "must be a pair"),
        (
            lambda: search.Reps().tell(search.Reps().init(START, 1), np.ones((8, 4)), np.ones(8), range(8)),
            "mask",
        ),
        (lambda: search.Reps().init({}, 1), "no parameters"),
        (lambda: search.Reps().init(np.zeros(10**6), 1), "at most 16,384.*diagonal"),
        (lambda: search.More().init(np.zeros(5000), 1), "at most 1,024.*diagonal"),
        (lambda: search.Reps().tell(search.Reps().init(START, 1), np.ones((7, 4)), np.ones(7)), "whole"),
        (
            lambda: search.Reps().tell(search.Reps().init(START, 1), np.ones((8, 4)), np.ones((8, 2))),
            "rewards",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
