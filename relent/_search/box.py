"""`More`'s step within the state's bounds, and the narrowing across those that hold it back.

The reward falls linearly across such a bound, and only quadratically in the free directions. So that those
are not drowned, the distribution narrows across it until the two are of one size. Narrowing further would
leave no way back from a bound that only seemed to hold.
"""

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import cho_solve

from relent._base import divide, epsilon, finite_or_zero, iterate, matmul, record
from relent._data import flatten
from relent._gaussian import Quadratic, Tilted, cholesky, covariance_factor, identity_like, scatter_matrix
from relent._search.repair import bounds_of
from relent._search.state import State

# Each round of the active set method changes one bound, and usually a few are enough.
_ROUNDS_PER_PARAMETER = 4
# Bounds may be parallel to within rounding, so their system gets a ridge of this many roundings.
_RIDGE_ROUNDINGS = 10
# Tuned: the variance of the reward in the free directions, over that across the bounds; and the most by which
# a generation multiplies a precision to reach that.
_FREE_OVER_HELD, _MOST_GAIN = 5, 1e3


@record
class BoundedStep:
    """The most likely point of a tilted Gaussian that is within the bounds.

    Attributes:
        step: That point, whitened.
        normals: Each parameter's whitened unit normal, as a row.
        dominance: The variance of the model's slope across each bound that holds, over that of all the rest.
        held: The number of those bounds.
    """

    step: Array
    normals: Array
    dominance: Array
    held: Array

    @property
    def mean_square(self) -> Array:
        """That of the step in the free directions, had the bounds not taken up part of the radius."""
        free = jnp.maximum(len(self.step) - self.held, 1)
        return jnp.sum(self.step**2) * (1 + jnp.sum(self.dominance)) / free

    def narrow(self, shape: Array, trust: Array) -> Array:
        """The factor `shape`, narrowed across the bounds as far as the model is trusted."""
        gains = jnp.clip(_FREE_OVER_HELD * self.held * self.dominance, 1, _MOST_GAIN) ** trust - 1
        normals = matmul(self.normals, shape)
        added = scatter_matrix(normals, gains / jnp.sum(normals**2, axis=1), shape)
        return matmul(shape, covariance_factor(identity_like(shape) + added))


def within_bounds(state: State, model: Quadratic, tilted: Tilted) -> BoundedStep:
    """Solve the quadratic program for the whitened `model` and its tilt."""
    policy = tilted.policy
    std, mean = flatten(state.std), flatten(state.mean)
    # An infinite bound must not meet a derivative.
    lower, upper = (jnp.where(jnp.isinf(x), x, (finite_or_zero(x) - mean) / std) for x in bounds_of(state))
    normals = state.factor / std[:, None]
    responses = matmul(normals, policy.covariance)
    coupling, free = matmul(responses, normals.T), matmul(normals, policy.mean)
    held, is_upper = _active_set(*stop_gradient((coupling, free, lower, upper)))
    found = _multipliers(coupling, held, jnp.where(is_upper, upper, lower) - free)
    slopes = divide(found, tilted.multiplier)
    rest = jnp.sum((model.vector + matmul(slopes, normals)) ** 2) + 2 * jnp.sum(model.matrix**2)
    return BoundedStep(
        step=policy.mean + matmul(found, responses),
        normals=normals,
        dominance=divide(slopes**2, rest + epsilon(rest) * jnp.sum(slopes**2)),
        held=jnp.sum(held, dtype=rest.dtype),
    )


def _multipliers(coupling: Array, held: Array, moves: Array) -> Array:
    """Those that shift the mode's `held` coordinates by `moves`, if its covariance is `coupling`."""
    ridge = jnp.where(held, _RIDGE_ROUNDINGS * epsilon(coupling) * jnp.diagonal(coupling), 1)
    factor = cholesky(jnp.where(held[:, None] & held[None], coupling, 0) + jnp.diag(ridge))
    return finite_or_zero(cho_solve((factor, True), jnp.where(held, moves, 0)))


def _active_set(coupling: Array, free: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Which coordinates of the mode lie on a bound, and which on the upper one.

    This is the primal active set method. Changing many bounds at once would cycle in a narrow valley.
    """

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        point, held, rounds = state
        found = _multipliers(coupling, held, point - free)
        move = jnp.where(held, 0, free + matmul(coupling, found) - point)
        ahead = jnp.where(move > 0, upper, lower)
        room = jnp.where(move == 0, jnp.inf, (ahead - point) / move)
        blocks = (jnp.arange(len(free)) == jnp.argmin(room)) & (room < 1)
        pulls = jnp.where(point >= upper, found, -found) * jnp.sqrt(jnp.diagonal(coupling))
        pulls = jnp.where(held & (lower < upper) & ~jnp.any(blocks), pulls, 0)
        changes = blocks | ((jnp.arange(len(free)) == jnp.argmax(pulls)) & (pulls > 0))
        point = jnp.where(blocks, ahead, jnp.clip(point + jnp.minimum(jnp.min(room), 1) * move, lower, upper))
        return point, held ^ changes, jnp.where(jnp.any(changes), rounds - 1, 0)

    first = (
        jnp.clip(free, lower, upper),
        (free < lower) | (free > upper),
        jnp.int32(_ROUNDS_PER_PARAMETER * len(free)),
    )
    point, held, _ = iterate(lambda state: state[2] > 0, improve, first)
    return held, point >= upper
