"""The threshold `τ` at which the scores `score − τ` give a point of the simplex, found without sorting."""

from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
from jax import Array

from relent._base import Probe, default_tolerance, divide, epsilon, find_root, finite_or_zero, iterate, record
from relent._bregman.arrays import slack
from relent._bregman.dual import Normalizer, Shifted
from relent._bregman.minimizer import Limits, Minimizer
from relent._bregman.powers import Power
from relent._bregman.scores import generator_of
from relent._failure import verdict
from relent._kernels import stored, vector_sums

# Each search that starts from the last one's shifted scores gains a float's digits. So many resolve a point
# that is some 50 decades smaller than the scores in float32, and 120 in float64.
_MOST_SEARCHES = 8
# A capped score is lowered once it lies this many margins above its cap. The margin covers the cap, the
# shift, and this many roundings of the top score.
_FAR_MARGINS, _MARGIN_ROUNDINGS = 16, 1e3


@record
class _Michelot:
    """The threshold, its next `move`, and how many coordinates lie `above` it."""

    threshold: Array
    move: Array
    above: Array
    going: Array


@record
class _Searches:
    """The `scores` for the next search, how many are done, and what the last one `found`."""

    scores: Array
    count: Array
    going: Array
    found: Shifted | None = None


def find_threshold(power: Power | None, score: Array, total: Array, limits: Limits, plain: bool) -> Minimizer:
    """The point, with its scores unclipped. `plain` limits are `x ≥ 0`. There are no derivatives."""
    if power is not None:
        return _power_threshold(power, score, total, limits, plain)
    return _michelot(stored(score), total) if plain else _clipped_threshold(score, total, limits)


def _michelot(y: Array, total: Array) -> Minimizer:
    """Michelot's method, which is Newton's on `Σ max(y − τ, 0) = total`. It ends after finitely many steps.

    The threshold is far finer than the rounding of `y`, which must therefore be `stored`.
    """
    top = jnp.max(y)

    def terms(y: Array, top: Array, threshold: Array) -> tuple[Array, Array]:
        # Measured from the top, so that the threshold is resolved at the scale of the total.
        excess = (y - top) - threshold
        return jnp.maximum(excess, 0), jnp.where(excess > 0, jnp.ones_like(y), 0)

    def step(last: _Michelot) -> _Michelot:
        threshold = last.threshold + last.move
        mass, above = vector_sums(terms, y, top, threshold)
        move = divide(mass - total, above)
        return _Michelot(threshold=threshold, move=move, above=above, going=above < last.above)

    zero, infinity = jnp.zeros_like(total), jnp.full_like(total, jnp.inf)
    first = _Michelot(threshold=-total, move=zero, above=infinity, going=jnp.array(True))
    last = iterate(lambda last: last.going, step, first)
    # The last move is below the threshold's rounding, which adds up over many small coordinates.
    score = (y - top) - last.threshold
    score = jnp.where(score > 0, score - last.move, score)
    return Minimizer(point=jnp.maximum(score, 0), score=score, status=verdict(valid=jnp.isfinite(top)))


def _clipped_threshold(y: Array, total: Array, limits: Limits) -> Minimizer:
    """Newton's method on `Σ clip(y − τ) = total`, repeated on `y − τ` if `τ` is too coarse."""
    lower, upper = limits

    def search(scores: Array, count: Array) -> _Searches:
        def probe(threshold: Array, _: Array) -> Probe:
            trial = scores - threshold
            x = jnp.clip(trial, lower, upper)
            short, size = total - jnp.sum(x), jnp.sum(jnp.abs(x))
            free = jnp.sum(jnp.where(_is_free(trial, limits), jnp.ones_like(y), 0))
            # On a flat stretch, go to the nearest coordinate that can move the right way.
            gaps = jnp.where(short > 0, lower - trial, trial - upper)
            flat = jnp.min(jnp.where(gaps >= 0, gaps, jnp.inf))
            move = jnp.where(free > 0, short / free, short + jnp.sign(short) * flat)
            met, unresolved = jnp.abs(short) <= slack(size), jnp.abs(move) <= epsilon(y) * jnp.abs(threshold)
            return Probe(excess=short, proposal=threshold - move, done=met | unresolved, memo=met)

        start = jnp.where(count == 0, jnp.mean(scores) - total / len(y), 0)
        root = find_root(probe, start, jnp.array(False))
        going = ~root.memo & (count + 1 < _MOST_SEARCHES)
        return _Searches(scores=scores - root.point, count=count + 1, going=going)

    score = _repeat(search, y).scores
    x = jnp.clip(score, lower, upper)
    met = jnp.abs(jnp.sum(x) - total) <= default_tolerance(y) * jnp.sum(jnp.abs(x))
    return Minimizer(point=x, score=score, status=verdict(converged=met))


def _power_threshold(power: Power, score: Array, total: Array, limits: Limits, plain: bool) -> Minimizer:
    """The dual's normalizer, repeated while its shift hides digits."""
    (lower, upper), present, is_kl = limits, score > -jnp.inf, power.generator.is_kl
    positive = jnp.where(total > 0, total, 1)
    normalizer = Normalizer(generator_of(power, None if plain and not is_kl else limits), present, positive)
    typical = jnp.abs(power.score(positive / len(score)))

    def search(scores: Array, count: Array) -> _Searches:
        found = normalizer(scores)
        scores, going = _lowered_to_caps(power, scores, found, upper)
        # Under entropy the shift only scales the point, which the normalizer corrects.
        if not is_kl:
            # A large shift cannot tell which coordinates are free, so search again from it.
            shift = jnp.sum(found.shift)
            size = jnp.max(jnp.where(_is_free(found.point, limits), jnp.abs(found.score), typical))
            coarse = epsilon(size) * jnp.abs(shift) > default_tolerance(size) * size
            coarse &= ~normalizer.has_pole & (count < _MOST_SEARCHES)
            scores, going = jnp.where(coarse & ~going, scores - shift, scores), going | coarse
        return _Searches(scores=scores, count=count + 1, going=going, found=found)

    # A plain simplex with a pole never needs a second search. A loop's state is stored by itself.
    if plain and power.generator.member in (0, 0.5):
        found = normalizer(stored(score))
    else:
        nothing = Shifted(
            point=score, score=score, shift=jnp.zeros_like(score[:1]), converged=jnp.array(False)
        )
        found = cast(Shifted, _repeat(search, score, nothing).found)
    reachable = jnp.sum(jnp.where(present, upper, 0)) >= total - slack(total)
    reachable &= ~jnp.any(~present & (lower > 0))
    return Minimizer(
        point=jnp.where(total > 0, found.point, 0),
        score=jnp.where(total > 0, found.score, -jnp.inf),
        status=verdict(infeasible=~reachable, converged=found.converged | (total == 0)),
    )


def _lowered_to_caps(power: Power, scores: Array, found: Shifted, upper: Array) -> tuple[Array, Array]:
    """`scores` with those far above their caps brought near them, and whether there were any.

    That moves no coordinate. The normalizer measures scores from the top one, so a far top costs digits.
    """
    ceiling = finite_or_zero(power.score(upper))
    margin = jnp.abs(ceiling) + jnp.abs(found.shift) + _MARGIN_ROUNDINGS * slack(jnp.abs(jnp.max(scores)))
    far = (found.point >= upper) & (found.score > ceiling + _FAR_MARGINS * margin)
    return jnp.where(far, found.shift + ceiling + margin, scores), jnp.any(far)


def _repeat(
    search: Callable[[Array, Array], _Searches], scores: Array, found: Shifted | None = None
) -> _Searches:
    """Run `search(scores, count)` on the scores that it leaves, for as long as it asks."""
    first = _Searches(scores=scores, count=jnp.int32(0), going=jnp.array(True), found=found)
    return iterate(lambda last: last.going, lambda last: search(last.scores, last.count), first)


def _is_free(x: Array, limits: Limits) -> Array:
    return (x > limits[0]) & (x < limits[1])
