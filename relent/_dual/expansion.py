"""The log-partition function near one multiplier, as a Taylor polynomial with a bound on its error."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from relent._base import huge
from relent._kernels import Rows


def order_for(rows: Rows) -> int:
    """The highest power summed in a pass. It is even, so that its moment bounds the remainder.

    A batch repeats a pass if any row needs it, and short rows are the least predictable.
    """
    return 6 if not rows.transposed else 8 if rows.arrays[0].dtype == jnp.float32 else 10


class Groups(NamedTuple):
    """Moves between one number per problem and one per group, which is a last axis if `present`."""

    present: bool

    def each(self, x: Array) -> Array:
        return x[..., None] if self.present else x

    def mean(self, x: Array) -> Array:
        return jnp.mean(x, axis=-1) if self.present else x

    def max(self, x: Array) -> Array:
        return jnp.max(x, axis=-1) if self.present else x

    def all(self, x: Array) -> Array:
        return jnp.all(x, axis=-1) if self.present else x


class Step(NamedTuple):
    """How far the goal's quantity is above the goal, a move in `λ / scale`, and the relative errors."""

    excess: Array
    move: Array
    error: Array
    error_after: Array


class Expansion(NamedTuple):
    """Moments of `x = (R − centre)·scale` under the weights at one multiplier, for each row.

    Attributes:
        log_mass: `log Σ μ exp(λ(R − top))`, with `μ` as given.
        spread: `E|x|`.
        powers: `E x`, `E x²` and so on.
    """

    log_mass: Array
    spread: Array
    powers: Sequence[Array]

    @property
    def variance(self) -> Array:
        return self.powers[1] - self.powers[0] ** 2

    @property
    def skew(self) -> Array:
        """The third cumulant."""
        return self.powers[2] - self.powers[0] * (3 * self.variance + self.powers[0] ** 2)

    def moved(self, move: Array) -> tuple[Array, Array, Array]:
        """`E exp(move·x) − 1`, and its first two derivatives in `move`."""
        powers = self.powers
        return move * _series(powers, move, 1), _series(powers, move, 0), _series(powers[1:], move, 0)

    def remainder(self, move: Array, reach: Array) -> Array:
        """A bound on the error of the first derivative in `moved`, if `|x| ≤ reach`."""
        z, order = jnp.abs(move) * reach, len(self.powers)
        # For z ≤ 2, exp(z) ≤ 1 + z + 1.1 z².
        bound = (
            self.powers[-1] * jnp.abs(move) ** (order - 1) * z * (1 + z + 1.1 * z**2) / math.factorial(order)
        )
        return jnp.where(z <= 2, bound, jnp.inf)


def expand(
    rows: Rows, multiplier: Array, top: Array, centre: Array, scale: Array, removes: bool
) -> Expansion:
    """One pass over `rows`, which holds values and perhaps log weights. `λ(R − top)` must be at most 0.

    With `removes`, a value of `−inf` has no weight.
    """
    weighted = len(rows.arrays) > 1
    shift = jnp.zeros_like(top)
    if weighted:
        shift = rows.max(lambda values, logs, *rest: exponent(values, *rest) + logs, multiplier, top)

    def terms(values: Array, *rest: Array) -> list[Array]:
        *logs, multiplier, top, centre, scale, shift = rest
        mass = jnp.exp(exponent(values, multiplier, top) + (logs[0] - shift if weighted else 0))
        mass = jnp.where(values == -jnp.inf, 0, mass) if removes else mass
        x = jnp.clip((values - centre) * scale, -huge(values), huge(values))
        powers = _powers(mass * x, x, order_for(rows))
        return [mass, jnp.abs(powers[0]), *powers]

    mass, *others = rows.sums(terms, multiplier, top, centre, scale, shift)
    spread, *powers = (total * (1 / mass) for total in others)
    return Expansion(jnp.log(mass) + shift, spread, powers)


def expand_base(rows: Rows, centre: Array, scale: Array, log_count: Array, removes: bool) -> Expansion:
    """`expand` at `λ = 0` for equal weights, with the root mean square standing in for the spread."""

    def terms(values: Array, centre: Array, scale: Array) -> list[Array]:
        x = (values - centre) * scale
        x = jnp.where(values == -jnp.inf, 0, x) if removes else x
        return _powers(x, x, order_for(rows))

    powers = [total * jnp.exp(-log_count) for total in rows.sums(terms, centre, scale)]
    return Expansion(log_count, jnp.sqrt(powers[1]), powers)


def _powers(first: Array, x: Array, order: int) -> list[Array]:
    return list(itertools.accumulate([first] + [x] * (order - 1), operator.mul))


def exponent(values: Array, multiplier: Array, top: Array) -> Array:
    return multiplier * (values - top)


def after(here: Expansion, length: Array, move: Array) -> tuple[Array, Array, Array, Array]:
    """The gain in divergence, the mean, the gain in `ψ` and the variance, after a move from `length`."""
    growth, first, second = here.moved(move)
    growth, first = jnp.where(move == 0, 0, growth), jnp.where(move == 0, here.powers[0], first)
    mean, log_growth = first / (1 + growth), jnp.log1p(growth)
    gain = length * (mean - here.powers[0]) + move * mean - log_growth
    return gain, mean, log_growth, second / (1 + growth) - mean**2


def toward_target(here: Expansion, low: Array, high: Array, reach: Array) -> Step:
    """The step that brings the mean of `x`, which lies in `[low, high]`, to 0."""
    mean, variance = here.powers[0], here.variance
    # Halley's method on the logit of the mean's place in the range, which is linear far out.
    below, above = 1 / (mean - low), 1 / (high - mean)
    newton = -jnp.log1p(mean * above * (1 - high / low)) / (variance * (below + above))
    bend = here.skew / variance + variance * (above - below)
    move = rough = newton / jnp.clip(1 + newton * bend / 2, 0.5, 2)
    for _ in range(2):
        growth, first, second = here.moved(move)
        move -= first * (1 + growth) / (second * (1 + growth) - first**2)
    move = jnp.where(_is_local(here, move, rough), move, rough)
    error = jnp.abs(here.moved(move)[1]) + here.remainder(move, reach)
    return Step(mean, move, jnp.abs(mean) / here.spread, error / here.spread)


class Growth(NamedTuple):
    """A quantity that starts like `curvature·λ²/2` and saturates, near one multiplier.

    Attributes:
        value: The quantity.
        curvature: Its derivative over `λ`.
        bend: The logarithmic derivative of `curvature`.
        after: Its gain, its derivative and a bound on the gain's error, after a move.
    """

    value: Array
    curvature: Array
    bend: Array
    after: Callable[[Array], tuple[Array, Array, Array]]


def divergence_growth(here: Expansion, groups: Groups, length: Array, value: Array, reach: Array) -> Growth:
    """The divergence, `λψ'(λ) − ψ(λ)`, averaged over groups."""

    def moved(move: Array) -> tuple[Array, Array, Array]:
        gain, _, _, variance = after(here, groups.each(length), groups.each(move))
        error = groups.mean(here.remainder(groups.each(move), reach)) * (length + 2 * jnp.abs(move))
        return groups.mean(gain), (length + move) * groups.mean(variance), error

    variance = groups.mean(here.variance)
    return Growth(value, variance, groups.mean(here.skew) / variance, moved)


def size_growth(here: Expansion, doubled: Expansion, length: Array, value: Array, reach: Array) -> Growth:
    """`log Σ μ ξ² = ψ(2λ) − 2ψ(λ)`, from expansions at `λ` and at `2λ`."""

    def moved(move: Array) -> tuple[Array, Array, Array]:
        (_, mean, growth, _), (_, far_mean, far_growth, _) = (
            after(here, length, move),
            after(doubled, length, 2 * move),
        )
        error = 2 * jnp.abs(move) * (here.remainder(move, reach) + doubled.remainder(2 * move, reach))
        return far_growth - 2 * growth, 2 * (far_mean - mean), error

    apart = doubled.powers[0] - here.powers[0]
    curvature = jnp.where(length * apart > 1e-4, 2 * apart / length, here.variance + doubled.variance)
    return Growth(value, curvature, jnp.where(length == 0, 3 * here.skew / curvature, 0), moved)


def toward_level(
    here: Expansion, groups: Groups, growth: Growth, length: Array, goal: Array, limit: Array, size: Array
) -> Step:
    """The step that brings `growth` to `goal`. It tends to `limit` at the greedy weights."""
    excess, left = growth.value - goal, limit - growth.value
    # Newton's method in λ², on the logarithm of what is left before the limit.
    needed = 2 * left * jnp.log1p(-excess / (limit - goal)) / growth.curvature
    move = needed / (jnp.sqrt(length**2 + needed) + length)
    bend = growth.bend * (length / 2 + move / 3) / (length + move / 2)
    bend += growth.curvature * (length + move / 2) / left / 2
    needed /= jnp.clip(1 + move * bend, 0.5, 2)
    move = rough = needed / (jnp.sqrt(length**2 + needed) + length)
    for _ in range(2):
        gain, slope, _ = growth.after(move)
        move -= (excess + gain) / slope
    move = jnp.where(groups.all(_is_local(here, groups.each(move), groups.each(rough))), move, rough)
    gain, _, truncation = growth.after(move)
    return Step(excess, move, jnp.abs(excess) / size, (jnp.abs(excess + gain) + truncation) / size)


def _is_local(here: Expansion, polished: Array, rough: Array) -> Array:
    """Whether the polynomial is a better guide than the rough step that it started from."""
    order = len(here.powers)
    last_term = here.powers[-1] * jnp.abs(polished) ** (order - 2) / math.factorial(order - 1)
    return (last_term <= 0.1 * here.variance) & (jnp.abs(polished - rough) <= 0.5 * jnp.abs(rough))


def _series(coefficients: Sequence[Array], x: Array, first: int) -> Array:
    """`Σ_j c_j x^j / (j + first)!`."""
    total = coefficients[-1] * (1 / math.factorial(len(coefficients) - 1 + first))
    for j in range(len(coefficients) - 2, -1, -1):
        total = total * x + coefficients[j] * (1 / math.factorial(j + first))
    return total
