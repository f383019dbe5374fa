"""Plain calls on host data: float64 without a global setting, and buffers that the caller may reuse."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from relent._base import eagerly, is_tracer
from relent._kernels import float64_device

T = TypeVar("T")


def loses_precision(array: Any) -> bool:
    """Whether `array` is float64 host data that JAX would round to float32."""
    return type(array) is np.ndarray and array.dtype.char == "d" and not jax.enable_x64.value


def in_float64(function: Callable[..., T], *arguments: Any) -> T:
    """A `narrowed` `function(*arguments)`, run with x64 on and finished.

    No argument may be traced: JAX transforms and lowers a trace after this context has ended. For the same
    reason the call runs at once, even inside the caller's `jit`.
    """
    with eagerly(), jax.enable_x64(True), jax.default_device(float64_device()):
        return finished(function(*arguments))


def finished(result: T) -> T:
    """The `result` of one compiled call, once that has read its inputs. JAX reads NumPy's buffers late."""
    first = jax.tree.leaves(result)[0]
    if not is_tracer(first):
        first.block_until_ready()
    return result


def owned(tree: T) -> T:
    """`tree` with copies of its NumPy arrays in native byte order: JAX reads them late, and as native."""
    # Most trees hold none, and rebuilding one is a tenth of a small call's time.
    if not any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(tree)):
        return tree
    return jax.tree.map(
        lambda x: x.astype(x.dtype.newbyteorder("=")) if isinstance(x, np.ndarray) else x, tree
    )


def narrowed(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, jitted anew, with the floats of its result rounded to float32."""

    def narrow(x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32) if x.dtype == jnp.float64 else x

    return jax.jit(lambda *arguments: jax.tree.map(narrow, function(*arguments)))
