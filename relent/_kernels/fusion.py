"""Telling XLA what to store and what to fuse."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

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


def sum_together(terms: Sequence[Array], axis: int = 0) -> list[Array]:
    """The sum of each array along `axis`, in one kernel."""
    zeros = [np.zeros((), x.dtype) for x in terms]
    return jax.lax.reduce(list(terms), zeros, lambda a, b: list(map(jax.lax.add, a, b)), (axis,))


def inside_loop(constant: Array, varying: Array) -> Array:
    """`constant`, tied to a loop's `varying` number. XLA would store `values − constant` ahead of it."""
    return jnp.where(jnp.isnan(varying), varying, constant)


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
