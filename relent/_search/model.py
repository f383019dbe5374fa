"""A quadratic model of the reward, from far fewer episodes than it has coefficients.

The fit is kernel ridge regression in whitened coordinates. The slope, an offset for each generation,
a multiple of the identity and a multiple of the last model's matrix are free; any other change of
the matrix is penalized by its Frobenius norm. So curvature is learned over many generations, as in a
quasi-Newton method, while each fit sees about `8d` episodes and costs `O(d³)`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import cho_solve, solve_triangular

from relent._base import divide, epsilon, gram, matmul, tiny
from relent._gaussian import Quadratic, factors
from relent._search.adaptation import over_root
from relent._search.shaping import gaps_to_best

# A typical candidate's squared misfit, over the variance of a generation's rewards: for a model that
# has predicted nothing, and the least, which keeps the kernel well conditioned.
_LARGEST_MISFIT, _LEAST_MISFIT = 0.06, 1e-3
# Episodes this many deviations away, in position or in reward, are left out.
_FARTHEST = 1e4


class Memory(NamedTuple):
    """Recent generations, newest first: `(g, m, d)` candidates, `(g, m)` gaps and which are usable.

    Gaps are to the best of the same generation, because generations may differ by a shared offset.
    """

    rows: Array
    gaps: Array
    used: Array


def empty_memory(mean: Array, population: int) -> Memory:
    """Room for `7d` episodes and one more generation. Of a large population only a part is kept."""
    dimension = len(mean)
    kept = min(population, max(4 * dimension, 32))
    shape = (1 - (-7 * dimension // kept), kept)
    return Memory(
        jnp.zeros((*shape, dimension), mean.dtype), jnp.zeros(shape, mean.dtype), jnp.zeros(shape, bool)
    )


def remember(memory: Memory, rows: Array, rewards: Array) -> Memory:
    """`memory` with this generation in place of the oldest."""
    kept = memory.used.shape[1]
    used = jnp.isfinite(rewards[:kept])
    newest = (rows[:kept], gaps_to_best(rewards[:kept], used), used)
    return Memory(*(jnp.concatenate([new[None], old[:-1]]) for new, old in zip(newest, memory, strict=True)))


def unexplained(model: Quadratic, points: Array, rewards: Array, weights: Array) -> Array:
    """One minus the weighted squared correlation of predictions and rewards; 1 if it is negative."""
    used = jnp.isfinite(rewards)
    weights = jnp.where(used, weights, 0)
    weights = divide(weights, jnp.sum(weights))

    def standardize(values: Array) -> Array:
        values = _over_largest(values, values)
        values -= matmul(weights, values)
        return over_root(values, matmul(weights, values**2))

    correlation = matmul(weights, standardize(model(points)) * standardize(gaps_to_best(rewards, used)))
    # Any model that orders two points rightly fits them exactly. Failures may mark a wall it cannot see.
    coverage = jnp.where(jnp.sum(used) > 2, jnp.mean(used, dtype=points.dtype), 0)
    return 1 - coverage**4 * jnp.clip(correlation, 0, 1) ** 2


def fit(points: Array, memory: Memory, previous: Quadratic, accuracy: Array) -> Quadratic:
    """The model of `memory`, whose candidates are `points` when whitened, at an arbitrary scale."""
    generations, kept = memory.used.shape
    dimension = points.shape[1]
    values = _over_largest(memory.gaps, memory.gaps[0])
    values = over_root(values, jnp.var(values[0])).ravel()
    # A generation whose gaps all vanish beside the newest was told in another unit.
    comparable = jnp.max(jnp.abs(values).reshape(generations, kept), axis=1) > _FARTHEST**-3
    used = (
        (memory.used & comparable[:, None]).ravel()
        & (jnp.abs(values) < _FARTHEST**2)
        & jnp.all(jnp.abs(points) < _FARTHEST, axis=1)
    )
    points, values = jnp.where(used[:, None], points, 0), jnp.where(used, values, 0)

    # Each equation is divided by the size of its quadratic terms, which keeps the kernel near 1.
    distance = jnp.mean(points**2, axis=1)
    size = (1 + distance) / 2
    scaled = points / jnp.sqrt(size * dimension)[:, None]
    # The misfit grows as the cube of the distance, and with the gap to the best.
    misfit = (_LEAST_MISFIT + _LARGEST_MISFIT * jnp.exp(-accuracy / 2)) * (size + (values / size) ** 2)
    kernel = jnp.linalg.cholesky(gram(scaled.T) ** 2 + jnp.diag(misfit))

    inherited = over_root(previous.matrix, jnp.sum(previous.matrix**2))
    # A far generation has a large offset, which the ridge below must not shrink.
    offsets = jnp.repeat(jnp.diag(jnp.mean(size.reshape(generations, kept), axis=1)), kept, axis=0)
    columns = jnp.column_stack([points, distance, Quadratic(inherited)(points), offsets, values])
    columns = solve_triangular(kernel, jnp.where(used[:, None], columns / size[:, None], 0), lower=True)
    free, wanted = columns[:, :-1], columns[:, -1]
    normal = gram(free)
    ridge = 1e-4 + 100 * epsilon(normal) * jnp.diagonal(normal)
    coefficients = cho_solve((jnp.linalg.cholesky(normal + jnp.diag(ridge)), True), matmul(wanted, free))
    loads = solve_triangular(kernel, wanted - matmul(free, coefficients), lower=True, trans="T")

    matrix = factors.scatter(scaled, loads, inherited) + coefficients[dimension] * factors.identity(inherited)
    matrix = matrix / dimension + coefficients[dimension + 1] * inherited
    return Quadratic(matrix, coefficients[:dimension])


def _over_largest(values: Array, reference: Array) -> Array:
    """`values` in units of the largest `reference`, for a result that does not depend on the unit."""
    unit = stop_gradient(jnp.max(jnp.abs(reference)))
    unit = jnp.where(unit > tiny(unit) / epsilon(unit), unit, 0)
    return jnp.clip(divide(values, unit), -(_FARTHEST**3), _FARTHEST**3)
