"""Columns that are combinations of others, up to the rounding of their entries."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, matmul, record, when
from relent._dual.goals import Target
from relent._dual.hessian import Design, decompose
from relent._dual.newton.iterate import Iterate, TableProblem
from relent._dual.options import Options

# Redundant targets that disagree by more than this share of a column's spread are in real conflict.
_LARGEST_CONFLICT = 1e-2


@record
class Redundancy:
    """The dependencies among the columns whose targets are hard equalities.

    Attributes:
        dependent: Columns whose removal leaves the others independent.
        projector: Onto the directions in `λ·scale` that move no weight.
        scale: The columns' deviations.
        noise: The rounding of the entries of each column that takes part, and 0 for the others.
    """

    dependent: Array
    projector: Array
    scale: Array
    noise: Array

    def agrees(self, options: Options, target: Target, here: Iterate) -> Array:
        """Whether the targets of dependent columns are consistent, as far as rounding lets that show."""
        noise, projector, scale = options.noise, self.projector, self.scale
        miss = divide((target.lower - here.anchor) - here.from_anchor, scale)
        allowed = noise.around(here.mean) + (noise.slack + options.tolerance) * here.spread + self.noise
        allowed = jnp.minimum(
            allowed, _LARGEST_CONFLICT * here.spread + 2 * epsilon(miss) * jnp.abs(here.mean)
        )
        conflict = jnp.abs(matmul(projector, jnp.where(scale > 0, miss, 0)))
        return jnp.all((conflict <= matmul(jnp.abs(projector), divide(allowed, scale))) | ~self.dependent)

    def least_norm(self, here: Iterate) -> Iterate:
        """The least multipliers that give the same weights, so that duplicates share theirs equally."""
        idle = divide(matmul(self.projector, here.multiplier * self.scale), self.scale)
        return replace(
            here, multiplier=here.multiplier - idle, normalizer=here.normalizer - jnp.sum(idle * here.mean)
        )


def find_redundancy(problem: TableProblem, active: Array, spacing: Array | float) -> Redundancy:
    """Factor the table under equal weights, since it is the data that are redundant or not."""
    values, measure, equality = problem.values, problem.measure, active & problem.goal.is_equality
    even = measure.support.astype(measure.weights.dtype)
    even = divide(even, measure.sum(even))
    anchor = values.sums(even)
    centre, unit = values.centred(anchor).sums(even), values.centred(anchor).absolute().sums(even)
    design = Design(
        values=values,
        measure=measure,
        weights=even,
        anchor=anchor,
        centre=centre,
        inverse_unit=divide(equality.astype(unit.dtype), unit),
    )
    noise = spacing * (jnp.abs(anchor) + unit)
    spectrum = decompose(design, jnp.zeros_like(unit), noise * design.inverse_unit)
    null = spectrum.null

    def dependencies() -> tuple[Array, Array]:
        # Pivoting picks the column that counts most in each dependency, which leaves the rest well apart.
        order = jax.lax.linalg.lu(null)[2]
        dependent = jnp.argsort(order) < jnp.sum(jnp.any(null != 0, axis=0))
        return dependent, matmul(null, null.T)

    dependent, projector = when(jnp.any(null != 0), dependencies, (equality & False, null))
    involved = jnp.diag(projector) > epsilon(unit) ** 0.5
    return Redundancy(
        dependent=dependent,
        projector=projector,
        scale=spectrum.scale * unit,
        noise=jnp.where(involved, noise, 0),
    )
