"""One policy update: reweight the samples, then fit a Gaussian to them."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from relent._base import finite_or_zero, is_traced, is_tracer, matmul, select
from relent._data import Layout, as_array, as_float, as_number, axes_of, owned
from relent._divergences import Divergence
from relent._failure import OnFailure, SolveError
from relent._gaussian import Gaussian, assemble, cholesky, scatter_matrix
from relent._reweighting import Between, Solution, maximize, solve
from relent._search.smoothing import Gradient, is_smoothed, smooth_rewards, smooth_scores

# Half a nat moves a Gaussian one deviation along a linear reward.
_DEFAULT_RADIUS = 0.5


def update(
    policy: Gaussian,
    samples: Any,
    rewards: Any,
    radius: ArrayLike | None = None,
    *,
    target: ArrayLike | Between | None = None,
    covariance_rate: ArrayLike | None = None,
    subject_to: tuple[Any, Any] | None = None,
    base_weights: Any = None,
    base_log_weights: Any = None,
    divergence: Divergence | None = None,
    init: Solution | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    on_failure: OnFailure = "raise",
    axis_name: Hashable | None = None,
    drop_nan: bool = False,
    gradient: Gradient = "exact",
) -> tuple[Gaussian, Solution]:
    """Reweight `samples` by their `rewards`, and fit `policy` to the weighted samples.

    This is episodic REPS (Peters, Mülling and Altun, 2010) with a damped covariance. With weighted mean `m`
    and covariance `S`, a step `s = m − policy.mean` and a rate `r`, the new policy has mean `m` and
    covariance `(1 − r)·policy.covariance + r·S + r(1 − r)·ssᵀ`, that of a mixture of old and new. It is
    differentiable in every input. A failed solve raises `SolveError`; under `jit` or `vmap`, or with another
    `on_failure`, it leaves the policy as it was.

    Args:
        policy: The Gaussian that drew the samples. Its dtype and its form, full or diagonal, are kept.
        samples: Shape `(n, d)`. The first axis may be sharded.
        rewards: Shape `(n,)`.
        radius: The weights' divergence, as in `relent.maximize`. It is 0.5 unless `target` is given.
        target: The expected reward to reach instead, as in `relent.solve`.
        covariance_rate: `r`, from 0 to 1. At 1 this is the maximum-likelihood fit, which collapses when
            repeated. The default is `e / (e + p)`, for an effective sample size `e` and `p` numbers in
            the policy, and keeps the covariance positive definite however few the samples.
        subject_to: `(values, target)` that the weights must also meet. It cannot go with `target`.
        base_weights: `μ`, one for each sample. A zero removes the sample, even if it is not finite.
        base_log_weights: `log μ`, instead of `base_weights`.
        divergence: What the radius bounds; `KL()` by default.
        init: An earlier `Solution` to start from.
        tolerance: The relative residual that counts as solved. The default follows the dtype.
        max_steps: The solver's most iterations.
        on_failure: What the `Solution` of a failed solve holds, as in `relent.solve`.
        axis_name: The `shard_map` axis over which the samples are split.
        drop_nan: Whether to remove, as a base weight of zero does, each sample that is not finite or whose
            reward is NaN. Otherwise one such sample fails the solve.
        gradient: With `"smoothed"` the values are the same, but the rewards' own derivative is discarded,
            and their derivative in the samples is estimated from a quadratic fitted to them. Pass the
            samples as `policy.sample` gave them, and run the simulator on `jax.lax.stop_gradient(samples)`.

    Returns:
        The new policy, and the `Solution` that holds the weights.

    >>> policy = Gaussian([0.0], [1.0])
    >>> samples = policy.sample(jax.random.key(0), 100_000)
    >>> policy, solution = update(policy, samples, samples[:, 0], radius=0.5)
    >>> round(float(policy.mean[0]), 1), round(float(solution.divergence), 6)
    (1.0, 0.5)
    """
    if radius is not None and target is not None:
        raise ValueError("Give radius or target, not both.")
    if subject_to is not None and target is not None:
        raise TypeError("subject_to goes with radius, not with target.")
    smoothed = is_smoothed(gradient)
    if smoothed and is_traced(rewards):
        rewards = stop_gradient(as_array(rewards, "rewards"))
    per_sample = any(x is not None for x in (subject_to, base_weights, base_log_weights, divergence))
    samples, rewards, finite = _read(policy, samples, rewards, per_sample, smoothed)
    base = {"base_weights": base_weights, "base_log_weights": base_log_weights}
    rate = None if covariance_rate is None else as_number(covariance_rate, "covariance_rate")
    if rate is not None and not is_tracer(rate) and not 0 <= rate <= 1:
        raise ValueError(f"covariance_rate must be between 0 and 1, not {rate}.")

    verb: Callable[..., Solution] = functools.partial(solve, target=target)
    if target is None:
        radius = _DEFAULT_RADIUS if radius is None else radius
        verb = functools.partial(maximize, radius=radius, subject_to=subject_to)
    limits = {"tolerance": tolerance, "max_steps": max_steps, "on_failure": on_failure}
    reweight = functools.partial(
        verb, divergence=divergence, init=init, drop_nan=drop_nan, axis_name=axis_name, **base, **limits
    )
    try:
        solution = reweight(rewards)
    except SolveError as error:
        if not drop_nan and not finite.all():
            error.add_note("Some samples are not finite, and their rewards were taken as NaN.")
        raise
    if smoothed and is_tracer(samples):
        # The first solve only says which rewards matter, so it is not run unless this is differentiated.
        used = finite & ~jnp.isnan(rewards) & _present(**base)
        draws = policy.mean, cholesky(policy.covariance), as_float(samples, policy.mean.dtype)
        solution = reweight(smooth_scores(*draws, rewards, solution.density, used, axis_name))
    return _refit(owned(policy), samples, solution.weights, solution.ok, rate, axis_name), solution


def smooth(policy: Gaussian, samples: Any, rewards: Any) -> Array:
    """The `rewards` of `samples` drawn from `policy`, with estimated derivatives in that policy.

    The derivative of their mean is the likelihood-ratio estimate of that of `E[reward]`. From four samples
    on it is unbiased, if they are independent or come in independent mirrored pairs. About that mean, each
    reward follows a quadratic fitted to them all. Their own derivative is discarded, so the simulator needs
    none: run it on `jax.lax.stop_gradient(samples)`. A reward or a sample that is not finite is left out,
    and has a zero derivative.

    Args:
        policy: The Gaussian that drew the samples, such as `result.state.policy`.
        samples: Shape `(n, d)`.
        rewards: Shape `(n,)`.

    >>> def chance_above_zero(mean):
    ...     policy = Gaussian(mean, 1.0)
    ...     samples = policy.sample(jax.random.key(0), 100_000)
    ...     return smooth(policy, samples, samples[:, 0] > 0).mean()
    >>> round(float(jax.grad(chance_above_zero)(jnp.zeros(1))[0]), 2)  # the normal density at 0
    0.4
    """
    samples, rewards, _ = _aligned(policy, samples, rewards)
    policy = owned(policy)
    samples = as_float(samples, policy.mean.dtype)
    return smooth_rewards(policy.mean, cholesky(policy.covariance), samples, as_float(rewards))


def _aligned(policy: Gaussian, samples: Any, given: Any) -> tuple[Any, Any, Layout]:
    """The samples in the order of the `given` rewards, those rewards as an array, and their labels."""
    if not isinstance(policy, Gaussian):
        raise TypeError(f"policy must be a gaussian.Gaussian, not {type(policy).__name__}.")
    rows = axes_of(samples, "samples")[:1]
    samples, rewards = owned((as_array(samples, "samples"), as_array(given, "rewards")))
    if np.shape(samples)[1:] != policy.mean.shape:
        raise ValueError(f"samples must have shape (n, {policy.dimension}), not {np.shape(samples)}.")
    if np.shape(rewards) != (len(samples),):
        raise ValueError(
            f"rewards must have shape {(len(samples),)}, one for each sample, not {np.shape(rewards)}."
        )
    layout = Layout(given, "rewards", np.shape(rewards))
    return layout.align(samples, rows, "samples"), rewards, layout


def _read(
    policy: Gaussian, samples: Any, given: Any, per_sample: bool, smoothed: bool
) -> tuple[Any, Any, Array]:
    """The samples in the order of the `given` rewards, those rewards to solve for, and which are finite.

    `per_sample` says whether other arguments may have to be matched to the rewards' index, and
    `smoothed` whether the rewards are to take a derivative from the samples.
    """
    samples, rewards, layout = _aligned(policy, samples, given)
    checked, finite = _spread_nan(samples, rewards)
    if isinstance(rewards, np.ndarray) and not is_tracer(samples if smoothed else finite):
        # Rewards on the host stay there, where the solver can read them in float64 and see their index.
        spoilt = np.where(np.asarray(finite) | (rewards == -np.inf), 0, np.nan).astype(rewards.dtype)
        checked = (given.astype(rewards.dtype) if layout.axes else rewards) + spoilt
    elif layout.axes and per_sample:
        raise ValueError(
            "Under jit, vmap or grad, update cannot match other arguments to the index of rewards. Put them "
            "in one order, and pass rewards.to_numpy()."
        )
    return samples, checked, finite


def _present(base_weights: Any, base_log_weights: Any) -> Any:
    """Which samples the base weights keep."""
    if base_log_weights is not None:
        return as_array(base_log_weights, "base_log_weights") > -np.inf
    return base_weights is None or as_array(base_weights, "base_weights") > 0


@jax.jit
def _spread_nan(samples: Array, rewards: Array) -> tuple[Array, Array]:
    """`rewards` with NaN where the sample is not finite, and which samples are finite.

    The solve then fails, unless that sample is padding.
    """
    rewards, finite = as_float(rewards), jnp.all(jnp.isfinite(samples), axis=1)
    return jnp.where(finite | (rewards == -jnp.inf), rewards, jnp.nan), finite


@functools.partial(jax.jit, static_argnames="axis_name")
def _refit(
    policy: Gaussian,
    samples: Array,
    weights: Array,
    ok: Array,
    rate: Array | None,
    axis_name: Hashable | None,
) -> Gaussian:
    def total(part: Array) -> Array:
        return part if axis_name is None else jax.lax.psum(part, axis_name)

    dtype, old = policy.mean.dtype, policy.covariance
    weights = jnp.where(ok, as_float(weights, dtype), 0)
    offsets = finite_or_zero(as_float(samples, dtype)) - policy.mean[None]
    step = total(matmul(weights, offsets))
    fitted = total(scatter_matrix(offsets - step[None], weights, old))
    if rate is None:
        free = len(step) + (len(step) if old.ndim == 1 else len(step) * (len(step) + 1) // 2)
        rate = 1 / (1 + float(free) * total(jnp.sum(weights**2)))
    rate = as_float(rate, dtype)
    between = step**2 if old.ndim == 1 else jnp.outer(step, step)
    covariance = (1 - rate) * (old + rate * between) + rate * (fitted + fitted.T) / 2
    return select(ok, assemble(policy.mean + step, covariance), policy)
