"""The limit of the weights as the multiplier grows without bound."""

import functools

import jax.numpy as jnp
from jax import Array

from relent._base import Probe, divide, epsilon, find_root, iterate, record
from relent._divergences import Divergence
from relent._dual.measure import Measure
from relent._dual.primal import Primal, weights_of
from relent._kernels import Rows, inside_loop, max_each, over_rows


def greedy(generator: Divergence, measure: Measure, values: Array) -> tuple[Primal, Array]:
    """The admissible weights with the largest mean of `values`, and the value at their threshold.

    Densities are at their upper limit above the threshold and at the lower one below it. Samples on it
    share one density, as far as their limits allow. Without an upper limit, these are the base weights
    restricted to the best samples. For constant values, they are the weights of least divergence.
    """
    lower, upper = generator.limits
    if generator.is_bounded:
        threshold = _threshold(generator, measure, values)
    else:
        threshold = measure.max(jnp.where(measure.support, values, -jnp.inf))
    tied = values == threshold
    outer = jnp.where(values > threshold, upper, lower).astype(values.dtype)
    taken = measure.sum(jnp.where(measure.support & ~tied, measure.weights * outer, 0))
    shared = _fill(generator, measure, jnp.where(tied & measure.support, measure.weights, 0), 1 - taken)
    density = jnp.where(tied, jnp.clip(shared, lower, upper), outer)
    weights, hessian_weights = weights_of(generator, measure, density)
    free = generator.is_free(density)
    scores = jnp.where(free & measure.support, generator.score(jnp.where(free, density, 1)), -jnp.inf)
    score = jnp.where(measure.max(scores) > -jnp.inf, measure.max(scores), -generator.origin)
    primal = Primal(
        score=score * jnp.ones_like(values),
        density=density,
        weights=weights,
        hessian_weights=hessian_weights,
        shift=-score,
        converged=jnp.array(True),
    )
    return primal, threshold


def _fill(generator: Divergence, measure: Measure, base: Array, mass: Array) -> Array:
    """The density that, clipped to each sample's limits, gives `base` weights this `mass`."""
    even = divide(mass, measure.sum(base))
    if not generator.is_per_sample:
        return even

    def probe(density: Array, _: Array) -> Probe:
        excess = measure.sum(jnp.where(base > 0, base * jnp.clip(density, *generator.limits), 0)) - mass
        proposal = density - excess / measure.sum(jnp.where(generator.is_free(density), base, 0))
        return Probe(
            excess=excess, proposal=proposal, done=jnp.abs(excess) <= 8 * epsilon(mass), memo=density
        )

    return find_root(probe, even, even, lower=0.0, wanted=even > 0).memo


@record
class _Bracket:
    """Values that enclose the threshold.

    Attributes:
        from_low: The share of the room in the samples from `low` up, in log odds above the spare share.
        to_high: How far below that the share of those above `high` is.
        raised: Whether the last step moved `low`.
    """

    low: Array
    high: Array
    from_low: Array
    to_high: Array
    raised: Array


def _threshold(generator: Divergence, measure: Measure, values: Array) -> Array:
    """The least value such that filling every sample above it leaves the mass at most 1.

    This is a weighted quantile. A search that snaps to the data needs no sort, and only sums cross devices.
    It interpolates the log odds, and halves an end that stays, as the Illinois method does.
    """
    support, lowest = measure.support, float(jnp.finfo(values.dtype).min)
    negated, top = max_each(measure, *(jnp.where(support, x, lowest) for x in (-values, values)))
    rooms, room, spare = _rooms(generator, measure)
    sample = room / (2 * measure.count(values.shape[-1]))

    def log_odds(taken: Array) -> Array:
        return jnp.log((taken + sample) / (room - taken + sample) * (room - spare) / (spare + 2 * sample))

    def terms(values: Array, *others: Array) -> list[Array]:
        *rooms, level, minus_one = others
        above, below = values > level, values <= level
        taken = jnp.where(above, rooms[0] if rooms else -minus_one, 0)
        return [jnp.where(above, minus_one * values, lowest), jnp.where(below, values, lowest), taken]

    def narrow(rows: Rows, last: _Bracket) -> _Bracket:
        share = last.from_low / (last.from_low + last.to_high)
        share = jnp.where((share > 0) & (share < 1), share, 0.5)
        level = last.low * (1 - share) + last.high * share
        level = jnp.where((level > last.low) & (level < last.high), level, last.low)[..., 0]
        sums = rows.sums(terms, level, inside_loop(-jnp.ones_like(level), level), maxima=2)
        next_up, next_down, taken = (x[..., None] for x in sums)
        raised, odds, open_ = taken > spare, log_odds(taken), last.low < last.high
        halved = jnp.where(raised == last.raised, 0.5, jnp.ones_like(odds))
        return _Bracket(
            low=jnp.where(open_ & raised, -next_up, last.low),
            high=jnp.where(open_ & ~raised, next_down, last.high),
            from_low=jnp.where(raised, odds, halved * last.from_low),
            to_high=jnp.where(raised, halved * last.to_high, -odds),
            raised=raised,
        )

    def search(rows: Rows) -> Array:
        return iterate(
            lambda last: jnp.any(last.low < last.high), functools.partial(narrow, rows), first
        ).high

    first = _Bracket(
        low=jnp.where(jnp.isfinite(negated) & jnp.isfinite(top), -negated, top),
        high=top,
        from_low=log_odds(room),
        to_high=-log_odds(0 * room),
        raised=top < top,
    )
    arrays = [jnp.where(support, values, jnp.nan), *rooms]
    return over_rows(search, arrays, measure, (jnp.nan, 0.0)[: len(arrays)])


def _rooms(generator: Divergence, measure: Measure) -> tuple[list[Array], Array, Array]:
    """What each sample takes on top of its floor if it is filled, their sum, and the mass left to share.

    The unit is arbitrary. If all take the same, it is that, and the list is empty.
    """
    (lower, upper), support, weights = generator.limits, measure.support, measure.weights
    if generator.is_per_sample:
        rooms = jnp.where(support, weights * (upper - lower), 0)
        return [rooms], measure.sum(rooms), 1 - measure.sum(jnp.where(support, weights * lower, 0))
    mass = measure.sum(weights)
    spare = divide(1 - lower * mass, (upper - lower) * jnp.ones_like(mass))
    if measure.kind != "uniform":
        return [weights], mass, spare
    unit = measure.max(weights)
    return [], divide(mass, unit), divide(spare, unit)
