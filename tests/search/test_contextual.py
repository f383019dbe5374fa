import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from relent import search

GAIN = np.array([[1.0, -2.0, 0.5], [0.0, 1.0, 3.0]])
OFFSET = np.array([0.5, 0.0, -1.0])
STRATEGY = search.ContextualReps()


def learn(observe, spoil=lambda rewards: rewards, generations=150, repair=np.asarray):
    """Learn `OFFSET + situation · GAIN` from what is observed of situations that differ greatly in worth."""
    random, state = np.random.default_rng(0), STRATEGY.init([0, 0, 0], 2)
    for generation in range(generations):
        situations = random.uniform(-1, 1, (64, 2))
        contexts = observe(situations)
        samples = repair(np.asarray(STRATEGY.ask(jax.random.key(generation), state, contexts)))
        misses = np.sum((samples - OFFSET - situations @ GAIN) ** 2, axis=1)
        worth = 100 * situations[:, 0] - 30 * situations[:, 1] ** 2
        state, info = STRATEGY.tell(state, samples, spoil(worth - misses), contexts)
    return state, info


def with_irrelevant(situations):
    return np.c_[situations, np.sin(1e3 * situations)]


def scaled(situations):
    return with_irrelevant(situations) * [1e-3, 50, 1, 1e4] + [7, -1e3, 0, 0]


def redundant(situations):
    return np.c_[situations, np.ones(len(situations)), situations.sum(axis=1)]


@pytest.mark.parametrize("observe", [with_irrelevant, scaled, redundant])
@pytest.mark.slow
def test_it_learns_the_linear_map(observe):
    state, _ = learn(observe)
    situations = np.random.default_rng(1).uniform(-1, 1, (5, 2))
    assert_allclose(state.mean_at(observe(situations)), OFFSET + situations @ GAIN, atol=1e-2)
    assert_allclose(state.mean_at(observe(situations)[0]), state.mean_at(observe(situations))[0])


def test_clipped_candidates_and_huge_rewards_lead_to_the_best_policy_within_the_bounds():
    def clip(x):
        return x.clip([2, -10, -10], [3, -4, 10])

    state, _ = learn(with_irrelevant, lambda rewards: 1e200 * rewards, repair=clip)
    situations = np.random.default_rng(1).uniform(-1, 1, (5, 2))
    assert_allclose(state.mean_at(with_irrelevant(situations)), clip(OFFSET + situations @ GAIN), atol=1e-2)


def test_failed_episodes_and_generations_are_survived():
    state, info = learn(with_irrelevant, lambda rewards: np.where(np.arange(64) < 2, np.nan, rewards))
    assert info.failures == 2
    assert_allclose(state.gain[:2], GAIN, atol=2e-2)
    for value in (np.nan, np.inf, 1.0):
        state, _ = learn(with_irrelevant, lambda rewards: np.full(64, value), 3)  # noqa: B023
        assert_array_equal(state.gain, 0)
        assert_allclose(state.std, 2)


def test_the_contexts_shape_is_checked():
    state = STRATEGY.init([0, 0, 0], 1, context_size=2)
    with pytest.raises(ValueError, match=r"contexts must have shape \(population, 2\)"):
        STRATEGY.ask(jax.random.key(0), state, np.ones((9, 3)))
    with pytest.raises(ValueError, match="at least 6"):
        STRATEGY.tell(state, np.ones((4, 3)), np.ones(4), np.ones((4, 2)))
