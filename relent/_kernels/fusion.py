"""Telling XLA what to store and what to fuse."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import Array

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
