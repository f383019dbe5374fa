"""Values, gradients and divergences of the regularizers."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy.special import kl_div

from relent import bregman

MATRIX = np.array([[2.0, 0.5, 0.0], [0.5, 1.0, -0.3], [0.0, -0.3, 0.7]])


def tsallis(q):
    return bregman.Tsallis(q), lambda x: jnp.sum(x**q - 1 - q * (x - 1)) / (q * (q - 1))


DEFINITIONS = [
    (bregman.Euclidean(3.0), lambda x: 3 * x @ x),
    (bregman.NegativeEntropy(), lambda x: x @ jnp.log(x)),
    (bregman.LogBarrier(), lambda x: -jnp.sum(jnp.log(x))),
    *map(tsallis, (0.5, 2.0, -1.0, 0.95, 3.5)),
    (bregman.Mahalanobis(MATRIX), lambda x: x @ MATRIX @ x / 2),
    (bregman.Potential(lambda x: jnp.sum(jnp.cosh(x))), lambda x: jnp.sum(jnp.cosh(x))),
]
slopes = jax.jit(jax.grad(bregman.divergence, (1, 2)))


@pytest.mark.parametrize(("regularizer", "function"), DEFINITIONS)
def test_definition_and_three_point_identity(regularizer, function):
    for x, y, z in np.random.default_rng(0).lognormal(size=(5, 3, 3)):
        at_x, at_y, at_z = (jax.grad(function)(point) for point in (x, y, z))
        np.testing.assert_allclose(regularizer.value(x), function(x), rtol=1e-11)
        np.testing.assert_allclose(regularizer.gradient(x), at_x, rtol=1e-11)
        xy, xz, yz = (bregman.divergence(regularizer, *pair) for pair in ((x, y), (x, z), (y, z)))
        np.testing.assert_allclose(xy, function(x) - function(y) - at_y @ (x - y), rtol=1e-9)
        np.testing.assert_allclose((at_y - at_z) @ (y - x), xy - xz + yz, rtol=1e-9)
        in_x, in_y = slopes(regularizer, x, y)
        np.testing.assert_allclose(in_x, at_x - at_y, rtol=1e-9)
        np.testing.assert_allclose(in_y, jax.jvp(jax.grad(function), (y,), (y - x,))[1], rtol=1e-9)
    assert bregman.divergence(regularizer, x, x) == 0
    np.testing.assert_allclose(slopes(regularizer, x, x), 0, atol=1e-12)


def test_the_two_examples_of_the_text():
    for x, y in np.random.default_rng(1).lognormal(size=(5, 2, 3)):
        np.testing.assert_allclose(bregman.divergence(bregman.Euclidean(1), x, y), np.sum((x - y) ** 2))
        np.testing.assert_allclose(bregman.divergence(bregman.NegativeEntropy(), x, y), kl_div(x, y).sum())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("q", [1, 0, 2, -1.0, 1.01, 3.0])
def test_relative_precision_at_any_distance_and_scale(q, dtype):
    def exact(x, y):
        x, y, a = (
            mpmath.mpf(float(x)),
            mpmath.mpf(float(y)),
            mpmath.mpf(float(dtype(q))) + mpmath.mpf("1e-40"),
        )
        return float((x**a - y**a - a * y ** (a - 1) * (x - y)) / (a * (a - 1)))

    for y in (1e-6, 1.0, 3e5):
        for ratio in (1 + 1e-6, 0.999, 1.04, 1.11, 0.3, 1e-5, 1e5):
            x, y = dtype([y * ratio]), dtype(np.ravel(y))
            found = bregman.divergence(bregman.Tsallis(q), x.ravel(), y)
            assert found.dtype == dtype
            with mpmath.workdps(120):
                np.testing.assert_allclose(found, exact(x.item(), y.item()), rtol=300 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("regularizer", "x", "y", "expected"),
    [
        (bregman.NegativeEntropy(), 0, 2, 2),
        (bregman.NegativeEntropy(), 0, 0, 0),
        (bregman.NegativeEntropy(), 1, 0, np.inf),
        (bregman.NegativeEntropy(), -1, 1, np.inf),
        (bregman.NegativeEntropy(), 1, -1, np.nan),
        (bregman.NegativeEntropy(), np.nan, 1, np.nan),
        (bregman.LogBarrier(), 0, 1, np.inf),
        (bregman.LogBarrier(), 1, 0, np.nan),
        (bregman.LogBarrier(), np.nan, 1, np.nan),
        (bregman.Tsallis(0.5), 0, 4, 4),
        (bregman.Tsallis(0.5), 1, 0, np.inf),
        (bregman.Tsallis(3.0), 3, 0, 4.5),
        (bregman.Tsallis(3.0), np.nan, 0, np.nan),
        (bregman.Euclidean(-1), 1, 2, np.nan),
    ],
)
def test_edges_of_the_regularizers_domain(regularizer, x, y, expected):
    np.testing.assert_allclose(bregman.divergence(regularizer, x, y), expected)
