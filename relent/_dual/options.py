"""How hard a solver tries, and how well its data are known."""

import enum
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from relent._base import default_tolerance, divide, epsilon, record
from relent._data import as_float

DEFAULT_MAX_STEPS = 200
# Entries may once have been rounded this coarsely, whatever their dtype is now.
FLOAT32_SPACING = float(jnp.finfo(jnp.float32).eps)
# A target beyond the end of a range by more than this share of its length is never put down to rounding.
_LARGEST_OVERSHOOT = 1e-3
# Below this value of `|λ|·spread`, the weights have begun to gather on one value.
_GATHERED = 1 / 30


@record
class Noise:
    """What is known of the rounding in a problem's numbers. A plain 0.0 costs nothing in the program.

    Attributes:
        slack: How far, relative to its size, a target that was computed from the values may be off.
        origin: What has been subtracted from that target.
        values: The relative error of the values, if they were rounded after the user passed them. It is
            infinite if that made columns redundant, since no bound then holds along the lost direction.
        values_remainder: What that dropped from each entry of a table.
        lower_remainder: What rounding dropped from the target's lower limit.
        upper_remainder: The same for its upper limit.
        spacing: The relative rounding that each column's entries had when the user passed them.
    """

    slack: Array | float = 0.0
    origin: Array | float = 0.0
    values: Array | float = 0.0
    values_remainder: Array | float = 0.0
    lower_remainder: Array | float = 0.0
    upper_remainder: Array | float = 0.0
    spacing: Array | float = 0.0

    @property
    def target(self) -> Array:
        """The absolute error of the target."""
        return jnp.maximum(jnp.abs(self.lower_remainder), jnp.abs(self.upper_remainder))

    @property
    def hides_direction(self) -> Array | bool:
        """Whether rounding has made columns redundant that were not."""
        return self.values == jnp.inf

    @property
    def is_rounded(self) -> bool:
        """Whether the values or the target may have been rounded, which is known while tracing."""
        return not all(
            isinstance(x, float) for x in (self.values, self.lower_remainder, self.upper_remainder)
        )

    def around(self, level: Array) -> Array:
        """How far a computed mean may lie from `level`, if that is the exact one."""
        return jnp.maximum(self.slack * jnp.abs(level + self.origin), 4 * epsilon(level) * jnp.abs(level))

    def past(self, edge: Array, span: Array) -> Array:
        """How far beyond the `edge` of a range of length `span` a target still counts as on it."""
        most = jnp.maximum(_LARGEST_OVERSHOOT * span, 4 * epsilon(edge) * jnp.abs(edge))
        return jnp.where(span > 0, jnp.minimum(self.around(edge), most), self.around(edge))

    def weight_error(self, multiplier: Array, mean: Array, unit: Array, by_target: bool) -> Array:
        """How far that rounding can move the weights of one column, whose mean deviation is `unit`."""
        moved = self.values * (jnp.abs(mean) + unit)
        # Weights that have gathered on one value stay there.
        loose = jnp.minimum(1 / _GATHERED * jnp.abs(multiplier) * unit, 1)
        by_scores = jnp.where(loose > 0, loose * jnp.abs(multiplier) * moved, 0)
        return (by_scores + (divide(moved + self.target, unit) if by_target else 0)) / 2


@jax.tree_util.register_static
class Stage(enum.Enum):
    """Part of the method. Most problems need only the first, which compiles sooner.

    `ATTEMPT` solves ordinary problems, and gives up on all others. `DIRECT` is a safeguarded search with a
    bound on its error. For several columns, `CAREFUL` removes redundant ones, forgives rounding in the
    target, and refines the answer.
    """

    ATTEMPT = enum.auto()
    DIRECT = enum.auto()
    CAREFUL = enum.auto()


@record
class Options:
    """How hard to try.

    Attributes:
        tolerance: The relative residual that counts as solved.
        max_steps: The most iterations.
        start: The multiplier to start from, or None for no preference.
        noise: The data's rounding.
        stage: The only stage to run, or None for each in turn as it is needed.
    """

    tolerance: Array
    max_steps: Array
    start: Array | None = None
    noise: Noise = Noise()
    stage: Stage | None = None

    @classmethod
    def of(cls, like: Array, tolerance: ArrayLike | None = None, max_steps: ArrayLike | None = None) -> Self:
        """Options in the dtype of `like`, with the default in place of None."""
        # More steps than this stand for no limit, and would not fit int32.
        steps = None if max_steps is None else jnp.minimum(as_float(max_steps), 2**30).astype(jnp.int32)
        return cls(
            tolerance=as_float(default_tolerance(like) if tolerance is None else tolerance, like.dtype),
            max_steps=jnp.asarray(np.int32(DEFAULT_MAX_STEPS)) if steps is None else steps,
        )

    @property
    def allowed_error(self) -> Array:
        """The largest estimate of the weights' error, in total variation, that counts as solved.

        It is 5e-4 in float32 and 3e-7 in float64, unless the tolerance is looser than the default.
        """
        return 0.2 * jnp.sqrt(jnp.maximum(self.tolerance, default_tolerance(self.tolerance)))
