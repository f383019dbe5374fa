"""Running a generation's episodes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from relent._base import without_closure
from relent._data import as_float, working_dtype
from relent._search.derivatives import drop_failed

RewardFn = Callable[[Array, Any], Any]


def run_episodes(
    reward_fn: RewardFn, keys: Array, samples: Any, dtype: DTypeLike, has_aux: bool
) -> tuple[Array, Array, Any]:
    """Each candidate's mean reward over the shared `keys`, how many episodes failed, and each one's aux.

    A failed episode takes the worst reward of the generation. A candidate with no other gets `−inf`.
    """

    def episode(key: Array, parameters: Any) -> tuple[Array, Any]:
        returned = reward_fn(key, parameters)
        if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise ValueError(
                "With has_aux=True, reward_fn(key, params) must return a pair (reward, aux), not "
                f"{jax.tree.map(jnp.shape, returned)}."
            )
        reward, aux = returned if has_aux else (returned, None)
        if isinstance(reward, tuple | list | dict) or reward is None or jnp.size(reward) != 1:
            raise ValueError(
                f"reward_fn(key, params) must return one number, not {jax.tree.map(jnp.shape, reward)}. "
                "Sum the rewards of an episode's steps, and return anything else through has_aux=True."
            )
        # A reward that is more precise than the search stays so, for `tell` to rank.
        own = jnp.asarray(reward)
        return as_float(own, working_dtype(own, np.zeros((), dtype))).reshape(()), aux

    def guarded(key: Array, parameters: Any) -> tuple[Array, Any]:
        closed, captured = without_closure(episode, key, parameters)
        return drop_failed(closed)(captured, key, parameters)

    rewards, aux = jax.vmap(jax.vmap(guarded, (0, None)), (None, 0))(keys, samples)
    succeeded = rewards > -jnp.inf
    worst = jnp.min(jnp.where(succeeded, rewards, jnp.inf))
    means = jnp.sum(jnp.where(succeeded, rewards, worst) / len(keys), axis=1)
    failures = jnp.sum(~succeeded, dtype=jnp.int32)
    return jnp.where(jnp.any(succeeded, axis=1), means, -jnp.inf), failures, aux
