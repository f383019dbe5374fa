"""Groups with any leading axes and with weights, against CVXPY, SciPy and finite differences."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.special import softmax, xlogy

import relent
from tests.reweighting.support import DIVERGENCES
from tests.reweighting.test_derivatives import check_two_orders

RNG = np.random.default_rng(0)
Q = RNG.normal(size=(2, 3, 7)) * RNG.uniform(0.3, 3, (2, 3, 1))
BASE, SHARES = RNG.uniform(0.5, 2, Q.shape), RNG.uniform(0.1, 5, (2, 3))
slow = pytest.mark.slow


def by_clarabel(name, verb, goal):
    """The weights of `maximize`, or those of least divergence less `goal` times the mean for `tilt`."""
    _, f, (least, most) = DIVERGENCES[name]
    base = (BASE / BASE.sum(-1, keepdims=True)).reshape(6, 7)
    joint = (base * SHARES.reshape(6, 1) / SHARES.sum()).ravel()
    density = cp.Variable(Q.size)
    mean, cost = (joint * Q.ravel()) @ density, joint @ f(density)
    masses = cp.sum(cp.multiply(base, cp.reshape(density, (6, 7), order="C")), axis=1)
    constraints = [masses == 1, density >= least] + ([density <= most] if most else [])
    if verb is relent.tilt:
        cp.Problem(cp.Maximize(goal * mean - cost), constraints).solve(cp.CLARABEL)
    else:
        cp.Problem(cp.Maximize(mean), [*constraints, cost <= goal]).solve(cp.CLARABEL)
    return (base.ravel() * density.value).reshape(Q.shape), mean.value, cost.value


def by_brent(q, shares, excess):
    """KL's weights for equal base weights, where the average of `excess(weights)` over groups is zero."""
    multiplier = brentq(lambda x: np.average(excess(softmax(x * q, -1)), weights=shares), 0, 50, xtol=1e-14)
    return softmax(multiplier * q, -1)


def above_radius(radius):
    return lambda weights: xlogy(weights, weights * weights.shape[-1]).sum(-1) - radius


def below_fraction(fraction):
    return lambda weights: weights.shape[-1] * (weights**2).sum(-1) - 1 / fraction


@pytest.mark.parametrize(
    ("name", "verb"),
    [
        ("kl", relent.maximize),
        ("kl", relent.tilt),
        ("chi", relent.maximize),
        *(pytest.param(name, relent.maximize, marks=slow) for name in ("reverse", "bounded", "generator")),
        *(pytest.param(name, relent.tilt, marks=slow) for name in ("hellinger", "logit")),
    ],
)
def test_weighted_groups_solve_the_convex_program(name, verb):
    keywords = {"group_weights": SHARES, "base_weights": BASE, "divergence": DIVERGENCES[name][0]}
    solution, (weights, mean, cost) = verb(Q, 0.1, grouped=True, **keywords), by_clarabel(name, verb, 0.1)
    np.testing.assert_allclose(solution.weights, weights, atol=2e-4)
    np.testing.assert_allclose([solution.mean, solution.divergence], [mean, cost], atol=1e-4)
    assert solution.normalizer.shape == solution.effective_size.shape == (2, 3)


@pytest.mark.parametrize("fraction", [0.999, 0.6, 0.2])
@pytest.mark.parametrize("shares", [SHARES, pytest.param(None, marks=slow)], ids=["weighted", "equal"])
def test_temper_keeps_the_harmonic_mean_of_the_fractions(shares, fraction):
    solution = relent.temper(Q, fraction, grouped=True, group_weights=shares)
    np.testing.assert_allclose(solution.weights, by_brent(Q, shares, below_fraction(fraction)), atol=1e-9)
    assert solution.steps <= 8


def test_temper_is_greedy_only_if_the_pooled_size_allows_it():
    tied = np.where(np.arange(7) < np.array([[1], [6], [6]]), 1.0, 0.0) * np.ones((2, 1, 1))
    # The greedy weights keep 1/7 of the first group and 6/7 of the others, and pooled 9/28 = 0.321.
    statuses = [
        relent.temper(tied, x, grouped=True, group_weights=np.ones((2, 3))).status for x in (0.32, 0.33)
    ]
    assert statuses == [relent.Status.BOUNDARY, relent.Status.SOLVED]


@slow
def test_temper_under_another_divergence():
    keywords = {"group_weights": SHARES, "base_weights": BASE, "divergence": relent.ChiSquared()}
    solution = relent.temper(Q, 0.5, grouped=True, **keywords)
    # Σ μ ξ² is 1 plus twice this divergence.
    np.testing.assert_allclose(solution.weights, by_clarabel("chi", relent.maximize, 0.5)[0], atol=2e-4)


def test_tilt_gives_each_groups_softmax_and_log_partition():
    for multiplier in (-0.7, 1.3):
        solution = relent.tilt(Q, multiplier, grouped=True)
        np.testing.assert_allclose(solution.weights, softmax(multiplier * Q, -1), rtol=1e-12)
        np.testing.assert_allclose(solution.normalizer, np.log(np.exp(multiplier * Q).mean(-1)), rtol=1e-12)
    np.testing.assert_array_equal(relent.tilt(Q, np.inf, grouped=True).weights, np.eye(7)[Q.argmax(-1)])
    with pytest.raises(relent.SolveError, match=r"values is NaN.*position \(1, 2, 0\)"):
        relent.tilt(np.where(Q[1, 2, 0] == Q, np.nan, Q), 1.0, grouped=True)
    assert relent.tilt(Q[0, 0], 1.0, grouped=True).normalizer.shape == ()


@pytest.mark.parametrize(
    ("verb", "excess"), [(relent.maximize, above_radius(0.4)), (relent.temper, below_fraction(0.4))]
)
def test_a_group_of_no_weight_is_tilted_but_counts_for_nothing(verb, excess):
    q, shares = Q.copy(), np.array([[0, 0, 1e-12], [1, 2, 3]])
    q[0, 0] *= 1e6
    expected = by_brent(q, shares, excess)
    q[0, 1, 3], expected[0, 1] = np.nan, 0
    solution = verb(q, 0.4, grouped=True, group_weights=1e-200 * shares)
    np.testing.assert_allclose(solution.weights, expected, atol=1e-9)
    assert solution.mean == pytest.approx(np.average((expected * Q).sum(-1), weights=shares))


@slow
def test_weights_broadcast_and_empty_groups_drop_out_of_a_batch():
    base = np.array([[1.0], [0.0], [1.0]]) * np.ones(7)

    def weights(q, shares):
        return relent.maximize(q, 0.3, grouped=True, group_weights=shares, base_weights=base).weights

    found = jax.vmap(weights)(jnp.stack([Q, -Q]), jnp.array([[[1.0], [3.0]], [[-1.0], [3.0]]]))
    expected = by_brent(Q[:, ::2], [[1, 1], [3, 3]], above_radius(0.3))
    np.testing.assert_allclose(found[0, :, ::2], expected, atol=1e-9)
    assert (found[0, :, 1] == 0).all() and np.isnan(found[1]).all()


@pytest.mark.parametrize(
    ("verb", "name"),
    [
        (relent.maximize, "kl"),
        pytest.param(relent.temper, "kl", marks=slow),
        pytest.param(relent.tilt, "hellinger", marks=slow),
    ],
)
def test_two_orders_of_derivatives_in_everything(verb, name):
    def solve(q, goal, shares, base):
        keywords = {"group_weights": shares, "base_weights": base, "divergence": DIVERGENCES[name][0]}
        return verb(q, goal, grouped=True, **keywords)

    check_two_orders(solve, Q, 0.6, SHARES, BASE)


@slow
def test_the_derivative_in_a_zero_group_weight_is_one_sided():
    shares, step = np.array([[0.0, 1, 2], [1, 2, 3]]), np.eye(6)[0].reshape(2, 3) * 1e-6
    mean = jax.jit(jax.value_and_grad(lambda w: relent.maximize(Q, 0.4, grouped=True, group_weights=w).mean))
    value, slope = mean(shares)
    assert slope[0, 0] == pytest.approx(float(mean(shares + step)[0] - value) / 1e-6, rel=1e-4)


def test_group_weights_are_matched_by_label():
    frame = pd.DataFrame(Q[0], index=list("abc"))
    shares = pd.Series(SHARES[0], index=frame.index)
    solution = relent.tilt(frame, 1.0, grouped=True, group_weights=shares[::-1])
    assert solution.mean == pytest.approx(np.average((softmax(Q[0], -1) * Q[0]).sum(-1), weights=shares))
    with pytest.raises(ValueError, match="group_weights has another index than values"):
        relent.tilt(frame, 1.0, grouped=True, group_weights=shares.rename({"a": "z"}))


@pytest.mark.parametrize(
    ("message", "q", "shares"),
    [
        (
            r"negative, NaN or infinite for 1 of 6 groups, first at position \(1, 0\)",
            Q,
            [[1, 1, 1], [-1, 1, 1]],
        ),
        ("negative, NaN or infinite for 6 of 6 groups", Q, SHARES * np.inf),
        ("zero for every group", Q, 0 * SHARES),
        (
            r"no sample is left in group \(0, 1\)",
            np.where(SHARES[..., None] == SHARES[0, 1], -np.inf, Q),
            SHARES,
        ),
        (r"must have shape \(2, 3\), one for each group", Q, [1, 2]),
    ],
)
def test_bad_groups_are_named(message, q, shares):
    with pytest.raises(ValueError, match=message):
        relent.maximize(q, 0.4, grouped=True, group_weights=shares)


def test_keywords_that_need_groups():
    with pytest.raises(ValueError, match="group_weights needs grouped=True"):
        relent.temper(Q[0, 0], 0.5, group_weights=1.0)
    with pytest.raises(TypeError, match="Only maximize, temper and tilt take groups"):
        relent.log_partition(Q[0], 1.0, grouped=True)
