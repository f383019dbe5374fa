"""Control flow that behaves under `vmap` and `shard_map`. None of it is reverse-differentiable."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")


def iterate(going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`, whose first state may hold constants where later ones differ between shards."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        # Selecting between the state and a step gives it the step's varying axes; XLA drops the step.
        step = jax.jit(step)
        for _ in range(2):
            state = jax.tree.map(lambda now, later: jnp.where(True, now, later), state, step(state))
    return jax.lax.while_loop(going, step, state)


def when(condition: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if `condition` else `otherwise`.

    A batched `lax.cond` always runs both branches. This runs `compute` only if some member needs it.
    """
    return iterate(
        lambda state: state[0], lambda state: (state[0] & False, compute()), (condition, otherwise)
    )[1]
