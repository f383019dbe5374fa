"""Projections with known answers, at awkward scales, and on random polytopes."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq, linprog

import relent
from relent import Status, bregman

ENTROPY, EUCLIDEAN = bregman.NegativeEntropy(), bregman.Euclidean()


@pytest.mark.parametrize("size", [1, 100, 5003])
def test_simplex_agrees_with_sorting(size):
    rng = np.random.default_rng(size)
    ys = rng.normal(size=(6, size)) * np.array([1e-4, 1e-2, 1, 1, 100, 0])[:, None]
    ys[3] = ys[3].round()
    thresholds = (np.cumsum(-np.sort(-ys), axis=1) - 2) / np.arange(1, size + 1)
    expected = np.maximum(ys - thresholds.max(axis=1, keepdims=True), 0)
    batch = jax.vmap(lambda y: bregman.project(EUCLIDEAN, bregman.Simplex(2), y).point)(ys)
    np.testing.assert_allclose(batch, expected, atol=1e-13)
    np.testing.assert_allclose(
        bregman.project(EUCLIDEAN, bregman.Simplex(2), ys[1]).point, expected[1], atol=1e-13
    )


def test_many_small_coordinates_keep_their_sum_in_float32():
    y = np.random.default_rng(0).uniform(0, 1e-6, 200_000).astype(np.float32)
    y[0] = 0.5
    point = bregman.project(EUCLIDEAN, bregman.Simplex(), y).point
    assert point.dtype == np.float32
    assert abs(np.sum(point, dtype=float) - 1) < 1e-5


@pytest.mark.parametrize(
    ("regularizer", "domain", "y", "expected"),
    [
        (EUCLIDEAN, bregman.Simplex(), [1e6 + 0.5, 1e6, 0], [0.75, 0.25, 0]),
        (EUCLIDEAN, bregman.Simplex(0), [1, 2, 3], [0, 0, 0]),
        (EUCLIDEAN, bregman.Simplex(1, 0.1, 0.5), [1e9, 0.4, 0.3], [0.5, 0.3, 0.2]),
        (EUCLIDEAN, bregman.Simplex(1, 0.1, 1 / 3), [9, -4, 0.3], [1 / 3] * 3),
        (EUCLIDEAN, bregman.Simplex(-3, -np.inf, 5), [1, 2, 3], [-2, -1, 0]),
        (EUCLIDEAN, bregman.Ball(5), [3e30, -4e30, 0], [3, -4, 0]),
        (EUCLIDEAN, bregman.Ball(0), [0, 0, 0], [0, 0, 0]),
        (ENTROPY, bregman.Simplex(), [3e-30, 1e-30, 0], [0.75, 0.25, 0]),
        (ENTROPY, bregman.Simplex(1, 0, 0.5), [1e30, 3, 2], [0.5, 0.3, 0.2]),
        (ENTROPY, bregman.Ball(1), [0, 5, 5], [0, 0.5**0.5, 0.5**0.5]),
        (bregman.LogBarrier(), bregman.Simplex(), [1e-9, 2e-9, 4e-9], [4e-9 / 3, 4e-9, 1]),
        (bregman.LogBarrier(), bregman.Simplex(1, 0, 0.9), [1e-9, 2e-9, 4e-9], [2e-9, 0.1, 0.9]),
        (bregman.Tsallis(2), bregman.Simplex(1, 0, 0.5), [1e9, 0.4, 0.3], [0.5, 0.3, 0.2]),
    ],
)
def test_awkward_scales_in_float32(regularizer, domain, y, expected):
    np.testing.assert_allclose(bregman.project(regularizer, domain, np.float32(y)).point, expected, rtol=2e-5)


def test_derivative_at_a_zero_weight_is_one_sided():
    jacobian = jax.jacobian(lambda y: bregman.project(ENTROPY, bregman.Simplex(), y).point)(
        jnp.array([0.0, 1, 3])
    )
    np.testing.assert_allclose(jacobian[:, 0], [1 / 4, -1 / 16, -3 / 16])


def test_doubly_stochastic_projection_is_sinkhorns():
    n = 5
    kernel = np.random.default_rng(0).lognormal(size=(n, n), sigma=2)
    kernel[0, 1] = 0
    sums = np.concatenate([np.kron(np.eye(n), np.ones(n)), np.kron(np.ones(n), np.eye(n))])
    found = bregman.project(ENTROPY, bregman.Polytope(sums, 1, 1), kernel.ravel()).point
    for _ in range(5000):
        kernel /= kernel.sum(1, keepdims=True)
        kernel /= kernel.sum(0, keepdims=True)
    np.testing.assert_allclose(found.reshape(n, n), kernel, rtol=1e-10)


def random_polytope(rng, size=6, rows=4):
    """Sparse, redundant and one-sided rows in any units. About a third of these are empty."""
    matrix = rng.normal(size=(rows, size)) * (rng.random((rows, size)) < rng.choice([0.3, 1]))
    matrix[0] = matrix[1] + matrix[2] if rng.random() < 0.3 else matrix[0]
    middle = matrix @ rng.uniform(0.1, 1, size) * rng.choice([1, 1, 0]) + rng.normal(size=rows) * rng.choice(
        [0, 0, 1]
    )
    lower, upper = middle - rng.choice([0, 0.2, np.inf], rows), middle + rng.choice([0, 0.2, np.inf], rows)
    units = 10 ** rng.uniform(-4, 4, rows)
    return bregman.Polytope(
        matrix * units[:, None], lower * units, upper * units, (0.0, rng.choice([1.5, np.inf]))
    )


def is_feasible(polytope, widening, least):
    lengths = np.maximum(np.linalg.norm(polytope.matrix, axis=1), 1e-30)
    rows = np.concatenate([polytope.matrix, -polytope.matrix]) / np.tile(lengths, 2)[:, None]
    limits = np.clip(np.concatenate([polytope.upper, -polytope.lower]) / np.tile(lengths, 2), -1e6, 1e6)
    return linprog(0 * rows[0], rows, limits + widening, bounds=(least, polytope.box.upper)).status == 0


@pytest.mark.parametrize(
    "regularizer", [EUCLIDEAN, ENTROPY, bregman.LogBarrier(), bregman.Mahalanobis(np.eye(6) + 0.9)], ids=type
)
def test_random_polytopes_end_in_optimality_or_proof(regularizer):
    rng, seen = np.random.default_rng(0), set()
    for _ in range(80):
        polytope, y = random_polytope(rng), rng.lognormal(size=6) * 10 ** rng.uniform(-2, 2)
        found = bregman.project(regularizer, polytope, y, on_failure="nan")
        x, multiplier, weights = map(np.asarray, (found.point, found.multiplier, found.certificate))
        least = 1e-3 if regularizer in (ENTROPY, bregman.LogBarrier()) else 0
        if not is_feasible(polytope, 1e-3, 0):
            assert found.status == Status.INFEASIBLE
            used, combined = weights != 0, weights @ polytope.matrix
            demanded = weights[used] @ np.where(weights > 0, polytope.lower, polytope.upper)[used]
            rising = combined > 1e-9 * np.max(np.abs(weights) @ np.abs(polytope.matrix))
            assert np.sum(combined[rising] * polytope.box.upper) <= demanded
            seen.add("empty")
        elif is_feasible(polytope, 1e-12, least):
            assert found.ok
            margin = 1e-9 * np.abs(polytope.matrix).sum(1) * max(x.max(), y.max())
            for room, binds in (
                (polytope.matrix @ x - polytope.lower, multiplier > 0),
                (polytope.upper - polytope.matrix @ x, multiplier < 0),
            ):
                assert np.all(room >= -margin) and np.all(room[binds] <= margin[binds])
            here, there = np.asarray(regularizer.gradient(x)), np.asarray(regularizer.gradient(y))
            slope = (here - there - multiplier @ polytope.matrix) / max(
                np.abs(here).max(), np.abs(there).max()
            )
            assert np.all(slope[x > 1e-9] < 1e-7) and np.all(slope[x < polytope.box.upper - 1e-9] > -1e-7)
            seen.add("solved")
    assert seen == {"empty", "solved"}


def test_a_potential_with_its_own_domain():
    potential = bregman.Potential(lambda x: jnp.sum(x * jnp.log(x)))
    for sigma in (0.1, 1, 5):
        y = np.random.default_rng(0).lognormal(size=12, sigma=sigma)
        np.testing.assert_allclose(
            bregman.project(potential, bregman.Simplex(), y).point, y / y.sum(), rtol=1e-9
        )


@pytest.mark.slow
def test_rate_function_as_a_potential_gives_the_information_projection():
    values = np.random.default_rng(0).normal(size=(40, 2))
    potential = bregman.Potential(lambda mean: relent.rate_function(values, mean))
    y = np.array([0.5, 0.6])
    found = bregman.project(potential, bregman.Ball(0.3), y).point

    # Its divergence is the relative entropy between tilts, so search the circle for the nearest tilt.
    def multiplier(mean):
        return np.asarray(relent.solve(values, mean).multiplier)

    def turning(angle):
        return (multiplier(0.3 * np.array([np.cos(angle), np.sin(angle)])) - multiplier(y)) @ [
            -np.sin(angle),
            np.cos(angle),
        ]

    angle = brentq(turning, 0, np.pi / 2, xtol=1e-13)
    np.testing.assert_allclose(found, [0.3 * np.cos(angle), 0.3 * np.sin(angle)], atol=1e-9)
    near, far = (np.asarray(relent.solve(values, mean).weights) for mean in (found, y))
    np.testing.assert_allclose(bregman.divergence(potential, found, y), near @ np.log(near / far), rtol=1e-8)


def test_any_kind_of_input_gives_the_same_point():
    box = bregman.Box(pd.Series([0, 0, 2]), [1, 1, 3])
    for y in (
        [2, -1, 0],
        (2, -1, 0),
        np.array([2, -1, 0]),
        jnp.array([2, -1, 0]),
        pd.Series([2, -1, 0], dtype="Int64"),
    ):
        assert bregman.project(EUCLIDEAN, box, y).point.tolist() == [1, 0, 2]


def test_new_values_do_not_recompile_but_new_classes_do():
    chex.clear_trace_counter()
    project = jax.jit(chex.assert_max_traces(lambda *data: bregman.project(*data).point, 2))
    y = np.array([1.0, 3.0])
    np.testing.assert_allclose(project(ENTROPY, bregman.Simplex(1), y), [0.25, 0.75])
    np.testing.assert_allclose(project(ENTROPY, bregman.Simplex(2), y), [0.5, 1.5])
    np.testing.assert_allclose(
        project(bregman.LogBarrier(), bregman.Simplex(2), y), [(5 - 13**0.5) / 2, (13**0.5 - 1) / 2]
    )


@pytest.mark.parametrize("domain", [bregman.Ball, lambda size: bregman.Simplex(2**0.5 * size)])
def test_second_derivatives_through_a_scan(domain):
    def step(size, _):
        """By symmetry each coordinate is size/√2."""
        return bregman.project(bregman.LogBarrier(), domain(size), jnp.ones(2)).point[0] ** 2, None

    def twice(size):  # size⁴/8
        return jax.lax.scan(jax.checkpoint(step), size, length=2)[0]

    np.testing.assert_allclose(jax.jit(jax.grad(jax.grad(twice)))(0.7), 1.5 * 0.7**2, rtol=1e-9)
