"""Smoothed derivatives against closed forms, and against finite differences of the expected outcome."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

from relent import gaussian, search
from relent.gaussian import Gaussian

KEY = jax.random.key(0)


@pytest.mark.parametrize("mirrored", [False, True])
def test_the_mean_of_four_step_rewards_has_an_unbiased_derivative(mirrored):
    direction, mean, factor = np.array([1.0, -2.0]), np.array([0.5, -0.5]), np.array([[1.0, 0], [0.5, 0.8]])

    def chance(mean, factor, key):
        policy = Gaussian(mean, factor @ factor.T)
        samples = policy.sample(key, 4)
        if mirrored:
            samples = samples.at[1::2].set(2 * mean[None] - samples[::2])
        return search.smooth(policy, samples, jnp.where(samples @ direction > 0, 101.0, 100.0)).mean()

    found = jax.jit(jax.vmap(jax.grad(chance, (0, 1)), (None, None, 0)))(
        mean, factor, jax.random.split(KEY, 50_000)
    )
    deviation = np.linalg.norm(direction @ factor)
    level = direction @ mean / deviation
    slope = norm.pdf(level) * direction / deviation
    assert_allclose(found[0].mean(axis=0), slope, atol=0.008)
    assert_allclose(
        found[1].mean(axis=0), -level * np.outer(slope, direction @ factor) / deviation, atol=0.015
    )


def test_each_reward_follows_its_quadratic_and_failed_ones_are_left_out():
    matrix = np.array([[-1.0, 0.4], [0.4, -0.5]], np.float32)

    def rewards(mean):
        policy = Gaussian(mean, [1.0, 4.0])
        samples = policy.sample(KEY, 20_000)
        own = 1e30 * jnp.sum(samples @ matrix * samples, axis=1)
        return search.smooth(policy, samples.at[0].set(jnp.nan), own.at[1].set(jnp.nan)), own

    (found, own), (change, exact) = jax.jit(lambda mean: jax.jvp(rewards, (mean,), (mean,)))(jnp.ones(2))
    assert_array_equal(found[2:], own[2:])
    assert_array_equal(change[:2], 0)
    assert np.std(np.asarray(change - exact)[2:] / 1e30) < 0.05 * np.std(np.asarray(exact) / 1e30)


def test_an_update_has_the_derivative_of_the_closed_form_although_the_reward_is_rough():
    reward = gaussian.Quadratic([[-1.0, 0.3], [0.3, -0.5]], [1.0, 0.0])

    def start(inputs):
        return Gaussian(inputs[:2], jnp.exp(inputs[2:4]))

    @jax.jit
    @jax.jacfwd
    def sampled(inputs):
        samples = start(inputs).sample(KEY, 50_000)
        rewards = reward(samples) + 0.01 * jnp.sin(1e4 * samples[:, 0])
        return search.update(start(inputs), samples, rewards, inputs[4], gradient="smoothed")[0].mean

    def closed(inputs):
        # The tilt of a Gaussian by a quadratic, with its multiplier found on a grid.
        mean, variances, multipliers = inputs[:2], np.exp(inputs[2:4]), np.linspace(0, 2, 2001)[:, None, None]
        covariances = np.linalg.inv(np.diag(1 / variances) - 2 * multipliers * np.asarray(reward.matrix))
        means = (covariances @ ((mean / variances)[:, None] + multipliers * np.array([[1.0], [0.0]])))[..., 0]
        spread = (np.diagonal(covariances, 0, 1, 2) + (means - mean) ** 2) @ (1 / variances)
        divergences = (spread - 2 + np.log(variances.prod() / np.linalg.det(covariances))) / 2
        return np.array([np.interp(inputs[4], divergences, column) for column in means.T])

    inputs = np.array([2.0, -1.0, 0.0, 0.3, 0.3])
    differences = [(closed(inputs + step) - closed(inputs - step)) / 0.02 for step in 0.01 * np.eye(5)]
    assert_allclose(sampled(inputs), np.transpose(differences), atol=0.05)


def terraces(x):
    """A bowl cut into steps, in NumPy, which fails beyond a wall."""
    return np.where(x[..., 1] > 2, np.nan, -np.floor(4 * np.sum((x - 1.5) ** 2, axis=-1))).astype(np.float32)


def on_terraces(make, gradient, inputs, key):
    def reward(key, x):
        height = jax.pure_callback(terraces, jax.ShapeDtypeStruct((), x.dtype), x, vmap_method="expand_dims")
        return height + inputs[3]

    strategy = make(jnp.exp(inputs[2]))
    result = search.run(
        key, reward, inputs[0] * jnp.ones(3), jnp.exp(inputs[1]), 3, strategy, gradient=gradient
    )
    return jnp.stack([result.mean[0], result.history.mean_reward[-1] / 10, result.state.best[0]])


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(search.Reps, 16, covariance="diagonal"),
        pytest.param(functools.partial(search.Reps, 16, shaping="linear"), marks=pytest.mark.slow),
    ],
    ids=["rank", "linear"],
)
def test_a_search_through_a_callback_has_about_the_derivative_of_its_expectation(make):
    @jax.jit
    def derive(inputs, change):
        def outcomes(inputs):
            return jax.vmap(on_terraces, (None, None, None, 0))(make, "smoothed", inputs, keys)

        keys = jax.random.split(KEY, 1000)
        return jax.jvp(outcomes, (inputs,), (change,))

    inputs = np.array([-1, -0.5, -0.7, 0], np.float32)
    for change in np.eye(4, dtype=np.float32):
        below, above = (derive(inputs + step * change, change)[0].mean(axis=0) for step in (-0.2, 0.2))
        found = derive(inputs, change)[1]
        # The estimate is biased: in the deviation it is about a third too large.
        assert_allclose(found.mean(axis=0), (above - below) / 0.4, 0.4, 0.05)
        assert np.all(np.less(found.std(axis=0), [1, 5, 1]))


def test_the_values_are_those_of_an_exact_search():
    def reward(key, x):
        return jnp.where(x[0] > 1, jnp.nan, jax.random.normal(key) - jnp.sum(x**2))

    exact, smoothed = (
        search.run(KEY, reward, [1.0, 2.0], 1, 10, gradient=way) for way in ("exact", "smoothed")
    )
    jax.tree.map(assert_array_equal, exact, smoothed)


@pytest.mark.slow
def test_the_values_are_those_of_an_exact_update():
    policy = Gaussian([1.0, 2.0], 1.0)
    samples, update = policy.sample(KEY, 40), jax.jit(search.update, static_argnames="gradient")
    found = (
        update(policy, samples, -jnp.sum(samples**2, axis=1), gradient=way) for way in ("exact", "smoothed")
    )
    jax.tree.map(assert_array_equal, *found)


@pytest.mark.slow
def test_the_default_search_forgets_its_start_and_follows_a_captured_goal():
    def answer(start, goal, key):
        def reward(key, x):
            return -jnp.sum(jnp.arange(1.0, 4.0) * (x - goal) ** 2)

        return search.run(key, reward, start, 1.0, 12, gradient="smoothed").mean[0]

    derive = jax.jit(jax.grad(answer, (0, 1)))
    for key in jax.random.split(KEY, 4):
        assert_allclose(derive(jnp.zeros(3), jnp.ones(3), key), [[0, 0, 0], [1, 0, 0]], atol=0.02)


@pytest.mark.slow
def test_the_derivative_stays_small_when_noise_has_stalled_a_long_search():
    def answer(start, key):
        def reward(key, x):
            return jnp.sin(1e4 * jnp.sum(x)) - jnp.sum((x - 1) ** 2)

        return search.run(key, reward, start, 1.0, 60, search.Reps(), gradient="smoothed").mean[0]

    found = jax.jit(jax.vmap(jax.grad(answer), (None, 0)))(jnp.zeros(5), jax.random.split(KEY, 128))
    assert 0 < np.sqrt(np.mean(found**2)) < 0.5


@pytest.mark.slow
def test_rewards_that_nearly_tie_above_a_cliff_leave_an_update_bounded():
    @jax.jit
    def derive(gap):
        def moved(mean):
            policy = Gaussian(mean, 1.0)
            samples = policy.sample(KEY, 64)
            rewards = jnp.where(samples[:, 0] < -1, -1, gap * samples[:, 1])
            return search.update(policy, samples, rewards, gradient="smoothed")[0].mean

        return jax.jacfwd(moved)(jnp.zeros(2))

    assert np.abs(derive(1e-6)).max() < 2
    assert_allclose(derive(1e-6), derive(1e-3), atol=1e-3)
