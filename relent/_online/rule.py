"""A learner's settings, and calls in the precision that their data need."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike

from relent._base import is_traced, record, static
from relent._bregman import Domain, Geometry, Regularizer, is_softmax
from relent._data import as_float, call, call_wide, cast_floats, may_be_rounding, needs_float64
from relent._online.schedules import Schedule, is_classic

T = TypeVar("T", bound=tuple[Any, ...])


@record
class Rule:
    """A learner's settings. `step_size` is a number, a schedule, or None to tune it.

    A `narrowed` rule computes in float64 for a caller who gets the results in float32.
    """

    step_size: Array | float | Schedule | None
    regularizer: Regularizer
    domain: Domain | None
    lazy: bool = static()
    narrowed: bool = static(default=False)

    @property
    def dimension(self) -> int | None:
        """The number of coordinates, if the regularizer or the domain fixes it."""
        return self.regularizer.dimension or (None if self.domain is None else self.domain.dimension)

    @functools.cached_property
    def is_hedge(self) -> bool:
        """Whether each iterate under linear losses is the softmax of a running sum."""
        return self.step_size is not None and is_softmax(self.regularizer, self.domain)

    def placed(self) -> "Rule":
        """This concrete rule with its numbers on a device, where `jit` would move them in every call.

        Moving them for good takes as long as many calls, so it waits until the rule is used again.
        """
        copies, x64 = vars(self).setdefault("_placed", {}), jax.enable_x64.value
        if copies.get(x64) is None:
            copies[x64] = jax.device_put(self) if x64 in copies else None
        return copies[x64] or self

    def geometry(self, like: Array) -> Geometry:
        """The regularizer and domain for points like `like`."""
        return Geometry.of(self.regularizer, self.domain, like)

    def step_at(self, count: Array, like: Array) -> Array:
        """The step of the round that follows `count` others. It is NaN if negative."""
        step: Any = self.step_size
        if callable(step):
            # Integers of the iterate's width, since JAX takes the root of an int32 in float32.
            count = count.astype(jnp.int64 if like.dtype.itemsize == 8 else jnp.int32)
            step = cast_floats(step, like)(count)
            if jnp.ndim(step):
                raise ValueError(f"A schedule must return one number, not shape {jnp.shape(step)}.")
        step = as_float(step, like.dtype)
        return jnp.where(step < 0, jnp.nan, step)

    def steps_at(self, counts: Array, like: Array) -> Array:
        """`step_at` each of `counts`."""
        return jax.vmap(self.step_at, (0, None))(counts, like)

    def tabulated(self, first: Array | int, rounds: int, like: Array) -> "Rule":
        """This rule with its schedule as a table, for so many `rounds` after the count `first`."""
        if not callable(self.step_size):
            return self
        return replace(self, step_size=Partial(_look_up, _steps(self, first, rounds, like), first))

    def widened(self, first: Array | int, rounds: int) -> "Rule":
        """This rule for a call in float64. A user's schedule is read beforehand, in the user's precision."""
        known = not callable(self.step_size) or is_classic(self.step_size)
        rule = self if known else self.tabulated(first, rounds, jnp.zeros((), jnp.float32))
        return replace(rule, narrowed=True)

    def coarsest(self, point: Any, like: Array) -> DTypeLike:
        """The dtype whose rounding the pytree `point` may show."""
        halves = [x.dtype for x in jax.tree.leaves(point) if x.dtype in (jnp.bfloat16, jnp.float16)]
        dtypes = [*halves, jnp.float32 if self.narrowed else like.dtype]
        return max(dtypes, key=lambda dtype: float(jnp.finfo(dtype).eps))


def call_rule(
    function: Callable[..., T], rule: Rule, arguments: tuple[Any, ...], first: Array | int, rounds: int
) -> tuple[Rule, T]:
    """The rule that was used, and `function(rule, *arguments)`, whose last result is a status.

    The call plays so many `rounds` after the count `first`.
    """
    if needs_float64(rule, arguments):
        wide = rule.widened(first, rounds)
        # A schedule may close over traced values.
        if not is_traced(wide):
            result = call_wide(function, wide, *arguments)
            if not may_be_rounding(result[-1], rule.domain):
                return wide, result
    return rule, call(function, rule, *arguments)


@jax.jit(static_argnums=2)
def _steps(rule: Rule, first: Array, rounds: int, like: Array) -> Array:
    return rule.steps_at(first + jnp.arange(rounds + 1, dtype=jnp.int32), like)


def _look_up(steps: Array, first: Array, count: Array) -> Array:
    return steps[count - jnp.asarray(first, count.dtype)]
