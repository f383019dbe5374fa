import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from relent import ChiSquared, SolveError, Status, gaussian, maximize, search
from relent.gaussian import Gaussian

POLICY = Gaussian([1.0, -1.0], [[1.0, 0.3], [0.3, 2.0]])
SAMPLES = np.random.default_rng(0).multivariate_normal(POLICY.mean, POLICY.covariance, 32)
REWARDS = -np.sum(SAMPLES**2, axis=1)


def assert_same(found, expected, tolerance=1e-10):
    jax.tree.map(lambda a, b: assert_allclose(a, b, tolerance, tolerance), found, expected)


def test_rate_one_is_the_maximum_likelihood_fit():
    policy, solution = search.update(POLICY, SAMPLES, REWARDS, 0.5, covariance_rate=1)
    weights = np.asarray(solution.weights)
    covariance = np.cov(SAMPLES.T, aweights=weights, bias=True)
    assert_allclose(weights @ np.log(32 * weights), 0.5)
    assert_same(policy, Gaussian(weights @ SAMPLES, covariance))
    diagonal, _ = search.update(
        Gaussian(POLICY.mean, 1), SAMPLES.tolist(), REWARDS.tolist(), covariance_rate=1
    )
    assert_allclose(diagonal.covariance, np.diag(covariance))


def test_the_sampled_example_approaches_its_closed_form():
    base, reward = Gaussian([1.0], [[1.0]]), gaussian.Quadratic([[-1.0]])
    exact = gaussian.solve(base, reward, -0.5)

    def errors(key, n):
        samples = base.sample(key, n)
        policy, solution = search.update(base, samples, reward(samples), target=-0.5)
        found = policy.mean[0], policy.covariance[0, 0], solution.multiplier, solution.divergence
        wanted = exact.policy.mean[0], exact.policy.covariance[0, 0], exact.multiplier, exact.divergence
        return jnp.array(found) / jnp.array(wanted) - 1

    keys = jax.random.split(jax.random.key(0), 16)
    few, many = (
        np.abs(jax.jit(jax.vmap(errors, (0, None)), static_argnums=1)(keys, n)) for n in (500, 50_000)
    )
    assert np.all(many.mean(axis=0) < 0.015)
    assert np.all(many.mean(axis=0) < few.mean(axis=0) / 4)


def test_repeated_updates_with_fewer_samples_than_dimensions_make_progress():
    def step(policy, key):
        samples = policy.sample(key, 8)
        return search.update(policy, samples, -jnp.sum(samples**2, axis=1))[0], None

    start = Gaussian(np.full(10, 3, np.float32), np.eye(10, dtype=np.float32))
    policy, _ = jax.lax.scan(step, start, jax.random.split(jax.random.key(0), 300))
    assert policy.covariance.dtype == np.float32
    assert np.linalg.eigvalsh(policy.covariance).min() > 0
    assert np.linalg.norm(policy.mean) < 0.05 * np.linalg.norm(start.mean)


@pytest.mark.parametrize("goal", ["radius", "target"])
def test_derivatives_in_the_policy_the_samples_the_rewards_and_the_goal(goal):
    @jax.jit
    def updated(policy, samples, rewards, value):
        return search.update(policy, samples, rewards, **{goal: value})[0]

    value = {"radius": 0.4, "target": -2.0}[goal]
    check_grads(updated, (POLICY, jnp.array(SAMPLES), jnp.array(REWARDS), value), order=1, eps=1e-6)


def test_a_failed_solve_leaves_the_policy():
    with pytest.raises(SolveError):
        search.update(POLICY, SAMPLES, REWARDS, target=1.0)

    def total(rewards):
        policy, solution = search.update(POLICY, SAMPLES, rewards, target=1.0)
        return jnp.sum(policy.covariance), (policy, solution.status)

    gradient, (policy, status) = jax.jit(jax.grad(total, has_aux=True))(REWARDS)
    assert status == Status.INFEASIBLE and np.all(gradient == 0)
    assert_same(policy, POLICY, 0)


def test_a_sample_that_is_not_finite_fails_unless_it_is_padding():
    samples, base = SAMPLES.copy(), np.r_[0.0, np.ones(31)]
    samples[0, 1] = np.nan
    with pytest.raises(SolveError, match="samples are not finite"):
        search.update(POLICY, samples, REWARDS)
    padded, _ = search.update(POLICY, samples, REWARDS, base_weights=base)
    assert_same(padded, search.update(POLICY, SAMPLES, REWARDS, base_weights=base)[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"samples": SAMPLES.T}, "samples must have shape"),
        ({"rewards": REWARDS[1:]}, "rewards must have shape"),
        ({"radius": 1, "target": 1}, "not both"),
        ({"covariance_rate": 1.5}, "covariance_rate"),
        ({"gradient": None}, "gradient must be"),
        ({"drop_nan": True, "base_weights": [1, 2]}, "base_weights must have shape"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        search.update(POLICY, **{"samples": SAMPLES, "rewards": REWARDS} | arguments)


def test_the_keywords_reach_the_solver():
    keywords = {
        "subject_to": (SAMPLES[:, 0], 0.8),
        "base_log_weights": np.linspace(0, 1, 32),
        "divergence": ChiSquared(),
    }
    _, solution = search.update(POLICY, SAMPLES, REWARDS, 0.3, **keywords)
    assert_same(solution.weights, maximize(REWARDS, 0.3, **keywords).weights)
    with pytest.raises(TypeError, match="subject_to goes with radius"):
        search.update(POLICY, SAMPLES, REWARDS, target=-2.0, **keywords)


def with_gradient(update):
    def score(*inputs):
        policy = update(*inputs)
        return jnp.sum(policy.mean) + jnp.sum(policy.covariance**2), policy

    return jax.jit(jax.grad(score, (0, 1, 2), has_aux=True))


@pytest.fixture(scope="module")
def on_one_device():
    return with_gradient(lambda *inputs: search.update(*inputs)[0])(POLICY, SAMPLES, REWARDS)


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_sharded_samples_give_the_same_update_without_being_gathered(kind, on_one_device):
    mesh = jax.make_mesh((4,), ("n",), (AxisType.Auto if kind == "auto" else AxisType.Explicit,))

    def update(*inputs):
        return search.update(*inputs, axis_name="n" if kind == "shard_map" else None)[0]

    if kind == "shard_map":
        update = jax.shard_map(update, mesh=mesh, in_specs=(P(), P("n"), P("n")), out_specs=P())
    inputs = POLICY, *jax.device_put((SAMPLES, REWARDS), NamedSharding(mesh, P("n")))
    with jax.set_mesh(mesh):
        program = with_gradient(update).lower(*inputs).compile()
        assert_same(program(*inputs), on_one_device)
    assert "all-gather" not in program.as_text() and "all-to-all" not in program.as_text()


@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
@pytest.mark.slow
def test_a_smoothed_update_of_sharded_samples_is_that_of_one_device(kind):
    mesh = jax.make_mesh((4,), ("n",), (AxisType.Explicit,))
    inputs = POLICY, SAMPLES, np.r_[np.nan, REWARDS[1:]]

    def update(*inputs, axis_name=None):
        return search.update(*inputs, axis_name=axis_name, drop_nan=True, gradient="smoothed")[0]

    expected = with_gradient(update)(*inputs)
    if kind == "shard_map":
        local = functools.partial(update, axis_name="n")
        update = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("n"), P("n")), out_specs=P())
    with jax.set_mesh(mesh):
        assert_same(with_gradient(update)(POLICY, *jax.device_put(inputs[1:], P("n"))), expected, 1e-8)


def spoilt():
    samples, rewards = SAMPLES.copy(), REWARDS.copy()
    samples[0, 1], samples[1, 0], rewards[2] = np.nan, np.inf, np.nan
    return samples, rewards


@pytest.mark.parametrize("gradient", ["exact", pytest.param("smoothed", marks=pytest.mark.slow)])
def test_dropped_samples_are_as_if_removed_in_values_and_derivatives(gradient):
    dropping = with_gradient(lambda *inputs: search.update(*inputs, drop_nan=True, gradient=gradient)[0])
    (policy, *per_sample), updated = dropping(POLICY, *spoilt())
    removed = with_gradient(lambda *inputs: search.update(*inputs, gradient=gradient)[0])
    assert_same(
        ((policy, *(x[3:] for x in per_sample)), updated), removed(POLICY, SAMPLES[3:], REWARDS[3:]), 1e-8
    )
    assert all(np.all(x[:3] == 0) for x in per_sample)


def test_dropping_keeps_the_other_base_weights_and_their_labels():
    (samples, rewards), logs = spoilt(), np.linspace(0, 2, 32)
    expected, _ = search.update(POLICY, SAMPLES, REWARDS, base_log_weights=np.r_[[-np.inf] * 3, logs[3:]])
    rewards, logs = (pd.Series(x, [f"rollout {i}" for i in range(32)]) for x in (rewards, logs))
    found, _ = search.update(POLICY, samples, rewards, base_log_weights=logs[::-1], drop_nan=True)
    assert_same(found, expected)
