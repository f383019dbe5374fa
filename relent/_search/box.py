"""The mode of a tilted Gaussian within the state's bounds: a small quadratic program."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import cho_solve

from relent._base import epsilon, finite_or_zero, matmul
from relent._data import flatten
from relent._gaussian import Gaussian, cholesky, scatter_matrix
from relent._search.repair import bounds_of
from relent._search.state import State

# The primal-dual active set method usually ends in three or four rounds. If it has not, the step is clipped.
_ROUNDS = 8
# Bounds may be parallel to within rounding, so their system gets a ridge of this many roundings.
_RIDGE_ROUNDINGS = 10


def within_bounds(state: State, tilted: Gaussian) -> tuple[Array, Array]:
    """The most likely point of the whitened `tilted` that is within the bounds, and how hard they hold it.

    The second is `Σ p·n nᵀ` over the bounds' whitened unit normals `n`. For a bound with multiplier `y`,
    across which `tilted` has variance `v`, `p = y²v / (1 + y²v)` is about the share of `v` that truncation
    would take.
    """
    std, mean = flatten(state.std), flatten(state.mean)
    # An infinite bound must not meet a derivative.
    lower, upper = (jnp.where(jnp.isinf(x), x, (finite_or_zero(x) - mean) / std) for x in bounds_of(state))
    normals = state.factor / std[:, None]
    responses = matmul(normals, tilted.covariance)
    coupling, free = matmul(responses, normals.T), matmul(normals, tilted.mean)
    variances = jnp.diagonal(coupling)

    def multipliers(guess: Array) -> Array:
        """Those that hold each coordinate on the bound that its `guess` has crossed."""
        held = (guess < lower) | (guess > upper)
        ridge = jnp.where(held, _RIDGE_ROUNDINGS * epsilon(std) * variances, 1)
        factor = cholesky(jnp.where(held[:, None] & held[None], coupling, 0) + jnp.diag(ridge))
        return finite_or_zero(
            cho_solve((factor, True), jnp.where(held, jnp.clip(guess, lower, upper) - free, 0))
        )

    def improve(_: Array, guess: Array) -> Array:
        """Where each coordinate would lie if its own bound alone were lifted."""
        found = multipliers(guess)
        return stop_gradient(free + matmul(coupling, found) - variances * found)

    found = multipliers(jax.lax.fori_loop(0, _ROUNDS, improve, stop_gradient(free)))
    pressure = 1 - 1 / (1 + found**2 * variances)
    return tilted.mean + matmul(found, responses), scatter_matrix(normals, pressure, coupling)
