"""What is static about a problem, and so selects its compiled program."""

import dataclasses
from typing import Literal

import jax.numpy as jnp

GoalKind = Literal["multiplier", "target", "radius"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A problem without its numbers.

    Attributes:
        kind: The quantity that the goal gives.
        answer_dtype: The dtype to which the answer will be rounded.
        reward_dtype: That in which the reward was given, whose rounding decides what counts as flat.
        checked: Whether to refine the eigensolver's frame and bound the error, or to trust it.
    """

    kind: GoalKind
    answer_dtype: jnp.dtype
    reward_dtype: jnp.dtype
    checked: bool = True
