"""Float64 host data behind float32 attributes, so that a plain call works on the numbers as given."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from relent._base import is_traced
from relent._data import Labels, as_array, as_float, as_floats, axes_of, in_float64, narrowed, owned

T = TypeVar("T")


def set_fields(node: Any, shaped: Callable[..., tuple[Any, ...]], **fields: Any) -> None:
    """Set the `fields` of `node` to arrays of one dtype, as `shaped` checks and shapes them.

    Their labels, and what that rounds, are kept beside them. JAX's transformations drop both.
    """
    with np.errstate(over="ignore"):
        arrays = as_floats(**fields)
    vars(node).update(zip(fields, shaped(*arrays), strict=True))
    labelled = [(name, x) for name, data in fields.items() for x in axes_of(data, name) if x is not None]
    vars(node)["_labelled"] = labelled[:1]
    check_labels(*labelled)
    if arrays[0].dtype.itemsize < 8 and not is_traced(fields):
        given = [as_array(data, name) for name, data in fields.items()]
        if any(map(_is_float64, given)):
            given = [x if isinstance(x, jax.Array) else np.array(x) for x in given]
            vars(node)["_given"] = jax.tree.unflatten(jax.tree.structure(node), shaped(*given))


def labels_of(node: Any) -> list[tuple[str, Labels]]:
    """The first argument of `node` that labelled its coordinates, with those labels, if there was one."""
    return getattr(node, "_labelled", [])


def check_labels(*labelled: tuple[str, Labels]) -> None:
    """Refuse arguments whose coordinates are labelled differently, since they are read by position."""
    for name, labels in labelled[1:]:
        if labels != labelled[0][1]:
            raise ValueError(
                f"{name} has {labels}, and {labelled[0][0]} has {labelled[0][1]}. Give the rows and "
                "columns of both the same labels in the same order, or use .to_numpy() for positions."
            )


def as_given(node: T) -> T:
    """`node` with the numbers that it was made from."""
    return getattr(node, "_given", node)


def call_unrounded(function: Callable[..., T], node: Any, *others: Any) -> T:
    """A jitted `function(node, *others)` that answers in the dtype of `node`.

    It runs in float64 if that dtype would round an argument, and none is traced.
    """
    given = [as_given(x) for x in (node, *others)]
    narrow = jax.tree.leaves(node)[0].dtype.itemsize < 8
    if narrow and not is_traced(given) and any(map(_is_float64, jax.tree.leaves(given))):
        return in_float64(_widened(function), *given)
    return function(node, *owned(others))


def _is_float64(x: Any) -> bool:
    return isinstance(x, float) or x.dtype == np.float64


@functools.cache
def _widened(function: Callable[..., T]) -> Callable[..., T]:
    return narrowed(lambda *arguments: function(*jax.tree.map(lambda x: as_float(x, np.float64), arguments)))
