"""The options and the start that the strategies share."""

import dataclasses
import math
import numbers
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from relent._base import is_tracer, pytree, static
from relent._data import as_float, as_number, count_parameters, flatten, unflatten
from relent._divergences import KL, Divergence
from relent._gaussian import check_full_size, entropy_of
from relent._search.adaptation import base_population
from relent._search.noise import no_noise
from relent._search.parameters import read_bounds, read_factor
from relent._search.state import State
from relent._search.step import within_widths

# The default radius, log(population)² / 8, is greedier in more dimensions, whose default population can
# spare more candidates. Tuned: a smaller radius takes short steps, and a larger one rests on too few
# candidates.
_RADIUS_DIVISOR, _LEAST_RADIUS, _MOST_RADIUS = 8, 0.5, 1.6


@pytree
class Strategy:
    """The options of `Reps`, which the other strategies inherit."""

    population: int | None = static(default=None)
    radius: float | Array | None = None
    _: dataclasses.KW_ONLY
    divergence: Divergence = dataclasses.field(default_factory=KL)
    covariance: Literal["full", "diagonal"] = static(default="full")
    shaping: Literal["rank", "linear"] = static(default="rank")

    def __post_init__(self) -> None:
        population = self.population
        if population is not None and (not isinstance(population, numbers.Integral) or population < 2):
            raise ValueError(f"population must be an integer of at least 2, not {population!r}.")
        for name, choices in (("covariance", ("full", "diagonal")), ("shaping", ("rank", "linear"))):
            if not isinstance(getattr(self, name), str) or getattr(self, name) not in choices:
                raise ValueError(
                    f"{name} must be {choices[0]!r} or {choices[1]!r}, not {getattr(self, name)!r}."
                )
        if not isinstance(self.divergence, Divergence):
            raise TypeError(f"divergence must be an instance such as relent.KL(), not {self.divergence!r}.")
        if self.radius is not None:
            vars(self)["radius"] = read_bound(self.radius, "radius")

    def _radius(self, population: int, dimension: int) -> float | Array:
        if self.radius is not None:
            return self.radius
        # Candidates beyond the default number go to averaging, and make the search no greedier.
        counted = min(population, self._default_population(dimension))
        return min(_MOST_RADIUS, max(_LEAST_RADIUS, math.log(counted) ** 2 / _RADIUS_DIVISOR))

    def _default_population(self, dimension: int) -> int:
        return base_population(dimension)

    def _start(
        self, mean: Any, std: Any, bounds: Any, covariance: Any, population: int | None, path_rows: int = 1
    ) -> State:
        """The state at a `mean` that has been read."""
        d, is_full = count_parameters(mean), self.covariance == "full"
        if is_full:
            check_full_size(d, "Use Reps(covariance='diagonal').")
        factor, bounds = read_factor(mean, std, covariance), read_bounds(bounds, mean)
        if factor.ndim == 2 and not is_full:
            raise ValueError("A strategy with covariance='diagonal' starts from std, or from (d,) variances.")
        factor = within_widths(factor, bounds)
        mean = mean if bounds is None else unflatten(jnp.clip(flatten(mean), *bounds), mean)
        path, never = jnp.zeros((path_rows, d), factor.dtype), as_float(-jnp.inf, factor.dtype)
        return State(
            mean=mean,
            best=mean,
            best_reward=never,
            generation=jnp.int32(0),
            factor=jnp.diag(factor) if is_full and factor.ndim == 1 else factor,
            scale_path=path,
            shape_path=path,
            peak_entropy=entropy_of(factor),
            flat_entropy=jnp.nan_to_num(never),
            bounds=bounds,
            noise=None if population is None else no_noise(population, factor.dtype),
            pooling=jnp.ones_like(never),
            population=population,
        )

    def _check_state(self, state: Any, kind: type[State]) -> None:
        """Refuse a state that another strategy started."""
        name = type(self).__name__
        if type(state) is not kind:
            raise ValueError(
                f"state is a {type(state).__name__}, but {name} takes the {kind.__name__} that its own init "
                "gives. Go on with the strategy that started the search."
            )
        if state.factor.ndim - state.best_reward.ndim != (2 if self.covariance == "full" else 1):
            raise ValueError(f"state is not that of a {name} with covariance={self.covariance!r}.")
        if state.best_reward.ndim:
            raise ValueError(
                f"state is a batch of {state.best_reward.shape} searches. Use it under jax.vmap."
            )


def read_bound(bound: Any, argument: str) -> float | Array:
    """One number, which must not be negative if it is known."""
    bound = as_number(bound, argument)
    if not is_tracer(bound) and not bound >= 0:
        raise ValueError(f"{argument} must be at least 0, not {bound}.")
    return bound
