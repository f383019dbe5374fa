"""The options and the start that the strategies share."""

import dataclasses
import math
import numbers
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from relent._base import is_tracer, pytree, static
from relent._data import as_float, as_number
from relent._divergences import KL, Divergence
from relent._gaussian import check_full_size, entropy_of
from relent._search.parameters import read_start
from relent._search.state import State

# The default radius, log(population)² / 8, is greedier for a larger population, which can spare more
# candidates. Tuned: a smaller radius takes short steps, and a larger one rests on too few candidates.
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

    def _radius(self, population: int) -> float | Array:
        if self.radius is not None:
            return self.radius
        return min(_MOST_RADIUS, max(_LEAST_RADIUS, math.log(population) ** 2 / _RADIUS_DIVISOR))

    def _start(self, mean: Any, std: Any, path_rows: int = 1) -> State:
        mean, std = read_start(mean, std)
        if self.covariance == "full":
            check_full_size(len(std), "Use Reps(covariance='diagonal').")
        path = jnp.zeros((path_rows, len(std)), std.dtype)
        return State(
            mean=mean,
            best=mean,
            best_reward=as_float(-jnp.inf, std.dtype),
            generation=jnp.int32(0),
            factor=jnp.diag(std) if self.covariance == "full" else std,
            scale_path=path,
            shape_path=path,
            peak_entropy=entropy_of(std),
        )


def read_bound(bound: Any, argument: str) -> float | Array:
    """One number, which must not be negative if it is known."""
    bound = as_number(bound, argument)
    if not is_tracer(bound) and not bound >= 0:
        raise ValueError(f"{argument} must be at least 0, not {bound}.")
    return bound
