"""The two places where optax's conventions and a learner's differ."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from relent._online.schedules import Schedule

F = TypeVar("F", bound=Callable[..., Any])

_ASCENT = (
    "This learner follows an optimizer in an optax chain, so it will climb the loss. A learner takes "
    "gradients and descends by itself, but optax.adam, optax.sgd and their kin return steps that are already "
    "negated. Chain optax.scale_by_adam() or another scale_by_* in the optimizer's place."
)


class Ahead:
    """A schedule as `optax.inject_hyperparams` must read it for FTRL, whose update takes the next step."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def __call__(self, count: Any) -> Any:
        return self.schedule(count + 1)


def injectable(lazy: bool) -> Callable[[F], F]:
    """Give a learner the same steps under `optax.inject_hyperparams` as from the schedule itself.

    optax hands the learner one number for each update, read at the count of earlier ones. Only the signature
    that binds its arguments ever sees the schedule. `lazy` holds unless an argument of that name is given.
    """

    class Signature(inspect.Signature):
        def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
            bound = super().bind(*args, **kwargs)
            given = {name: x.default for name, x in self.parameters.items()} | bound.arguments
            step = bound.arguments.get("step_size")
            # A stateful schedule has no count to shift.
            if (
                given.get("lazy", lazy)
                and callable(step)
                and not hasattr(step, "init")
                and type(step) is not Ahead
            ):
                bound.arguments["step_size"] = Ahead(step)
            return bound

    def decorate(factory: F) -> F:
        factory.__signature__ = Signature.from_callable(factory)  # type: ignore[attr-defined]
        return factory

    return decorate


def warn_of_ascent() -> None:
    """Warn if the `update` that calls this comes after an optimizer in an optax chain.

    A chain tells its members nothing of each other, and a negated step looks like any gradient. So this reads
    the calling chain's own variables. It stays silent where it does not recognize them.
    """
    frame, depth = sys._getframe(2), 3
    negations: list[bool] = []
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("optax."):
        variables = frame.f_locals
        # A chain's `new_state` has one entry for each stage that has run.
        for stage, _ in zip(_stages(variables), variables.get("new_state", ()), strict=False):
            negations += _negations(stage, nested=False)
        frame, depth = frame.f_back, depth + 1
    if len(negations) % 2 and any(negations):
        warnings.warn(_ASCENT, stacklevel=depth)


def _stages(variables: Any) -> list[Any]:
    """The update functions of the chain or named chain that has these variables."""
    named = variables.get("transforms")
    return [x.update for _, x in named] if isinstance(named, list) else list(variables.get("update_fns", ()))


def _negations(update: Any, nested: bool) -> Iterator[bool]:
    """For each change of sign in an optax update function, whether it is an optimizer's own."""
    if not inspect.isfunction(update) or not update.__module__.startswith("optax."):
        return
    variables = inspect.getclosurevars(update).nonlocals
    for stage in _stages(variables):
        yield from _negations(stage, nested=True)
    for inner in (getattr(variables.get("tx"), "update", None), variables.get("step_size_fn")):
        yield from _negations(inner, nested)
    if (
        "inner_factory" in variables
        and "learning_rate" in inspect.signature(variables["inner_factory"]).parameters
    ):
        yield True
    factor = variables.get("step_size", variables.get("m"))
    if isinstance(factor, int | float) and factor < 0:
        yield nested
