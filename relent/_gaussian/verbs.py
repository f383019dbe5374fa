"""The reweighting verbs for a Gaussian base measure and a quadratic reward.

All answer in the policy's dtype, in `O(d³)`, or `O(d)` when covariance and matrix are both diagonal.
They are differentiable in every input, to any order, also where eigenvalues repeat.
"""

from jax import Array
from jax.typing import ArrayLike

from relent._base import concrete
from relent._data import as_number
from relent._failure import OnFailure, Status, check_on_failure, failure, is_ok, known_failure
from relent._gaussian.closed_form import Outcome, compiled
from relent._gaussian.distribution import Gaussian
from relent._gaussian.quadratic import Quadratic
from relent._gaussian.settings import GoalKind, Settings
from relent._gaussian.shapes import check_type
from relent._gaussian.tilted import Tilted
from relent._gaussian.unrounded import as_given, call_unrounded, check_labels, labels_of


def log_partition(policy: Gaussian, reward: Quadratic, multiplier: ArrayLike) -> Array:
    """`ψ(λ) = log E[exp(λR)]` under `policy`: `+inf` where the integral diverges, NaN for invalid input."""
    return _compute(policy, reward, multiplier, "multiplier", "nan").log_partition


def rate_function(policy: Gaussian, reward: Quadratic, target: ArrayLike) -> Array:
    """`ψ*(c) = sup λc − ψ(λ)`, the least KL divergence from `policy` at which `E[R] = c`.

    It is `+inf` at and beyond the reward's maximum or minimum, and NaN if unsolved.
    """
    return _compute(policy, reward, target, "target", "nan").rate


def tilt(
    policy: Gaussian, reward: Quadratic, multiplier: ArrayLike, *, on_failure: OnFailure = "raise"
) -> Tilted:
    """The Gaussian proportional to `policy · exp(λR)`.

    It is `INVALID_INPUT` if that cannot be normalized. A failure raises `SolveError` if the status is
    concrete. Otherwise, or with `on_failure="nan"`, it gives NaN; with `"base"`, the policy as it was.

    >>> tilt(Gaussian(3, 1), Quadratic(-1), 1.5).policy.mean.tolist()
    [0.75]
    """
    return _compute(policy, reward, multiplier, "multiplier", on_failure).tilted


def solve(
    policy: Gaussian, reward: Quadratic, target: ArrayLike, *, on_failure: OnFailure = "raise"
) -> Tilted:
    """Minimize `KL(π ‖ policy)` subject to `E_π[R] = target`, above or below the policy's own mean.

    It is `INFEASIBLE` at and beyond the reward's maximum or minimum. `on_failure` is as in `tilt`.

    >>> round(float(solve(Gaussian(0, 1), Quadratic(-1), -0.25).multiplier), 6)
    1.5
    """
    return _compute(policy, reward, target, "target", on_failure).tilted


def maximize(
    policy: Gaussian, reward: Quadratic, radius: ArrayLike, *, on_failure: OnFailure = "raise"
) -> Tilted:
    """Maximize `E_π[R]` subject to `KL(π ‖ policy) ≤ radius`.

    The reward need not be concave. A constant one gives `BOUNDARY` and the policy as it was; there and
    at `radius=0` derivatives hold the multiplier at 0. `on_failure` is as in `tilt`.

    >>> maximize(Gaussian(0, 1), Quadratic(0, 5), 2).policy.mean.round(6).tolist()
    [2.0]
    """
    return _compute(policy, reward, radius, "radius", on_failure).tilted


def maximize_roughly(policy: Gaussian, reward: Quadratic, radius: Array) -> Tilted:
    """`maximize` with `on_failure="base"`, less its refinement and its check: a cheap step for a search.

    Curvatures below the rounding of the largest are noise, and the status does not show that.
    """
    settings = Settings(
        kind="radius", answer_dtype=policy.mean.dtype, reward_dtype=reward.matrix.dtype, checked=False
    )
    return compiled(settings, True)(policy, reward, radius).tilted


def _compute(
    policy: Gaussian, reward: Quadratic, goal: ArrayLike, kind: GoalKind, on_failure: OnFailure
) -> Outcome:
    check_on_failure(on_failure)
    check_type(policy, Gaussian, "policy")
    check_type(reward, Quadratic, "reward")
    if reward.vector.shape != policy.mean.shape:
        raise ValueError(
            f"reward takes points of shape {reward.vector.shape}, but policy has {policy.mean.shape}."
        )
    check_labels(*labels_of(policy), *labels_of(reward))
    settings = Settings(kind=kind, answer_dtype=policy.mean.dtype, reward_dtype=as_given(reward).matrix.dtype)
    outcome = call_unrounded(compiled(settings, on_failure == "base"), policy, reward, as_number(goal, kind))
    if on_failure == "raise" and known_failure(outcome.tilted.status):
        raise failure(outcome.tilted.status, _cause(concrete(outcome), settings), outcome.tilted)
    return outcome


def _cause(outcome: Outcome, settings: Settings) -> str:
    status, kind = outcome.tilted.status.item(), settings.kind
    if not outcome.valid:
        return "The policy and the reward must be finite, and the covariance positive definite."
    if status == Status.INFEASIBLE:
        return "The target is at or beyond the reward's extreme value. Move it toward the mean reward."
    if status == Status.NOT_CONVERGED:
        part = "covariance" if is_ok(outcome.status) else "multiplier or a mean"
        wider = ", or use float64 with x64 on" * (settings.answer_dtype.itemsize < 8)
        return f"The {kind} needs a {part} that {settings.answer_dtype} cannot hold. Ask for less{wider}."
    return {
        "multiplier": "The tilt cannot be normalized: covariance⁻¹ − 2·multiplier·matrix must be "
        "positive definite. Use a finite multiplier nearer 0, or let maximize choose it.",
        "target": "The target is NaN.",
        "radius": "The radius must be finite and not negative.",
    }[kind]
