"""The Gaussian distribution."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import is_tracer, pytree
from relent._data import as_float, as_vector
from relent._gaussian.factors import as_full, cholesky, invert_factor, log_determinant, matvec, whiten
from relent._gaussian.shapes import as_points, as_square
from relent._gaussian.unrounded import call_unrounded, set_fields


@pytree
class Gaussian:
    """The distribution `N(mean, covariance)`, as a pytree.

    The methods raise `ValueError` unless the mean is finite and the covariance positive definite.
    Under `jit` or `vmap` they give NaN instead.

    Attributes:
        mean: Shape `(d,)`.
        covariance: Shape `(d, d)`, or `(d,)` for the variances of a diagonal one. One number is
            taken as every variance.

    >>> policy = Gaussian([0, 0], [1, 4])
    >>> policy.sample(jax.random.key(0), 5).shape
    (5, 2)
    >>> float(policy.kl(Gaussian([1, 0], [1, 4])))
    0.5
    """

    mean: Array
    covariance: Array

    def __init__(self, mean: Any, covariance: Any) -> None:
        set_fields(self, _shaped, mean=mean, covariance=covariance)

    @property
    def dimension(self) -> int:
        """The number of coordinates, `d`."""
        return self.mean.shape[-1]

    def sample(self, key: Array, n: int) -> Array:
        """`n` draws, of shape `(n, d)`, differentiable in the mean and the covariance."""
        return _checked(*_sample(self, key, operator.index(n)))

    def log_prob(self, x: Any) -> Array:
        """The log density at `x` of shape `(..., d)`."""
        return _checked(*call_unrounded(_log_prob, self, as_points(x, self.dimension)))

    def entropy(self) -> Array:
        """The differential entropy, in nats."""
        return _checked(*call_unrounded(_entropy, self))

    def kl(self, other: "Gaussian") -> Array:
        """`KL(self ‖ other)`. Either may be diagonal."""
        if other.dimension != self.dimension:
            raise ValueError(
                f"other has {other.dimension} dimensions, but this Gaussian has {self.dimension}."
            )
        return _checked(*call_unrounded(_kl, self, other))


def assemble(mean: Array, covariance: Array) -> Gaussian:
    """A Gaussian from arrays that need no conversion or check."""
    policy = object.__new__(Gaussian)
    vars(policy).update(mean=mean, covariance=covariance)
    return policy


def entropy_of(factor: Array) -> Array:
    """The entropy of a Gaussian whose covariance has this Cholesky factor."""
    return log_determinant(factor) + len(factor) * math.log(2 * math.pi * math.e) / 2


def factorize(policy: Gaussian) -> tuple[Array, Array]:
    """The covariance's Cholesky factor, and whether `policy` is a distribution."""
    if policy.mean.ndim != 1:
        raise ValueError(f"This is a batch of Gaussians, of mean {policy.mean.shape}. Use it under jax.vmap.")
    factor = cholesky(policy.covariance)
    return factor, jnp.all(jnp.isfinite(factor)) & jnp.all(jnp.isfinite(policy.mean))


def _shaped(mean: Any, covariance: Any) -> tuple[Any, Any]:
    mean = as_vector(mean, "mean")
    return mean, as_square(covariance, len(mean), "covariance")


def _checked(value: Array, valid: Array) -> Array:
    if not is_tracer(valid) and not valid:
        raise ValueError(
            "A Gaussian needs a finite mean and a positive definite covariance. If this one is the result "
            "of a solve, read its status. If it was fitted to few samples, lower covariance_rate."
        )
    return value


@functools.partial(jax.jit, static_argnums=2)
def _sample(policy: Gaussian, key: Array, n: int) -> tuple[Array, Array]:
    factor, valid = factorize(policy)
    noise = jax.random.normal(key, (n, policy.dimension), factor.dtype)
    return policy.mean[None] + matvec(factor, noise), valid


@jax.jit
def _log_prob(policy: Gaussian, x: Array) -> tuple[Array, Array]:
    factor, valid = factorize(policy)
    offsets = as_float(x, factor.dtype).reshape(-1, policy.dimension) - policy.mean[None]
    # Multiplying by the inverse, unlike a triangular solve, lets the points be sharded.
    distance = jnp.sum(matvec(invert_factor(factor), offsets) ** 2, axis=1)
    return ((policy.dimension - distance) / 2 - entropy_of(factor)).reshape(x.shape[:-1]), valid


@jax.jit
def _entropy(policy: Gaussian) -> tuple[Array, Array]:
    factor, valid = factorize(policy)
    return entropy_of(factor), valid


@jax.jit
def _kl(policy: Gaussian, other: Gaussian) -> tuple[Array, Array]:
    (own, valid), (base, base_valid) = factorize(policy), factorize(other)
    base = as_float(base, own.dtype)
    shift = whiten(base, policy.mean - as_float(other.mean, own.dtype))
    ratio = own / base if own.ndim == base.ndim == 1 else whiten(base, as_full(own).T)
    divergence = (jnp.sum(shift**2) + jnp.sum(ratio**2) - len(own)) / 2 - log_determinant(ratio)
    return divergence, valid & base_valid
