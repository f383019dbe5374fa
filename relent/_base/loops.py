"""Control flow that behaves under `vmap` and `shard_map`. None of it is reverse-differentiable."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from relent._base.records import select
from relent._base.tracing import without_closure

T = TypeVar("T")

# The rounds that a batch takes if all its members need a rare computation.
_SHARES = 8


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


def rarely(condition: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`when`, for a long computation. In a batch it runs on those members that need it, a share at a time.

    So a few hard members cost little, and the computation's memory is not planned for the whole batch.
    """
    if not all(jax.typeof(x).sharding.mesh.empty for x in jax.tree.leaves((condition, otherwise))):
        return when(condition, compute, otherwise)
    compute_from, captured = without_closure(compute)

    @jax.custom_batching.custom_vmap
    def choose(condition: Array, inputs: list[Array], otherwise: T) -> T:
        return when(condition, lambda: compute_from(inputs), otherwise)

    @choose.def_vmap
    def _(size: int, batched: Any, condition: Array, inputs: list[Array], otherwise: T) -> tuple[T, Any]:
        def step(state: tuple[Array, T]) -> tuple[Array, T]:
            pending, results = state
            # Never just one, for JAX 0.10 can sum products wrongly over a leading axis of length 1.
            (members,) = jnp.nonzero(pending, size=max(-(-size // _SHARES), 2), fill_value=size)

            def compute_one(member: Array) -> T:
                pairs = zip(inputs, batched[1], strict=True)
                return compute_from(
                    [x.at[member].get(mode="clip") if has_axis else x for x, has_axis in pairs]
                )

            found = jnp.zeros_like(members, bool), jax.vmap(compute_one)(members)
            return jax.tree.map(lambda x, new: x.at[members].set(new, mode="drop"), (pending, results), found)

        first = jax.tree.map(
            lambda has_axis, x: x if has_axis else jax.lax.broadcast(x, (size,)),
            (batched[0], batched[2]),
            (condition, otherwise),
        )
        results = jax.lax.while_loop(lambda state: jnp.any(state[0]), step, first)[1] if size else first[1]
        return results, jax.tree.map(lambda _: True, results)

    return choose(condition, captured, otherwise)


@jax.custom_batching.custom_vmap
def _any_in_batch(condition: Array) -> Array:
    return condition


_any_in_batch.def_vmap(lambda size, batched, condition: (_any_in_batch(jnp.any(condition)), False))
