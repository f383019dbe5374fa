"""Projections with x64 off: of float64 host data, of reused buffers, and of values made in the same jit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from relent import SolveError, Status, bregman

EUCLIDEAN, ENTROPY, SIMPLEX = bregman.Euclidean(), bregman.NegativeEntropy(), bregman.Simplex()
Y = np.array([1.0, 0.5, -1.0])


@pytest.mark.parametrize(
    ("regularizer", "domain"),
    [(EUCLIDEAN, SIMPLEX), (EUCLIDEAN, bregman.Simplex(upper=2.0)), (bregman.Tsallis(2), SIMPLEX)],
)
def test_simplex_projection_of_a_product_made_in_the_same_jit(regularizer, domain):
    project = jax.jit(lambda a, b: bregman.project(regularizer, domain, a * b).point)
    rng = np.random.default_rng(0)
    for _ in range(40):
        a = np.abs(rng.normal(size=64)).astype("f4")
        assert_allclose(project(a, np.float32(1e8 * rng.uniform(1, 2))), a == a.max(), atol=1e-4)


@pytest.mark.parametrize(
    ("regularizer", "domain", "y"),
    [
        (EUCLIDEAN, SIMPLEX, Y + 1e9),
        (EUCLIDEAN, bregman.Simplex(upper=np.ones(3, np.float32)), Y + 1e9),
        (ENTROPY, SIMPLEX, np.array([3e-60, 1e-60, 0])),
        (ENTROPY, SIMPLEX, np.array([3e60, 1e60, 0])),
    ],
)
def test_float64_host_points_are_not_rounded(regularizer, domain, y):
    point = bregman.project(regularizer, domain, y).point
    assert point.dtype == np.float32
    assert_allclose(point, [0.75, 0.25, 0], atol=1e-6)


@pytest.mark.parametrize("domain", [SIMPLEX, bregman.Simplex(upper=0.0625)])
def test_an_offset_does_not_hide_coordinates_from_a_sparse_projection(domain):
    """Floats near 1e6 are 1/16 apart, and most of the answer's coordinates are far smaller."""
    above = np.arange(64, dtype="f4") < 4
    point = bregman.project(bregman.Tsallis(2), domain, np.float32(1e6 + above / 16)).point
    high = min(0.0625 + 0.75 / 64, domain.upper)
    assert_allclose(point, np.where(above, high, (1 - 4 * high) / 60), 1e-5)


def test_host_integers_and_matrices_are_not_rounded():
    assert bregman.project(EUCLIDEAN, SIMPLEX, np.array([2**40 + 1, 2**40, 2**40])).point.tolist() == [
        1,
        0,
        0,
    ]
    assert bregman.divergence(EUCLIDEAN, [1e9 + 2], [1e9]) == 2
    assert_allclose(bregman.LogBarrier().value([1e-60]), 60 * np.log(10), 1e-6)
    assert bregman.Box(0).contains([1e60]) and not bregman.Box(2e-60).contains([1e-60])
    # Singular in float32.
    metric = bregman.Mahalanobis(np.ones((2, 2)) + 1e-9 * np.eye(2))
    assert_allclose(bregman.divergence(metric, jnp.array([1.0, -1]), jnp.zeros(2)), 1e-9, 1e-5)


def test_an_answer_beyond_float32_is_not_ok():
    assert bregman.project(EUCLIDEAN, bregman.Box(0), [1e60], on_failure="nan").status == Status.INVALID_INPUT
    with pytest.raises(SolveError, match="leave the dtype's range"):
        bregman.project(EUCLIDEAN, bregman.Box(0), [1e60])


def test_float32_limits_that_meet_up_to_their_rounding_are_not_empty():
    caps = np.array([0.7, 0.2, 0.1], np.float32)
    assert caps.astype(float).sum() < 1
    assert_allclose(bregman.project(EUCLIDEAN, bregman.Simplex(upper=caps), Y).point, caps, 1e-6)


def test_domains_and_regularizers_copy_their_buffers():
    matrix, limits = np.eye(2), np.array([1.0, 2.0])
    box, rows, metric = bregman.Box(limits), bregman.Polytope(matrix, limits), bregman.Mahalanobis(matrix)
    matrix[:], limits[:] = 5, 5
    assert bregman.project(EUCLIDEAN, box, [0, 0]).point.tolist() == [1, 2]
    assert rows.contains([1, 2]) and not rows.contains([3, 0])
    assert metric.value([1, 1]) == 1


def test_the_point_may_be_overwritten_after_the_call():
    memory = np.empty(2**22 + 64, np.uint8)
    buffer = np.ndarray(2**20, "f4", memory.data, offset=-memory.ctypes.data % 64)
    for _ in range(5):
        buffer[:], buffer[-1] = 0, 5
        results = bregman.project(EUCLIDEAN, SIMPLEX, buffer, on_failure="nan").point
        buffer[-1] = -5
        assert results[-1] == 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_contains_allows_for_half_precision(dtype):
    assert SIMPLEX.contains(jnp.full(3, 1 / 3, dtype)) and SIMPLEX.contains(np.full(3, 1 / 3, dtype))
    assert not SIMPLEX.contains(jnp.full(3, 0.34, dtype))
