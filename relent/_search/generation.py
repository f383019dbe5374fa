"""Reading what `tell` is given."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from relent._base import finite_or_zero, record
from relent._data import Layout, as_array, as_float, axes_of, is_plain, owned
from relent._kernels import stored
from relent._search.shaping import gaps_to_best, typical_gap
from relent._search.state import State

# Rewards up to this size, with gaps of at least its inverse, need no other unit. Most are so.
_ORDINARY = 1e18
# Otherwise the unit suits the gaps of this best share of the candidates, which carry most of the weight.
_BEST_SHARE = 0.25


@record
class Generation:
    """Candidates and rewards in the search's dtype. Rewards take three forms, as one may not hold them.

    Attributes:
        rows: The `(n, d)` candidates, made finite.
        measured: The same, for a model to pair with `centred`. A smoothed derivative holds these fixed.
        known: Which of them were given so.
        rewards: Their `(n,)` rewards, with `−inf` for failures. A finite one stays finite.
        centred: The same, up to an offset and a unit.
        order: An increasing function of them that keeps distinct ones apart.
    """

    rows: Array
    measured: Array
    known: Array
    rewards: Array
    centred: Array
    order: Array


def layout_of(samples: Any) -> Layout:
    """The row labels of the candidates, to which the other arguments of `tell` are matched."""
    labelled = (leaf for leaf in jax.tree.leaves(samples) if not is_plain(leaf))
    return Layout(next(labelled, 0), "samples", ())


def read_generation(
    state: State, samples: Any, rewards: Any, population: int, layout: Layout | None = None
) -> tuple[list[Any], Any]:
    """Check the shapes, and give the arguments of `clean_generation` in a form that `jit` takes."""
    leaves, structure = jax.tree.flatten(state.mean)
    try:
        parts = [as_array(part, "samples") for part in structure.flatten_up_to(samples)]  # type: ignore[attr-defined]
    except ValueError as error:
        raise ValueError(f"samples must be like the result of ask. {error}") from None
    for part, leaf in zip(parts, leaves, strict=True):
        if np.shape(part) != (population, *leaf.shape):
            raise ValueError(
                f"samples must be the whole population, of shape {(population, *leaf.shape)}, not "
                f"{np.shape(part)}. Give a NaN reward to a candidate that could not be run."
            )
    # Even float64 rounds large integers.
    whole = type(rewards) is np.ndarray and rewards.dtype.kind in "iu"
    numbers = rewards if whole else as_array(rewards, "rewards")
    if np.shape(numbers) != (population,):
        raise ValueError(
            f"rewards must have one number for each sample, shape {(population,)}, not {np.shape(numbers)}."
        )
    if isinstance(numbers, Array):
        return owned(parts), numbers
    if axes := axes_of(rewards, "rewards"):
        numbers = (layout or layout_of(samples)).align(numbers, axes, "rewards")
    with np.errstate(all="ignore"):
        return owned(parts), _narrow(numbers if whole else numbers.astype(float), state.factor.dtype)


def clean_generation(
    state: State, parts: list[Array], rewards: Array, usable: Array | bool = True
) -> Generation:
    """The generation in the state's dtype. A candidate that is not finite, or not `usable`, has failed."""
    dtype = state.factor.dtype
    rows = jnp.concatenate([as_float(part, dtype).reshape(len(part), -1) for part in parts], axis=1)
    if rewards.ndim == 2:
        values, centred, order = rewards
    elif jnp.issubdtype(rewards.dtype, jnp.integer) or rewards.dtype.itemsize > dtype.itemsize:
        values, centred, order = _narrow(stored(rewards), dtype)
    else:
        values = centred = order = as_float(stored(rewards), dtype)
    known = usable & jnp.all(jnp.isfinite(rows), axis=1)
    succeeded = known & (values > -jnp.inf)
    values, centred, order = (jnp.where(succeeded, x, -jnp.inf) for x in (values, centred, order))
    rows = finite_or_zero(rows)
    return Generation(rows=rows, measured=rows, known=known, rewards=values, centred=centred, order=order)


def _narrow(rewards: Any, dtype: DTypeLike) -> Any:
    """The `(3, n)` forms of integers or wider floats. NumPy's stay on the host, which always has float64."""
    xp, limits = rewards.__array_namespace__(), jnp.finfo(dtype)
    ordered = xp.sort(rewards)
    order = ordered.searchsorted(rewards)
    if rewards.dtype.kind in "iu":
        # The difference may wrap around, and is right again when read without a sign.
        gaps = (rewards.max() - rewards).astype(f"u{rewards.dtype.itemsize}")
        return xp.asarray([rewards.astype(dtype), -gaps.astype(dtype), order.astype(dtype)])
    if xp is np and ordered[0] > -_ORDINARY and ordered[-2] + 1 / _ORDINARY < ordered[-1] < _ORDINARY:
        return np.array([rewards, (rewards - ordered[-1]) / 2, order], dtype)

    finite = xp.isfinite(rewards)
    gaps = gaps_to_best(rewards, finite)
    # `More` compares generations, so the unit is 1 if possible, and else one of a few powers of two.
    exponent = xp.frexp(typical_gap(gaps, _BEST_SHARE))[1]
    root = xp.ldexp(
        xp.ones((), gaps.dtype), -((exponent + limits.maxexp // 2) // limits.maxexp) * (limits.maxexp // 2)
    )
    largest = float(limits.max)
    both = xp.minimum(xp.maximum(xp.asarray([rewards, gaps * root * root]), -largest), largest)
    return xp.concatenate([xp.where(finite[None], both, rewards[None]), order[None]], dtype=dtype)
