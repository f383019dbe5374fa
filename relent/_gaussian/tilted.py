"""The result of tilting a Gaussian."""

from jax import Array

from relent._base import pytree
from relent._failure import is_ok
from relent._gaussian.distribution import Gaussian


@pytree
class Tilted:
    """The Gaussian `π ∝ μ·exp(λR)`, as a pytree.

    Attributes:
        policy: π. Its covariance is diagonal if both μ's and the reward's matrix are.
        multiplier: λ.
        divergence: `KL(π ‖ μ)`.
        mean: The expected reward under π.
        status: A `relent.Status`.
    """

    policy: Gaussian
    multiplier: Array
    divergence: Array
    mean: Array
    status: Array

    @property
    def ok(self) -> Array:
        """Whether this is an answer."""
        return is_ok(self.status)
