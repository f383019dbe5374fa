"""The primal point `ξ*` of given scores, and what follows from it."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from relent._base import alpha_series, divide, huge, record, tiny, when
from relent._columns import Values
from relent._divergences import Divergence
from relent._dual.measure import Measure
from relent._dual.problem import Point, Problem
from relent._failure import is_ok

# Within this distance of 0, so many terms of the series of `f(eʸ)` are exact to rounding.
_SERIES_RADIUS, _SERIES_TERMS = 0.1, 8


@record
class Primal:
    """Weights and the scores that give them.

    Attributes:
        score: The scores, measured from the generator's origin.
        density: `ξ`.
        weights: `π = μ ξ`.
        hessian_weights: `h = dπ/dy = μ f*''`.
        shift: What was subtracted from the raw scores, per group.
        converged: Whether the weights sum to 1 in every group.
    """

    score: Array
    density: Array
    weights: Array
    hessian_weights: Array
    shift: Array
    converged: Array


def primal_of(generator: Divergence, measure: Measure, score: Array) -> Primal:
    """`ξ* = f*'(y)` for `score` as it is. The weights are infinite past a pole."""
    density = generator.density(score)
    if generator.is_kl:
        weights = jnp.exp(measure.log_weights + score) if measure.kind == "log" else measure.weights * density
        weights = hessian_weights = jnp.where(measure.support, weights, 0)
    else:
        weights, hessian_weights = weights_of(generator, measure, density)
    shift = jnp.zeros_like(measure.sum(score))
    return Primal(
        score=score,
        density=density,
        weights=weights,
        hessian_weights=hessian_weights,
        shift=shift,
        converged=jnp.all(shift == 0),
    )


def weights_of(generator: Divergence, measure: Measure, density: Array) -> tuple[Array, Array]:
    """`π` and `h` at a density."""
    weights = jnp.where(measure.support, measure.weights * density, 0)
    return weights, measure.weights * generator.density_slope(density)


def move_linearly(generator: Divergence, measure: Measure, near: Primal, move: Array) -> Primal:
    """Apply a tiny `move` of the scores to the densities, where it is not lost in the scores' rounding."""
    density = jnp.clip(near.density + generator.density_slope(near.density) * move, *generator.limits)
    weights, hessian_weights = weights_of(generator, measure, density)
    return replace(near, density=density, weights=weights, hessian_weights=hessian_weights)


def hessian_share(measure: Measure, primal: Primal) -> Array:
    """The Hessian's weights, normalized to sum to 1 in each group."""
    return divide(primal.hessian_weights, measure.sum(primal.hessian_weights))


def kink_error(
    generator: Divergence, measure: Measure, primal: Primal, blur: Array, values: Array | None = None
) -> Array | float:
    """The weight that an error of `blur` in the scores could move, beyond what the Hessian predicts.

    This matters where the density rises from zero with an infinite slope, as under `Alpha(a > 2)`. Given
    the `values`, the samples that share the most uncertain one do not count, since the mass decides theirs.
    """
    if not generator.unclipped.may_be_steep:
        return 0.0
    kink = generator.unclipped.score(jnp.asarray(tiny(blur), blur.dtype))
    near = measure.support & (jnp.abs(primal.score - kink) <= 4 * blur)

    def undecided() -> Array:
        least, most = (generator.density(primal.score + sign * blur) for sign in (-1, 1))
        jumps = jnp.where(near & (most < jnp.inf), measure.weights * (most - least), 0)
        if values is None:
            return measure.total(jumps) / 2
        decided = measure.max(jnp.where(jumps == measure.max(jumps), values, -jnp.inf))
        return measure.total(jnp.where(values == decided, 0, jumps))

    return when(measure.any(near), undecided, jnp.zeros((), blur.dtype))


def divergence_of(generator: Divergence, measure: Measure, primal: Primal) -> Array:
    """`Σ μ f(ξ)`, averaged over groups."""
    return jnp.maximum(measure.average(measure.sum(divergence_terms(generator, measure, primal))), 0)


def divergence_terms(generator: Divergence, measure: Measure, primal: Primal) -> Array:
    """Each sample's `μ f(ξ)`. None is negative, so their sum does not cancel."""
    if generator.is_kl:
        y, weights = primal.score, primal.weights
        # f(eʸ) = y·eʸ − eʸ + 1 cancels near y = 0.
        series = alpha_series(y, 1.0, _SERIES_TERMS)
        direct = jnp.where(weights > 0, weights * (y - 1), 0) + measure.weights
        terms = jnp.where(jnp.abs(y) < _SERIES_RADIUS, measure.weights * y * y * series, direct)
    else:
        terms = generator.unclipped.cost(measure.weights, primal.density)
    return jnp.where(measure.support, terms, 0)


def point_of(
    problem: Problem[Values, object],
    primal: Primal,
    *,
    usable: Array,
    multiplier: Array,
    normalizer: Array,
    mean: Array,
    status: Array,
) -> Point:
    """The answer made of `primal`. Samples that are not `usable` are left out."""
    generator = problem.generator
    density = jnp.minimum(primal.density, huge(mean)) if generator.is_kl else primal.density
    density = jnp.where(usable & jnp.isfinite(density), density, 0)
    score = jnp.where(usable, primal.score, -jnp.inf)
    divergence = divergence_of(generator, problem.measure, replace(primal, score=score, density=density))
    weights = jnp.where(is_ok(status), primal.weights, jnp.nan)
    return Point(
        multiplier=multiplier,
        normalizer=normalizer,
        score=score + generator.origin,
        density=density,
        weights=weights,
        mean=mean,
        divergence=divergence,
    )
