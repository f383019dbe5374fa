"""The weights at a given multiplier, where only `ν` is to be found."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from relent._base import epsilon, finite_or_zero, huge, log_of_mass, when
from relent._columns import Columns, Vector, precise_dot
from relent._dual.goals import Tilt
from relent._dual.measure import Measure
from relent._dual.newton import Iterate, hessian_centre, reweigh
from relent._dual.normalizer import has_unit_mass, normalize
from relent._dual.options import Options
from relent._dual.primal import Primal, kink_error, point_of
from relent._dual.problem import Answer, Outcome, Problem
from relent._dual.scalar import Ends, RaySolution, answer_on_ray, endpoints
from relent._failure import verdict
from relent._kernels import exponent

# Columns whose mean is this many mean deviations from zero are centred. With outliers the mean itself is
# far from most samples, so the others are left as they are.
_FAR_FROM_ZERO = 8
# Scores are summed precisely if their rounding could use up this share of the allowed error.
_ROUNDING_SHARE = 0.1


def tilt_kl(problem: Problem[Vector, Tilt], options: Options) -> Answer:
    """One column under KL: one softmax, with the input checked by its extremes and its sum."""
    values, measure, multiplier = problem.values.array, problem.measure, problem.goal.multiplier
    uniform = measure.kind == "uniform"
    high = measure.max(values if uniform else jnp.where(measure.support, values, -jnp.inf))
    low = measure.min(values if uniform else jnp.where(measure.support, values, jnp.inf))
    top = jnp.where(multiplier < 0, low, high)
    edge = jnp.where(jnp.isinf(multiplier), jnp.sign(multiplier), 0)
    raw = exponent(values, jnp.clip(multiplier, -huge(values), huge(values)), top)
    primal = _plain_softmax(measure, raw) if uniform else normalize(problem.generator, measure, raw)
    valid = primal.converged & jnp.all(jnp.isfinite(high) & (jnp.isfinite(low) | (multiplier > 0)))

    multiplier, gaps = finite_or_zero(multiplier), jnp.where(primal.weights > 0, values - top, 0)
    mean, unit = top + measure.sum(primal.weights * gaps), measure.total(primal.weights * jnp.abs(gaps))
    accurate = not options.noise.is_rounded or (
        options.noise.weight_error(multiplier, measure.average(jnp.abs(mean)), unit, False)
        <= options.allowed_error
    )
    status = verdict(valid=valid & (uniform or measure.valid), converged=accurate, boundary=edge != 0)
    usable, psi = jnp.isfinite(values) & ((edge == 0) | (values == top)), primal.shift + multiplier * top
    point = point_of(
        problem,
        primal,
        usable=usable,
        multiplier=multiplier,
        normalizer=psi,
        mean=measure.average(mean),
        status=status,
    )
    zero = jnp.zeros_like(edge)
    return point, Outcome(
        status=status,
        steps=jnp.int32(0),
        residual=zero,
        free=edge == 0,
        edge=edge,
        certificate=zero,
        centre=mean,
        unit=unit,
    )


def _plain_softmax(measure: Measure, raw: Array) -> Primal:
    """`normalize` for equal base weights and scores whose largest is 0, which spares a pass."""
    mass = jnp.exp(raw)
    total = measure.sum(mass)
    psi, weights = log_of_mass(total) + measure.max(measure.log_weights), mass / total
    return Primal(
        score=raw - psi,
        density=jnp.exp(raw - psi),
        weights=weights,
        hessian_weights=weights,
        shift=psi,
        converged=~jnp.any(jnp.isnan(total)),
    )


def tilt_general(problem: Problem[Vector, Tilt], options: Options) -> Answer:
    """One column under any divergence: one point of the ray that the other goals search along."""
    multiplier, one = problem.goal.multiplier, jnp.ones_like(problem.goal.multiplier)
    path, length = endpoints(problem, lambda *_: jnp.where(multiplier < 0, -one, one)), jnp.abs(multiplier)
    at = path.ray.with_unit_mass(replace(path.origin, multiplier=finite_or_zero(length)))
    primal = path.ray.primal(at)
    residual = jnp.where(
        has_unit_mass(problem.measure.sum(primal.weights)), 0, jnp.full_like(length, jnp.inf)
    )
    ends = Ends(at_base=length == 0, at_limit=length == jnp.inf, infeasible=jnp.array(False))
    found = RaySolution(at=at, primal=primal, residual=residual, error=0.0, ends=ends, steps=jnp.int32(0))
    return answer_on_ray(problem, path, found, options, None)


def tilt_columns(problem: Problem[Columns, Tilt], options: Options) -> Answer:
    """Several columns, whose terms may cancel in the scores."""
    measure, multiplier, noise = problem.measure, problem.goal.multiplier, options.noise
    values = problem.values.finite()
    anchor = values.sums(measure.weights)
    deviation = values.centred(anchor).absolute().sums(measure.weights)
    anchor = jnp.where(jnp.abs(anchor) > _FAR_FROM_ZERO * deviation, anchor, 0)

    def tilted(scores: Array, anchor: Array) -> Iterate:
        primal = reweigh(problem, scores - problem.generator.origin)
        from_anchor = values.centred(anchor).sums(primal.weights)
        spread = values.centred(anchor + from_anchor).absolute().sums(primal.weights)
        normalizer = primal.shift + precise_dot(anchor, multiplier)
        return Iterate(
            multiplier=multiplier,
            normalizer=normalizer,
            anchor=anchor,
            from_anchor=from_anchor,
            spread=spread,
            primal=primal,
        )

    def precisely() -> Iterate:
        return tilted(values.precise_scores(multiplier, rough.mean, noise.values_remainder), rough.mean)

    rough = tilted(values.centred(anchor).scores(multiplier), anchor)
    rounding = epsilon(anchor) * (jnp.abs(rough.from_anchor) + rough.spread) + noise.values * rough.magnitude
    cancels = jnp.sum(jnp.abs(multiplier) * rounding) > _ROUNDING_SHARE * options.allowed_error
    here = when(cancels, precisely, rough)
    blur = epsilon(anchor) * (jnp.abs(here.primal.shift) + jnp.sum(jnp.abs(multiplier) * here.spread))
    undecided = kink_error(problem.generator, measure, here.primal, blur, values.scores(multiplier))
    accurate = here.primal.converged & (undecided <= options.allowed_error)
    status = verdict(valid=problem.is_valid & problem.goal.is_valid, converged=accurate)
    zero, centre = jnp.zeros_like(multiplier), hessian_centre(replace(problem, values=values), here)
    outcome = Outcome(
        status=status,
        steps=jnp.int32(0),
        residual=zero[0],
        free=zero == 0,
        edge=zero,
        certificate=zero,
        centre=centre,
        unit=here.spread,
    )
    return here.point(problem, problem.finite_rows, status), outcome
