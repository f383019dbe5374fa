"""Telling XLA what to store and what to fuse."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from relent._kernels.placement import on_one_device

T = TypeVar("T")


@jax.custom_jvp
def stored(tree: T) -> T:
    """`tree`, computed once and kept in memory, so that every kernel reads the same bits.

    XLA would otherwise repeat a caller's `a * b` in each kernel that uses it, with different rounding, and
    spend seconds folding sums over constants. Its CPU backend fuses through a barrier, but not a branch.
    """
    barrier = jax.lax.optimization_barrier

    def through_branch() -> T:
        return jax.lax.cond(barrier(np.True_), lambda: tree, lambda: jax.tree.map(barrier, tree))

    return jax.lax.platform_dependent(cpu=through_branch, default=lambda: jax.tree.map(barrier, tree))


stored.defjvp(lambda primals, tangents: (stored(*primals), tangents[0]), symbolic_zeros=True)


def reduce_together(terms: Sequence[Array], axis: int = 0, maxima: int = 0) -> list[Array]:
    """The sum of each array along `axis`, but the largest entry of the first `maxima`, in one kernel."""
    first = [np.array(-np.inf if index < maxima else 0, x.dtype) for index, x in enumerate(terms)]
    return jax.lax.reduce(list(terms), first, functools.partial(combine, maxima), (axis,))


def combine(maxima: int, these: Sequence[Array], those: Sequence[Array]) -> list[Array]:
    """The step of `reduce_together`."""
    operations = [jax.lax.max] * maxima + [jax.lax.add] * (len(these) - maxima)
    return [operation(a, b) for operation, a, b in zip(operations, these, those, strict=True)]


def apart(x: Array) -> Array:
    """`x`, kept out of the library's kernel for its sum, which is slow at arithmetic and stores slices."""
    return jnp.where(stored(jnp.array(True)), x, 0)


def inside_loop(constant: ArrayLike, varying: Array) -> Array:
    """`constant`, tied to a loop's `varying` number. XLA would store `values − constant` ahead of it."""
    return jnp.where(varying < varying - 1, varying, constant)


def batches_itself(function: Callable[..., T]) -> Callable[..., T]:
    """Let `vmap` hand whole batches to `function`, which takes any leading axes on every array."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, batched: Any, *args: Any) -> tuple[T, Any]:
        def stack(has_axis: bool, x: Array) -> Array:
            return x if has_axis else jax.lax.broadcast(x, (size,))

        result = wrapped(*jax.tree.map(stack, tuple(batched), args))
        return result, jax.tree.map(lambda _: True, result)

    @functools.wraps(function)
    def call(first: Array, *rest: Any) -> T:
        return (wrapped if on_one_device(first) else function)(first, *rest)

    return call
