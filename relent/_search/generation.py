"""Reading what `tell` is given."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from relent._base import finite_or_zero, is_tracer, record
from relent._data import Layout, as_array, as_float, axes_of, flatten, is_plain, owned, working_dtype
from relent._kernels import stored
from relent._search.sampling import PROBE_SPREAD
from relent._search.shaping import gaps_to_best, typical_gap
from relent._search.state import State

# Rewards up to this size, with gaps of at least its inverse, need no other unit. Most are so.
_ORDINARY = 1e18
# Otherwise the unit suits the gaps of this best share of the candidates, which carry most of the weight.
_BEST_SHARE = 0.25
# Rewards that lie within this many of their own roundings are as good as equal.
_FLAT_ROUNDINGS = 8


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
        valid: Which candidates count, or None for all. The others are not `known`, and look failed.
        flat: Whether their rewards all succeeded, and differ only by rounding.
        is_probe: Whether a probe of the noise was due, and these are its candidates, not the user's own.
    """

    rows: Array
    measured: Array
    known: Array
    rewards: Array
    centred: Array
    order: Array
    valid: Array | None
    flat: Array
    is_probe: Array

    @property
    def counted(self) -> Array:
        """Which candidates count."""
        return jnp.ones_like(self.known) if self.valid is None else self.valid


def layout_of(samples: Any) -> Layout:
    """The row labels of the candidates, to which the other arguments of `tell` are matched."""
    labelled = (leaf for leaf in jax.tree.leaves(samples) if not is_plain(leaf))
    return Layout(next(labelled, 0), "samples", ())


def read_generation(
    state: State, samples: Any, rewards: Any, valid: Any, population: int, layout: Layout | None = None
) -> tuple[list[Any], Any, Any]:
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
                f"{np.shape(part)}. Give a NaN reward to a candidate that failed, and valid=False to one "
                "that was not run."
            )
    # Even float64 rounds large integers.
    whole = type(rewards) is np.ndarray and rewards.dtype.kind in "iu"

    def per_sample(given: Any, argument: str, as_it_is: bool = False) -> Any:
        numbers = given if as_it_is else as_array(given, argument)
        if np.shape(numbers) != (population,):
            raise ValueError(
                f"{argument} must have one number for each sample, shape {(population,)}, not "
                f"{np.shape(numbers)}."
            )
        axes = () if isinstance(numbers, Array) else axes_of(given, argument)
        return (layout or layout_of(samples)).align(numbers, axes, argument) if axes else numbers

    numbers, valid = (
        per_sample(rewards, "rewards", whole),
        None if valid is None else per_sample(valid, "valid"),
    )
    if valid is not None and not is_tracer(valid) and not np.isin(valid := np.array(valid), (0, 1)).all():
        raise ValueError("valid must be true or false for each sample. It is a mask, not a list of indices.")
    if not isinstance(numbers, Array):
        with np.errstate(all="ignore"):
            numbers = _narrow(numbers if whole else numbers.astype(float), state.factor.dtype, valid)
    return owned(parts), numbers, valid


def clean_generation(
    state: State, parts: list[Array], rewards: Array, valid: Array | None, usable: Array | bool = True
) -> Generation:
    """The generation in the state's dtype. A candidate that is not finite, or not `usable`, has failed."""
    dtype, valid = state.factor.dtype, None if valid is None else valid != 0
    rows = jnp.concatenate([as_float(part, dtype).reshape(len(part), -1) for part in parts], axis=1)
    rounding = float(np.finfo(float).eps)
    if rewards.ndim == 2:
        values, centred, order = rewards
    elif jnp.issubdtype(rewards.dtype, jnp.integer) or rewards.dtype.itemsize > dtype.itemsize:
        values, centred, order = _narrow(stored(rewards), dtype, valid)
    else:
        values = centred = order = as_float(stored(rewards), dtype)
        rounding = float(jnp.finfo(working_dtype(rewards)).eps)
    known = usable & jnp.all(jnp.isfinite(rows), axis=1) & (True if valid is None else valid)
    rows = finite_or_zero(rows if valid is None else jnp.where(valid[:, None], rows, 0))
    succeeded = known & (values > -jnp.inf)
    values, centred, order = (jnp.where(succeeded, x, -jnp.inf) for x in (values, centred, order))
    spread, size = jnp.max(centred) - jnp.min(centred, where=valid, initial=jnp.inf), jnp.abs(jnp.max(values))
    is_probe = _is_probe(state, rows, known)
    flat = spread <= _FLAT_ROUNDINGS * rounding * jnp.where(size < _ORDINARY, size, 0)
    return Generation(
        rows=rows,
        measured=rows,
        known=known,
        rewards=values,
        centred=centred,
        order=order,
        valid=valid,
        flat=flat & (jnp.sum(known) > 1) & ~is_probe,
        is_probe=is_probe,
    )


def _is_probe(state: State, rows: Array, known: Array) -> Array:
    if state.noise is None:
        return jnp.array(False)
    near = jnp.abs(rows - rows[jnp.argmax(known)][None]) <= PROBE_SPREAD**0.5 * flatten(state.std)[None]
    return (state.noise.countdown == 0) & jnp.all(near | ~known[:, None])


def _narrow(rewards: Any, dtype: DTypeLike, valid: Any) -> Any:
    """The `(3, n)` forms of integers or wider floats. NumPy's stay on the host, which always has float64."""
    xp, limits = rewards.__array_namespace__(), jnp.finfo(dtype)
    if valid is not None and (xp is not np or not isinstance(valid, Array)):
        # Whatever stands in for a late reward must not set the others' offset or unit.
        rewards = xp.where(valid != 0, rewards, rewards[xp.argmax(valid)])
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
