"""`drop_nan=True` is the problem without those samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import relent
from tests.reweighting.test_groups import above_radius, below_fraction, by_brent

RNG = np.random.default_rng(0)
REWARDS, TABLE = RNG.normal(size=9), RNG.normal(size=(9, 2))
KEPT = np.arange(9) % 4 != 1
DIVERGED = np.where(KEPT, REWARDS, np.nan)


@pytest.mark.parametrize(
    ("verb", "goal", "expected"),
    [
        (relent.maximize, 0.3, by_brent(REWARDS[KEPT], None, above_radius(0.3))),
        pytest.param(
            relent.temper, 0.5, by_brent(REWARDS[KEPT], None, below_fraction(0.5)), marks=pytest.mark.slow
        ),
        (relent.tilt, -2.0, softmax(-2 * REWARDS[KEPT])),
    ],
)
def test_the_others_get_the_weights_that_they_would_alone(verb, goal, expected):
    weights = np.asarray(verb(DIVERGED, goal, drop_nan=True).weights)
    np.testing.assert_allclose(weights[KEPT], expected, atol=1e-6)
    assert not weights[~KEPT].any()


def test_a_row_goes_with_any_of_its_columns_and_with_its_base_weight():
    table, logs = np.c_[TABLE[:, 0], DIVERGED], np.where(KEPT, TABLE[:, 1], np.nan)
    target = softmax(logs[KEPT] + table[KEPT] @ [0.5, -0.3]) @ table[KEPT]
    solution = relent.solve(table, target, base_log_weights=logs, drop_nan=True)
    np.testing.assert_allclose(solution.multiplier, [0.5, -0.3], rtol=1e-5)


def test_derivatives_are_those_of_the_others_and_a_lost_group_drops_out():
    q = jnp.array([DIVERGED, np.where(KEPT, np.nan, -np.inf), REWARDS])

    def by_relent(q, multiplier):
        solution = relent.tilt(q, multiplier, grouped=True, drop_nan=True)
        return solution.mean + jnp.sum(solution.weights**2)

    def by_hand(q, multiplier):
        rows = [(x, jax.nn.softmax(multiplier * x)) for x in (q[0, KEPT], q[2])]
        return sum(weights @ x / 2 + weights @ weights for x, weights in rows)

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(q, 0.7) for f in (by_relent, by_hand))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5, equal_nan=False), found, expected)


def test_what_is_still_an_error():
    with pytest.raises(relent.SolveError, match="drop_nan=True"):
        relent.tilt(DIVERGED, 1.0)
    with pytest.raises(
        relent.SolveError, match=r"infinite for 1 of 9 samples, first at position 2\..*weights\.$"
    ):
        relent.tilt(np.where(np.arange(9) == 2, np.inf, DIVERGED), 1.0, drop_nan=True)
    with pytest.raises(relent.SolveError, match=r"no sample is left.*NaN"):
        relent.tilt(np.nan * REWARDS, 1.0, drop_nan=True)
    with pytest.raises(TypeError, match="drop_nan must be True or False"):
        relent.tilt(DIVERGED, 1.0, drop_nan=KEPT)
