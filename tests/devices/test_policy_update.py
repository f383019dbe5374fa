"""Both steps of MPO on a batch whose states are spread over devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import relent
from relent.gaussian import Gaussian, project


def bounded_fit(actions, weights):
    fit = Gaussian((weights * actions).sum()[None], (weights * actions**2).sum()[None])
    return project(fit, Gaussian(jnp.zeros(1), jnp.ones(1)), 0.01, 1e-3).policy


@jax.jit
def update(actions, priorities):
    weights = relent.maximize(jnp.sin(actions), 0.1, grouped=True, group_weights=priorities).weights
    return weights, jax.vmap(jax.vmap(bounded_fit))(actions, weights)


@pytest.mark.slow
def test_the_second_of_two_leading_axes_may_be_explicitly_sharded():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(3, 8, 10)), rng.random((3, 8))
    with jax.set_mesh(jax.make_mesh((4,), ("batch",), axis_types=(AxisType.Explicit,))):
        found = update(*jax.device_put(data, P(None, "batch")))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9), found, update(*data))
