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
    leaves, structure = jax.tree.flatten(data)
    changes = enumerate(structure.flatten_up_to(tangents[0]))
    moving = {index: change for index, change in changes if not isinstance(change, SymbolicZero)}

    def step(moved: dict[int, Any]) -> Any:
        return newton_step(
            structure.unflatten([moved.get(i, x) for i, x in enumerate(leaves)]), solution, memo
        )

    return solution, jax.jvp(step, ({index: leaves[index] for index in moving},), (moving,))[1]
