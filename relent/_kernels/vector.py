"""Reductions of one vector."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from relent._kernels.axis import Axis
from relent._kernels.cpu import SHORT_ROW, tuned_for_cpu
from relent._kernels.fusion import reduce_together
from relent._kernels.rows import FoldedRows, Rows


def vector_sums(terms: Callable[..., Sequence[Array]], x: Array, *scalars: Array) -> list[Array]:
    """The sum of each of `terms(x, *scalars)`, in one pass over a vector `x` that is `stored`."""

    def tuned() -> list[Array]:
        if len(x) <= SHORT_ROW:
            # A loop that reads this little is compiled into a single kernel.
            return reduce_together(terms(x, *scalars))
        return FoldedRows([x], Axis()).sums(terms, *scalars)

    return tuned_for_cpu(tuned, lambda: Rows([x], Axis()).sums(terms, *scalars), x)


def all_finite(x: Array) -> Array:
    """Whether every entry is finite. A sum vectorizes far better than a reduction of booleans."""
    return jnp.sum(jnp.where(jnp.abs(x) < jnp.inf, 0, jnp.ones_like(x))) == 0
