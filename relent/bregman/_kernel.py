"""Short loops on the CPU, where launching each operation costs more than running it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

from relent._platform import tuned_for_cpu
from relent.bregman._fixed_point import partial_jvp

T = TypeVar("T")

# Up to this many coordinates, a loop is faster as one kernel than as a kernel for each operation.
SHORT_VECTOR = 512
# The mark below is XLA's own and has no promise of stability, so it is used only where it has been tested.
_MARK_IS_KNOWN = jax.__version_info__ < (0, 13)


def as_one_kernel(loop: Callable[..., T], like: Array, *args: Any) -> T:
    """`loop(*args)`, compiled into one CPU kernel if it works on vectors as short as `like`.

    XLA does this by itself for loops that touch under a kilobyte, and marks them as is done here. The loop
    must close over no arrays, and hold no product, factorization, sort or scatter. Its derivatives and
    batches are compiled in the usual way.
    """
    if like.size > SHORT_VECTOR or not _MARK_IS_KNOWN:
        return loop(*args)

    @jax.custom_batching.custom_vmap
    def marked(*args: Any) -> T:
        def tuned() -> T:
            # XLA aborts on such a kernel if it has an unused argument, so every one is also returned.
            results = jax.jit(lambda *args: (loop(*args), args))(*args)
            marks = {"xla_cpu_small_call": "true", "inlineable": "false"}
            return set_xla_metadata(results[0], **marks)

        return tuned_for_cpu(tuned, lambda: loop(*args), like)

    @marked.def_vmap
    def _(size: int, batched: Any, *args: Any) -> tuple[T, Any]:
        axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(batched))
        result = jax.vmap(loop, axes, axis_size=size)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return with_derivatives_of(loop, marked, *args)


def with_derivatives_of(plain: Callable[..., T], fast: Callable[..., T], *args: Any) -> T:
    """`fast(*args)`, with the derivatives of the equal `plain(*args)`."""
    function = jax.custom_jvp(lambda *args: fast(*args))

    def rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[T, T]:
        # The value must come from `function`: `vmap` assumes that it and its rule batch the same axes.
        return function(*primals), partial_jvp(lambda args: plain(*args), primals, tangents)[1]

    function.defjvp(rule, symbolic_zeros=True)
    return function(*args)
