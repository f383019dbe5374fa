"""Weighted groups in float32, at sizes where the search takes its short cuts."""

import jax
import numpy as np
import pytest

import relent
from tests.reweighting.test_groups import above_radius, below_fraction, by_brent


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verb", "excess"), [(relent.maximize, above_radius(0.3)), (relent.temper, below_fraction(0.3))]
)
def test_many_weighted_groups_with_offsets_of_their_own_inside_jit(verb, excess):
    rng = np.random.default_rng(1)
    q = rng.normal(size=(50, 90, 30)) * rng.lognormal(size=(50, 90, 1))
    shares = rng.lognormal(0, 3, (50, 90)) * (rng.random((50, 90)) < 0.7)
    shifted = q + 1e6 * rng.normal(size=(50, 90, 1))
    solution = jax.jit(lambda goal: verb(shifted, goal, grouped=True, group_weights=1e60 * shares))(0.3)
    expected = by_brent(q, shares, excess)
    assert np.abs(solution.weights - expected).sum(-1).max() < 1e-3
    assert solution.mean == pytest.approx(np.average((expected * shifted).sum(-1), weights=shares), abs=0.2)


@pytest.mark.slow
def test_each_member_of_a_large_batch_keeps_its_own_group_weights():
    rng = np.random.default_rng(2)
    q, shares = np.float32(rng.normal(size=(2048, 3, 24))), np.float32(rng.lognormal(size=(2048, 3)))
    q[::256] **= 5
    solution = jax.vmap(lambda q, w: relent.maximize(q, 0.3, grouped=True, group_weights=w))(q, shares)
    excess = above_radius(0.3)(np.float64(solution.weights))
    assert np.abs(np.average(excess, 1, shares)).max() < 1e-5 and solution.steps.max() > solution.steps.min()
