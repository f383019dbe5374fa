"""Reading what `tell` is given."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._inputs import as_array, as_float
from relent._linalg import finite_or_zero
from relent.search.state import State


class Told(NamedTuple):
    """Finite `(n, d)` candidates, their rewards with `−inf` for failures, and those less any offset."""

    rows: Array
    rewards: Array
    centred: Array


def read(state: State, samples: Any, rewards: Any, population: int) -> tuple[list[Any], Any, Any]:
    """Check the shapes, and give the arguments of `clean` in a form that `jit` takes."""
    leaves, structure = jax.tree.flatten(state.mean)
    try:
        parts = [as_array(part, "samples") for part in structure.flatten_up_to(samples)]  # type: ignore[attr-defined]
    except ValueError as error:
        raise ValueError(f"samples must be like the result of ask. {error}") from None
    for part, leaf in zip(parts, leaves, strict=True):
        if np.shape(part) != (population, *leaf.shape):
            raise ValueError(
                f"samples must be the whole population, of shape {(population, *leaf.shape)}, not "
                f"{np.shape(part)}. Give a NaN reward to a candidate that could not be run."
            )
    rewards = as_array(rewards, "rewards")
    if np.shape(rewards) != (population,):
        raise ValueError(
            f"rewards must have one number for each sample, shape {(population,)}, not {np.shape(rewards)}."
        )
    if isinstance(rewards, Array) or rewards.itemsize <= state.factor.dtype.itemsize:
        return parts, rewards, None
    # A simulator's float64 rewards may differ by less than a float32 search resolves beside their offset.
    with np.errstate(all="ignore"):
        centred = rewards - np.max(rewards, where=np.isfinite(rewards), initial=-np.finfo(float).max)
        return parts, rewards.astype(state.factor.dtype), centred.astype(state.factor.dtype)


def clean(state: State, parts: list[Any], rewards: Any, centred: Any, usable: Array | bool = True) -> Told:
    """The generation in the state's dtype. A candidate that is not finite, or not `usable`, has failed."""
    dtype = state.factor.dtype
    rows = jnp.concatenate([as_float(part, dtype).reshape(len(part), -1) for part in parts], axis=1)
    rewards = as_float(rewards, dtype)
    centred = rewards if centred is None else centred
    succeeded = usable & jnp.all(jnp.isfinite(rows), axis=1) & (rewards > -jnp.inf)
    return Told(finite_or_zero(rows), *(jnp.where(succeeded, x, -jnp.inf) for x in (rewards, centred)))
