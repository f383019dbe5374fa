"""The dual problem and its answer.

With scores `y_i = θ_i + λ·R_i − ν`, the densities are `ξ_i = f*'(y_i)` and the weights `π_i = μ_i ξ_i`.
The normalizer `ν` makes the weights sum to 1, and a goal fixes the multiplier `λ`.
"""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import default_tolerance, divide, epsilon, pytree, static
from relent._divergences import Divergence
from relent._dual.measure import Measure


class Target(NamedTuple):
    """`lower ≤ Σ π R ≤ upper`, where a miss of `v` costs `v² / (2·softness)`.

    `upper=None` stands for `upper = lower`, and `softness=None` for 0, known while tracing.
    """

    lower: Array
    upper: Array | None = None
    softness: Array | None = None

    @property
    def limits(self) -> tuple[Array, Array]:
        return self.lower, self.lower if self.upper is None else self.upper

    @property
    def give(self) -> Array:
        """The softness as an array."""
        return jnp.zeros_like(self.lower) if self.softness is None else self.softness

    @property
    def is_valid(self) -> Array:
        lower, upper = self.limits
        ordered = (lower <= upper) & (lower < jnp.inf) & (upper > -jnp.inf)
        return jnp.all(ordered & (self.give >= 0) & (self.give < jnp.inf))

    def binding(self, multiplier: Array) -> Array:
        """The limit that a multiplier of this sign presses on: the one with the least `λ·c`."""
        lower, upper = self.limits
        return jnp.where(multiplier < 0, upper, lower)

    def least(self, multiplier: Array, anchor: Array | float = 0.0) -> Array:
        """The least `λ·(c − anchor)` over the target, as if it were hard."""
        limit = self.binding(multiplier) - anchor
        return jnp.sum(multiplier * jnp.where((multiplier == 0) & jnp.isinf(limit), 0, limit))


class Radius(NamedTuple):
    """The divergence equals `radius`. With a `target`, column 0 is the reward and the rest must meet it."""

    radius: Array
    target: Target | None = None


class Size(NamedTuple):
    """`1 / Σ μ ξ²` equals `fraction`."""

    fraction: Array


class Tilt(NamedTuple):
    """The multiplier is given."""

    multiplier: Array


Goal = Target | Radius | Size | Tilt


@pytree
class Problem:
    """Everything that a solution depends on.

    Attributes:
        values: `R`: `(n,)`, `(groups, n)` or `(n, k)`.
        measure: `μ`: `(n,)` or `(groups, n)`.
        generator: `f`.
        goal: What fixes `λ`.
        offset: `θ`, `(n,)`, or None for 0. Only problems with `(n, k)` values take one.
        normalized: Whether `Σ π = 1` is required. If not, `ν = 0`, as in a projection onto a polytope.
    """

    values: Array
    measure: Measure
    generator: Divergence
    goal: Goal
    offset: Array | None = None
    normalized: bool = static(default=True)

    @property
    def has_columns(self) -> bool:
        return self.values.ndim > self.measure.weights.ndim

    @property
    def finite_rows(self) -> Array:
        finite = jnp.isfinite(self.values)
        return jnp.all(finite, axis=1) if self.has_columns else finite

    @property
    def is_valid(self) -> Array:
        """Whether the samples and their weights state a problem."""
        return self.measure.valid & ~self.measure.any(self.measure.support & ~self.finite_rows)


class Point(NamedTuple):
    """The differentiable part of an answer.

    Attributes:
        multiplier: `λ`, with 0 in place of an infinite entry.
        normalizer: `ν` for that finite multiplier, `(1,)` or `(groups, 1)`.
        score: `y`, which is `−inf` where a sample is left out.
        density: `ξ`, finite. A sample of zero base weight has the density that it would be given.
        weights: `π`, and NaN if the status is not ok.
        mean: `Σ π R`.
        divergence: `Σ μ f(ξ)`.
    """

    multiplier: Array
    normalizer: Array
    score: Array
    density: Array
    weights: Array
    mean: Array
    divergence: Array


class Outcome(NamedTuple):
    """The part of an answer that has no derivative.

    Attributes:
        status: A `Status`.
        steps: Iterations used.
        residual: The relative error that was compared with the tolerance.
        free: Which multipliers move with the data. The others are held fixed in derivatives.
        edge: +1 or −1 where the multiplier is really infinite, else 0.
        certificate: The direction that proves infeasibility, else 0.
        centre: Roughly the mean under the Hessian's weights, per column or as `(..., 1)` per group.
        unit: A typical distance of each column from its mean, to keep squares in range.
        noise: The rounding of each column's entries, if the solver found it redundant up to that; else 0.
    """

    status: Array
    steps: Array
    residual: Array
    free: Array
    edge: Array
    certificate: Array
    centre: Array
    unit: Array
    noise: Array | None = None


class Noise(NamedTuple):
    """What is known of the rounding in a problem's numbers.

    Attributes:
        slack: How far, relative to its size, a target that was computed from the values may be off.
        origin: What has been subtracted from that target.
        values: The relative error of the values, if they were rounded after the user passed them.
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

    def around(self, level: Array) -> Array:
        """How far a computed mean may lie from `level`, if that is the exact one."""
        return jnp.maximum(self.slack * jnp.abs(level + self.origin), 4 * epsilon(level) * jnp.abs(level))

    def past(self, edge: Array, span: Array) -> Array:
        """How far beyond the `edge` of a range of length `span` a target still counts as on it."""
        most = jnp.maximum(1e-3 * span, 4 * epsilon(edge) * jnp.abs(edge))
        return jnp.where(span > 0, jnp.minimum(self.around(edge), most), self.around(edge))

    @property
    def hides_direction(self) -> Array | bool:
        """Whether rounding has made columns redundant that were not, which infinite `values` stands for."""
        return self.values == jnp.inf

    @property
    def is_rounded(self) -> bool:
        """Whether the values or the target may have been rounded, which is known while tracing."""
        return not all(isinstance(x, float) for x in self[2:])

    def cost(self, multiplier: Array, mean: Array, unit: Array, by_target: bool) -> Array:
        """How far that rounding can move the weights of one column, whose mean deviation is `unit`."""
        moved = self.values * (jnp.abs(mean) + unit)
        # Weights that have gathered on one value stay there.
        loose = jnp.minimum(30 * jnp.abs(multiplier) * unit, 1)
        by_scores = jnp.where(loose > 0, loose * jnp.abs(multiplier) * moved, 0)
        return (by_scores + (divide(moved + self.target, unit) if by_target else 0)) / 2


@jax.tree_util.register_static
class Stage(enum.Enum):
    """Part of the method for several columns. Most problems need only the first, which compiles sooner.

    `DIRECT` is Newton's method with a bound on its error. `CAREFUL` removes redundant columns, forgives
    rounding in the target, and refines the answer.
    """

    DIRECT = enum.auto()
    CAREFUL = enum.auto()


class Options(NamedTuple):
    """How hard to try.

    Attributes:
        tolerance: The relative residual that counts as solved.
        max_steps: The most iterations.
        start: The multiplier to start from, or None for no preference.
        noise: The data's rounding.
        stage: The only stage to run, or None for each in turn as it is needed.
    """

    tolerance: Array | float
    max_steps: Array | int
    start: Array | None = None
    noise: Noise = Noise()
    stage: Stage | None = None


def allowed_error(tolerance: Array | float, like: Array) -> Array:
    """The largest estimate of the weights' error, in total variation, that counts as solved.

    It is 5e-4 in float32 and 3e-7 in float64, unless the `tolerance` is looser than the default.
    """
    return 0.2 * jnp.sqrt(jnp.maximum(tolerance, default_tolerance(like)))
