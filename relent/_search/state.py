"""What a strategy carries between generations, and what it reports about one."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from relent._base import Portable, record, static
from relent._data import flatten, unflatten
from relent._failure import is_ok
from relent._gaussian import Gaussian, matrix_product


@record
class Noise(Portable):
    """What a search knows of the noise in its rewards.

    Attributes:
        averaging: The generations over which a step is averaged. It is 1 unless noise has been found.
        rewards: Those of the generation that the next test compares with.
        counted: Which of them count.
        countdown: The generations until that test. At 0 the next generation measures the noise, and at −1
            the last one has.
        interval: The generations between tests.
    """

    averaging: Array
    rewards: Array
    counted: Array
    countdown: Array
    interval: Array


@record
class State(Portable):
    """The state of a search: a pytree of arrays, which can be saved and resumed exactly.

    Attributes:
        mean: The answer so far, shaped like the `mean` given to `init`.
        best: The candidate with the highest reward seen. If rewards are noisy, it was lucky.
        best_reward: Its reward, or `−inf` before any episode has succeeded.
        generation: The number of generations told.
        factor: The covariance's lower Cholesky factor `(d, d)`, or the deviations `(d,)`.
        scale_path: CMA-ES's `p_σ`: the mean's recent whitened steps, whose length controls the step size.
        shape_path: Its `p_c`: the same over a longer time, along which the covariance is stretched.
        peak_entropy: The highest entropy so far, up to which a plateau widens the search.
        flat_entropy: The entropy when the rewards last differed only by rounding, or the lowest float if they
            have risen since.
        bounds: The `(2, d)` lower and upper bounds of the flattened parameters, or None.
        noise: What is known of the noise, or None if the strategy does not test for it.
        pooling: The generations that count as one, of so many times the population. `Restarts` raises it.
        population: The candidates in a generation, or None if that is free.
    """

    mean: Any
    best: Any
    best_reward: Array
    generation: Array
    factor: Array
    scale_path: Array
    shape_path: Array
    peak_entropy: Array
    flat_entropy: Array
    bounds: Array | None
    noise: Noise | None
    pooling: Array
    population: int | None = static()

    @property
    def averaging(self) -> Array:
        """The generations over which a step is averaged. It is 1 unless noise has been found."""
        return jnp.ones_like(self.pooling) if self.noise is None else self.noise.averaging

    @property
    def policy(self) -> Gaussian:
        """The search distribution, over the parameters flattened in the order of `jax.tree.leaves`."""
        return Gaussian(flatten(self.mean), matrix_product(self.factor, self.factor.T))

    @property
    def std(self) -> Any:
        """Each parameter's deviation, shaped like `mean`."""
        flat = self.factor if self.factor.ndim == 1 else jnp.linalg.norm(self.factor, axis=1)
        return unflatten(flat, self.mean)


@record
class Info(Portable):
    """One generation. In `Result.history` every attribute has a leading axis of generations.

    Attributes:
        rewards: The candidates' rewards, with `−inf` for those that failed or were left out.
        mean_reward: Their mean without the failures, or `−inf` if all failed.
        best_reward: The highest of them.
        failures: The number of episodes whose reward was NaN or `−inf`.
        episodes: The number of episodes used so far.
        divergence: That of the candidates' weights from uniform. It is the radius, or less with ties.
        effective_size: `1 / Σ weights²`.
        mean: The state's `mean` after the update.
        std: Its `std`.
        entropy: That of the search distribution then.
        converged: Whether more generations would change nothing: the deviations are below the resolution
            of the mean, or the search has narrowed until its rewards differ only by rounding.
        averaging: The generations over which steps are now averaged. Above 1, noise has been found.
        trust: The share of the step that came from a model, from 0 to 1. Only `More` has one.
        status: The `relent.Status` of the reweighting. Unless it is ok, the policy did not move.
    """

    rewards: Array
    mean_reward: Array
    best_reward: Array
    failures: Array
    episodes: Array
    divergence: Array
    effective_size: Array
    mean: Any
    std: Any
    entropy: Array
    converged: Array
    averaging: Array
    trust: Array
    status: Array

    @property
    def ok(self) -> Array:
        """Whether the candidates were reweighted."""
        return is_ok(self.status)
