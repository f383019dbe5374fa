"""What every kind of goal must offer. The kinds are in `goals/`."""

import abc
from typing import ClassVar, Self

from jax import Array

from relent._base import pytree, record
from relent._dual.linearization import Linearization


@record
class Response:
    """How the multiplier answers a change in the data, so that the goal stays met.

    Attributes:
        move: The change of `λ·unit`.
        held: Which means the goal fixes, or None for none.
        mean: Their changes, which are more accurate than those that follow from `move`.
        at_vertex: Whether the multipliers stand for infinite ones, or None if they cannot.
    """

    move: Array
    held: Array | None = None
    mean: Array | None = None
    at_vertex: Array | None = None


@pytree
class Goal(abc.ABC):
    """What fixes the multiplier. It is a pytree of its numbers, which are cast to the dtype of the values."""

    # Whether `λ` may have either sign, and so has a derivative at 0.
    is_two_sided: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def is_valid(self) -> Array:
        """Whether the numbers state a goal. If not, the status is `INVALID_INPUT`."""

    @abc.abstractmethod
    def linearize(self, change: Self, at: Linearization) -> Response:
        """Solve the goal's linearized equation for the multiplier. `change` holds its numbers' tangents.

        The move must be 0 unless `at.outcome.free`, for a multiplier at an end of its range is held there.
        """

    def fault(self) -> str:
        """What is wrong with numbers that are not valid, and the remedy. They are concrete."""
        return f"{self} is not a valid goal."

    @property
    def removes_minus_inf(self) -> Array | bool:
        """Whether a value of `−inf`, in one column, removes its sample."""
        return not self.is_two_sided

    @property
    def is_range(self) -> bool:
        """Whether even one column needs the solver for several."""
        return False
