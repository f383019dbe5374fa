"""Derivatives of a solution that was found by iteration, from one Newton step at it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def follow(newton_step: Callable[..., Any], data: Any, solution: Any, memo: Any = None) -> Any:
    """`solution`, a fixed point of `newton_step(data, solution, memo)`, as a function of `data`.

    At its fixed point a Newton step is insensitive to where it starts, so its derivative in the data is
    that of the solution. This holds at every solution, and so to every order.
    """
    return solution


@functools.partial(follow.defjvp, symbolic_zeros=True)
def _follow_jvp(newton_step: Callable[..., Any], primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    data, _, memo = primals
    solution = follow(newton_step, *primals)
    return solution, partial_jvp(lambda data: newton_step(data, solution, memo), data, tangents[0])[1]


def partial_jvp(function: Callable[[Any], Any], tree: Any, tangent: Any) -> tuple[Any, Any]:
    """`jax.jvp` that spends nothing on the leaves whose tangent is a symbolic zero."""
    leaves, structure = jax.tree.flatten(tree)
    changes = enumerate(jax.tree.leaves(tangent))
    moving = {index: change for index, change in changes if not isinstance(change, SymbolicZero)}

    def of_moving(moved: dict[int, Any]) -> Any:
        return function(
            jax.tree.unflatten(structure, [moved.get(index, x) for index, x in enumerate(leaves)])
        )

    return jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))
