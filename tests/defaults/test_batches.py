"""A large batch of short rows finishes its slowest members by themselves."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

import relent


def rows(hard):
    """Normal rows, of which every `hard`-th has an outlier that takes several passes."""
    values = np.random.default_rng(0).normal(size=(2, 2100, 32)).astype(np.float32)
    values[:, ::hard, 0] = 300
    return values


@jax.jit
@jax.vmap
@jax.vmap
def solve(values, max_steps):
    return relent.solve(values, 0.5, max_steps=max_steps[0])


@pytest.mark.parametrize("hard", [2, 50])
def test_every_member_is_solved_or_stops_at_its_own_limit(hard):
    values = rows(hard)
    solution = solve(values, np.full(values.shape, 100))
    weights = np.asarray(solution.weights, float)
    assert solution.ok.all() and solution.steps.max() > 2
    np.testing.assert_allclose((weights * values).sum(-1), 0.5, atol=2e-5)
    tilted = softmax(np.asarray(solution.multiplier, float)[..., None] * values, axis=-1)
    np.testing.assert_allclose(weights, tilted, atol=2e-6)

    limited = solve(values, np.full(values.shape, 2))
    assert limited.steps.max() == 2
    np.testing.assert_array_equal(limited.ok, solution.steps <= 2)
