"""The step size and the covariance, adapted as in CMA-ES.

Names and equation numbers are those of Hansen, "The CMA Evolution Strategy: A Tutorial" (arXiv:1604.00772),
except that `d` is the dimension and `n` the population. Each departure from it is marked.

Departure: σ and C are held as one Cholesky factor of σ²C, and everything here is whitened by that factor
instead of by C^(−1/2). The change of covariance is then close to the identity, so its own factor is accurate
however ill-conditioned C has become, and no eigenvalues are needed. Both paths stay whitened, and are not
transformed when the factor changes.
"""

import math

import jax.numpy as jnp
from jax import Array

from relent._base import divide, epsilon, huge, record
from relent._gaussian import cholesky, identity_like, scatter_matrix, whiten
from relent._search.state import State
from relent._search.weights import Weights

# Departure from (57) and (58), where α_cov is 2 in both. Tuned: larger rates learn a shape in fewer episodes.
_ALPHA_1, _ALPHA_MU = 2.8, 3.2
# Departure: d_σ grows as the root of the population over its default, up to this factor. Large populations
# are for rugged rewards, where a quick change of step size is costly.
_MOST_EXTRA_DAMPING = 2.5
# Tuned: under noise, where it sets the averaging, d_σ is this share of its usual size.
_NOISY_DAMPING = 0.6
# Departure from (44): log σ rises by at most this, so that one long step cannot scatter the search.
_MOST_LOG_GROWTH = 1
# Departure from (52), which bounds the negative weights for the worst case: the rank-μ update itself is
# scaled down to this norm. Below 1 it leaves the covariance definite.
_LARGEST_CHANGE = 0.7
# A draw's whitened length is √d, give or take about 0.7, so one that is this much longer was not drawn.
_LENGTH_MARGIN = 5
# Sums of squares neither overflow nor vanish for numbers within this power of the dtype's range.
SQUARABLE = 0.4


@record
class Move:
    """The next distribution, `N(step, exp(2·log_sigma)·shape·shapeᵀ)` when whitened, and the next paths."""

    step: Array
    shape: Array
    log_sigma: Array
    p_sigma: Array
    p_c: Array


@record
class _Rates:
    """The strategy parameters of the tutorial's Table 1.

    Attributes:
        c_sigma: The rate of the step size's path, `p_σ`.
        d_sigma: The damping of the step size.
        c_c: The rate of the covariance's path, `p_c`.
        c_1: The rate of the rank-one update, along `p_c`.
        c_mu: The rate of the rank-μ update, from the candidates.
    """

    c_sigma: Array
    d_sigma: Array
    c_c: Array
    c_1: Array
    c_mu: Array


def base_population(dimension: int) -> int:
    """`4 + ⌊3 log d⌋` (48). Departure: it is made even, for mirrored pairs, and is at most `max(4, 2d)`."""
    return 2 * max(2, min(dimension, math.ceil(2 + int(3 * math.log(dimension)) / 2)))


def whitened(state: State, offsets: Array) -> Array:
    """Candidates' `(n, d)` offsets from their mean, whitened.

    Any too far out to have been drawn is shortened, as in Hansen, "Injecting External Solutions Into CMA-ES".
    """
    points, longest = whiten(state.factor, offsets), math.sqrt(offsets.shape[1]) + _LENGTH_MARGIN
    largest = huge(points) ** SQUARABLE
    points = jnp.clip(jnp.where(jnp.isnan(points), 0, points), -largest, largest)
    return points * (longest / jnp.sqrt(jnp.maximum(jnp.sum(points**2, axis=1), longest**2)))[:, None]


def normalized_step(step: Array, points: Array, weights: Weights, valid: Array | None) -> Array:
    """The weighted mean of whitened `points`, `step`, as the `(1, d)` direction that `adapt` takes.

    Departure from (43) and (45), whose factor √μ_eff is for independent draws. Mirrored ones cancel, so the
    step is divided by the root of its mean square if the same weights had been dealt out at random.
    """
    n, d = points.shape
    counted = jnp.ones(n, points.dtype) if valid is None else valid.astype(points.dtype)
    count = float(n) if valid is None else jnp.maximum(jnp.sum(counted), 2)
    centre = jnp.sum(counted[:, None] * points, axis=0) / count
    spread = jnp.sum(counted[:, None] * (points - centre[None]) ** 2) / (count - 1)
    chance = (jnp.sum(centre**2) + jnp.sum((weights.positive - counted / count) ** 2) * spread) / d
    return divide_by_root(step, chance)[None]


def adapt(
    state: State, points: Array, weights: Weights, *, step: Array, direction: Array, narrowing: Array
) -> Move:
    """The move that goes with the mean's whitened `step`, from the `(n, d)` whitened candidates.

    `direction` is that step as rows like the paths', scaled so that its squared norm would average `d`
    if rewards were random. `narrowing` is added to the rank-μ update, for constraints that were met.
    """
    n, d = points.shape
    rates = _rates(1 / jnp.sum(weights.positive**2), n, d, state)

    # Cumulative step-size adaptation, (43) and (44): a path longer than chance means that steps agree.
    p_sigma = _cumulate(state.scale_path, direction, rates.c_sigma)
    mean_square = jnp.sum(p_sigma**2) / d
    length = divide_by_root(mean_square, mean_square) / _expected_length(direction.size)
    log_sigma = jnp.minimum(_MOST_LOG_GROWTH, rates.c_sigma / rates.d_sigma * (length - 1))

    # While σ is far too small, steps agree for that reason alone and say nothing of the shape (45).
    # Departure: h_σ tests the squared length, with no correction for the first generations.
    h_sigma = mean_square < 2 + 4 / (d + 1)
    p_c = _cumulate(state.shape_path, jnp.where(h_sigma, direction, 0), rates.c_c)

    # Departure from (47): there is no δ(h_σ), and `1 − c_1` also scales the rank-μ update.
    rank_one = scatter_matrix(p_c, jnp.broadcast_to(rates.c_1, len(p_c)), state.factor)
    rank_mu = _bounded(rates.c_mu * _rank_mu(points, weights, state.factor) + narrowing)
    shape = cholesky((1 - rates.c_1) * (identity_like(rank_mu) + rank_mu) + rank_one)
    return Move(step=step, shape=shape, log_sigma=log_sigma, p_sigma=p_sigma, p_c=p_c)


def divide_by_root(x: Array, square: Array) -> Array:
    """`x / √square`, or 0 with finite derivatives where `square` is negligible."""
    usable = square > epsilon(square) ** 2
    return divide(x, jnp.where(usable, jnp.sqrt(jnp.where(usable, square, 1)), 0))


def _rates(mu_eff: Array, n: int, d: int, state: State) -> _Rates:
    """(55) to (58). Departure: `mu_eff`, and so every rate, follows each generation's own weights.

    Pooled generations have the rates of one with all their candidates, shared out among them.
    """
    pooling, averaging = state.pooling, state.averaging
    mu_eff, slowness = mu_eff * pooling, pooling * averaging
    extra_damping = jnp.clip(jnp.sqrt(n * pooling / base_population(d)), 1, _MOST_EXTRA_DAMPING)
    # Departure from (55), which has 5 for this 3, and `mu_eff − 1` under the root.
    c_sigma = (mu_eff + 2) / (d + mu_eff + 3)
    d_sigma = 1 + c_sigma + 2 * jnp.maximum(0, jnp.sqrt(mu_eff / (d + 1)) - 1)
    # A diagonal has d numbers to learn rather than d²/2. This factor is that of Ros and Hansen's sep-CMA-ES.
    separable = (d + 2) / 3 if state.factor.ndim == 1 else 1
    # Departure from (58): the limit is 1, not `1 − c_1`, which `adapt` applies as a factor.
    c_mu = jnp.minimum(1, _ALPHA_MU * separable * (mu_eff + 1 / mu_eff - 1.75) / ((d + 2.0) ** 2 + mu_eff))
    return _Rates(
        c_sigma=c_sigma / slowness,
        d_sigma=d_sigma * jnp.where(averaging > 1, _NOISY_DAMPING, 1) * extra_damping,
        c_c=(4 + mu_eff / d) / (d + 4 + 2 * mu_eff / d) / slowness,
        c_1=_ALPHA_1 * separable / ((d + 1.3) ** 2 + mu_eff) / slowness,
        # A whole generation speaks to the shape, however slowly the mean moves.
        c_mu=c_mu / (pooling * jnp.sqrt(averaging)),
    )


def _expected_length(size: int) -> float:
    """`E‖N(0, I)‖ / √size`, by the tutorial's series."""
    return 1 - 1 / (4 * size) + 1 / (21 * size**2)


def _cumulate(path: Array, direction: Array, rate: Array) -> Array:
    """A moving average that keeps the variance of independent directions."""
    return (1 - rate) * path + jnp.sqrt(rate * (2 - rate)) * direction


def _rank_mu(points: Array, weights: Weights, like: Array) -> Array:
    """Jastrebski and Arnold's active update: widen toward good candidates, and narrow away from bad ones.

    Bad ones count by their directions alone (46). Departure from (53): the negative weights also sum to 1.
    """
    lengths = jnp.mean(points**2, axis=1)
    return scatter_matrix(
        points, weights.positive - weights.negative / jnp.maximum(lengths, epsilon(lengths)), like
    )


def _bounded(change: Array) -> Array:
    """`change`, scaled so that no eigenvalue exceeds `_LARGEST_CHANGE` in size."""
    square = jnp.max(change**2) if change.ndim == 1 else jnp.sum(change**2)
    return change * (_LARGEST_CHANGE / jnp.sqrt(jnp.maximum(square, _LARGEST_CHANGE**2)))
