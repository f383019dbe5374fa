"""The one loop that climbs the dual. `damped` runs it with exact Hessians, and `bfgs` with updated ones."""

import abc
from dataclasses import replace
from typing import Generic, TypeVar

from jax import Array

from relent._base import iterate, record
from relent._dual.newton.iterate import DualIterate

It = TypeVar("It", bound=DualIterate)
Memory = TypeVar("Memory")
Direction = TypeVar("Direction")
Trial = TypeVar("Trial")


@record
class State(Generic[It, Memory]):
    """Where the loop stands.

    Attributes:
        iterate: The best so far.
        residual: Its largest relative miss.
        converged: Whether that is within the tolerance.
        memory: What else the method carries from step to step.
        steps: The number taken.
        going: Whether another is worth taking.
    """

    iterate: It
    residual: Array
    converged: Array
    memory: Memory
    steps: Array
    going: Array


class Method(abc.ABC, Generic[It, Memory, Direction, Trial]):
    """The four parts of a step."""

    @abc.abstractmethod
    def direction(self, state: State[It, Memory]) -> Direction:
        """The step that maximizes a quadratic model of the dual."""

    @abc.abstractmethod
    def line_search(self, state: State[It, Memory], direction: Direction) -> Trial:
        """How much of it to take, and where that leads."""

    @abc.abstractmethod
    def update_model(self, state: State[It, Memory], direction: Direction, trial: Trial) -> Memory:
        """The memory, with what the step has shown about the Hessian or its damping."""

    @abc.abstractmethod
    def termination(
        self, state: State[It, Memory], direction: Direction, trial: Trial, memory: Memory
    ) -> State[It, Memory]:
        """The next state, which says whether the search has converged and whether to go on."""

    def ascend(self, first: State[It, Memory], max_steps: Array) -> State[It, Memory]:
        """Step from `first` until the method ends the search, or the steps run out."""

        def step(state: State[It, Memory]) -> State[It, Memory]:
            direction = self.direction(state)
            trial = self.line_search(state, direction)
            memory = self.update_model(state, direction, trial)
            after, steps = self.termination(state, direction, trial, memory), state.steps + 1
            return replace(after, steps=steps, going=after.going & (steps < max_steps))

        return iterate(lambda state: state.going, step, replace(first, going=first.going & (max_steps > 0)))
