"""Searches under noise, within bounds and with restarts, with x64 off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import lsq_linear

from relent import search
from tests.search.support import go, sphere

MORE, DIAGONAL = search.More(), search.Reps(covariance="diagonal")


@pytest.mark.parametrize(
    ("strategy", "std"),
    [pytest.param(MORE, std, marks=pytest.mark.slow) for std in (1, 0.1)] + [(DIAGONAL, 1)],
)
def test_a_noisy_sphere_keeps_improving(strategy, std):
    random = np.random.default_rng(0)
    state = strategy.init(np.full(10, 2.0), std)
    state, info = go(strategy, state, lambda x: sphere(x) + random.normal(size=len(x)), 2000)
    assert np.sum(state.mean**2) < 0.005
    assert info.averaging > 30 and not info.converged


@pytest.mark.slow
def test_pure_noise_does_not_scatter_the_candidates():
    random = np.random.default_rng(0)
    state, _ = go(MORE, MORE.init(np.zeros(10), 1), lambda x: random.normal(size=len(x)), 2000)
    assert np.median(state.std) < 30


@pytest.mark.slow
def test_rare_successes_lead_to_the_likeliest_point():
    random = np.random.default_rng(0)

    def success(x):
        return random.uniform(size=len(x)) < 0.6 * np.exp(sphere(x) / 10)

    assert np.sum(go(MORE, MORE.init(np.ones(10), 1), success, 2000)[0].mean ** 2) < 1


def test_a_rugged_reward_is_probed_but_not_taken_for_noise():
    def weierstrass(x):
        return sum(0.5**k * np.cos(2 * np.pi * 3**k * x.astype(float)).sum(axis=1) for k in range(12))

    state, probes = MORE.init(np.full(10, 0.3), 2), 0
    for _ in range(150):
        samples = MORE.ask(jax.random.key(int(state.generation)), state)
        is_probe = bool(np.all(np.ptp(samples, axis=0) < 0.01 * state.std))
        before, (state, info) = state, MORE.tell(state, samples, weierstrass(np.asarray(samples)))
        assert info.averaging == 1 and is_probe == np.array_equal(state.mean, before.mean)
        probes += is_probe
    assert 1 <= probes <= 3


def quadratic(condition, reach, seed=3):
    random = np.random.default_rng(seed)
    matrix = np.logspace(0, np.log10(condition) / 2, 6)[:, None] * np.linalg.qr(random.normal(size=(6, 6)))[0]
    peak = reach * np.array([1, -1, 0.1, 0.6, -0.2, 0.9])
    return matrix, peak, lsq_linear(matrix, matrix @ peak, (-0.7, 0.7), method="bvls").x


@pytest.mark.parametrize(
    ("strategy", "generations", "condition"), [(MORE, 50, 1e4), (MORE, 50, 1), (search.Reps(), 250, 1e3)]
)
@pytest.mark.parametrize(
    ("mean", "std", "reach", "scale"), [(0, 0.3, 1, 1e-30), (5, 9, 3, 1e30), (0, 0.3, 99, 1)]
)
def test_bounds_hold_every_candidate_and_lead_to_the_optimum(
    strategy, generations, condition, mean, std, reach, scale
):
    matrix, peak, best = quadratic(condition, reach)

    def reward(x):
        # 0.7 is no float32, so this also tests that the bounds were rounded inward.
        assert np.abs(x.astype(float)).max() <= 0.7
        return scale * sphere((x - peak) @ matrix.T)

    state, _ = go(strategy, strategy.init(np.full(6, mean), std, bounds=(-0.7, 0.7)), reward, generations)
    assert np.abs(np.asarray(state.mean, float)).max() <= 0.7
    assert_allclose(state.mean, best, atol=1e-3)


@pytest.mark.parametrize("reach", [0.75, 1.05, 3])
def test_bounds_in_a_narrow_valley_neither_scatter_the_search_nor_stop_it_early(reach):
    for seed in range(12):
        matrix, peak, best = quadratic(1e6, reach, seed)

        def reward(x, matrix=matrix, peak=peak):
            return sphere((x - peak) @ matrix.T)

        state, _ = go(MORE, MORE.init(np.zeros(6), 0.4, bounds=(-0.7, 0.7)), reward, 70)
        assert_allclose(state.mean, best, atol=5e-3)


def test_bounds_may_be_one_sided_or_fix_a_parameter():
    bounds = [1, -np.inf, 2, -np.inf, 0.5, -9], [np.inf, -1, 2, np.inf, 9, 9]
    state, _ = go(MORE, MORE.init(np.full(6, 3.0), 1, bounds), sphere, 60)
    assert_allclose(state.mean, [1, -1, 2, 0, 0.5, 0], atol=2e-3)


@pytest.mark.slow
def test_a_contextual_search_keeps_its_bounds_and_leaves_out_late_episodes():
    random, strategy = np.random.default_rng(0), search.ContextualReps()
    state = strategy.init(np.zeros(2), 0.5, bounds=(-3, [3, 1]))
    for key in jax.random.split(jax.random.key(0), 80):
        contexts, valid = random.uniform(-1, 1, (24, 1)), random.uniform(size=24) > 0.2
        samples = np.asarray(strategy.ask(key, state, contexts))
        rewards = np.where(valid, sphere(samples - np.c_[2 * contexts, 4 + 0 * contexts]), 1e9)
        state, _ = strategy.tell(state, samples, rewards, contexts, valid)
        assert samples[:, 1].max() <= 1
    assert_allclose(state.mean_at([[0.5], [5]]), [[1, 1], [3, 1]], atol=0.03)


def rastrigin(key, x):
    return jnp.sum(10 * jnp.cos(2 * jnp.pi * x) - 10 - x**2)


@pytest.mark.slow
def test_restarts_find_the_global_maximum_in_a_batch_and_never_lose_it():
    strategy = search.Restarts(search.Reps())

    def one(key):
        return search.run(key, rastrigin, jnp.full(3, 3.0), 2.0, 3000, strategy, bounds=(-5, 5))

    result = jax.vmap(one)(jax.random.split(jax.random.key(0), 6))
    rewards = np.asarray(jax.vmap(jax.vmap(rastrigin, (None, 0)), (None, 0))(None, result.history.mean))
    assert rewards[:, -1].min() > -1e-3 and np.median(rewards[:, 60]) < -0.5
    assert np.all(np.maximum.accumulate(rewards, axis=1)[:, 300:] - rewards[:, 300:] < 1)
    assert np.abs(result.history.mean).max() <= 5 and result.state.restarts.min() > 3
    assert_array_equal(result.history.episodes[:, -1], 3000 * 6)
    assert_array_equal(result.state.best_reward, result.history.best_reward.max(axis=1))


@pytest.mark.slow
def test_restarts_leave_a_noisy_search_to_average():
    random, strategy = np.random.default_rng(0), search.Restarts(MORE)
    state = strategy.init(np.full(10, 2.0), 1)
    state, _ = go(strategy, state, lambda x: sphere(x) + random.normal(size=len(x)), 2000)
    assert np.sum(state.mean**2) < 0.006


@pytest.mark.slow
def test_a_larger_population_finds_the_global_maximum_more_often():
    def solved(population):
        def one(key):
            return search.run(key, rastrigin, jnp.full(6, 3.0), 2.0, 200, search.More(population)).mean

        return np.sum(np.abs(jax.lax.map(one, jax.random.split(jax.random.key(0), 12))).max(axis=1) < 0.1)

    assert solved(10) <= 2 and solved(200) >= 9


@pytest.mark.slow
@pytest.mark.parametrize("gradient", ["exact", "smoothed"])
def test_the_answer_follows_an_active_bound_and_a_free_goal(gradient):
    def answer(upper, goal):
        def reward(key, x):
            return -((x[0] - 3) ** 2) - (x[1] - goal) ** 2 - x[2] ** 2

        bounds, strategy = (None, jnp.array([upper, 9, jnp.inf])), search.Restarts(MORE)
        found = search.run(
            jax.random.key(0), reward, jnp.zeros(3), 1, 10, strategy, bounds=bounds, gradient=gradient
        )
        return found.mean

    by_upper, by_goal = jax.jacrev(answer, (0, 1))(1.0, 0.5)
    assert_allclose([by_upper, by_goal], [[gradient == "exact", 0, 0], [0, 1, 0]], atol=0.1)
