import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

from relent import SolveError, Status, gaussian
from relent.gaussian import Gaussian, Quadratic


def problem(seed, curvatures):
    random = np.random.default_rng(seed)
    root, axes = random.normal(size=(4, 4)), np.linalg.qr(random.normal(size=(4, 4)))[0]
    skew = np.triu(random.normal(size=(4, 4)))
    policy = Gaussian(random.normal(size=4), root @ root.T + 0.1 * np.eye(4))
    return policy, Quadratic(axes * curvatures @ axes.T + skew - skew.T, random.normal(size=4), 3.0)


@pytest.mark.parametrize("curvatures", [[-1, -2, -3, -1e3], [2, -1, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0]])
@pytest.mark.parametrize("radius", [1e-3, 1.0, 20.0])
def test_the_verbs_agree_with_adding_natural_parameters(curvatures, radius):
    policy, reward = problem(0, curvatures)
    best = gaussian.maximize(policy, reward, radius)
    multiplier, matrix, vector = float(best.multiplier), np.asarray(reward.matrix), np.asarray(reward.vector)
    precision = np.linalg.inv(policy.covariance)
    covariance = np.linalg.inv(precision - multiplier * (matrix + matrix.T))
    mean = covariance @ (precision @ np.asarray(policy.mean) + multiplier * vector)
    expected_reward = mean @ matrix @ mean + vector @ mean + 3 + np.trace(matrix @ covariance)
    assert best.status == Status.SOLVED and multiplier > 0
    assert_allclose(best.policy.mean, mean, 1e-8)
    assert_allclose(best.policy.covariance, covariance, 1e-8)
    assert_allclose([best.divergence, Gaussian(mean, covariance).kl(policy)], radius, 1e-8)
    assert_allclose(best.mean, expected_reward, 1e-8)
    assert_allclose(gaussian.solve(policy, reward, expected_reward).multiplier, multiplier, 1e-7)
    assert_allclose(
        gaussian.log_partition(policy, reward, multiplier), multiplier * expected_reward - radius, 1e-7
    )


def test_diagonal_problems_stay_diagonal_and_agree_with_full_ones():
    mean, variances, curvatures, vector = np.random.default_rng(1).uniform(0.2, 2, (4, 4))
    answers = [
        gaussian.maximize(Gaussian(mean, covariance), Quadratic(matrix, vector), 0.7).policy
        for covariance in (variances, np.diag(variances))
        for matrix in (-curvatures, -np.diag(curvatures))
    ]
    for answer in answers[1:]:
        assert_allclose(answer.mean, answers[0].mean, 1e-12)
        assert_allclose(answer.covariance, np.diag(answers[0].covariance), atol=1e-12)


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
def test_the_rewards_units_do_not_matter_in_float32(scale):
    policy, reward = problem(2, [-1, -2, 0.5, -3])
    single = jax.tree.map(lambda x: x.astype(np.float32), (policy, jax.tree.map(lambda x: x * scale, reward)))
    assert_allclose(
        gaussian.maximize(*single, 1).policy.mean, gaussian.maximize(policy, reward, 1).policy.mean, 1e-4
    )


@pytest.mark.parametrize(
    ("verb", "goal"), [(gaussian.tilt, 0.3), (gaussian.solve, -2.0), (gaussian.maximize, 0.5)]
)
@pytest.mark.slow
def test_second_derivatives_where_every_eigenvalue_repeats(verb, goal):
    inputs = jnp.array([1.0, -0.5, 0.2]), 2 * jnp.eye(3), -jnp.eye(3), jnp.zeros(3), jnp.array(goal)
    (x, unravel), random = ravel_pytree(inputs), np.random.default_rng(0)
    direction, blend = random.normal(size=len(x)), random.normal(size=15)

    def output(x):
        mean, covariance, matrix, vector, goal = unravel(x)
        tilted = verb(Gaussian(mean, covariance), Quadratic(matrix, vector), goal)
        return ravel_pytree((tilted.policy, tilted.multiplier, tilted.divergence, tilted.mean))[0] @ blend

    def slope(x):
        value, linear = jax.linearize(output, x)
        (gradient,) = jax.linear_transpose(linear, x)(1.0)
        return gradient @ direction, (jnp.stack([value, linear(direction)]), gradient)

    # One program gives the derivatives and the values whose differences check them.
    program = jax.jit(jax.grad(slope, has_aux=True))
    second, ((_, forward), gradient) = program(x)
    differences = [(program(x + h)[1][0] - program(x - h)[1][0]) / 2e-5 for h in 1e-5 * np.eye(len(x))]
    assert_allclose(np.stack([gradient, second], 1), differences, 1e-5, 1e-6)
    assert_allclose(forward, gradient @ direction, 1e-10)


def test_a_flat_direction_does_not_make_the_reward_unbounded():
    policy, _ = problem(3, np.zeros(4))
    direction = np.array([0.3, -1.2, 0.7, 0.1])
    reward = Quadratic(-np.outer(direction, direction))
    assert gaussian.solve(policy, reward, 0.1, on_failure="nan").status == Status.INFEASIBLE
    assert_allclose(gaussian.solve(policy, reward, -1e-3).mean, -1e-3, 1e-9)


def test_a_constant_reward_or_a_zero_radius_leaves_the_policy():
    policy, reward = problem(4, [-1, -1, -1, -1])
    constant = Quadratic(np.zeros((4, 4)), 0, 2)
    gradient = jax.jit(jax.grad(lambda *inputs: gaussian.maximize(*inputs).mean, (0, 1, 2)))
    for given, radius, status in ((constant, 1.0, Status.BOUNDARY), (reward, 0.0, Status.SOLVED)):
        tilted = gaussian.maximize(policy, given, radius)
        assert tilted.status == status
        assert_allclose(tilted.policy.covariance, policy.covariance, 1e-12)
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradient(policy, given, radius)))
    assert gaussian.solve(policy, constant, 2).ok
    assert gaussian.solve(policy, constant, 2.1, on_failure="nan").status == Status.INFEASIBLE


@pytest.mark.parametrize(
    ("verb", "variance", "goal", "status", "message"),
    [
        (gaussian.tilt, 1, -0.5, Status.INVALID_INPUT, "cannot be normalized"),
        (gaussian.tilt, -1, 0.1, Status.INVALID_INPUT, "positive definite"),
        (gaussian.solve, 1, 0.5, Status.INFEASIBLE, "extreme value"),
        (gaussian.maximize, 1, -1, Status.INVALID_INPUT, "radius must"),
        (gaussian.maximize, 1, 1e4, Status.NOT_CONVERGED, "cannot hold"),
    ],
)
def test_failures(verb, variance, goal, status, message):
    policy, reward = Gaussian(1, variance), Quadratic(-1)
    failed = verb(policy, reward, goal, on_failure="nan")
    assert failed.status == status and not failed.ok and np.isnan(failed.policy.mean).all()
    assert verb(policy, reward, goal, on_failure="base").policy.mean == 1
    with pytest.raises(SolveError, match=message):
        verb(policy, reward, goal, on_failure="raise")
    with pytest.raises(SolveError, match=message):
        verb(policy, reward, goal)


def test_a_divergent_integral_has_an_infinite_log_partition():
    assert gaussian.log_partition(Gaussian(1, 1), Quadratic(-1), -0.5) == np.inf


def test_a_masked_failure_leaves_a_shared_gradient_exact():
    def total(mean, targets):
        tilted = jax.vmap(lambda c: gaussian.solve(Gaussian(mean, 1.0), Quadratic(-1), c))(targets)
        return jnp.sum(jnp.where(tilted.ok, tilted.divergence, 0))

    gradient = jax.jit(jax.grad(total))
    assert_allclose(gradient(1.0, jnp.array([-0.5, 3.0])), gradient(1.0, jnp.array([-0.5, -0.5])) / 2, 1e-12)
