"""The result of reweighting."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from relent._base import is_tracer, log_or_minus_inf, select
from relent._columns import Values, precise_dot
from relent._dual import Goal, Outcome, Point, Problem
from relent._failure import Status, is_ok, spoil
from relent._kernels import fused_spread


class Solution(NamedTuple):
    """Weights `π_i = μ_i f*'(λ·R_i − ν)`, and how they were found. It is a pytree of arrays.

    If the status is not ok, the first eight fields are NaN, or those of the base weights under
    `on_failure="base"`. With `grouped=True`, `normalizer` and `effective_size` have the shape of
    the groups, and `divergence` and `mean` are averages over them, weighted by any `group_weights`.

    Attributes:
        weights: `π`, which sums to 1.
        log_weights: `log π`. Under KL it stays finite where `π` underflows.
        density: `ξ = π/μ`, and 0 for a removed sample.
        multiplier: `λ`. It can be infinite at `BOUNDARY`.
        normalizer: `ν`, which under KL is `ψ(λ)`.
        divergence: `Σ μ f(ξ)`, without the price of missing a soft target.
        mean: `Σ π R`, of the shape of `multiplier`.
        effective_size: `1 / Σ π²`.
        residual: The largest relative error in the optimality conditions.
        steps: The number of iterations.
        status: A `Status`, as an int32 array.
        certificate: If `INFEASIBLE`, a direction `y` such that the largest `y·E[R]` over admissible
            weights is below the least `y·c` over the target. Otherwise zero.
    """

    weights: Array
    log_weights: Array
    density: Array
    multiplier: Array
    normalizer: Array
    divergence: Array
    mean: Array
    effective_size: Array
    residual: Array
    steps: Array
    status: Array
    certificate: Array

    @property
    def ok(self) -> Array:
        """Whether the status is `SOLVED` or `BOUNDARY`."""
        return is_ok(self.status)

    def __repr__(self) -> str:
        if not all(isinstance(x, Array | np.ndarray | np.generic) and not is_tracer(x) for x in self):
            return (
                f"Solution({', '.join(f'{name}={x!r}' for name, x in zip(self._fields, self, strict=True))})"
            )
        status = np.asarray(self.status)
        if status.ndim:
            counts = (f"{(status == s).sum()} {s.name}" for s in Status if (status == s).any())
            return f"Solution: a batch of shape {status.shape}, {', '.join(counts)}"
        lines = [
            f"Solution: {Status(int(status)).name} after {self.steps} steps, residual {self.residual:.1e}"
        ]
        shown = (
            ("mean", "multiplier", "divergence", "effective_size", "weights") if self.ok else ("certificate",)
        )
        for name in shown if status != Status.NOT_CONVERGED and status != Status.INVALID_INPUT else ():
            options = {"threshold": 8, "formatter": {"float_kind": "{:.6g}".format}, "prefix": " " * 18}
            lines.append(f"  {name:<15} {np.array2string(np.asarray(getattr(self, name)), **options)}")  # type: ignore[arg-type]
        return "\n".join(lines)


jax.export.register_namedtuple_serialization(Solution, serialized_name="relent.Solution")


def assemble(
    problem: Problem[Values, Goal], point: Point, outcome: Outcome, origin: Array | None, to_base: bool
) -> Solution:
    """The public form of an answer. `origin` was subtracted from the values before solving."""
    problem, measure, ok = problem.joint, problem.measure, is_ok(outcome.status)

    found = _differentiable_fields(problem, point, outcome.edge, origin)
    if to_base:
        zeros = jax.tree.map(jnp.zeros_like, point)
        mean = replace(problem.values.finite(), axis=measure.axis()).sums(measure.weights)
        base = replace(zeros, density=jnp.ones_like(measure.weights), weights=measure.weights, mean=mean)
        found = select(
            ok, found, stop_gradient(_differentiable_fields(problem, base, zeros.multiplier, origin))
        )
    else:
        inputs = problem.values, measure.weights, measure.shares, problem.generator, problem.goal
        # The weights are NaN already, which spares a pass over them.
        weights = spoil(ok, found.pop("weights"), inputs, None, measure.name, fused_spread)
        found = spoil(ok, found, inputs, jnp.nan, measure.name) | {"weights": weights}
    return Solution(
        **found,
        residual=outcome.residual,
        steps=outcome.steps,
        status=outcome.status,
        certificate=outcome.certificate,
    )


def _differentiable_fields(
    problem: Problem[Values, Goal], point: Point, edge: Array, origin: Array | None
) -> dict[str, Array]:
    measure, mean, normalizer = problem.measure, point.mean, point.normalizer[..., 0]
    if origin is not None:
        # A column's origin adds to every score, and a group's to its own.
        if problem.has_columns:
            mean, normalizer = mean + origin, normalizer + precise_dot(origin, point.multiplier)
        else:
            mean += measure.average(origin)
            normalizer += (point.multiplier * origin).reshape(normalizer.shape)
    log_density = point.score if problem.generator.is_kl else log_or_minus_inf(point.density)
    present = measure.support & (log_density > -jnp.inf)
    # With an infinite λ, ν is infinite too, unless the edge lies at zero.
    side = jnp.sum(edge * stop_gradient(mean))
    return {
        "weights": point.weights,
        "log_weights": jnp.where(present, measure.log_weights + log_density, -jnp.inf),
        "density": jnp.where(measure.support, point.density, 0),
        "multiplier": point.multiplier + jnp.where(edge == 0, 0, edge * jnp.inf),
        "normalizer": normalizer + jnp.where(side == 0, 0, side * jnp.inf),
        "divergence": point.divergence,
        "mean": mean,
        "effective_size": 1 / measure.sum(point.weights**2)[..., 0],
    }
