"""Separable regularizers on a simplex: one threshold, found without sorting."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import (
    Probe,
    default_tolerance,
    divide,
    epsilon,
    find_root,
    finite_or_zero,
    iterate,
    log_or_minus_inf,
)
from relent._bregman.arrays import slack
from relent._bregman.domains import Simplex
from relent._bregman.image import Image, Limits, counting, generator_of, settled_score, slope_of, unless
from relent._bregman.powers import Power
from relent._dual import Outcome, Point, Problem, Target, differentiable, has_pole, normalize
from relent._failure import Status, is_ok, isolate
from relent._kernels import SHORT_ROW, Axis, Rows, stored, sum_together, tuned_for_cpu


def onto_simplex(power: Power | None, simplex: Simplex, limits: Limits, score: Array) -> Image:
    """The point with the scores `score − τ`, clipped to `limits`, that has the right total."""
    total = jnp.asarray(simplex.total)
    if power is not None and power.generator.is_kl and simplex.is_plain:
        return _softmax(score, total)
    fixed = jax.lax.stop_gradient((score, total, limits))
    if power is not None:
        point, moved, status = _power_threshold(jax.lax.stop_gradient(power), *fixed, simplex.is_plain)
    elif simplex.is_plain:
        point, moved, status = _michelot(stored(fixed[0]), fixed[1])
    else:
        point, moved, status = _clipped_threshold(*fixed)

    # The threshold is the multiplier of one column of ones.
    power, limits, score, total = isolate(is_ok(status), (power, limits, score, total))
    ones, zero = jnp.ones_like(score), jnp.zeros_like(total)
    generator = generator_of(power, limits)
    problem = Problem(ones, counting(score, power), generator, Target(total), slope_of(power, score), False)
    outcome = Outcome(status, jnp.int32(0), zero, jnp.array(True), zero, zero, zero[None], zero + 1)
    found = differentiable(problem, Point(zero, zero[None], moved, point, point, fixed[1], zero), outcome)
    return Image(found.density, settled_score(power, found.density, found.score, limits), status)


def rescaled(y: Array, total: Array) -> Image:
    """The KL projection of `y` onto a plain simplex. Its derivatives hold at zeros too."""
    top = jax.lax.stop_gradient(jnp.max(y))
    y, total = isolate(top > 0, (y, total))
    x = y / top
    x *= total / jnp.sum(x)
    return Image(x, x, unless(top > 0, Status.INFEASIBLE))


def _softmax(score: Array, total: Array) -> Image:
    top = jax.lax.stop_gradient(jnp.max(score))
    status = unless(top != -jnp.inf, Status.INFEASIBLE, unless(top < jnp.inf, Status.INVALID_INPUT))
    score, total = isolate(is_ok(status), (score, total))
    weights = jnp.exp(score - top)
    factor = total / jnp.sum(weights)
    return Image(weights * factor, (score - top) + log_or_minus_inf(factor), status)


def _michelot(y: Array, total: Array) -> tuple[Array, Array, Array]:
    """Newton's method on `Σ max(y − τ, 0) = total`. It rises to the root in finitely many steps.

    The threshold is far finer than the rounding of `y`, which must therefore be `stored`.
    """
    top = jnp.max(y)

    def terms(y: Array, top: Array, threshold: Array) -> tuple[Array, Array]:
        # Measured from the top, so that the threshold is resolved at the scale of the total.
        excess = (y - top) - threshold
        return jnp.maximum(excess, 0), jnp.where(excess > 0, jnp.ones_like(y), 0)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        threshold, move, count, _ = state
        threshold += move

        def sums(fold: bool) -> list[Array]:
            if fold and len(y) <= SHORT_ROW:
                # A loop that reads this little is compiled into a single kernel.
                return sum_together(terms(y, top, threshold))
            return Rows([y], Axis(), fold).sums(terms, top, threshold)

        mass, kept = tuned_for_cpu(lambda: sums(True), lambda: sums(False), y)
        return threshold, divide(mass - total, kept), kept, kept < count

    first: tuple[Array, ...] = -total, jnp.zeros_like(total), jnp.full_like(total, jnp.inf), jnp.array(True)
    threshold, move, _, _ = iterate(lambda state: state[-1], step, first)
    # The last move is below the threshold's rounding, which adds up over many small coordinates.
    moved = (y - top) - threshold
    moved = jnp.where(moved > 0, moved - move, moved)
    return jnp.maximum(moved, 0), moved, unless(jnp.isfinite(top), Status.INVALID_INPUT)


def _clipped_threshold(y: Array, total: Array, limits: Limits) -> tuple[Array, Array, Array]:
    """Newton's method on `Σ clip(y − τ) = total`, repeated on `y − τ` if `τ` is too coarse."""
    lower, upper = limits

    def search(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        moved, _, passes = state

        def probe(threshold: Array, _: Array) -> Probe:
            trial = moved - threshold
            x = jnp.clip(trial, lower, upper)
            short, size = total - jnp.sum(x), jnp.sum(jnp.abs(x))
            free = jnp.sum(jnp.where((trial > lower) & (trial < upper), jnp.ones_like(y), 0))
            # On a flat stretch, go to the nearest coordinate that can move the right way.
            stuck = jnp.where(short > 0, lower - trial, trial - upper)
            flat = jnp.min(jnp.where(stuck >= 0, stuck, jnp.inf))
            move = jnp.where(free > 0, short / free, short + jnp.sign(short) * flat)
            met = jnp.abs(short) <= slack(size)
            return Probe(
                excess=short,
                proposal=threshold - move,
                done=met | (jnp.abs(move) <= epsilon(y) * jnp.abs(threshold)),
                memo=met,
            )

        start = jnp.where(passes == 0, jnp.mean(moved) - total / len(y), 0)
        root = find_root(probe, start, jnp.array(False))
        return moved - root.point, root.memo, passes + 1

    first = y, jnp.array(False), jnp.int32(0)
    moved = iterate(lambda state: ~state[1] & (state[2] < 8), search, first)[0]
    x = jnp.clip(moved, lower, upper)
    met = jnp.abs(jnp.sum(x) - total) <= default_tolerance(y) * jnp.sum(jnp.abs(x))
    return x, moved, unless(met, Status.NOT_CONVERGED)


def _power_threshold(
    power: Power, score: Array, total: Array, limits: Limits, plain: bool
) -> tuple[Array, Array, Array]:
    """The dual's normalizer, for weights of `1 / total`, repeated while its shift hides digits."""
    measure, (lower, upper) = counting(score, power), limits
    positive = jnp.where(total > 0, total, 1)
    scaled = dataclasses.replace(measure, weights=measure.weights / positive)
    generator = generator_of(power, None if plain and not power.generator.is_kl else limits)
    pole, typical = jnp.any(has_pole(generator, scaled)), jnp.abs(power.score(positive / len(score)))

    def search(state: tuple[Array, ...]) -> tuple[Array, ...]:
        found = normalize(generator, scaled, state[0])
        # Scores are measured from the top one. If that is far above its cap, they lose digits: lower it.
        ceiling = finite_or_zero(power.score(upper))
        margin = jnp.abs(ceiling) + jnp.abs(found.shift) + 1e3 * slack(jnp.abs(jnp.max(state[0])))
        far = (found.density >= upper) & (found.score > ceiling + 16 * margin)
        raw = jnp.where(far, found.shift + ceiling + margin, state[0])
        # Under entropy the shift only scales the point, which `normalize` corrects.
        coarse: Array | bool = False
        if not power.generator.is_kl:
            # A large shift cannot tell which coordinates are free, so search again from it.
            shift, free = jnp.sum(found.shift), (found.density > lower) & (found.density < upper)
            size = jnp.max(jnp.where(free, jnp.abs(found.score), typical))
            coarse = (
                (epsilon(size) * jnp.abs(shift) > default_tolerance(size) * size) & ~pole & (state[1] < 8)
            )
            raw = jnp.where(coarse & ~jnp.any(far), raw - shift, raw)
        return raw, state[1] + 1, found.density, found.score, found.converged, jnp.any(far) | coarse

    first: tuple[Array, ...] = score, jnp.int32(0), score, score, jnp.array(False), jnp.array(True)
    # A plain simplex with a pole never needs a second search. A loop's state is stored by itself.
    once = plain and power.generator.member in (0, 0.5)
    last = search((stored(score), *first[1:])) if once else iterate(lambda state: state[-1], search, first)
    _, _, x, moved, converged, _ = last
    x, moved = jnp.where(total > 0, x, 0), jnp.where(total > 0, moved, -jnp.inf)
    reachable = jnp.sum(jnp.where(measure.support, upper, 0)) >= total - slack(total)
    reachable &= ~jnp.any(~measure.support & (lower > 0))
    return (
        x,
        moved,
        unless(reachable, Status.INFEASIBLE, unless(converged | (total == 0), Status.NOT_CONVERGED)),
    )
