"""Searches with x64 off, fed from the host. `tests/search` has the other strategies in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from relent import gaussian, search

KEY = jax.random.key(0)
STRATEGY = search.default_strategy(6)


def go(mean, std, reward, generations, seed=0, repair=np.asarray):
    state = STRATEGY.init(np.full(6, mean), std)
    for key in jax.random.split(jax.random.key(seed), generations):
        samples = repair(np.asarray(STRATEGY.ask(key, state)))
        state, _ = STRATEGY.tell(state, samples, reward(samples.astype(float)))
    return state


def clip(samples):
    return np.clip(samples, 0, 1)


def sphere(samples):
    return -np.sum((samples - 1) ** 2, axis=1)


def test_default_search_with_clipped_candidates_finds_an_optimum_inside_the_box():
    best = np.array([0.02, 0.98, 0.01, 0.5, 0.97, 0.05])

    def reward(x):
        return -(((x - best) * np.logspace(0, 2, 6)) ** 2).sum(1)

    for seed in range(8):
        state = go(0.5, 0.25, reward, 300, seed, clip)
        assert np.abs(state.mean - best).max() < 1e-3


@pytest.mark.parametrize("scale", [1e60, 1e-60])
def test_ranks_of_float64_rewards_survive_float32(scale):
    assert_allclose(go(0, 1, lambda x: scale * sphere(x), 100).mean, 1, atol=1e-2)


def test_integer_rewards_keep_their_last_digits():
    def whole(x):
        return np.round(1000 * sphere(x)).astype(np.int64)

    assert_array_equal(go(0, 1, lambda x: 2**62 + whole(x), 4).mean, go(0, 1, whole, 4).mean)


def test_big_endian_input_is_read_by_value():
    def swapped(x):
        return np.asarray(x).astype(x.dtype.newbyteorder(">"))

    state = go(0, 1, sphere, 1)
    samples = np.asarray(STRATEGY.ask(KEY, state))
    for rewards in (sphere(samples), np.arange(len(samples))):
        given = state, samples, rewards
        jax.tree.map(assert_array_equal, STRATEGY.tell(*given), STRATEGY.tell(*jax.tree.map(swapped, given)))


def test_rewards_are_matched_to_the_candidates_index():
    state = go(0, 1, sphere, 1)
    samples = pd.DataFrame(np.asarray(STRATEGY.ask(KEY, state))).rename(index=str)
    rewards = sphere(samples)
    found, _ = STRATEGY.tell(state, samples, rewards.sort_values())
    assert_array_equal(found.mean, STRATEGY.tell(state, samples.to_numpy(), rewards.to_numpy())[0].mean)
    with pytest.raises(ValueError, match="another index"):
        STRATEGY.tell(state, samples, rewards.add_prefix("x"))

    policy = gaussian.Gaussian(np.zeros(6), 1)
    found, _ = search.update(policy, samples, rewards.sort_values())
    assert_allclose(found.mean, search.update(policy, samples, rewards)[0].mean, atol=1e-5)
    with pytest.raises(ValueError, match="another index"):
        search.update(policy, samples, rewards, base_weights=-rewards.add_prefix("x"))
    with pytest.raises(ValueError, match="cannot match"):
        jax.jit(lambda x: search.update(policy, x, rewards, base_weights=-rewards))(samples.to_numpy())


def aligned(values):
    """A copy that JAX on a CPU uses in place."""
    memory = np.empty(values.nbytes + 64, np.uint8)
    buffer = np.ndarray(values.shape, values.dtype, memory.data, offset=-memory.ctypes.data % 64)
    buffer[...] = values
    return buffer


def test_buffers_may_be_reused_once_a_call_has_returned():
    state = go(0, 1, sphere, 1)
    samples, mean = np.asarray(STRATEGY.ask(KEY, state)), np.ones(6, np.float32)
    policy, rewards = gaussian.Gaussian(np.zeros(6), 1), sphere(samples)
    for call, arrays in (
        (STRATEGY.init, (mean, mean)),
        # The second generation waits for the first, so it reads its arguments late.
        (lambda *given: STRATEGY.tell(STRATEGY.tell(state, *given)[0], *given), (samples, rewards)),
        (lambda *given: search.update(policy, *given)[0], (samples, rewards)),
    ):
        expected = jax.device_get(call(*arrays))
        for _ in range(10):
            buffers = [aligned(array) for array in arrays]
            found = call(*buffers)
            for buffer in buffers:
                buffer[...] = 7
            jax.tree.map(assert_array_equal, found, expected)


def test_search_takes_more_than_46338_parameters():
    result = search.run(KEY, lambda key, x: -jnp.sum(x**2), jnp.ones(50_000), 0.01, generations=2)
    assert np.sum(result.mean**2) < 50_000


def test_a_fresh_state_can_be_donated_and_rewards_made_in_the_same_jit_still_tie():
    strategy, mean = search.Reps(covariance="diagonal"), jnp.zeros(6)
    samples = np.asarray(STRATEGY.ask(KEY, STRATEGY.init(mean, 1)))
    tell = jax.jit(lambda state, a, b: strategy.tell(state, samples, a * b)[0], donate_argnums=0)
    for a, b in np.random.default_rng(0).normal(size=(5, 2, 1)).astype(np.float32).repeat(len(samples), 2):
        assert_array_equal(tell(strategy.init(mean, 1), a, b).mean, 0)
    assert tell(strategy.init(mean, 1), samples[:, 0], abs(b)).mean[0] > 0


@pytest.mark.parametrize("strategy", [STRATEGY, search.Reps(), search.ContextualReps()])
def test_no_two_leaves_of_a_fresh_state_share_memory(strategy):
    mean = jnp.zeros(6)
    leaves = [leaf for leaf in jax.tree.leaves((mean, strategy.init(mean, 1))) if leaf.size]
    assert len({leaf.unsafe_buffer_pointer() for leaf in leaves}) == len(leaves)
