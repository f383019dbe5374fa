"""Projections posed to the dual that reweighting uses. No other module here knows its problems or answers.

The coordinates are the dual's densities, under a counting measure and with no normalizer. The scores to be
projected are its offset, and a polytope's rows are its columns.
"""

from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import record, static
from relent._bregman.domains import Polytope
from relent._columns import Dense, Values, Vector
from relent._divergences import Divergence
from relent._dual import (
    Measure,
    Options,
    Outcome,
    Point,
    Problem,
    Target,
    differentiable,
    has_pole,
    normalize,
    solve_columns,
)
from relent._kernels import Axis

V = TypeVar("V", bound=Values)


@record
class DualAnswer:
    """The dual's answer, read as a projection."""

    _point: Point
    _outcome: Outcome

    @property
    def point(self) -> Array:
        return self._point.density

    @property
    def score(self) -> Array:
        """`offset + λ·matrix`, before any clipping."""
        return self._point.score

    @property
    def multiplier(self) -> Array:
        return self._point.multiplier

    @property
    def status(self) -> Array:
        return self._outcome.status

    @property
    def certificate(self) -> Array:
        return self._outcome.certificate

    def with_point(self, point: Array) -> "DualAnswer":
        return replace(self, _point=replace(self._point, density=point, weights=point))

    def with_multiplier(self, multiplier: Array) -> "DualAnswer":
        return replace(self, _point=replace(self._point, multiplier=multiplier))

    def with_status(self, status: Array) -> "DualAnswer":
        return replace(self, _outcome=replace(self._outcome, status=status))


@record
class Separable:
    """Minimize `Σ f(x_i) − offset·x` under linear constraints.

    Attributes:
        generator: `f`, with any limits on single coordinates.
        offset: `(d,)`.
        positive: Whether `f` lives on `x ≥ 0`, where an offset of `−inf` holds a coordinate at zero.
    """

    generator: Divergence
    offset: Array
    positive: bool = static(default=False)

    def solve(self, polytope: Polytope, effort: Options) -> DualAnswer:
        """The minimizer that meets the rows of `polytope`. It has no derivatives."""
        point, outcome = solve_columns(self._on_rows(polytope), effort)
        return DualAnswer(_point=point, _outcome=outcome)

    def differentiable(self, polytope: Polytope, answer: DualAnswer) -> DualAnswer:
        """The `answer` of `solve`, as a differentiable function of this problem and of `polytope`."""
        return _attach(self._on_rows(polytope), answer)

    def differentiable_total(self, total: Array, *, point: Array, score: Array, status: Array) -> DualAnswer:
        """The same for a minimizer under `Σ x = total`, which is one column of ones, found by any means."""
        zero = jnp.zeros_like(total)
        found = Point(
            multiplier=zero,
            normalizer=zero[None],
            score=score,
            density=point,
            weights=point,
            mean=jax.lax.stop_gradient(total),
            divergence=zero,
        )
        outcome = Outcome(
            status=status,
            steps=jnp.int32(0),
            residual=zero,
            free=jnp.array(True),
            edge=zero,
            certificate=zero,
            centre=zero[None],
            unit=zero + 1,
        )
        problem = self._problem(Vector(Axis(), jnp.ones_like(point)), Target(lower=total))
        return _attach(problem, DualAnswer(_point=found, _outcome=outcome))

    def _on_rows(self, polytope: Polytope) -> Problem[Dense, Target]:
        lower, upper = polytope.row_limits
        return self._problem(Dense(Axis(), polytope.matrix.T), Target(lower=lower, upper=upper))

    def _problem(self, values: V, target: Target) -> Problem[V, Target]:
        present = self.offset > -jnp.inf if self.positive else jnp.ones_like(self.offset, bool)
        return Problem(
            values=values,
            measure=_counting(present, self.offset),
            generator=self.generator,
            goal=target,
            offset=self.offset,
            normalized=False,
        )


@record
class Shifted:
    """Scores less the `shift` at which their `point` has a given total, and whether it `converged`."""

    point: Array
    score: Array
    shift: Array
    converged: Array


class Normalizer:
    """The dual's search for its normalizer, which for weights of `1 / total` is a simplex's threshold.

    Attributes:
        has_pole: Whether some coordinate becomes infinite as its score rises to zero.
    """

    def __init__(self, generator: Divergence, present: Array, total: Array) -> None:
        counting = _counting(present, total)
        self._generator, self._measure = generator, replace(counting, weights=counting.weights / total)
        self.has_pole = jnp.any(has_pole(generator, self._measure))

    def __call__(self, scores: Array) -> Shifted:
        found = normalize(self._generator, self._measure, scores)
        return Shifted(point=found.density, score=found.score, shift=found.shift, converged=found.converged)


def _attach(problem: Problem[Values, Target], answer: DualAnswer) -> DualAnswer:
    return replace(answer, _point=differentiable(problem, answer._point, answer._outcome))


def _counting(present: Array, like: Array) -> Measure:
    """Weight 1 on each coordinate that is `present`, in the dtype of `like`."""
    zeros = jnp.zeros_like(present, like.dtype)
    return Measure(
        weights=jnp.where(present, zeros + 1, 0),
        log_weights=jnp.where(present, zeros, -jnp.inf),
        kind="linear",
    )
