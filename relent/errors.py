"""The exception for a problem that has no answer."""

from typing import Any


class SolveError(ValueError):
    """A solve failed. The message gives the cause and the remedy.

    Attributes:
        solution: The failed result, with its `status` and, if infeasible, its `certificate`.
    """

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution
