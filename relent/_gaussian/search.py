"""The search for a tilt, and the check on which its status rests. None of this is differentiated."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, finite_or_zero, iterate, when
from relent._failure import Status
from relent._gaussian import doubled as _doubled
from relent._gaussian import factors
from relent._gaussian import spectrum as _spectrum
from relent._gaussian.distribution import Gaussian, factorize
from relent._gaussian.extreme import is_beyond_peak
from relent._gaussian.frame import Frame, Reading, expand, first_frame, read, skim, straighten
from relent._gaussian.quadratic import Quadratic
from relent._gaussian.spectrum import Tilt
from relent._kernels import stored

Goal = Literal["multiplier", "target", "radius"]
_MOST_FRAMES = 8


class Question(NamedTuple):
    """What is static about a problem. Unless it is `checked`, the eigensolver's frame is trusted."""

    kind: Goal
    answer_dtype: jnp.dtype
    reward_dtype: jnp.dtype
    checked: bool = True


class Found(NamedTuple):
    """The end of a search.

    Attributes:
        frame: The last frame.
        reading: The problem in it.
        tilt: The tilt in it.
        policy: The tilt's mean and covariance.
        base_reward: The expected reward under μ.
        status: The `Status` of the multiplier, the divergence and the expected reward.
        valid: Whether the policy and the reward were valid.
        free: Whether λ moves with the data.
        fits: Whether the covariance is still the answer once it is rounded to the answer's dtype.
    """

    frame: Frame
    reading: Reading
    tilt: Tilt
    policy: tuple[Array, Array]
    base_reward: Array
    status: Array
    valid: Array
    free: Array
    fits: Array


class _Attempt(NamedTuple):
    frame: Frame
    reading: Reading
    tilt: Tilt
    mean: Array
    coupling: Array
    error: Array


def search(question: Question, policy: Gaussian, reward: Quadratic, goal: Array) -> Found:
    """Tilt `policy` until it meets `goal`. Its covariance and the reward's matrix must have one form."""
    kind, (factor, valid) = question.kind, factorize(policy)
    for part in jax.tree.leaves(reward):
        valid &= jnp.all(jnp.isfinite(part))
    frame = first_frame(
        policy.mean, *(jnp.where(valid, x, factors.identity(x)) for x in (factor, reward.matrix))
    )
    spread_term = _doubled.dot(reward.matrix.ravel(), policy.covariance.ravel())
    base_reward = _doubled.add(expand(reward, policy.mean)[0], spread_term)
    gain = _doubled.add(goal, base_reward.scaled(-1)).high
    varies = jnp.any(reward.matrix != -reward.matrix.T) | jnp.any(reward.vector != 0)
    posed = valid & jnp.isfinite(goal) & ((goal >= 0) | (kind != "radius"))
    free = posed & varies & ((goal > 0) | (kind != "radius"))

    def attempt(frame: Frame) -> _Attempt:
        reading = stored(read(policy, reward, frame)) if question.checked else skim(reward, frame)
        if kind == "multiplier":
            tilt = _spectrum.at_multiplier(reading.spectrum, goal)
        elif kind == "radius":
            tilt = _spectrum.for_radius(reading.spectrum, goal, free)
        else:
            tilt = _spectrum.for_target(reading.spectrum, goal, gain, free & (gain != 0))
        mean = frame.centre + factors.apply(frame.axes, tilt.mean(reading.spectrum))
        return _Attempt(
            frame, reading, tilt, mean, *_errors(kind, policy, reward, frame, reading, tilt, mean)
        )

    last = _refine(attempt, frame, posed) if question.checked else attempt(frame)
    covariance, fits = _covariance(question, last, goal)
    found = last.error <= _accepted(goal.dtype) / 2
    if not question.checked:
        found = fits = last.tilt.error <= _accepted(goal.dtype) ** 0.5
    sign, rounding = jnp.where(gain < 0, -1, jnp.ones_like(gain)), float(jnp.finfo(question.reward_dtype).eps)
    beyond = valid & jnp.isinf(goal)
    if kind == "target":
        doubted = posed & (gain != 0) & ~(found & fits & varies)
        # A lower target for R is a higher one for −R.
        upward = jax.tree.map(lambda x: sign * x, reward)
        beyond = when(doubted, lambda: is_beyond_peak(upward, sign * goal, rounding), beyond)
    status = _status(
        (beyond & (kind == "target"), Status.INFEASIBLE),
        (~posed | (jnp.any(last.tilt.precision <= 0) & (kind == "multiplier")), Status.INVALID_INPUT),
        (~found, Status.NOT_CONVERGED),
        (~varies & (goal > 0) & (kind == "radius"), Status.BOUNDARY),
    )
    return Found(*last[:3], (last.mean, covariance), base_reward.high, status, valid, free, fits)


def _refine(attempt: Callable[[Frame], _Attempt], frame: Frame, wanted: Array) -> _Attempt:
    """Attempts in better and better frames, each centred on the last answer."""
    rounding, accepted = epsilon(frame.centre), _accepted(frame.centre.dtype) / 2
    # In the best frame there is, the bound still adds up a rounding for each entry of a row.
    aim = min(max(rounding ** (2 / 3), 8 * frame.axes[0].size * rounding), accepted)

    def step(state: tuple[_Attempt, Array, Array]) -> tuple[_Attempt, Array, Array]:
        last, count, _ = state
        frame, spectrum = last.frame, last.reading.spectrum
        # Where the tilt widens, it would magnify the rounding of μ's distance from the centre.
        z = jnp.where(last.tilt.precision > 1, last.tilt.mean(spectrum), spectrum.origin)
        frame = frame._replace(centre=frame.centre + finite_or_zero(factors.apply(frame.axes, z)))
        if frame.axes.ndim == 2:
            frame = when(~(last.coupling <= aim), lambda: straighten(frame, last.reading), frame)
        new = attempt(stored(frame))
        stalled = (new.error <= accepted) & (new.error > last.error / 2)
        return new, count + 1, ~(new.error <= aim) & ~stalled & (count + 1 < _MOST_FRAMES)

    attempt = jax.jit(attempt)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, frame))
    first = nothing._replace(frame=frame, error=nothing.error + jnp.inf)
    return iterate(lambda state: state[2], step, (first, jnp.int32(0), wanted))[0]


def _errors(
    kind: Goal, policy: Gaussian, reward: Quadratic, frame: Frame, reading: Reading, tilt: Tilt, mean: Array
) -> tuple[Array, Array]:
    """The relative error of the covariance that is due to the frame, and that of the whole answer.

    They come from the entries that the search for λ left out, and hold whatever the frame is.
    """
    spectrum, excess, curvature = reading
    multiplier, precision, rounding = tilt.multiplier, tilt.precision, epsilon(mean)
    z, deviation, skew = tilt.mean(spectrum), precision**-0.5, jnp.max(jnp.abs(excess))
    left_out = factors.off_diagonal(multiplier * curvature - excess)
    coupling = jnp.max(factors.apply(jnp.abs(left_out), deviation) * deviation)
    coupling += skew + (skew + rounding) ** 2 / jnp.min(precision)

    slip, drift = factors.apply(left_out, z) / precision - factors.diagonal(excess) * z, tilt.error
    if kind != "multiplier":
        # The goal's error, in units of the reward.
        slope = jnp.abs(spectrum.base_slope) / precision
        miss = jnp.sum(slope * jnp.abs(slip))
        if kind == "target":
            size = jnp.abs(frame.centre)
            terms = jnp.abs(reward.vector) + factors.apply(jnp.abs(reward.matrix), size)
            miss += rounding**2 * (jnp.sum(size * terms) + jnp.abs(reward.constant))
            miss += jnp.abs(jnp.sum(z * factors.apply(factors.off_diagonal(curvature), z))) / 2
        else:
            miss += (
                jnp.abs(jnp.sum(spectrum.base_slope / precision * factors.apply(excess, z + spectrum.origin)))
                / 2
            )
            # The divergence is a square of the origin, rounded in the frame and again in each factor.
            miss += 2 * rounding * jnp.sum(slope * jnp.abs(spectrum.origin))
        # Near the pole a small change of λ is a large one of the variance.
        drift += divide(miss, jnp.abs(jnp.sum(tilt.growth(spectrum)))) / jnp.minimum(jnp.min(precision), 1)

    moved = drift * jnp.minimum(jnp.min(precision), 1) * tilt.shift(spectrum) / precision
    noise = 2 * rounding * (jnp.abs(spectrum.origin) + jnp.abs(multiplier * spectrum.slope)) / precision
    off = factors.apply(jnp.abs(frame.axes), jnp.abs(slip) + jnp.abs(moved) + noise)
    scale = factors.apply(jnp.abs(frame.axes), deviation) / len(z) ** (0.5 * (frame.axes.ndim - 1))
    scale += jnp.minimum(jnp.abs(mean), jnp.abs(mean - policy.mean))
    error = jnp.max(jnp.maximum(off - rounding * jnp.abs(mean), 0) / scale) + tilt.reward_error(spectrum)
    return coupling, coupling + drift + error


def _covariance(question: Question, last: _Attempt, goal: Array) -> tuple[Array, Array]:
    """The covariance as it will be returned, and whether that is positive definite and meets the goal."""
    (_, axes, duals), precision, spectrum = last.frame, last.tilt.precision, last.reading.spectrum
    root = stored(axes * factors.like_rows(precision**-0.5, axes))
    exact = _doubled.product(root, root.T)
    rounded = stored((exact.high / 2 + exact.high.T / 2).astype(question.answer_dtype))
    covariance, fits = rounded.astype(root.dtype), jnp.all(jnp.isfinite(factors.cholesky(rounded)))
    fits &= jnp.all(jnp.isfinite(last.mean.astype(question.answer_dtype)))
    if question.kind == "multiplier" or root.ndim == 1:
        return covariance, fits
    error = _doubled.add(covariance, exact.scaled(-1)).high
    error = factors.congruent(error, duals * jnp.sqrt(precision)[None])
    accepted, curvature = _accepted(question.answer_dtype), spectrum.curvature / precision
    miss = jnp.abs(jnp.sum(curvature * jnp.diagonal(error))) / 2
    if question.kind == "radius":
        miss = last.tilt.multiplier * miss + jnp.sum(error**2) / 4
        return covariance, fits & (miss <= accepted * (goal + accepted))
    slope = spectrum.base_slope / precision**1.5
    return covariance, fits & (miss <= accepted * jnp.sum(jnp.abs(curvature) / 2 + jnp.abs(slope)))


def _accepted(dtype: jnp.dtype) -> float:
    """The relative error that an ok status allows."""
    return 1e-3 if dtype.itemsize < 8 else 1e-6


def _status(*cases: tuple[Array, Status]) -> Array:
    """The status of the first case that holds, or `SOLVED`."""
    status = jnp.int32(Status.SOLVED)
    for holds, outcome in reversed(cases):
        status = jnp.where(holds, outcome.value, status)
    return status
