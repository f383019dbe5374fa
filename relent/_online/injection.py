"""Schedules under `optax.inject_hyperparams`, which reads them one count too early for FTRL.

optax hands a learner one number for each update, read at the count of earlier ones, whereas FTRL's update
takes the next round's step. The factory never sees the schedule, but `inspect.signature(factory).bind` does.
If optax bound arguments in another way, FTRL would still be valid, with steps that lag by one round.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from jax import Array
from jax.typing import ArrayLike

from relent._online.schedules import Schedule

F = TypeVar("F", bound=Callable[..., Any])


class Ahead:
    """A schedule that is read one count ahead."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def __call__(self, count: Array) -> ArrayLike:
        return self.schedule(count + 1)


def injectable(lazy: bool) -> Callable[[F], F]:
    """Bind a factory's `step_size` as `Ahead` if it is lazy: by its argument of that name, or else `lazy`."""

    class Signature(inspect.Signature):
        def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
            bound = super().bind(*args, **kwargs)
            given = {name: x.default for name, x in self.parameters.items()} | bound.arguments
            step = bound.arguments["step_size"]
            # A stateful schedule, which has an `init`, has no count to shift.
            by_count = callable(step) and not hasattr(step, "init")
            if given.get("lazy", lazy) and by_count and not isinstance(step, Ahead):
                bound.arguments["step_size"] = Ahead(step)
            return bound

    def decorate(factory: F) -> F:
        vars(factory).update(__signature__=Signature.from_callable(factory))
        return factory

    return decorate
