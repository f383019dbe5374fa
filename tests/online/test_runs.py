"""Long runs, real data, loss functions and transformations of `play`."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

from relent import bregman, online

EXPERTS = bregman.NegativeEntropy(), bregman.Simplex()
DJIA = Path(__file__).parents[3] / "shared" / "data" / "djia.csv"


@pytest.mark.skipif(not DJIA.exists(), reason="needs OLPS's djia.csv, which no test dependency ships")
def test_djia_wealth():
    learner = online.mirror_descent(0.05, *EXPERTS)
    trace = online.play(
        learner, pd.read_csv(DJIA), loss_fn=lambda b, x: -jnp.log(b @ x), start=np.full(30, 1 / 30)
    )
    assert np.exp(-trace.values.sum()) == pytest.approx(0.810030, abs=5e-7)


@pytest.mark.parametrize("shape", [(1, 3), (203, 2), (1403, 100), (27, 300)])
@pytest.mark.parametrize("lazy", [False, True])
def test_experts_are_softmaxes_of_sums(shape, lazy):
    losses = np.random.default_rng(0).normal(size=shape)
    steps = 2 / np.sqrt(np.arange(1, len(losses) + 2))[:, None]
    sums = np.cumsum(np.r_[0 * losses[:1], losses if lazy else steps[:-1] * losses], axis=0)
    expected = softmax(-(steps * sums if lazy else sums), axis=1)
    learner = online.mirror_descent(online.inverse_sqrt(2), *EXPERTS, lazy=lazy)
    trace = online.play(learner, losses)
    np.testing.assert_allclose(trace.iterates, expected[:-1], rtol=1e-10)
    np.testing.assert_allclose(online.iterate(trace.state), expected[-1], rtol=1e-10)
    np.testing.assert_allclose(trace.values, np.sum(expected[:-1] * losses, 1), atol=1e-10)


@pytest.mark.parametrize("width", [3, 40])
def test_one_bad_loss_anywhere_in_a_row_of_experts_is_skipped(width):
    learner, clean = online.mirror_descent(0.5, *EXPERTS), np.random.default_rng(0).normal(size=(11, width))
    for row, column, value in [(0, 0, np.nan), (5, 1, np.inf), (7, -1, np.nan), (10, 1, -np.inf)]:
        losses = clean.copy()
        losses[row, column] = value
        trace = online.play(learner, losses, on_failure="skip")
        assert np.flatnonzero(~trace.accepted).tolist() == [row] and trace.state.count == 10
        np.testing.assert_allclose(trace.state.point, softmax(-0.5 * np.delete(clean, row, 0).sum(0)))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "domain", [bregman.Simplex(), bregman.Simplex(1, 0, 2)], ids=["closed form", "search"]
)
def test_an_expert_300_nats_behind_regains_the_lead_in_float32(lazy, domain):
    losses = np.float32([[1, 0]] * 300 + [[0, 1]] * 320) + np.float32(1e5)
    trace = online.play(online.mirror_descent(1, bregman.NegativeEntropy(), domain, lazy=lazy), losses)
    assert trace.iterates.dtype == np.float32 and trace.iterates[300, 0] == 0
    np.testing.assert_allclose(trace.iterates[600], 0.5, atol=1e-3)
    assert trace.iterates[-1, 0] > 0.999
    behind = np.r_[np.arange(300), np.arange(300, -20, -1)]
    suffered = expit(-behind[:300]).sum() + expit(behind[300:]).sum()
    assert trace.regret([1, 0]) == pytest.approx(suffered - 300, abs=1e-3)


def test_bound_counts_weights_that_underflow():
    losses, learner = (
        np.float64([[200, 0], [-402, 0], [0, 0]]),
        online.mirror_descent(online.inverse_time(1), *EXPERTS),
    )
    trace, exact = online.play(learner, np.float32(losses)), online.play(learner, losses)
    assert trace.iterates[1, 0] == 0 < exact.iterates[1, 0]
    np.testing.assert_allclose(trace.bound([1, 0]), exact.bound([1, 0]), rtol=1e-5)


@pytest.mark.parametrize(
    "learner",
    [
        online.mirror_descent(0.5, *EXPERTS),
        online.ftrl(None, *EXPERTS),
        online.ftrl(online.inverse_sqrt(1), bregman.Euclidean(), bregman.Simplex()),
        online.mirror_descent(0.5, bregman.LogBarrier(), bregman.Simplex()),
    ],
    ids=["entropy", "self-tuned", "Euclidean", "barrier"],
)
@pytest.mark.slow
def test_a_million_rounds_stay_finite_and_feasible_in_float32(learner):
    losses = np.random.default_rng(0).random((10**6, 3), np.float32) + np.float32([0, 0, 0.5])
    trace = online.play(learner, losses)
    iterates = np.asarray(trace.iterates)
    assert trace.ok and iterates.min() >= 0 and np.abs(iterates.sum(1) - 1).max() < 1e-5


def test_small_losses_still_count_after_large_ones_in_float32():
    losses = np.float32([[1e6]] + [[0.01]] * 1000 + [[-1e6], [0]])
    trace = online.play(online.ftrl(1, bregman.Euclidean()), losses)
    assert trace.iterates[-1, 0] == pytest.approx(-10, rel=1e-5)


def test_loss_function_of_a_pytree_with_integer_labels():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(50, 3)), rng.integers(2, size=50)

    def loss(params, row):
        return -jax.nn.log_softmax(params["weights"] @ row[0] + params["bias"])[row[1]]

    params = {"weights": np.zeros((2, 3)), "bias": np.zeros(2)}
    trace = online.play(
        online.mirror_descent(0.1, bregman.Euclidean()), (features, labels), loss_fn=loss, start=params
    )
    suffered, gradient = 0, jax.jit(jax.value_and_grad(loss))
    for row in zip(features, labels, strict=True):
        value, slope = gradient(params, row)
        suffered, params = suffered + value, jax.tree.map(lambda x, g: x - 0.1 * g, params, slope)
    np.testing.assert_allclose(online.iterate(trace.state)["weights"], params["weights"])
    np.testing.assert_allclose(trace.values.sum(), suffered)
    fixed = jnp.sum(jax.vmap(loss, (None, 0))(params, (features, labels)))
    assert suffered - fixed <= trace.regret(params) <= trace.bound(params)


@pytest.mark.parametrize(
    "make",
    [
        lambda step: online.mirror_descent(step, *EXPERTS),
        lambda step: online.ftrl(online.inverse_sqrt(step), bregman.Tsallis(0.5), bregman.Simplex()),
        lambda radius: online.ftrl(None, bregman.Euclidean(), bregman.Ball(3 * radius)),
    ],
    ids=["experts", "schedule", "self-tuned"],
)
@pytest.mark.slow
def test_regret_and_bound_under_grad_and_vmap(make):
    losses = np.random.default_rng(1).normal(size=(12, 3))

    def outcome(step, losses):
        trace = online.play(make(step), losses)
        return trace.regret([0.2, 0.3, 0.5]) + 0.1 * trace.bound([0.2, 0.3, 0.5])

    def total(steps, losses):
        outcomes = jax.jit(jax.vmap(outcome))(steps, losses)
        return outcomes.sum(), outcomes

    # A batch of three: the run itself, and the two sides of a central difference.
    direction, offsets = np.random.default_rng(2).normal(size=losses.shape), np.array([0, 1e-6, -1e-6])
    batch = 0.3 + offsets, losses + offsets[:, None, None] * direction
    (in_step, in_losses), outcomes = jax.jit(jax.grad(total, (0, 1), has_aux=True))(*batch)
    slope = in_step[0] + jnp.vdot(in_losses[0], direction)
    np.testing.assert_allclose(slope, (outcomes[1] - outcomes[2]) / 2e-6, rtol=1e-6)


def test_scores_past_the_pole_on_a_polytope():
    # The barrier has no minimum without the row, and these steps have none either.
    losses = np.float64([[-50, 3, 0], [1e3, -1e3, 0], [0, 0, 0]])
    as_rows, as_simplex = (
        online.play(online.ftrl(1, bregman.LogBarrier(), domain), losses).iterates
        for domain in (bregman.Polytope([1, 1, 1], 1, 1), bregman.Simplex())
    )
    np.testing.assert_allclose(as_rows, as_simplex, rtol=1e-9)


def test_hessian_of_play():
    losses = np.random.default_rng(0).uniform(size=(5, 4))
    slope = -(losses[:4] - losses[:4].mean(1, keepdims=True)).sum(0)[
        0
    ]  # x = 1/4 + step·slope, in the interior

    def square(step):
        learner = online.mirror_descent(step, bregman.Euclidean(), bregman.Simplex())
        return online.play(learner, losses).iterates[-1, 0] ** 2

    assert float(jax.hessian(square)(0.05)) == pytest.approx(2 * slope**2, rel=1e-6)


def test_hessian_of_the_closed_form_in_a_map():
    def weight(step):
        learner = online.ftrl(step, bregman.NegativeEntropy(), bregman.Simplex())
        return online.play(learner, np.array([[0.0, 1.0], [0.0, 0.0]])).iterates[1, 0]

    p = 1 / (1 + np.exp(-0.7))
    second = jax.jit(jax.grad(jax.grad(lambda step: jax.lax.map(weight, step[None])[0])))(0.7)
    assert float(second) == pytest.approx(p * (1 - p) * (1 - 2 * p), rel=1e-9)
