"""An edge has one status however the columns' axes lie, and a warm start serves `subject_to`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relent
from fuzz import exact
from relent import Status

GRID = np.array([(x, y, z) for x in range(5) for y in range(5) for z in range(4)], float)
TURNS = {"upright": np.eye(3), "oblique": np.array([[1.0, 2, -1], [1, -1, 3], [2, 1, 1]])}
PLACES = {
    "face": ([0, 1.5, 1.25], Status.BOUNDARY),
    "ridge": ([0, 4, 1.25], Status.BOUNDARY),
    "corner": ([0, 4, 0], Status.BOUNDARY),
    "near a face": ([1 / 64, 1.5, 1.25], Status.SOLVED),
    "inside": ([1, 1.5, 1.25], Status.SOLVED),
}


@pytest.mark.parametrize("turn", TURNS.values(), ids=TURNS.keys())
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "divergence", [relent.KL(), pytest.param(relent.ChiSquared(), marks=pytest.mark.slow)], ids=repr
)
def test_an_edge_is_a_boundary_in_any_axes(turn, dtype, divergence):
    for name, (target, status) in PLACES.items():
        solution = relent.solve(dtype(GRID @ turn), dtype(target @ turn), divergence=divergence)
        assert solution.status == status.value, name
        np.testing.assert_allclose(solution.weights @ GRID, target, atol=1e-4)


def test_a_share_that_the_limits_only_just_allow_is_met():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        group = rng.choice(3, 150, p=[0.6, 0.33, 0.07])
        table = np.c_[np.eye(3)[group], np.float32(rng.normal(size=150))]
        scores = table @ [0.2, 0, rng.choice([-50, 50]), 0.3]
        wanted = exact.tilt(exact.Alpha(1, 0.25, 3.0), np.full(150, 1 / 150), scores)
        solution = relent.solve(
            jnp.asarray(table), wanted @ table, divergence=relent.Bounded(relent.KL(), 0.25, 3)
        )
        assert np.abs(np.asarray(solution.weights) - wanted).sum() / 2 < 1e-4


def test_subject_to_starts_from_init_and_a_bad_one_does_no_harm():
    rng = np.random.default_rng(0)
    table, rewards = rng.normal(size=(300, 2)), rng.normal(size=300)

    def best(radius=0.5, target=(0.2, -0.1), **keywords):
        return relent.maximize(rewards, radius, subject_to=(table, target), on_failure="nan", **keywords)

    cold = best()
    warm = best(init=best(0.49))
    assert best(init=cold).steps == 1 and warm.steps < cold.steps
    for factor in (1, 1e-3, 1e30, -1, np.nan):
        again = best(init=cold._replace(multiplier=cold.multiplier * factor))
        np.testing.assert_allclose(again.weights, cold.weights, rtol=1e-5)
    assert best(1e-4, init=cold).status == best(target=(9, 9), init=cold).status == Status.INFEASIBLE.value


def test_a_soft_column_whose_weights_have_gathered_keeps_its_derivative():
    table = np.float32(np.c_[np.arange(40) < 4, np.arange(40) % 2, np.arange(40) % 2])

    def share(target):
        return relent.solve(table, relent.Between(*[target[np.array([0, 1, 1])]] * 2, [0.01, 0, 0])).mean[:2]

    # The first multiplier is about −55, which leaves a share of 1e-25. The second must follow its target.
    slopes = jax.jit(jax.jacfwd(share))(jnp.array([-0.55, 0.6]))
    np.testing.assert_allclose(slopes, [[0, 0], [0, 1]], atol=1e-5)
