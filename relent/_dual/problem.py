"""The dual problem and its answer.

With scores `y_i = θ_i + λ·R_i − ν`, the densities are `ξ_i = f*'(y_i)` and the weights `π_i = μ_i ξ_i`.
The normalizer `ν` makes the weights sum to 1, and a goal fixes the multiplier `λ`.
"""

from dataclasses import replace
from typing import Generic, TypeVar, cast

import jax.numpy as jnp
from jax import Array

from relent._base import record, static
from relent._columns import Columns, Values
from relent._divergences import Divergence
from relent._dual.measure import Measure

V = TypeVar("V", bound=Values, covariant=True)
G = TypeVar("G", covariant=True)


@record
class Problem(Generic[V, G]):
    """Everything that a solution depends on.

    Attributes:
        values: `R`: a `Vector` or `Columns`.
        measure: `μ`: `(n,)` or `(groups, n)`.
        generator: `f`.
        goal: What fixes `λ`.
        reward: What `SubjectTo` maximizes, `(n,)`. Its multiplier comes before those of the columns.
        offset: `θ`, `(n,)`, or None for 0. Only `Columns` take one.
        normalized: Whether `Σ π = 1` is required. If not, `ν = 0`, as in a projection onto a polytope.
    """

    values: V
    measure: Measure
    generator: Divergence
    goal: G
    reward: Array | None = None
    offset: Array | None = None
    normalized: bool = static(default=True)

    @property
    def has_columns(self) -> bool:
        return isinstance(self.values, Columns)

    @property
    def finite_rows(self) -> Array:
        finite = ~self.values.any_in_row(lambda x: ~jnp.isfinite(x))
        return finite if self.reward is None else finite & jnp.isfinite(self.reward)

    @property
    def is_valid(self) -> Array:
        """Whether the samples and their weights state a problem."""
        return self.measure.valid & ~self.measure.any(self.measure.support & ~self.finite_rows)

    @property
    def joint(self) -> "Problem[Values, G]":
        """The problem with a column for each multiplier, and so with any reward as the first."""
        if self.reward is None or not isinstance(self.values, Columns):
            return self
        return replace(cast("Problem[Values, G]", self), values=self.values.after(self.reward), reward=None)


@record
class Point:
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


@record
class Outcome:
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
        noise: For each column, the rounding within which the solver took variation for none.
        inverse: That of the columns' covariance near the answer, or NaN, for the derivative to reuse.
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
    inverse: Array | None = None


Answer = tuple[Point, Outcome]
