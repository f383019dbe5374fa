"""Finding the tilt that meets a goal, and its status. None of this is differentiated."""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import epsilon, finite_or_zero, iterate, record, when
from relent._failure import verdict
from relent._gaussian.accuracy import Attempt, accepted_error, assess, rounded_covariance
from relent._gaussian.distribution import Gaussian, factorize
from relent._gaussian.doubled import pair_dot, pair_sum
from relent._gaussian.extreme import is_beyond_peak
from relent._gaussian.factors import identity_like, matvec
from relent._gaussian.frame import (
    Frame,
    diagonalize,
    first_frame,
    restate,
    restate_roughly,
    value_and_gradient,
)
from relent._gaussian.quadratic import Quadratic
from relent._gaussian.settings import Settings
from relent._gaussian.spectrum import at_multiplier, for_radius, for_target
from relent._kernels import stored

# Bounds the time spent on a problem that the dtype cannot hold. A well-scaled one takes a frame or two.
_MOST_FRAMES = 8
# In the best frame there is, the error bound still adds up this many roundings for each entry of a row.
_ROUNDINGS_PER_ENTRY = 8


@record
class Found:
    """The tilt that meets a goal, in the last of the frames tried.

    Attributes:
        attempt: The tilt in that frame.
        covariance: Its covariance, as it will be returned.
        base_reward: The expected reward under μ.
        status: The `Status` of the multiplier, the divergence and the expected reward.
        valid: Whether the policy and the reward were valid.
        free: Whether λ moves with the data.
        fits: Whether the covariance is still the answer once it is rounded to the answer's dtype.
    """

    attempt: Attempt
    covariance: Array
    base_reward: Array
    status: Array
    valid: Array
    free: Array
    fits: Array


def find_tilt(settings: Settings, policy: Gaussian, reward: Quadratic, goal: Array) -> Found:
    """Tilt `policy` until it meets `goal`. Its covariance and the reward's matrix must have one form."""
    kind, (factor, valid) = settings.kind, factorize(policy)
    for part in jax.tree.leaves(reward):
        valid &= jnp.all(jnp.isfinite(part))
    frame = first_frame(
        policy.mean, *(jnp.where(valid, x, identity_like(x)) for x in (factor, reward.matrix))
    )
    trace = pair_dot(reward.matrix.ravel(), policy.covariance.ravel())
    base_reward = pair_sum(value_and_gradient(reward, policy.mean)[0], trace)
    gain = pair_sum(goal, base_reward.scaled(-1)).high
    varies = jnp.any(reward.matrix != -reward.matrix.T) | jnp.any(reward.vector != 0)
    posed = valid & jnp.isfinite(goal) & ((goal >= 0) | (kind != "radius"))
    free = posed & varies & ((goal > 0) | (kind != "radius"))

    attempt = functools.partial(_attempt, settings, policy, reward, goal, gain, free)
    last = _refine(attempt, frame, posed) if settings.checked else attempt(frame)
    covariance, fits = rounded_covariance(settings, last, goal)
    converged = last.error <= accepted_error(goal.dtype) / 2
    if not settings.checked:
        converged = fits = last.tilt.error <= accepted_error(goal.dtype) ** 0.5

    if kind == "multiplier":
        status = verdict(valid=posed & ~jnp.any(last.tilt.precision <= 0), converged=converged)
    elif kind == "radius":
        status = verdict(valid=posed, converged=converged, boundary=~varies & (goal > 0))
    else:
        doubted = posed & (gain != 0) & ~(converged & fits & varies)
        beyond = when(doubted, lambda: _is_beyond(settings, reward, goal, gain), valid & jnp.isinf(goal))
        status = verdict(valid=posed | beyond, infeasible=beyond, converged=converged)
    return Found(
        attempt=last,
        covariance=covariance,
        base_reward=base_reward.high,
        status=status,
        valid=valid,
        free=free,
        fits=fits,
    )


def _attempt(
    settings: Settings,
    policy: Gaussian,
    reward: Quadratic,
    goal: Array,
    gain: Array,
    free: Array,
    frame: Frame,
) -> Attempt:
    """The tilt that meets the goal if the problem is diagonal in `frame`. A target is `gain` above μ's."""
    restated = stored(restate(policy, reward, frame)) if settings.checked else restate_roughly(reward, frame)
    if settings.kind == "multiplier":
        tilt = at_multiplier(restated.spectrum, goal)
    elif settings.kind == "radius":
        tilt = for_radius(restated.spectrum, goal, free)
    else:
        tilt = for_target(restated.spectrum, goal, gain, free & (gain != 0))
    return assess(settings.kind, policy, reward, frame, restated, tilt)


def _refine(attempt: Callable[[Frame], Attempt], frame: Frame, wanted: Array) -> Attempt:
    """Attempts in better and better frames, each centred on the last answer."""
    rounding, accepted = epsilon(frame.centre), accepted_error(frame.centre.dtype) / 2
    # Two thirds of the digits are aimed at, if the bound can show that many.
    aim = min(max(rounding ** (2 / 3), _ROUNDINGS_PER_ENTRY * frame.axes[0].size * rounding), accepted)

    def step(state: tuple[Attempt, Array, Array]) -> tuple[Attempt, Array, Array]:
        last, count, _ = state
        frame, spectrum = last.frame, last.restated.spectrum
        # Where the tilt widens, it would magnify the rounding of μ's distance from the centre.
        z = jnp.where(last.tilt.precision > 1, last.tilt.mean(spectrum), spectrum.origin)
        frame = replace(frame, centre=frame.centre + finite_or_zero(matvec(frame.axes, z)))
        if frame.axes.ndim == 2:
            frame = when(~(last.coupling <= aim), lambda: diagonalize(frame, last.restated), frame)
        new = attempt(stored(frame))
        stalled = (new.error <= accepted) & (new.error > last.error / 2)
        return new, count + 1, ~(new.error <= aim) & ~stalled & (count + 1 < _MOST_FRAMES)

    attempt = jax.jit(attempt)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, frame))
    first = replace(nothing, frame=frame, error=nothing.error + jnp.inf)
    return iterate(lambda state: state[2], step, (first, jnp.int32(0), wanted))[0]


def _is_beyond(settings: Settings, reward: Quadratic, target: Array, gain: Array) -> Array:
    # A lower target for R is a higher one for −R.
    sign, rounding = jnp.where(gain < 0, -1, jnp.ones_like(gain)), float(jnp.finfo(settings.reward_dtype).eps)
    return is_beyond_peak(jax.tree.map(lambda x: sign * x, reward), sign * target, rounding)
