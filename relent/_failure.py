"""What a failed problem returns, and its derivatives.

Pass a problem's inputs through `isolate` once its status is known, and its outputs through `spoil`.
A failed member of a batch then has NaN derivatives where it is used and zero where it is masked.
"""

import functools
from collections.abc import Hashable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from relent.status import Status

T = TypeVar("T")
OnFailure = Literal["raise", "nan", "base"]


def check_on_failure(on_failure: str) -> None:
    """Refuse an unknown failure mode."""
    if on_failure not in ("raise", "nan", "base"):
        raise ValueError(f"on_failure must be 'raise', 'nan' or 'base', not {on_failure!r}.")


def known_failure(status: Array) -> bool:
    """Whether `status` is concrete and is not ok. It is concrete under `grad`, but not `jit` or `vmap`."""
    value = status.to_concrete_value() if isinstance(status, jax.core.Tracer) else status
    if value is None or np.asarray(value).item() <= Status.BOUNDARY:
        return False
    # A call on constants has run at once, even inside the caller's `jit`, where this sum is traced.
    return concrete(jnp.add(value, 0)) is not None


def concrete(tree: T) -> T:
    """`tree` without the tracers of `grad`, which hold their values."""
    return jax.tree.map(lambda x: x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x, tree)


def isolate(ok: Array, inputs: T) -> T:
    """`inputs` unchanged, but no derivative of any order, not even NaN, passes unless `ok`."""
    return jax.tree.map(lambda x: jnp.where(ok, x, jax.lax.stop_gradient(x)) if _is_float(x) else x, inputs)


def spoil(
    ok: Array,
    outputs: T,
    inputs: Any,
    fill: Array | float | None = jnp.nan,
    axis_name: Hashable | None = None,
) -> T:
    """`outputs` if `ok`, else `fill`, whose derivative in `inputs` is NaN wherever it is used.

    `fill=None` is for outputs that already show the failure. Inputs may be split over `axis_name`.
    """
    floats = [x for x in jax.tree.leaves(inputs) if _is_float(x)]
    return _spoil(axis_name, ok, outputs, floats, fill)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.floating)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _spoil(axis_name: Hashable | None, ok: Array, outputs: Any, inputs: list[Array], fill: Any) -> Any:
    return outputs if fill is None else jax.tree.map(lambda x: jnp.where(ok, x, fill), outputs)


@functools.partial(_spoil.defjvp, symbolic_zeros=True)
def _spoil_jvp(
    axis_name: Hashable | None, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Any, Any]:
    ok = primals[0]
    # Only whether their sum is zero matters: it ties a failed output to every input.
    motions = [jnp.sum(x) for x in tangents[2] if not isinstance(x, SymbolicZero)]
    motions = motions if axis_name is None else jax.lax.psum(motions, axis_name)

    def spoiled(output: Array, tangent: Array) -> Array:
        tangent = jnp.zeros_like(output) if isinstance(tangent, SymbolicZero) else tangent
        tie = functools.reduce(jnp.add, [x.astype(output.dtype) for x in motions]) if motions else 0.0
        # Under `shard_map`, what the solve closes over must vary between shards as the output does.
        sound = ok | jnp.zeros_like(output, dtype=bool)

        def nan_unless_zero(_: Any, x: Array) -> Array:
            return jnp.where(sound | (x == 0), x, jnp.nan)

        # Declaring the map a linear solve lets JAX transpose it, although it tests for zero.
        return jax.lax.custom_linear_solve(
            lambda x: x, tangent + jnp.where(ok, 0, tie), nan_unless_zero, symmetric=True
        )

    return _spoil(axis_name, *primals), jax.tree.map(spoiled, primals[1], tangents[1])
