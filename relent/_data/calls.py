"""Running a compiled function on host data: in float64 if it is float64, and safe from reuse."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._base import concrete, eagerly, is_traced
from relent._data.precision import finished, in_float64, loses_precision, narrowed, owned
from relent._failure import SolveError, Status, failure
from relent._kernels import all_finite

T = TypeVar("T")
_LEAST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def needs_float64(*arguments: Any) -> bool:
    """Whether a call is plain, and has float64 host data that JAX would round.

    A user's function rules that out: JAX cannot compile an array that it closes over in both precisions.
    """
    if jax.enable_x64.value:
        return False
    leaves = jax.tree.leaves(arguments, is_leaf=_wraps_function)
    rounded = any(loses_precision(x) or _is_beyond_float32(x) for x in leaves)
    return rounded and not any(map(_wraps_function, leaves)) and not is_traced(leaves)


def call(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, after which the caller may reuse its buffers."""
    leaves = jax.tree.leaves(arguments)
    if np.ndarray not in map(type, leaves):
        return function(*arguments)
    return function(*owned(arguments)) if is_traced(leaves) else finished(function(*arguments))


def call_wide(function: Callable[..., T], *arguments: Any) -> T:
    """`function` of the `arguments` in float64, with its results rounded to float32."""
    return in_float64(_widened(function), *_fresh(arguments))


def call_precisely(function: Callable[..., T], *arguments: Any) -> T:
    """`call_wide` if that is needed, else `call`."""
    return (call_wide if needs_float64(*arguments) else call)(function, *arguments)


def may_be_rounding(status: Array, domain: Any) -> bool:
    """Whether float64 found a `domain` empty whose own float32 numbers may only disagree by rounding."""
    single = any(getattr(x, "dtype", None) == np.float32 for x in jax.tree.leaves(domain))
    return single and np.asarray(status).item() == Status.INFEASIBLE


def fits_float32(tree: Any) -> Array:
    """Whether every float in `tree` will still be finite when `call_wide` rounds it."""
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.all(jnp.stack([all_finite(x.astype(jnp.float32)) for x in floats]))


def explained(status: Array, result: Any, cause: Callable[..., str], *facts: Any, wide: bool) -> SolveError:
    """The error for a failed `result`. `cause(result, *facts)` gets concrete values, in float64 if `wide`."""
    arguments = _fresh(concrete((result, *facts)))
    with eagerly(), jax.enable_x64(wide or jax.enable_x64.value):
        return failure(status, cause(*arguments), result)


def _is_beyond_float32(x: Any) -> bool:
    return type(x) is float and (0 < abs(x) < _LEAST or _LARGEST < abs(x) < math.inf)


def _wraps_function(node: Any) -> bool:
    return getattr(node, "wraps_function", False)


def _fresh(tree: T) -> T:
    # JAX remembers each array object's conversion, even after `jax.enable_x64` has changed.
    return jax.tree.map(lambda x: x.view() if isinstance(x, np.ndarray) else x, tree)


@functools.cache
def _widened(function: Callable[..., T]) -> Callable[..., T]:
    def widen(x: Array) -> Array:
        return x.astype(jnp.float64) if x.dtype == jnp.float32 else x

    return narrowed(lambda *arguments: function(*jax.tree.map(widen, arguments)))
