"""The weights at a given multiplier, where no search for it is needed."""

import jax.numpy as jnp
from jax import Array

from relent._base import epsilon, finite_or_zero, huge, matmul, when
from relent._dual.columns import centre_and_unit
from relent._dual.compensated import deviations
from relent._dual.iterate import Iterate, reweigh
from relent._dual.problem import Options, Outcome, Point, Problem, Tilt, allowed_error
from relent._dual.weighing import Weighing, kink_error, normalize, point_of
from relent._failure import verdict


def tilt_exponential(problem: Problem, options: Options) -> tuple[Point, Outcome]:
    """The KL weights of `(n,)` values: one softmax, with the input checked by its extremes and its sum."""
    assert isinstance(problem.goal, Tilt)
    values, measure, multiplier = problem.values, problem.measure, problem.goal.multiplier
    uniform = measure.kind == "uniform"
    high = measure.max(values if uniform else jnp.where(measure.support, values, -jnp.inf))
    low = measure.min(values if uniform else jnp.where(measure.support, values, jnp.inf))
    top, edge = (
        jnp.where(multiplier < 0, low, high),
        jnp.where(jnp.isinf(multiplier), jnp.sign(multiplier), 0),
    )
    raw = jnp.clip(multiplier, -huge(values), huge(values)) * (values - top)
    if uniform:
        mass = jnp.exp(raw)
        total = measure.sum(mass)
        shift = jnp.log(total) + measure.max(measure.log_weights)
        weighing = Weighing(
            raw - shift, jnp.exp(raw - shift), mass / total, mass / total, shift, ~jnp.isnan(total[0])
        )
    else:
        weighing = normalize(problem.generator, measure, raw)
    valid = weighing.converged & jnp.isfinite(high[0]) & (jnp.isfinite(low[0]) | (multiplier > 0))

    multiplier, gaps = finite_or_zero(multiplier), jnp.where(weighing.weights > 0, values - top, 0)
    mean = top + measure.sum(weighing.weights * gaps)
    unit = measure.total(weighing.weights * jnp.abs(gaps))
    accurate: Array | bool = True
    if options.noise.is_rounded:
        accurate = options.noise.cost(multiplier, mean[0], unit, False) <= allowed_error(
            options.tolerance, unit
        )
    status = verdict(
        valid=valid & (uniform or measure.valid), infeasible=False, boundary=edge != 0, converged=accurate
    )
    usable = jnp.isfinite(values) & ((edge == 0) | (values == top))
    point = point_of(
        problem, weighing, usable, (multiplier, weighing.shift + multiplier * top), mean[0], status
    )
    zero = jnp.zeros_like(edge)
    return point, Outcome(status, jnp.int32(0), zero, edge == 0, edge, zero, mean, unit)


def tilt_columns(problem: Problem, options: Options) -> tuple[Point, Outcome]:
    """The weights of `(n, k)` values at a given multiplier."""
    assert isinstance(problem.goal, Tilt)
    measure, multiplier, values = problem.measure, problem.goal.multiplier, finite_or_zero(problem.values)
    # Only columns far from zero are centred: with outliers, the mean itself is far from most samples.
    anchor = measure.weigh(measure.weights, values)
    anchor = jnp.where(
        jnp.abs(anchor) > 8 * measure.weigh(measure.weights, jnp.abs(values - anchor[None])), anchor, 0
    )

    def tilted(scores: Array, anchor: Array) -> Iterate:
        weighing = reweigh(problem, scores - problem.generator.origin)
        drift = measure.weigh(weighing.weights, values - anchor[None])
        spread = measure.weigh(weighing.weights, jnp.abs(values - (anchor + drift)[None]))
        normalizer = weighing.shift + deviations(anchor[None], jnp.zeros_like(anchor)).scores(multiplier)
        return Iterate(multiplier, normalizer, weighing, anchor, drift, spread)

    rough, noise = tilted(matmul(values - anchor[None], multiplier), anchor), options.noise
    # Terms that cancel leave their rounding in the scores.
    sizes = epsilon(anchor) * (jnp.abs(rough.drift) + rough.spread)
    sizes += noise.values * (jnp.abs(rough.mean) + rough.spread)
    cancels = jnp.sum(jnp.abs(multiplier) * sizes) > allowed_error(options.tolerance, sizes) / 10

    def precisely() -> Iterate:
        return tilted(deviations(values, rough.mean, noise.values_remainder).scores(multiplier), rough.mean)

    here = when(cancels, precisely, rough)
    weighing = here.weighing
    blur = epsilon(sizes) * (jnp.abs(weighing.shift) + jnp.sum(jnp.abs(multiplier) * here.spread))
    undecided = kink_error(problem.generator, measure, weighing, blur, matmul(values, multiplier))
    accurate = weighing.converged & (undecided <= allowed_error(options.tolerance, sizes))
    status = verdict(
        valid=problem.is_valid & jnp.all(jnp.isfinite(multiplier)),
        infeasible=False,
        boundary=False,
        converged=accurate,
    )
    point = point_of(problem, weighing, problem.finite_rows, (multiplier, here.normalizer), here.mean, status)
    zero = jnp.zeros_like(multiplier)
    return point, Outcome(
        status, jnp.int32(0), zero[0], zero == 0, zero, zero, *centre_and_unit(problem, here)
    )
