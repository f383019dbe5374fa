"""Control flow that behaves under `vmap` and `shard_map`. None of it is reverse-differentiable."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from relent._base.records import select

T = TypeVar("T")


def iterate(going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`, whose first state may hold constants where later ones differ between shards."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        # Selecting between the state and zeros like a step gives it the step's varying axes.
        step = jax.jit(step)
        for _ in range(2):
            later = jax.tree.map(lambda x: jax.lax.full_like(x, 0), jax.eval_shape(step, state))
            state = jax.tree.map(lambda now, later: jnp.where(True, now, later), state, later)
    return jax.lax.while_loop(going, step, state)


def when(condition: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if `condition` else `otherwise`.

    A batched `lax.cond` always runs both branches. This runs `compute` only if some member needs it.
    """
    # With a batched predicate XLA no longer sees that the loop runs at most once, and hoists its body out.
    needed = _any_in_batch(condition) if jax.typeof(condition).sharding.mesh.empty else condition

    def step(state: tuple[Array, T]) -> tuple[Array, T]:
        return state[0] & False, select(condition, compute(), state[1])

    return iterate(lambda state: state[0], step, (needed, otherwise))[1]


@jax.custom_batching.custom_vmap
def _any_in_batch(condition: Array) -> Array:
    return condition


_any_in_batch.def_vmap(lambda size, batched, condition: (_any_in_batch(jnp.any(condition)), False))
