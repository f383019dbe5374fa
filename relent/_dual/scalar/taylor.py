"""`ψ` near one multiplier, as a Taylor polynomial with a bound on its error.

Write `x = (R − centre)·scale` and `t = λ / scale`, and take expectations under the weights at `t`. Then

    ψ(t + d) − ψ(t) = log M(d)   with   M(d) = E exp(d·x) = Σ_j d^j E[x^j] / j!

up to a term that is linear in `d`. So the moments from one pass give `ψ`, the mean `M'/M` and the variance
`M''/M − (M'/M)²` all around `t`.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from relent._base import pytree, record, static
from relent._dual.measure import weighted_mean
from relent._kernels import Samples, apart

# The polynomial is trusted while its last term is below this share of the variance, and its root lies
# within this share of the step that led there.
_LAST_TERM, _AGREEMENT = 0.1, 0.5


@pytree
class Groups:
    """Moves between one number per problem and one per group, which is a last axis if `present`.

    Means weigh the groups by their `shares`, if there are any.
    """

    present: bool = static()
    shares: Array | None = None

    def each(self, x: Array) -> Array:
        return x[..., None] if self.present else x

    def mean(self, x: Array) -> Array:
        if self.shares is not None:
            return weighted_mean(self.shares, x)
        return jnp.mean(apart(x), axis=-1) if self.present else x

    def error(self, x: Array) -> Array:
        """The mean of each group's error, which a small share must not hide."""
        return self.mean(x) if self.shares is None else jnp.maximum(self.mean(x), jnp.mean(x, axis=-1))

    def thinned(self, count: int) -> "Groups":
        """So many of the groups, at equal steps."""
        if self.shares is None:
            return self
        shares = self.shares[..., :: -(-self.shares.shape[-1] // count)]
        return Groups(True, shares / jnp.sum(shares, axis=-1, keepdims=True))

    def max(self, x: Array) -> Array:
        return jnp.max(x, axis=-1) if self.present else x

    def all(self, x: Array) -> Array:
        return jnp.all(x, axis=-1) if self.present else x


@record
class Moved:
    """What a move `d` leads to.

    Attributes:
        psi_gain: `log M(d)`.
        mean: `M'/M`.
        variance: The derivative of that.
        divergence_gain: That of `t·mean − ψ`.
    """

    psi_gain: Array
    mean: Array
    variance: Array
    divergence_gain: Array


@record
class Expansion:
    """Moments of `x` under the weights at one multiplier, for each row.

    Attributes:
        log_mass: `log Σ μ exp(λ(R − top))`, with `μ` as given.
        spread: `E|x|`.
        powers: `E x`, `E x²` and so on, up to an even power.
    """

    log_mass: Array
    spread: Array
    powers: Sequence[Array]

    @property
    def mean(self) -> Array:
        return self.powers[0]

    @property
    def variance(self) -> Array:
        return self.powers[1] - self.mean**2

    @property
    def skew(self) -> Array:
        """The third cumulant."""
        return self.powers[2] - self.mean * (3 * self.variance + self.mean**2)

    def generating_function(self, move: Array) -> tuple[Array, Array, Array]:
        """`M(d) − 1`, `M'(d)` and `M''(d)`."""
        powers = self.powers
        return move * _series(powers, move, 1), _series(powers, move, 0), _series(powers[1:], move, 0)

    def moved(self, t: Array, move: Array) -> Moved:
        """The state of things at `t + move`, if this is the expansion at `t`."""
        growth, first, second = self.generating_function(move)
        growth, first = jnp.where(move == 0, 0, growth), jnp.where(move == 0, self.mean, first)
        mean, psi_gain = first / (1 + growth), jnp.log1p(growth)
        gain = t * (mean - self.mean) + move * mean - psi_gain
        return Moved(
            psi_gain=psi_gain, mean=mean, variance=second / (1 + growth) - mean**2, divergence_gain=gain
        )

    def remainder(self, move: Array, reach: Array) -> Array:
        """Lagrange's bound on the error of `M'(d)`, if `|x| ≤ reach`: `E[x^p]·|d|^(p−1)·z·e^z / p!`."""
        z, order = jnp.abs(move) * reach, len(self.powers)
        # For z ≤ 2, exp(z) ≤ 1 + z + 1.1 z².
        bound = self.powers[-1] * jnp.abs(move) ** (order - 1) * z * (1 + z + 1.1 * z**2)
        return jnp.where(z <= 2, bound / math.factorial(order), jnp.inf)

    def is_trusted(self, polished: Array, rough: Array) -> Array:
        """Whether the polynomial's root is a better move than the `rough` one that it started from."""
        order = len(self.powers)
        last_term = self.powers[-1] * jnp.abs(polished) ** (order - 2) / math.factorial(order - 1)
        agrees = jnp.abs(polished - rough) <= _AGREEMENT * jnp.abs(rough)
        return (last_term <= _LAST_TERM * self.variance) & agrees


def taylor_psi(
    samples: Samples, multiplier: Array, top: Array, centre: Array, scale: Array
) -> list[Expansion]:
    """The expansion at `multiplier` and, if the search doubles, at twice that, from one pass."""
    return [
        Expansion(log_mass=log_mass, spread=spread, powers=powers)
        for log_mass, spread, powers in samples.tilted_moments(multiplier, top, centre, scale)
    ]


def taylor_psi_at_zero(samples: Samples, centre: Array, scale: Array, log_count: Array) -> Expansion:
    """The expansion at `λ = 0`, with the root mean square standing in for the spread."""
    powers = [total * jnp.exp(-log_count) for total in samples.power_sums(centre, scale)]
    return Expansion(log_mass=log_count, spread=jnp.sqrt(powers[1]), powers=powers)


def _series(coefficients: Sequence[Array], x: Array, first: int) -> Array:
    """`Σ_j c_j x^j / (j + first)!`."""
    total = coefficients[-1] * (1 / math.factorial(len(coefficients) - 1 + first))
    for j in range(len(coefficients) - 2, -1, -1):
        total = total * x + coefficients[j] * (1 / math.factorial(j + first))
    return total
