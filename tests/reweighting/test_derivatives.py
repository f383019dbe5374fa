"""Derivatives against finite differences, and their conventions where there are none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

import relent
from relent import Between
from tests.reweighting.support import DIVERGENCES

RNG = np.random.default_rng(0)
VALUES, BASE, TABLE = RNG.normal(size=12), RNG.uniform(0.5, 2, 12), RNG.normal(size=(12, 3))
MU = BASE / BASE.sum()


def outputs(solution):
    finite_logs = jnp.where(solution.weights > 0, solution.log_weights, 0)
    return ravel_pytree(solution._replace(log_weights=finite_logs)[:8])[0]


def check_two_orders(function, *args, every_mode=False):
    """Central differences of all float outputs in one direction, against forward over reverse mode."""
    point, unravel = ravel_pytree(args)
    rng = np.random.default_rng(1)
    direction = rng.normal(size=point.shape)

    def flat(x):
        return outputs(function(*unravel(x)))

    mixture = rng.normal(size=jax.eval_shape(flat, point).shape)
    gradient = jax.grad(lambda x: (lambda y: (y @ mixture, y))(flat(x)), has_aux=True)
    both = jax.jit(lambda x: jax.jvp(gradient, (x,), (direction,)))
    (slope, _), (bend, change) = both(point)
    ahead, behind = both(point + 2e-6 * direction)[0], both(point - 2e-6 * direction)[0]
    assert np.isfinite(bend).all() and np.abs(bend).max() > 1e-3
    np.testing.assert_allclose(change, (ahead[1] - behind[1]) / 4e-6, rtol=1e-5, atol=1e-6)
    assert slope @ direction == pytest.approx(float(change @ mixture), rel=1e-9)
    np.testing.assert_allclose(bend, (ahead[0] - behind[0]) / 4e-6, rtol=1e-4, atol=1e-5)
    if every_mode:
        np.testing.assert_allclose(
            jax.jit(jax.grad(lambda x: gradient(x)[0] @ direction))(point), bend, rtol=1e-8, atol=1e-10
        )

        def forward(x):
            return jax.jvp(flat, (x,), (direction,))[1] @ mixture

        assert jax.jit(lambda x: jax.jvp(forward, (x,), (direction,))[1])(point) == pytest.approx(
            float(bend @ direction), rel=1e-8
        )


@pytest.mark.parametrize(
    ("verb", "goal"), [(relent.solve, 0.3), (relent.maximize, 0.2), (relent.temper, 0.7), (relent.tilt, 0.8)]
)
def test_kl_verbs_in_every_mode(verb, goal):
    check_two_orders(lambda x, g, w: verb(x, g, base_weights=w), VALUES, goal, BASE, every_mode=True)


@pytest.mark.parametrize(
    ("verb", "goal", "name"),
    [
        (relent.solve, 0.6, "chi"),
        (relent.maximize, 0.2, "alpha-1"),
        (relent.temper, 0.85, "bounded"),
        (relent.tilt, 0.8, "logit"),
        (relent.maximize, 0.1, "bounded"),
    ],
)
@pytest.mark.slow
def test_other_divergences_with_their_parameters(verb, goal, name):
    def function(values, goal, logs, divergence):
        return verb(values, goal, base_log_weights=logs, divergence=divergence)

    check_two_orders(function, VALUES, goal, np.log(BASE), DIVERGENCES[name][0])


def test_parameters_of_a_generator():
    def function(values, power):
        return relent.solve(
            values, 0.3, divergence=relent.Generator(Partial(lambda p, x: x**p - jnp.log(x), power))
        )

    check_two_orders(function, VALUES, 1.7)


@pytest.mark.parametrize(
    "name", ["kl", "reverse", "chi", "hellinger", "alpha1.5", "bounded", "logit", "generator"]
)
@pytest.mark.slow
def test_columns_with_binding_slack_soft_and_redundant_targets(name):
    def function(table, shift, base, softness, divergence):
        values = jnp.concatenate([table, table[:, :1] * 2 + 1, table[:, :1] ** 2, jnp.ones((12, 1))], axis=1)
        c = MU @ TABLE + shift
        lower = jnp.array([c[0], c[1], -jnp.inf, c[0] * 2 + 1, -5, 1])
        upper = jnp.array([c[0], jnp.inf, c[2], c[0] * 2 + 1, 50, 1])
        target = Between(lower, upper, jnp.zeros(6).at[2].set(softness))
        solution = relent.solve(values, target, base_weights=base, divergence=divergence)
        # The multipliers of redundant columns are not unique, but what they add up to is.
        unique = solution.multiplier[:3].at[0].add(2 * solution.multiplier[3])
        return solution._replace(multiplier=unique, normalizer=solution.normalizer - solution.multiplier[3])

    shift = np.array([0.15, 0.2, -0.4])
    check_two_orders(function, TABLE, shift, BASE, 0.2, DIVERGENCES[name][0], every_mode=name == "kl")


@pytest.mark.parametrize("name", ["kl", "chi"])
@pytest.mark.slow
def test_groups_and_subject_to(name):
    keywords = {"divergence": DIVERGENCES[name][0]}
    check_two_orders(
        lambda q, r, w: relent.maximize(q, r, grouped=True, base_weights=w, **keywords), TABLE.T, 0.3, BASE
    )

    def constrained(rewards, radius, table, target, base):
        return relent.maximize(rewards, radius, subject_to=(table, target), base_weights=base, **keywords)

    check_two_orders(constrained, VALUES, 0.3, TABLE, MU @ TABLE + 0.1, BASE)


@pytest.mark.slow
def test_a_radius_that_admits_the_linear_program_has_its_derivatives():
    def function(rewards, table, limit, base):
        target = Between(jnp.array([limit[0], -jnp.inf, -9]), jnp.array([limit[0], limit[1], 9]))
        solution = relent.maximize(rewards, 50.0, subject_to=(table, target), base_weights=base)
        large = solution.weights > 1e-6
        return solution._replace(
            multiplier=0.0, normalizer=0.0, log_weights=jnp.where(large, solution.log_weights, 0)
        )

    check_two_orders(function, VALUES, TABLE, (MU @ TABLE - 0.2)[:2], BASE)


def test_cvar_is_differentiable_in_its_losses_and_level():
    def function(losses, base, cap):
        solution = relent.maximize(
            losses, jnp.inf, base_weights=base, divergence=relent.Bounded(relent.KL(), 0, cap)
        )
        return solution._replace(multiplier=0.0, normalizer=0.0)

    check_two_orders(function, VALUES, BASE, 3.3)


def test_duplicated_columns_share_the_derivative():
    def mean_square(target):
        return relent.solve(np.c_[VALUES, VALUES], target).weights @ VALUES**2

    alone = jax.grad(lambda target: relent.solve(VALUES, target).weights @ VALUES**2)(0.3)
    np.testing.assert_allclose(jax.grad(mean_square)(jnp.full(2, 0.3)), [alone / 2] * 2, rtol=1e-8)


@pytest.mark.parametrize("name", ["kl", "chi"])
def test_derivative_in_a_zero_base_weight_is_one_sided(name):
    def function(weight):
        base = jnp.asarray(BASE).at[2].set(weight)
        solution = relent.maximize(VALUES, 0.2, base_weights=base, divergence=DIVERGENCES[name][0])
        return jnp.append(solution.weights, jnp.array([solution.mean, solution.multiplier]))

    expected = (4 * function(1e-5) - function(2e-5) - 3 * function(0.0)) / 2e-5
    np.testing.assert_allclose(jax.jacrev(function)(0.0), expected, atol=1e-7)


@pytest.mark.parametrize("verb", [relent.solve, relent.maximize, relent.temper])
@pytest.mark.parametrize("name", ["kl", "hellinger"])
def test_degenerate_problems_have_finite_derivatives(verb, name):
    def loss(values, goal, base):
        solution = verb(values, goal, base_weights=base, divergence=DIVERGENCES[name][0])
        return (
            solution.weights @ np.arange(6.0) + solution.divergence + solution.mean + solution.effective_size
        )

    @jax.jit
    def second_order(*args):
        return jax.jvp(
            jax.grad(loss, (0, 1, 2)), args, (np.arange(6.0), np.float64(1), np.cos(np.arange(6.0)))
        )

    rows = [[1.0] * 6, [0, 1, 1, 0, 1, 0], [0, 1, 2, 2, 0.5, np.nan], [0, 1, 2, 2, 0.5, 1e300]]
    goals = {relent.solve: [1.0], relent.maximize: [0.0, 0.1, 50.0], relent.temper: [1.0, 0.7, 0.01]}[verb]
    for row in rows:
        for goal in goals:
            first, second = second_order(
                np.array(row, float), np.float64(goal), np.array([1.0, 2, 1, 1, 3, 0])
            )
            assert np.isfinite(ravel_pytree((first, second))[0]).all()
            assert first[0][5] == 0


def test_derivatives_hold_at_extreme_scales_in_float32():
    def loss(values, scale):
        return relent.maximize(values * scale, 0.3).weights @ jnp.arange(12, dtype=values.dtype)

    expected = jax.grad(loss)(VALUES, 1.0)
    for scale in (1e-25, 1e25):
        np.testing.assert_allclose(jax.grad(loss)(VALUES.astype(np.float32), scale), expected, atol=1e-4)


@pytest.mark.parametrize("columns", [False, True])
@pytest.mark.slow
def test_a_failed_member_spoils_a_shared_gradient_only_if_it_is_used(columns):
    values = TABLE if columns else VALUES
    targets = np.array([MU @ values + shift for shift in (0.1, 50.0, np.nan)])

    def losses(scale, on_failure="raise"):
        solution = jax.vmap(lambda c: relent.solve(scale * values, c, on_failure=on_failure))(targets)
        return solution.ok, solution.weights

    def masked(scale):
        ok, weights = losses(scale)
        return jnp.sum(jnp.where(ok[:, None], weights, 0) ** 2)

    def alone(scale):
        return jnp.sum(relent.solve(scale * values, targets[0]).weights ** 2)

    found, expected = (
        jax.jit(lambda x, f=f: jax.jvp(jax.grad(f), (x,), (1.0,)))(1.0) for f in (masked, alone)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-9)
    for jacobian in (jax.jacfwd, jax.jacrev):
        np.testing.assert_array_equal(
            np.isnan(jacobian(lambda s: losses(s)[1][:, 0])(1.0)), [False, True, True]
        )
    np.testing.assert_array_equal(jax.jacrev(lambda s: losses(s, "base")[1][1:])(1.0), 0)
