import jax
import jax.numpy as jnp
from numpy.testing import assert_allclose

from relent import search


def test_the_second_derivative_of_a_run_matches_finite_differences():
    def outcome(x):
        def reward(key, point):
            # Some episodes fail, with NaN derivatives.
            return -jnp.sum(jnp.cosh(point - x)) + 0 * jnp.sqrt(point[0] + x)

        strategy = search.Reps(8, x, shaping="linear", covariance="diagonal")
        return jnp.sum(search.run(jax.random.key(0), reward, jnp.zeros(2), 1 + x, 2, strategy).mean ** 2)

    @jax.jit
    def derive(x):
        (value, _), pull_back = jax.vjp(jax.value_and_grad(outcome), x)
        return value, pull_back((0.0, 1.0))[0]

    step = 1e-4
    (below, _), (value, second), (above, _) = (derive(0.4 + k * step) for k in (-1, 0, 1))
    assert_allclose(second, (above - 2 * value + below) / step**2, 1e-4)
