"""What a failed problem returns, and its derivatives.

Pass a problem's inputs through `isolate` once its status is known, and its outputs through `spoil`.
A failed member of a batch then has NaN derivatives where it is used and zero where it is masked.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

T = TypeVar("T")
Spread = Callable[[Array, Array], Array]


def isolate(ok: Array, inputs: T) -> T:
    """`inputs` unchanged, but no derivative of any order, not even NaN, passes unless `ok`."""
    return jax.tree.map(lambda x: jnp.where(ok, x, jax.lax.stop_gradient(x)) if _is_float(x) else x, inputs)


def spoil(
    ok: Array,
    outputs: T,
    inputs: Any,
    fill: Array | float | None = jnp.nan,
    axis_name: Hashable | None = None,
    spread: Spread | None = None,
) -> T:
    """`outputs` if `ok`, else `fill`, whose derivative in `inputs` is NaN wherever it is used.

    `fill=None` is for outputs that already show the failure. Inputs may be split over `axis_name`.
    `spread(number, output)` may broadcast a number in a way that is quicker to transpose.
    """
    floats = [x for x in jax.tree.leaves(inputs) if _is_float(x)]
    return _spoil(axis_name, spread, ok, outputs, floats, fill)


def mask_tangent(mask: Callable[[Array], Array], tangent: Array) -> Array:
    """`mask(tangent)`, for an elementwise `mask` that tests its argument. Reverse mode masks the cotangent.

    Such a map is not linear. Declaring it a symmetric linear solve lets JAX transpose it all the same.
    """
    return jax.lax.custom_linear_solve(lambda x: x, tangent, lambda _, x: mask(x), symmetric=True)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.floating)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _spoil(
    axis_name: Hashable | None, spread: Spread | None, ok: Array, outputs: Any, inputs: list[Array], fill: Any
) -> Any:
    return outputs if fill is None else jax.tree.map(lambda x: jnp.where(ok, x, fill), outputs)


@functools.partial(_spoil.defjvp, symbolic_zeros=True)
def _spoil_jvp(
    axis_name: Hashable | None, spread: Spread | None, primals: tuple[Any, ...], tangents: tuple[Any, ...]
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
        tie = jnp.where(ok, 0, tie)
        tie = tie if spread is None or not motions else spread(tie, output)
        return mask_tangent(lambda x: jnp.where(sound | (x == 0), x, jnp.nan), tangent + tie)

    return _spoil(axis_name, spread, *primals), jax.tree.map(spoiled, primals[1], tangents[1])
