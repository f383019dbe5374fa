"""Derivative rules that hold to every order, inside any of JAX's transformations.

`jax.custom_jvp` will not do. Reverse mode through `scan` splits a jaxpr and inlines the calls in it,
which drops their rules before a second derivative can use them. A primitive cannot be inlined.
Only `jax.interpreters` can register its rules.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")
# Takes the inputs, the outputs, and the tangents of those inputs that move, by their position.
_FlatRule = Callable[[Sequence[Array], Sequence[Array], dict[int, Array]], list[Array]]


def with_derivative(rule: Callable[[Any, T, Any], T], inputs: Any, outputs: T) -> T:
    """`outputs`, as a function of `inputs` whose JVP is `rule(inputs, outputs, tangents)`.

    Tangents that are known to be zero arrive as `SymbolicZero`. The rule is itself differentiated for
    higher orders, through both the inputs and the outputs. It must not close over traced values.
    """
    given, input_tree = jax.tree.flatten(inputs)
    found, output_tree = jax.tree.flatten(outputs)

    def flat_rule(given: Sequence[Array], found: Sequence[Array], moving: dict[int, Array]) -> list[Array]:
        tangents = [
            moving[index] if index in moving else SymbolicZero(jax.typeof(x).to_tangent_aval())
            for index, x in enumerate(given)
        ]
        trees = map(jax.tree.unflatten, (input_tree, output_tree, input_tree), (given, found, tangents))
        return jax.tree.leaves(rule(*trees))

    return jax.tree.unflatten(output_tree, _identity.bind(*given, *found, count=len(given), rule=flat_rule))


def is_zero(tangent: Any) -> bool:
    """Whether `tangent` is known to be zero."""
    return isinstance(tangent, SymbolicZero)


def dense(tangent: Any) -> Any:
    """A tree of tangents with arrays in place of symbolic zeros."""
    return jax.tree.map(lambda x: ad.zeros_like_aval(x.aval) if is_zero(x) else x, tangent)


def partial_jvp(function: Callable[[Any], Any], tree: Any, tangent: Any) -> tuple[Any, Any]:
    """`jax.jvp` that spends nothing on the leaves whose tangent is a symbolic zero."""
    leaves, structure = jax.tree.flatten(tree)
    moving = {index: change for index, change in enumerate(jax.tree.leaves(tangent)) if not is_zero(change)}

    def of_moving(moved: dict[int, Any]) -> Any:
        return function(jax.tree.unflatten(structure, [moved.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))


def _outputs(*operands: Any, count: int, rule: _FlatRule) -> list[Any]:
    return list(operands[count:])


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, count: int, rule: _FlatRule) -> Any:
    outputs = _identity.bind(*primals, count=count, rule=rule)
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]
    moving = {index: change for index, change in enumerate(tangents[:count]) if type(change) is not ad.Zero}
    changes = rule(primals[:count], outputs, moving) if moving else zeros
    return outputs, [
        zero if zero.aval.dtype == jax.dtypes.float0 else change  # type: ignore[attr-defined]
        for zero, change in zip(zeros, changes, strict=True)
    ]


def _batch(axis: Any, operands: Sequence[Array], dims: Sequence[Any], *, count: int, rule: _FlatRule) -> Any:
    if all(dim is None for dim in dims):
        return _identity.bind(*operands, count=count, rule=rule), dims[count:]

    def batched_rule(given: Sequence[Array], found: Sequence[Array], moving: dict[int, Array]) -> list[Array]:
        axes = list(dims[:count]), 0, {index: dims[index] for index in moving}
        return jax.vmap(rule, axes, axis_name=axis.name, spmd_axis_name=axis.spmd_name)(
            list(given), found, moving
        )

    # Every output gets the batch axis, since its tangent may depend on any input.
    outputs = jax.vmap(lambda *xs: xs[count:], tuple(dims), spmd_axis_name=axis.spmd_name)(*operands)
    return _identity.bind(*operands[:count], *outputs, count=count, rule=batched_rule), [0] * len(outputs)


_identity = Primitive("with_derivative")
_identity.multiple_results = True
_identity.def_impl(_outputs)
_identity.def_abstract_eval(_outputs)
mlir.register_lowering(_identity, lambda _, *operands, **parameters: _outputs(*operands, **parameters))
ad.primitive_jvps[_identity] = _jvp
batching.fancy_primitive_batchers[_identity] = _batch
