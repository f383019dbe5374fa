"""The warning for a learner that is chained after an optimizer, and so climbs the loss.

A chain tells its members nothing of each other, and a negated step looks like any gradient. So this reads
these private variables of optax. It changes none and decides only whether to warn.

    chain, named_chain        update_fns or transforms (the stages), new_state (one entry per stage run)
    with_extra_args_support   tx
    scale                     step_size
    scale_by_schedule         step_size_fn, whose m is the sign that scale_by_learning_rate gave it
    inject_hyperparams        inner_factory
"""

import inspect
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

_ASCENT = (
    "This learner follows an optimizer in an optax chain, so it will climb the loss. A learner takes "
    "gradients and descends by itself, but optax.adam, optax.sgd and their kin return steps that are already "
    "negated. Chain optax.scale_by_adam() or another scale_by_* in the optimizer's place."
)


def warn_of_ascent() -> None:
    """Warn if the `update` that calls this comes after an optimizer in an optax chain."""
    frame, stacklevel = sys._getframe(2), 3
    negations: list[bool] = []
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("optax."):
        variables = frame.f_locals
        for stage, _ in zip(_stages(variables), variables.get("new_state", ()), strict=False):
            negations += _negations(stage, nested=False)
        frame, stacklevel = frame.f_back, stacklevel + 1
    if len(negations) % 2 and any(negations):
        warnings.warn(_ASCENT, stacklevel=stacklevel)


def _stages(variables: Mapping[str, Any]) -> list[object]:
    """The update functions of the chain or named chain that has these variables."""
    named = variables.get("transforms")
    return [x.update for _, x in named] if isinstance(named, list) else list(variables.get("update_fns", ()))


def _negations(update: object, nested: bool) -> Iterator[bool]:
    """For each change of sign in an update function, whether it is an optimizer's: in a nested chain."""
    if not inspect.isfunction(update) or not (update.__module__ or "").startswith("optax."):
        return
    variables = inspect.getclosurevars(update).nonlocals
    for stage in _stages(variables):
        yield from _negations(stage, nested=True)
    for inner in (getattr(variables.get("tx"), "update", None), variables.get("step_size_fn")):
        yield from _negations(inner, nested)
    factory = variables.get("inner_factory")
    if factory and "learning_rate" in inspect.signature(factory).parameters:
        yield True
    factor = variables.get("step_size", variables.get("m"))
    if isinstance(factor, int | float) and factor < 0:
        yield nested
