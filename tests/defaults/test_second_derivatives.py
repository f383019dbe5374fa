"""Second derivatives of reweighting under the caller's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relent
from fuzz import exact
from tests.defaults.reference import kl_ball, reference, scanned, second_difference


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_hessian_of_maximize_through_scan(wrap):
    rewards = np.array([0.0, 1, 2, 3.5])
    want = second_difference(lambda x: kl_ball(rewards, kl_ball(rewards, x)[3])[3], 0.3, 1e-3)
    with jax.enable_x64(True):
        got = jax.hessian(scanned(wrap(lambda x: relent.maximize(rewards, x).weights[3]), 2))(0.3)
        assert float(got) == pytest.approx(want, rel=1e-3)


def test_hessian_of_log_weights_near_kl():
    rewards = np.array([-70.0, -1, -2, -0.5, -3])

    def f(radius):
        return relent.maximize(rewards, radius, divergence=relent.Alpha(1.01)).log_weights[1]

    with jax.enable_x64(True):
        want = second_difference(f, 0.4)
    assert float(jax.hessian(f)(0.4)) == pytest.approx(want, rel=2e-2)


VALUES = np.float32(np.random.default_rng(0).normal(size=(8, 2)))
EVEN = np.full(8, 1 / 8)
# The first weight as a function of one number: relent's, and an independent one.
CASES = {
    "maximize": (lambda x: relent.maximize(VALUES[:, 0], x), lambda x: kl_ball(VALUES[:, 0], x)),
    "tilt": (
        lambda x: relent.tilt(VALUES[:, 0], x, divergence=relent.Hellinger()),
        lambda x: exact.tilt(exact.Alpha(0.5), EVEN, x * VALUES[:, 0].astype(float)),
    ),
    "columns": (lambda x: relent.solve(VALUES, jnp.stack([-x, 0])), lambda x: reference(VALUES, [-x, 0])),
}
NESTINGS = {
    "scan of jit": lambda f: scanned(jax.jit(f), 1),
    "map of checkpoint": lambda f: lambda x: jax.lax.map(jax.checkpoint(f), jnp.stack([x, x]))[1],
    "scan of cond": lambda f: scanned(lambda x: jax.lax.cond(x > 0, f, jnp.sin, x), 1),
    "vmap of scan": lambda f: lambda x: jax.vmap(scanned(f, 1))(jnp.stack([x, x]))[1],
    "scan of scan": lambda f: scanned(scanned(f, 1), 1),
}
MODES = {
    "ff": (jax.jacfwd,) * 2,
    "fr": (jax.jacfwd, jax.grad),
    "rf": (jax.grad, jax.jacfwd),
    "rr": (jax.grad,) * 2,
}
# One rule serves all the verbs, so the cheapest takes every nesting and mode.
COMBINATIONS = [("tilt", nesting, mode) for nesting in NESTINGS for mode in ("fr", "rr")]
COMBINATIONS += [("tilt", "scan of cond", "ff"), ("tilt", "scan of cond", "rf")]
COMBINATIONS += [("maximize", "vmap of scan", "rr"), ("columns", "map of checkpoint", "fr")]


@pytest.mark.parametrize(("case", "nesting", "mode"), COMBINATIONS)
def test_every_nesting(case, nesting, mode):
    (ours, theirs), (outer, inner) = CASES[case], MODES[mode]
    found = jax.jit(outer(inner(NESTINGS[nesting](lambda x: ours(x).weights[0]))))(0.3)
    assert found == pytest.approx(second_difference(lambda x: theirs(x)[0], 0.3, 1e-3), rel=2e-3)


def test_the_rule_drops_the_columns_that_the_solver_drops():
    """A total is the sum of its parts only up to rounding, which the derivative must not magnify."""
    parts = np.random.default_rng(0).lognormal([8, 4], 0.7, (500, 2))
    values, target = np.float32(np.c_[parts, parts.sum(1)]), 1.1 * parts.mean(0)
    table = jnp.asarray(values)
    found = jax.jvp(lambda c: relent.solve(table, jnp.append(c, c.sum())).weights, (target,), (target,))[1]
    expected = (reference(parts, 1.0001 * target) - reference(parts, 0.9999 * target)) / 2e-4
    assert np.abs(found - expected).sum() < 1e-2 * np.abs(expected).sum()
