"""Bad input: a clear error on concrete values, and a status under jit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from relent import SolveError, Status, bregman

ENTROPY, EUCLIDEAN, SIMPLEX = bregman.NegativeEntropy(), bregman.Euclidean(), bregman.Simplex()
EMPTY, INVALID = Status.INFEASIBLE, Status.INVALID_INPUT


@pytest.mark.parametrize(
    ("regularizer", "domain", "y", "status", "message"),
    [
        (EUCLIDEAN, SIMPLEX, [1, np.nan], INVALID, "y is NaN or infinite at index 1"),
        (EUCLIDEAN, SIMPLEX, [-np.inf, 1], INVALID, "index 0"),
        (EUCLIDEAN, bregman.Simplex(-1), [1, 2], EMPTY, "Simplex is empty"),
        (EUCLIDEAN, bregman.Simplex(1, 0.1, 0.4), [1, 2], EMPTY, "totals from 0.2 to 0.8, not 1"),
        (EUCLIDEAN, bregman.Box([0, 2], 1), [1, 2], EMPTY, "between lower and upper at index 1"),
        (EUCLIDEAN, bregman.Box([0, np.nan], 1), [1, 2], INVALID, "NaN parameter"),
        (EUCLIDEAN, bregman.Ball(-1), [1, 2], EMPTY, "radius is -1"),
        (bregman.Euclidean(0), bregman.Ball(1), [1, 2], INVALID, "positive parameter"),
        (ENTROPY, SIMPLEX, [1, -2], INVALID, "y is -2 at index 1"),
        (ENTROPY, SIMPLEX, [0, 0], EMPTY, "stays zero"),
        (ENTROPY, bregman.Box(-2, -1), [1, 2], EMPTY, "non-negative coordinates"),
        (ENTROPY, bregman.Box(1, 2), [0, 2], EMPTY, "stays zero"),
        (bregman.LogBarrier(), bregman.Box(-1, 0), [1, 2], EMPTY, "positive coordinates"),
        (bregman.LogBarrier(), bregman.Box(0, 1), [0, 2], INVALID, "needs positive"),
        (bregman.Mahalanobis([[1, 2], [2, 1]]), None, [1, 2], INVALID, "positive definite"),
        (bregman.Potential(lambda x: -jnp.sum(jnp.log(x))), None, [-1, 2], INVALID, "Potential's own domain"),
        (
            bregman.Potential(lambda x: -jnp.sum(x**2)),
            bregman.Ball(1),
            [1, 2],
            INVALID,
            "not strictly convex",
        ),
        (
            EUCLIDEAN,
            bregman.Polytope([[1, 1], [1, 0], [2, 2]], [1, 0, 3], [1, 9, 4]),
            [1, 2],
            EMPTY,
            "rows 0, 2",
        ),
    ],
)
def test_error_names_the_cause(regularizer, domain, y, status, message):
    with pytest.raises(SolveError, match=message) as caught:
        bregman.project(regularizer, domain, y)
    failed = caught.value.solution
    assert failed.status == status and not failed.ok
    assert str(caught.value).startswith(status.name)
    assert np.isnan(failed.point).all()


@pytest.mark.parametrize("regularizer", [EUCLIDEAN, ENTROPY, bregman.Tsallis(0.5)])
def test_a_failure_in_a_batch_spoils_only_itself(regularizer):
    ys = np.array([[0.2, 0.9, 0.4], [0.3, np.nan, 0.1]])

    def first_coordinate(total, y):
        found = bregman.project(regularizer, bregman.Simplex(total), y)
        return jnp.where(found.ok, found.point[0], 0), found

    def batch(total, masked):
        kept, found = jax.vmap(first_coordinate, (None, 0))(total, ys)
        return jnp.sum(kept) + (0 if masked else found.point[1, 0]), found

    slope, found = jax.grad(batch, has_aux=True)(1.0, True)
    assert found.status.tolist() == [Status.SOLVED, INVALID]
    alone = jax.grad(lambda total: first_coordinate(total, ys[0])[0])(1.0)
    assert alone > 0 and slope == pytest.approx(alone)
    assert np.isnan(jax.grad(batch, has_aux=True)(1.0, False)[0])


def test_base_gives_y_with_zero_derivatives():
    def point(y):
        return bregman.project(EUCLIDEAN, bregman.Ball(-1), y, on_failure="base").point

    y = jnp.array([1.0, 2.0])
    assert point(y).tolist() == [1, 2] and not jax.jacobian(point)(y).any()


def test_error_is_raised_under_grad():
    with pytest.raises(SolveError, match="radius is -1"):
        jax.grad(lambda radius: bregman.project(EUCLIDEAN, bregman.Ball(radius), [1, 2]).point[0])(-1.0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bregman.project(EUCLIDEAN, SIMPLEX, np.ones((2, 2))), ValueError, "jax.vmap"),
        (lambda: bregman.project(EUCLIDEAN, bregman.Box([0, 0, 0], 1), [1, 2]), ValueError, "domain has 3"),
        (
            lambda: bregman.project(bregman.Mahalanobis(np.eye(3)), None, [1, 2]),
            ValueError,
            "regularizer has 3",
        ),
        (lambda: bregman.project(bregman.Euclidean, SIMPLEX, [1, 2]), TypeError, "regularizer must be"),
        (lambda: bregman.project(EUCLIDEAN, [1, 2], SIMPLEX), TypeError, "domain must be"),
        (lambda: bregman.project(bregman.Potential(jnp.exp), None, [1, 2]), ValueError, "one number"),
        (
            lambda: bregman.project(bregman.Potential(jnp.sum), None, np.ones(10**5)),
            ValueError,
            "at most 16384",
        ),
        (lambda: bregman.project(EUCLIDEAN, SIMPLEX, [1, 2], tolerance=0), ValueError, "must be positive"),
        (lambda: bregman.project(EUCLIDEAN, SIMPLEX, [1, 2], max_steps=-1), ValueError, "not be negative"),
        (lambda: bregman.divergence(EUCLIDEAN, [1, 2], [1, 2, 3]), ValueError, "one shape"),
        (lambda: bregman.Polytope(np.ones((2, 3)), [0, 0, 0]), ValueError, "matrix has 2 rows"),
        (lambda: bregman.Polytope(np.ones((20_000, 1))), ValueError, "at most 16384 rows"),
        (lambda: bregman.Mahalanobis([1, 2]), ValueError, "square"),
    ],
)
def test_wrong_shapes_and_kinds(call, error, message):
    with pytest.raises(error, match=message):
        call()
