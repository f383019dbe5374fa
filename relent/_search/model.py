"""A quadratic model of the reward, from far fewer episodes than it has coefficients.

The fit is kernel ridge regression in whitened coordinates. The slope, an offset for each generation,
a multiple of the identity and a multiple of the last model's matrix are free; any other change of
the matrix is penalized by its Frobenius norm. So curvature is learned over many generations, as in
Powell's least Frobenius norm updating, while each fit sees about `8d` episodes and costs `O(d³)`.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import cho_solve, solve_triangular

from relent._base import Portable, divide, epsilon, gram, matmul, record, tiny
from relent._gaussian import Quadratic, identity_like, scatter_matrix
from relent._search.adaptation import divide_by_root
from relent._search.shaping import gaps_to_best

# A typical candidate's squared misfit, over the variance of a generation's rewards: for a model that
# has predicted nothing, and the least, which keeps the kernel well conditioned.
_LARGEST_MISFIT, _LEAST_MISFIT = 0.1, 1e-3
# Episodes this many deviations away, in position or in reward, are left out.
_FARTHEST = 1e4
# Episodes kept for each parameter, beside the newest generation. The fit's cost grows as their cube.
_EPISODES_PER_PARAMETER = 7
# A large generation is cut to this many for each parameter, so that several fit. A small one is kept whole.
_MOST_PER_PARAMETER, _ALWAYS_KEPT = 4, 32
# Failures may mark a wall that the model cannot see, so its credit is this power of the share that succeeded.
_COVERAGE_POWER = 4
# The free coefficients may be undetermined, so they get a ridge: a constant, and this many roundings.
_RIDGE, _RIDGE_ROUNDINGS = 1e-4, 100


@record
class Memory(Portable):
    """Recent generations, newest first: `(g, m, d)` candidates, `(g, m)` gaps and which are usable.

    Gaps are to the best of the same generation, because generations may differ by a shared offset.
    """

    rows: Array
    gaps: Array
    used: Array


def empty_memory(mean: Array, population: int) -> Memory:
    """Room for `7d` episodes and one more generation. Of a large population only a part is kept."""
    dimension = len(mean)
    kept = min(population, max(_MOST_PER_PARAMETER * dimension, _ALWAYS_KEPT))
    shape = (1 + math.ceil(_EPISODES_PER_PARAMETER * dimension / kept), kept)
    return Memory(
        rows=jnp.zeros((*shape, dimension), mean.dtype),
        gaps=jnp.zeros(shape, mean.dtype),
        used=jnp.zeros(shape, bool),
    )


def remember(memory: Memory, rows: Array, rewards: Array) -> Memory:
    """`memory` with this generation in place of the oldest."""
    kept = memory.used.shape[1]
    used = jnp.isfinite(rewards[:kept])
    newest = Memory(rows=rows[:kept], gaps=gaps_to_best(rewards[:kept], used), used=used)
    return jax.tree.map(lambda new, old: jnp.concatenate([new[None], old[:-1]]), newest, memory)


def unexplained(
    model: Quadratic, points: Array, rewards: Array, weights: Array, valid: Array | None
) -> Array:
    """One minus the weighted squared correlation of predictions and rewards; 1 if it is negative."""
    used = jnp.isfinite(rewards)
    weights = jnp.where(used, weights, 0)
    weights = divide(weights, jnp.sum(weights))

    def standardize(values: Array) -> Array:
        values = _over_largest(values, values)
        values -= matmul(weights, values)
        return divide_by_root(values, matmul(weights, values**2))

    correlation = matmul(weights, standardize(model(points)) * standardize(gaps_to_best(rewards, used)))
    # Any model that orders two points rightly fits them exactly.
    coverage = jnp.where(jnp.sum(used) > 2, jnp.mean(used, dtype=points.dtype, where=valid), 0)
    return 1 - coverage**_COVERAGE_POWER * jnp.clip(correlation, 0, 1) ** 2


def fit_model(points: Array, memory: Memory, previous: Quadratic, accuracy: Array) -> Quadratic:
    """The model of `memory`, whose candidates are `points` when whitened, at an arbitrary scale."""
    generations, kept = memory.used.shape
    dimension = points.shape[1]
    points, values, used = _usable(points, memory)

    # Each equation is divided by the size of its quadratic terms, which keeps the kernel near 1.
    distance = jnp.mean(points**2, axis=1)
    size = (1 + distance) / 2
    scaled = points / jnp.sqrt(size * dimension)[:, None]
    # The misfit grows as the cube of the distance, and with the gap to the best.
    misfit = (_LEAST_MISFIT + _LARGEST_MISFIT * jnp.exp(-accuracy / 2)) * (size + (values / size) ** 2)
    kernel = jnp.linalg.cholesky(gram(scaled.T) ** 2 + jnp.diag(misfit))

    inherited = divide_by_root(previous.matrix, jnp.sum(previous.matrix**2))
    # A far generation has a large offset, which the ridge below must not shrink.
    offsets = jnp.repeat(jnp.diag(jnp.mean(size.reshape(generations, kept), axis=1)), kept, axis=0)
    columns = jnp.column_stack([points, distance, Quadratic(inherited)(points), offsets, values])
    columns = solve_triangular(kernel, jnp.where(used[:, None], columns / size[:, None], 0), lower=True)
    free, wanted = columns[:, :-1], columns[:, -1]
    normal = gram(free)
    ridge = _RIDGE + _RIDGE_ROUNDINGS * epsilon(normal) * jnp.diagonal(normal)
    coefficients = cho_solve((jnp.linalg.cholesky(normal + jnp.diag(ridge)), True), matmul(wanted, free))
    duals = solve_triangular(kernel, wanted - matmul(free, coefficients), lower=True, trans="T")

    matrix = scatter_matrix(scaled, duals, inherited) + coefficients[dimension] * identity_like(inherited)
    matrix = matrix / dimension + coefficients[dimension + 1] * inherited
    return Quadratic(matrix, coefficients[:dimension])


def _usable(points: Array, memory: Memory) -> tuple[Array, Array, Array]:
    """The points, their gaps in deviations of the newest generation, and which count. The rest are 0."""
    values = _over_largest(memory.gaps, memory.gaps[0])
    values = divide_by_root(values, jnp.var(values[0])).ravel()
    # A generation whose gaps all vanish beside the newest was told in another unit.
    comparable = jnp.max(jnp.abs(values).reshape(memory.gaps.shape), axis=1) > _FARTHEST**-3
    used = (
        (memory.used & comparable[:, None]).ravel()
        & (jnp.abs(values) < _FARTHEST**2)
        & jnp.all(jnp.abs(points) < _FARTHEST, axis=1)
    )
    return jnp.where(used[:, None], points, 0), jnp.where(used, values, 0), used


def _over_largest(values: Array, reference: Array) -> Array:
    """`values` in units of the largest `reference`, for a result that does not depend on the unit."""
    unit = stop_gradient(jnp.max(jnp.abs(reference)))
    unit = jnp.where(unit > tiny(unit) / epsilon(unit), unit, 0)
    return jnp.clip(divide(values, unit), -(_FARTHEST**3), _FARTHEST**3)
