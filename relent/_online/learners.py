"""Mirror descent and FTRL as optax gradient transformations."""

import functools
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from relent._bregman import Domain, Regularizer, check_pair
from relent._data import as_array, owned
from relent._online.injection import Ahead, injectable
from relent._online.rule import Rule
from relent._online.schedules import Schedule
from relent._online.state import LearnerState
from relent._online.transformation import Update, initial_state

if TYPE_CHECKING:
    import optax


@injectable(lazy=False)
def mirror_descent(
    step_size: ArrayLike | Schedule | None,
    regularizer: Regularizer,
    domain: Domain | None = None,
    lazy: bool = False,
    *,
    on_failure: Literal["raise", "skip"] = "raise",
) -> "optax.GradientTransformationExtraArgs":
    """Agile mirror descent, `x_{t+1} = argmin η_t ℓ_t·x + D(x, x_t)` over the domain.

    `init(params)` starts it at `params`, a pytree that is treated as one vector and must lie in the domain
    and strictly inside the regularizer's own. The state holds the true iterate, and each update is
    `iterate − params`, so the learner goes last in an `optax.chain`.

    **It takes gradients, and descends by itself.** Chain it after `optax.scale_by_adam()`, never after
    `optax.adam(...)` or `optax.sgd(...)`: their output is already negated, so the learner would climb the
    loss. `update` warns when it finds such an optimizer before it in a chain. It ignores extra keywords.

    Args:
        step_size: A number, or a schedule: a function of the count of steps so far.
        regularizer: One from `relent.bregman`.
        domain: One from `relent.bregman`, or None.
        lazy: Carry on from the unprojected point, which is `ftrl`.
        on_failure: A step with a NaN or infinite loss, or with no minimizer, leaves the iterate as it was and
            is recorded in the state's `status` and `failures`. `"raise"` also raises `relent.SolveError` if
            the values are concrete, and `"skip"` does not. A bad start always raises if it is concrete, and
            otherwise makes every update NaN.

    >>> import jax.numpy as jnp, optax
    >>> from relent import bregman, online
    >>> learner = online.mirror_descent(1.0, bregman.NegativeEntropy(), bregman.Simplex())
    >>> weights = jnp.array([0.5, 0.5])
    >>> updates, state = learner.update(jnp.log(jnp.array([1.0, 3.0])), learner.init(weights), weights)
    >>> print(optax.apply_updates(weights, updates).round(6))
    [0.75 0.25]
    """
    # Imported here because it takes longer than all of relent.
    import optax

    check_pair(regularizer, domain)
    if on_failure not in ("raise", "skip"):
        raise ValueError(f"on_failure must be 'raise' or 'skip', not {on_failure!r}.")
    if step_size is None and not lazy:
        raise ValueError("Agile mirror descent needs a step_size. online.ftrl(None, ...) tunes its own.")
    rule = Rule(step_size=_as_step(step_size), regularizer=regularizer, domain=domain, lazy=bool(lazy))
    return optax.GradientTransformationExtraArgs(
        functools.partial(initial_state, rule), Update(rule, on_failure)
    )


@injectable(lazy=True)
def ftrl(
    step_size: ArrayLike | Schedule | None,
    regularizer: Regularizer,
    domain: Domain | None = None,
    *,
    on_failure: Literal["raise", "skip"] = "raise",
) -> "optax.GradientTransformationExtraArgs":
    """Follow the regularized leader: `x_t` is the projection of the dual point `θ_1 − η_t Σ_{s<t} ℓ_s`.

    `θ_1` is `∇R` at the start, or 0 in a run without one. With `step_size=None` the step tunes itself
    (AdaFTRL): it needs neither the horizon nor the scale of the losses, and costs a second projection each
    round. Everything else is as for `mirror_descent`.
    """
    return mirror_descent(step_size, regularizer, domain, lazy=True, on_failure=on_failure)


def iterate(state: Any) -> Any:
    """A learner's current point, shaped like its parameters, exact where `apply_updates` would round.

    `state` may also be that of an `optax.chain` or `optax.partition` that holds one learner.
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, LearnerState))
    found = [node for node in nodes if isinstance(node, LearnerState)]
    if len(found) != 1:
        raise ValueError(f"state must hold exactly one learner's state, but it holds {len(found)}.")
    return found[0].point


def _as_step(step_size: Any) -> Any:
    step_size = step_size.schedule if isinstance(step_size, Ahead) else step_size
    if step_size is None or isinstance(step_size, Partial):
        return owned(step_size)
    if callable(step_size):
        return Partial(step_size)
    if np.ndim(step := as_array(step_size, "step_size")):
        raise ValueError(
            f"step_size must be one number or a schedule, not shape {np.shape(step)}. For one step per round "
            "pass `lambda count: steps[count]`, and for many step sizes use jax.vmap."
        )
    return owned(step)
