"""What the theory says about FTRL and mirror descent, across regularizers and domains."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize

from benchmarks.suites import _pairings
from relent import bregman, online

SIZE, ROUNDS = 4, 30
REGULARIZERS = _pairings.regularizers(SIZE, np.random.default_rng(0)) | {"Tsallis(2)": bregman.Tsallis(2)}
DOMAINS = _pairings.domains(SIZE, np.random.default_rng(1))
DOMAINS["Polytope"] = _pairings.polytope(SIZE, 2, np.random.default_rng(1))
pairings = pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("Euclidean", "Polytope"),
        ("NegativeEntropy", "Simplex"),
        ("LogBarrier", "Simplex with limits"),
        ("Tsallis(0.5)", "Ball"),
        ("Tsallis(2)", "Box"),
        ("Mahalanobis", "Ball"),
        ("Potential", "Ball"),
    ],
)


def losses_for(seed):
    rng = np.random.default_rng(seed)
    return rng.uniform(-1, 1, (ROUNDS, SIZE)) + 0.3 * rng.normal(size=SIZE)


def table(steps):
    """A schedule whose steps are traced, so that constant, falling and rising ones compile once."""
    return jax.tree_util.Partial(_entry, jnp.asarray(np.broadcast_to(steps, ROUNDS + 1)))


def _entry(steps, count):
    return steps[count]


FALLING, RISING = 0.3 / np.sqrt(np.arange(1, ROUNDS + 2)), np.linspace(0.01, 0.3, ROUNDS + 1)


def argmin(regularizer, domain, slope):
    """The minimizer of `R(x) + slope·x`, by CVXPY."""
    ones = np.ones(SIZE)
    problem, x = _pairings.cvxpy_problem(regularizer, domain, ones)
    objective = problem.objective.expr + (np.asarray(regularizer.gradient(ones)) + slope) @ x
    cp.Problem(cp.Minimize(objective), problem.constraints).solve(
        solver=cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10
    )
    return x.value


@pairings
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.slow
def test_fact_2_lazy_descent_is_the_direct_argmin(name, kind):
    regularizer, domain, losses = REGULARIZERS[name], DOMAINS[kind], losses_for(0)
    for steps in (np.full(ROUNDS + 1, 0.2), FALLING):
        trace = online.play(online.mirror_descent(table(steps), regularizer, domain, lazy=True), losses)
        for t in (0, 1, 13, ROUNDS - 1):
            expected = argmin(regularizer, domain, steps[t] * losses[:t].sum(0))
            np.testing.assert_allclose(trace.iterates[t], expected, atol=2e-4)


@pairings
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.slow
def test_agile_step_is_the_direct_argmin(name, kind):
    regularizer, domain, losses = REGULARIZERS[name], DOMAINS[kind], losses_for(1)
    iterates = online.play(online.mirror_descent(table(FALLING), regularizer, domain), losses).iterates
    for t in (0, 7, ROUNDS - 2):
        expected = argmin(
            regularizer, domain, FALLING[t] * losses[t] - np.asarray(regularizer.gradient(iterates[t]))
        )
        np.testing.assert_allclose(iterates[t + 1], expected, atol=2e-4)


@pairings
@pytest.mark.parametrize("lazy", [False, True])
def test_theorem_4_and_the_ftrl_bound(name, kind, lazy):
    regularizer, domain = REGULARIZERS[name], DOMAINS[kind]
    for seed, steps in enumerate((0.02, 0.2, FALLING, RISING)):
        trace = online.play(
            online.mirror_descent(table(steps), regularizer, domain, lazy=lazy), losses_for(seed)
        )
        for x in (trace.iterates[0], trace.iterates[-1], trace.iterates[9]):
            regret, bound = trace.regret(x, cumulative=True), trace.bound(x, cumulative=True)
            assert np.all(regret <= bound + 1e-9) and np.isfinite(bound).all()


@pairings
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_best_in_hindsight_solves_the_linear_program(name, kind):
    regularizer, domain, losses = REGULARIZERS[name], DOMAINS[kind], losses_for(2)
    trace = online.play(online.ftrl(table(0.1), regularizer, domain), losses)
    x = cp.Variable(SIZE, nonneg=name.startswith("Tsallis"))
    cp.Problem(cp.Minimize(losses.sum(0) @ x), _pairings.cvxpy_constraints(domain, x)).solve(
        solver=cp.CLARABEL
    )
    np.testing.assert_allclose(trace.best_in_hindsight, x.value, atol=2e-4)
    assert (
        trace.regret(trace.best_in_hindsight, cumulative=True)[-1]
        <= trace.bound(trace.best_in_hindsight, cumulative=True)[-1]
    )


@pytest.mark.parametrize("name", ["Euclidean", "NegativeEntropy", "Tsallis(0.5)", "Mahalanobis"])
def test_theorems_1_and_3_and_solving_before_projecting(name):
    regularizer, losses = REGULARIZERS[name], losses_for(3) / 10
    free = online.play(online.mirror_descent(1.0, regularizer), losses)
    np.testing.assert_allclose(
        free.iterates, online.play(online.ftrl(1.0, regularizer), losses).iterates, rtol=1e-9
    )
    np.testing.assert_allclose(regularizer.gradient(free.iterates[-1]), -losses[:-1].sum(0), atol=1e-10)

    x, path = np.full(SIZE, 0.7), [*free.iterates, online.iterate(free.state)]
    moves = sum(bregman.divergence(regularizer, path[t], path[t + 1]) for t in range(ROUNDS))
    np.testing.assert_allclose(free.bound(x), bregman.divergence(regularizer, x, path[0]) + moves, rtol=1e-8)
    # All that the proof gives away is the last divergence.
    np.testing.assert_allclose(
        free.bound(x) - free.regret(x), bregman.divergence(regularizer, x, path[-1]), rtol=1e-7
    )

    ball = bregman.Ball(0.2)
    projected = [bregman.project(regularizer, ball, y).point for y in free.iterates]
    np.testing.assert_allclose(
        online.play(online.ftrl(1.0, regularizer, ball), losses).iterates, projected, atol=1e-9
    )


@pytest.mark.parametrize("lazy", [False, True])
def test_bound_is_the_stated_formula(lazy):
    regularizer, domain, losses = REGULARIZERS["Tsallis(2)"], DOMAINS["Box"], losses_for(4) / 2
    trace = online.play(online.mirror_descent(table(FALLING), regularizer, domain, lazy=lazy), losses)
    x, played, steps = np.array([0.3, 1.2, 0.5, 1.0]), np.asarray(trace.iterates), FALLING[:-1]
    if lazy:
        distance = (np.sum((x - 1) ** 2) - np.sum((played[0] - 1) ** 2)) / 2 / steps[-1]
    else:
        distance = np.diff(1 / steps, prepend=0) @ np.sum((x - played) ** 2, 1) / 2
    np.testing.assert_allclose(
        trace.bound(x, cumulative=True)[-1], distance + steps @ np.sum(losses**2, 1) / 2
    )
    assert trace.bound(x + 1, cumulative=True)[-1] == np.inf


def test_agile_and_lazy_differ():
    losses, geometry = [[-3], [1], [0]], (bregman.Euclidean(), bregman.Box(-1, 1))
    assert online.play(online.mirror_descent(1, *geometry), losses).iterates.ravel().tolist() == [0, 1, 0]
    assert online.play(online.ftrl(1, *geometry), losses).iterates.ravel().tolist() == [0, 1, 1]


def test_the_agile_bound_is_false_for_ftrl():
    trace = online.play(online.ftrl(1, bregman.Euclidean(), bregman.Box(1, 2)), np.full((300, 1), -0.01))
    agile_form = bregman.divergence(bregman.Euclidean(), [2], trace.iterates[0]) + 300 * 0.01**2 / 2
    np.testing.assert_allclose([trace.regret(2), agile_form, trace.bound(2)], [1.505, 0.515, 1.515])


def test_bound_is_infinite_if_the_unprojected_step_does_not_exist():
    trace = online.play(online.mirror_descent(1, bregman.LogBarrier(), bregman.Simplex()), [[-5, 0], [0, 0]])
    expected = minimize(
        lambda p: -5 * p[0] - np.log(p[0] * (1 - p[0])), [0.8], bounds=[(0.01, 0.99)], tol=1e-14
    ).x
    np.testing.assert_allclose(trace.iterates[1, 0], expected[0], rtol=1e-6)
    assert trace.bound([0.5, 0.5]) == np.inf


@pytest.mark.parametrize(
    ("regularizer", "domain", "width"),
    [
        (bregman.NegativeEntropy(), bregman.Simplex(), np.log(SIZE) ** 0.5),
        (bregman.Euclidean(), bregman.Ball(1e3), 2e3),
    ],
)
def test_self_tuning_needs_no_scale(regularizer, domain, width):
    rounds, learner = 2000, online.ftrl(None, regularizer, domain)
    # Following the leader loses every round of the first sequence. The second starts with a lull.
    alternating = np.tile(np.float64([[1, 0, 1, 1], [0, 1, 1, 1]]), (rounds // 2, 1))
    alternating[0, 0] = 0.5
    lull = (
        np.random.default_rng(0).uniform(size=(rounds, SIZE))
        * np.r_[0, 0, 1e-9, np.ones(rounds - 3)][:, None]
    )
    for losses in (alternating, lull):
        trace = online.play(learner, losses)
        best = trace.best_in_hindsight
        assert trace.regret(best) <= trace.bound(best) <= 2 * width * rounds**0.5
        assert np.all(np.diff(1 / trace.step_sizes) >= 0)
        for unit in (1e-8, 1e8):
            np.testing.assert_allclose(
                online.play(learner, unit * losses).iterates, trace.iterates, atol=1e-7 * width
            )
