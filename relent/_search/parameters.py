"""Reading the mean, the spread and the bounds from which a search starts."""

import copy
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._base import is_tracer
from relent._data import as_array, as_float, as_floats, flatten, is_list_of_numbers, is_weak, owned
from relent._gaussian import Gaussian, cholesky

# A covariance's entries may differ from their mirror images by this much, as correlations.
_ASYMMETRY = 1e-3


def read_mean(mean: Any) -> Any:
    """`mean` as a pytree of arrays of one float dtype."""
    leaves, structure = jax.tree.flatten(mean, is_leaf=_is_array)
    # A leaf may be any array-like, such as a Series, that shares its memory with the result.
    leaves = [copy.deepcopy(leaf) if _is_on_host(leaf) else leaf for leaf in leaves]
    leaves = as_floats(**{f"mean's array {index}": leaf for index, leaf in enumerate(leaves)})
    if not sum(leaf.size for leaf in leaves):
        raise ValueError("mean holds no parameters.")
    if not all(_holds(jnp.all(jnp.isfinite(leaf))) for leaf in leaves):
        raise ValueError("mean must be finite.")
    return jax.tree.unflatten(structure, leaves)


def read_factor(mean: Any, std: Any, covariance: Any) -> Array:
    """The `(d,)` deviations, or the covariance's Cholesky factor. It holds NaN if a traced one is invalid."""
    if (std is None) == (covariance is None):
        raise ValueError("Give either std or covariance, for the spread from which the search starts.")
    if covariance is None:
        std = _per_parameter(std, mean, "std")
        usable = (std > 0) & jnp.isfinite(std)
        if not _holds(jnp.all(usable)):
            raise ValueError(
                "std must be positive and finite. To hold a parameter fixed, leave it out of mean."
            )
        return jnp.where(usable, std, jnp.nan)
    flat = flatten(mean)
    matrix = as_float(Gaussian(flat, covariance).covariance, flat.dtype)
    factor = cholesky(matrix)
    scales = jnp.sqrt(matrix if matrix.ndim == 1 else jnp.outer(*[jnp.diagonal(matrix)] * 2))
    if not _holds(jnp.all(jnp.isfinite(factor) & (jnp.abs(matrix - matrix.T) <= _ASYMMETRY * scales))):
        raise ValueError("covariance must be finite, symmetric and positive definite.")
    return factor


def read_bounds(bounds: Any, mean: Any) -> Array | None:
    """The `(2, d)` bounds of the flattened parameters, each rounded inward to their dtype."""
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError("bounds must be a pair (lower, upper), each one number or shaped like mean.")
    lower, upper = (
        _per_parameter(side * np.inf if given is None else given, mean, f"The {name} bound", inward=-side)
        for given, side, name in zip(bounds, (-1, 1), ("lower", "upper"), strict=True)
    )
    ordered = (lower <= upper) & (lower < jnp.inf) & (upper > -jnp.inf)
    if not _holds(jnp.all(ordered)):
        index = int(jnp.argmin(ordered))
        raise ValueError(
            f"bounds leave no room for parameter {index}, whose lower bound is {lower[index]} and upper one "
            f"{upper[index]}. Pass (lower, upper), with None or an infinity where there is no bound."
        )
    return jnp.stack([lower, upper])


def _per_parameter(given: Any, mean: Any, argument: str, inward: int = 0) -> Array:
    """One number, or a tree like `mean`, as a flat vector. Host numbers round toward the sign of `inward`."""
    dtype = jax.tree.leaves(mean)[0].dtype

    def spread(numbers: Any, part: Any) -> Any:
        numbers = as_array(numbers, argument)
        if inward and not isinstance(numbers, Array):
            with np.errstate(over="ignore", invalid="ignore"):
                exact, rounded = np.asarray(numbers, float), np.asarray(numbers, dtype)
                outside = np.isfinite(rounded) & (inward * (rounded - exact) < 0)
            numbers = np.where(outside, np.nextafter(rounded, dtype.type(inward * np.inf)), rounded)
        numbers = as_float(owned(numbers), dtype)
        return jax.tree.map(lambda leaf: jnp.broadcast_to(numbers, leaf.shape), part)

    try:
        return flatten(jax.tree.map(spread, given, mean, is_leaf=_is_array))
    except ValueError as error:
        raise ValueError(
            f"{argument} must be one number, or have the structure and shapes of mean. {error}"
        ) from None


def _is_on_host(leaf: Any) -> bool:
    return hasattr(leaf, "__array__") and not isinstance(leaf, Array)


def _is_array(node: Any) -> bool:
    # A list of numbers stays one array under `jit`, which makes them weakly typed scalars.
    return is_list_of_numbers(
        node, lambda x: isinstance(x, numbers.Number | np.bool_) or (is_weak(x) and not x.ndim)
    )


def _holds(condition: Array) -> bool:
    """False only if `condition` is known to be."""
    return is_tracer(condition) or bool(condition)
