"""Finding independent noise in the rewards, and averaging it out.

While a search makes progress, a generation's rewards stand apart from those of some generations before. If
they do not, the next generation is a probe: its candidates all lie at the mean, so its rewards differ only by
noise. Should the generation after it look like the probe, the spread is too small for the signal to show. The
spread then grows while the mean's step keeps its size, so that each step is an average over more generations.
From then on the step-size control sets that number of generations, and later probes set the spread.

Only ranks are compared. A reward without noise, however rugged, leaves the averaging at 1.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import DTypeLike

from relent._base import divide, record, when
from relent._search.generation import Generation
from relent._search.shaping import rank_range
from relent._search.state import Noise

# The generations between tests. A probe that finds no noise multiplies them, up to the most.
_LEAST_INTERVAL, _BACKING_OFF, _MOST_INTERVAL = 8, 4, 128
# Contrasts: below the first a search has stalled, and above the second a probe has found no noise.
_STALLED, _NOISELESS = 1.5, 2.8
# Tuned, as is all that follows. The spread is steered to this contrast with a probe: about two deviations of
# the noise. The mean is biased by the spread, so that falls with this power of the averaging.
_WANTED, _DECLINE = 2.1, 0.07
# The most that one probe changes log σ.
_GAIN = 0.6
# If over half of a generation ties for last, as when successes are rare, log σ falls by this times the
# excess.
_FLOOR_GAIN = 1.5
# Only this share of a widening goes beyond the widest spread so far, lest a reward with no signal scatter the
# search.
_UNTRIED_SHARE = 0.15
# Beyond about 10⁷ generations, a step would be lost in the rounding of float32.
_MOST_LOG_AVERAGING = 16


@record
class _Correction:
    """Changes of `log σ`: `widening` at the same step, and `narrowing` at the same averaging."""

    widening: Array
    narrowing: Array


def no_noise(population: int, dtype: DTypeLike) -> Noise:
    """The record before the first generation."""
    return Noise(
        averaging=jnp.ones((), dtype),
        rewards=jnp.zeros(population, dtype),
        counted=jnp.zeros(population, bool),
        countdown=jnp.int32(1),
        interval=jnp.int32(_LEAST_INTERVAL),
    )


def follow_noise(
    noise: Noise, generation: Generation, log_step: Array, room: Array, converged: Array
) -> tuple[Noise, Array]:
    """The next record and the change of `log σ`, if the step is to change by `log_step`.

    The step is σ over the averaging. Without noise σ takes the whole change, and with it the averaging does.
    `room` is how far `log σ` is below its highest so far.
    """
    zero, given = jnp.zeros_like(log_step), stop_gradient((noise, generation, room, converged))
    waited = replace(given[0], countdown=noise.countdown - 1), _Correction(widening=zero, narrowing=zero)
    later, correction = when(noise.countdown <= 1, lambda: _test(*given), waited)
    before = jnp.log(noise.averaging)
    after = jnp.clip(
        before + correction.widening - jnp.where(before > 0, log_step, 0), 0, _MOST_LOG_AVERAGING
    )
    return replace(later, averaging=jnp.exp(after)), log_step + (after - before) - correction.narrowing


def _test(noise: Noise, generation: Generation, room: Array, converged: Array) -> tuple[Noise, _Correction]:
    """Compare a generation with the one that was kept, and keep this one instead."""
    rewards, averaging = jnp.nan_to_num(generation.rewards), noise.averaging
    counted, follows_probe = generation.counted, noise.countdown < 0
    contrast = _contrast(jnp.stack([noise.rewards, rewards]), jnp.stack([noise.counted, counted]))
    shortfall = jnp.maximum(1 - contrast * averaging**_DECLINE / _WANTED, -1)
    last = jnp.mean(
        rewards == jnp.min(rewards, where=counted, initial=jnp.inf), dtype=rewards.dtype, where=counted
    )
    widening = jnp.where(follows_probe, _GAIN * shortfall, 0)
    narrowing = _FLOOR_GAIN * jnp.maximum(last - 0.5, 0) + (1 - _UNTRIED_SHARE) * jnp.maximum(
        widening - room, 0
    )
    correction = _Correction(widening=widening, narrowing=jnp.where(widening > 0, narrowing, 0))

    is_noisy = averaging > 1
    interval = jnp.where(
        is_noisy | (contrast < _NOISELESS), (averaging / 2).astype(jnp.int32), _BACKING_OFF * noise.interval
    )
    interval = jnp.where(follows_probe, jnp.clip(interval, _LEAST_INTERVAL, _MOST_INTERVAL), noise.interval)
    is_due = (noise.countdown == 1) & (is_noisy | (contrast < _STALLED)) & ~converged
    countdown = jnp.where(generation.is_probe, -1, jnp.where(is_due, 0, interval))
    return replace(
        noise, rewards=rewards, counted=counted, countdown=countdown, interval=interval
    ), correction


def _contrast(rewards: Array, counted: Array) -> Array:
    """How far the ranks of the second of two generations differ from the first's, in place and in spread.

    It is about 0.5 by chance, and at least 3 if none of the second lies among the first. It is infinite if
    the first has no spread, or the second is empty.
    """
    low, high = rank_range(jnp.where(counted, rewards, -jnp.inf).ravel(), counted.ravel())
    ranks = (low + high).astype(rewards.dtype).reshape(2, -1)
    shares = divide(counted.astype(ranks.dtype), jnp.sum(counted, axis=1, keepdims=True, dtype=ranks.dtype))
    means = jnp.sum(shares * ranks, axis=1)
    first, second = jnp.sqrt(jnp.sum(shares * (ranks - means[:, None]) ** 2, axis=1))
    shift = divide(jnp.abs(means[1] - means[0]), jnp.clip(second, first / 2, first))
    contrast = shift + 2 * jnp.maximum(divide(second, first) - 1, 0)
    # Distinct ranks are at least 1 apart, so a smaller deviation is only the rounding of the mean.
    return jnp.where((first * len(low) > 1) & jnp.any(counted[1]), contrast, jnp.inf)
