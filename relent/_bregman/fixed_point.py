"""Derivatives of a solution that was found by iteration, from one Newton step at it."""

from collections.abc import Callable
from typing import Any, TypeVar

from relent._base import partial_jvp, with_derivative

T = TypeVar("T")


def fixed_point(newton_step: Callable[..., Any], data: Any, solution: T, memo: Any = None) -> T:
    """`solution`, a fixed point of `newton_step(data, solution, memo)`, as a function of `data`.

    At its fixed point a Newton step is insensitive to where it starts, so its derivative in the data is
    that of the solution. This holds at every solution, and so to every order.
    """

    def rule(inputs: tuple[Any, Any], solution: Any, tangents: tuple[Any, Any]) -> Any:
        return partial_jvp(lambda data: newton_step(data, solution, inputs[1]), inputs[0], tangents[0])[1]

    return with_derivative(rule, (data, memo), solution)
