"""A safeguarded root-finder for increasing functions, which needs no bracket and no scale."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from relent._base.arithmetic import epsilon, huge, tiny
from relent._base.loops import iterate
from relent._base.records import record

# Proposals must shrink as fast as bisection would, though they may fail to so many times in a row.
_CONTRACTION, _MOST_SLOW_STEPS = 0.5, 3


@record
class Probe:
    """What one evaluation tells the root-finder.

    Attributes:
        excess: Negative if the root lies above the point. Anything else, NaN too, means below.
        proposal: The next point by Newton's method or a better one. It may be wild or NaN.
        done: Whether the point is good enough.
        memo: Any pytree. The next evaluation receives it, and the last one is returned.
    """

    excess: Array
    proposal: Array
    done: Array
    memo: Any


@record
class Root:
    """The last point evaluated, its memo, and the number of evaluations.

    A search that was left while still `going` would have evaluated `trial` next.
    """

    point: Array
    memo: Any
    steps: Array
    converged: Array
    trial: Array
    going: Array


@record
class _Search:
    root: Root
    lower: Array
    upper: Array
    last_move: Array
    slow_steps: Array
    growth: Array


def find_root(
    probe: Callable[[Array, Any], Probe],
    start: Array,
    memo: Any,
    *,
    lower: ArrayLike = -jnp.inf,
    upper: ArrayLike = jnp.inf,
    max_steps: ArrayLike = 200,
    wanted: ArrayLike = True,
    leave: int = 0,
) -> Root:
    """Find where an increasing function crosses zero in `(lower, upper)`, from `start`.

    `probe(point, memo)` evaluates it. Proposals are followed while they stay inside the bracket and
    their steps shrink. Otherwise the bracket is cut at its geometric middle, or pushed out by a factor
    that squares each time, so a root of any magnitude is reached in a few tens of steps. The search
    ends unconverged when no float is left inside the bracket, or after `max_steps`.

    An array `start` is a set of independent searches; the memo's leaves then have its axes
    first. Where `wanted` is false nothing is evaluated, and the last `leave` searches are left unfinished.
    The result is not differentiable.
    """

    def step(search: _Search) -> _Search:
        root = search.root
        stepped = _advance(search, probe(root.trial, root.memo), max_steps)
        return (
            jax.tree.map(functools.partial(_update, root.going), stepped, search) if start.ndim else stepped
        )

    def goes_on(search: _Search) -> Array:
        return jnp.sum(search.root.going, dtype=jnp.int32) > leave if leave else jnp.any(search.root.going)

    zero, count = jnp.zeros_like(start), jnp.zeros_like(start, dtype=jnp.int32)
    going = (count < max_steps) & wanted
    first = _Search(
        root=Root(point=start, memo=memo, steps=count, converged=count > 0, trial=start, going=going),
        lower=zero + lower,
        upper=zero + upper,
        last_move=zero + jnp.inf,
        slow_steps=count,
        growth=zero + 2,
    )
    return iterate(goes_on, step, first).root


def _advance(search: _Search, here: Probe, max_steps: ArrayLike) -> _Search:
    """Narrow the bracket by what was found at the trial point, and choose the next."""
    point = search.root.trial
    excess, proposal = here.excess, here.proposal
    low = jnp.where(excess < 0, point, search.lower)
    high = jnp.where(excess < 0, search.upper, point)
    move = jnp.abs(proposal - point)
    slow_steps = jnp.where(move <= _CONTRACTION * search.last_move, 0, search.slow_steps + 1)
    trusted = (proposal > low) & (proposal < high) & (slow_steps < _MOST_SLOW_STEPS)
    trial = jnp.where(trusted, proposal, _split(low, high, search.growth))
    growth = jnp.where(trusted, search.growth, jnp.minimum(search.growth**2, huge(point) ** 0.25))
    steps = search.root.steps + 1
    going = ~here.done & (trial > low) & (trial < high) & (steps < max_steps)
    root = Root(point=point, memo=here.memo, steps=steps, converged=here.done, trial=trial, going=going)
    # After a cut, a proposal must beat both the cut and the last proposal to be followed again.
    last_move = jnp.fmin(move, jnp.abs(trial - point))
    return _Search(
        root=root,
        lower=low,
        upper=high,
        last_move=last_move,
        slow_steps=slow_steps,
        growth=growth,
    )


def _update(going: Array, new: Array, old: Array) -> Array:
    return jnp.where(jnp.expand_dims(going, tuple(range(going.ndim, new.ndim))), new, old)


def _split(lower: Array, upper: Array, growth: Array) -> Array:
    """A point inside the bracket: zero if it holds both signs, else midway in magnitude."""
    near = jnp.minimum(jnp.abs(lower), jnp.abs(upper))
    far = jnp.maximum(jnp.abs(lower), jnp.abs(upper))
    middle = jnp.where(far < 4 * near, near + (far - near) / 2, jnp.sqrt(near) * jnp.sqrt(far))
    outward = jnp.where(near == 0, 1, jnp.minimum(near * growth, huge(near)))
    inward = jnp.maximum(far / growth, tiny(near))
    size = jnp.where(jnp.isinf(far), outward, jnp.where(near == 0, inward, middle))
    return jnp.where((lower < 0) & (upper > 0), 0, jnp.where(upper > 0, size, -size))


def default_tolerance(like: Array) -> float:
    """The relative residual that counts as solved. It leaves a quarter of the digits to rounding."""
    return float(epsilon(like) ** 0.75)
