"""Running a generation's episodes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from relent._data import as_float, working_dtype
from relent._search.derivatives import drop_failed

RewardFn = Callable[[Array, Any], ArrayLike]


def run_episodes(reward_fn: RewardFn, keys: Array, samples: Any, dtype: DTypeLike) -> tuple[Array, Array]:
    """Each candidate's mean reward over the shared `keys`, and the number of episodes that failed.

    A failed episode takes the worst reward of the generation. A candidate with no other gets `−inf`.
    """

    def episode(key: Array, parameters: Any) -> Array:
        reward = reward_fn(key, parameters)
        if isinstance(reward, tuple | list | dict) or reward is None or jnp.size(reward) != 1:
            raise ValueError(
                f"reward_fn(key, params) must return one number, not {jax.tree.map(jnp.shape, reward)}. "
                "Sum the rewards of an episode's steps."
            )
        # A reward that is more precise than the search stays so, for `tell` to rank.
        own = jnp.asarray(reward)
        return as_float(own, working_dtype(own, np.zeros((), dtype))).reshape(())

    def guarded(key: Array, parameters: Any) -> Array:
        closed, captured = jax.closure_convert(episode, key, parameters)
        return drop_failed(closed)(key, parameters, *captured)

    rewards = jax.vmap(jax.vmap(guarded, (0, None)), (None, 0))(keys, samples)
    succeeded = rewards > -jnp.inf
    worst = jnp.min(jnp.where(succeeded, rewards, jnp.inf))
    means = jnp.sum(jnp.where(succeeded, rewards, worst) / len(keys), axis=1)
    return jnp.where(jnp.any(succeeded, axis=1), means, -jnp.inf), jnp.sum(~succeeded, dtype=jnp.int32)
