"""Second derivatives through JAX's control flow."""

import jax
import jax.numpy as jnp
import pytest

from relent import gaussian
from relent.gaussian import Gaussian, Quadratic


def mean_within(radius):  # √(2·radius)
    return gaussian.maximize(Gaussian(0.0, 1.0), Quadratic(0.0, 1.0), radius).policy.mean[0]


def rate(variance):  # (v − 1 − log v) / 2
    return gaussian.rate_function(Gaussian(0.0, 1.0), Quadratic(1.0), variance)


def scanned(step):
    return lambda x: jax.lax.scan(lambda carry, _: (step(carry), None), x, None, length=1)[0]


def mapped(step):
    return lambda x: jax.lax.map(jax.checkpoint(jax.vmap(step)), jnp.full((2, 2), x)).mean()


@pytest.mark.parametrize(
    ("function", "outer", "expected"),
    [(scanned(mean_within), jax.jacfwd, -(0.6**-1.5)), (mapped(rate), jax.grad, 0.5 / 0.09)],
)
def test_hessians(function, outer, expected):
    assert float(jax.jit(outer(jax.grad(function)))(0.3)) == pytest.approx(expected, rel=1e-9)
