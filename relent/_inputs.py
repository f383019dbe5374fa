"""Turning data as users hold it into arrays, with errors that name the argument."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

Names = tuple[Hashable, ...]
_NUMBERS = float, int, np.floating, np.integer


def as_array(data: Any, argument: str) -> Any:
    """`data` as a JAX array, a NumPy float array or a Python float, ready to pass to a jitted function.

    Host data stays on the host, where `jit` moves it faster than `jnp.asarray` would. Lists, booleans,
    integers and pandas objects become float64, and missing entries become NaN.
    """
    if isinstance(data, _NUMBERS):
        return float(data)
    if type(data) is np.ndarray and data.dtype.char in "fd" and data.dtype.isnative:
        # JAX remembers each array object's conversion, even after `jax.enable_x64` has changed.
        return data.view()
    if isinstance(data, Array):
        return data
    if _is_table(data):
        return _stack(
            [as_array(column, f"column {name!r} of {argument}") for name, column in _columns(data)], argument
        )
    if isinstance(data, list | tuple) and _holds_tracer(data):
        return jnp.stack([as_float(as_array(item, argument)) for item in data])
    try:
        if isinstance(data, np.ma.MaskedArray):
            data = np.ma.filled(data.astype(float), np.nan)
        array = np.asarray(data)
        if array.dtype.kind == "O" and hasattr(data, "isna"):
            array = np.where(data.isna(), np.nan, array)
        if data is None or array.dtype.kind in "USMmc" or (array.dtype.kind == "O" and _holds_text(array)):
            raise TypeError(
                f"it holds {array.flat[0]!r}" if array.dtype.kind != "O" else "it holds text or None"
            )
        # Once a shape is compiled, `jit` reads any byte order as the native one.
        return array.astype(np.float32 if array.dtype.char == "f" else float, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{argument} must be an array of real numbers, but {error}. Encode categories as 0/1 columns, "
            "and pad ragged rows with zero base weights."
        ) from None


def as_number(data: Any, argument: str) -> Any:
    """`as_array` for an argument that must be one number."""
    number = as_array(data, argument)
    if type(number) is float:
        return number
    if number.ndim:
        raise ValueError(f"{argument} must be one number, not shape {np.shape(number)}. Batch with jax.vmap.")
    return number if isinstance(number, Array) else float(number)


def as_float(x: Any, dtype: DTypeLike | None = None) -> Array:
    """`x` as a JAX array of `dtype`. By default floats keep their dtype, and half precision is widened."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise ValueError("Complex numbers cannot be used here. Pass real and imaginary parts as columns.")
    if dtype is None:
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        dtype = (x.dtype if x.dtype.itemsize >= 4 else jnp.float32) if is_float else float
    return jax.lax.convert_element_type(x, jax.dtypes.canonicalize_dtype(dtype))


def cast_floats(tree: Any, like: Array) -> Any:
    """A user's own tree with its floats in the dtype of `like`. Integers may be indices, and stay so."""

    def cast(x: Any) -> Any:
        return as_float(x, like.dtype) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x

    return jax.tree.map(cast, tree)


def column_names(data: Any) -> Names | None:
    """The column names of a data frame or of a mapping of columns."""
    if not _is_table(data):
        return None
    return tuple(data.keys() if isinstance(data, Mapping) else data.columns)


def is_labelled(data: Any) -> bool:
    """Whether `data` is a mapping or a pandas Series."""
    return hasattr(type(data), "keys")


def by_name(data: Any, names: Names, argument: str, default: float | None = None) -> Any:
    """The entries of a mapping or Series in the order of `names`; `default` stands for missing ones."""
    labels = list(data.keys())
    for owner, given in (("values", names), (argument, labels)):
        if len(set(given)) < len(given):
            twice = dict.fromkeys(name for name in given if given.count(name) > 1)
            raise ValueError(f"{owner} has {quote(list(twice))} more than once, so names cannot be matched.")
    known, entries = set(names), dict(data.items())
    unknown = [label for label in labels if label not in known]
    missing = [name for name in names if name not in entries] if default is None else []
    if unknown or missing:
        faults = [f"names {quote(unknown)}, which values lacks"] * bool(unknown)
        faults += [f"has no entry for {quote(missing)}"] * bool(missing)
        raise ValueError(f"{argument} {', and '.join(faults)}. The columns of values are {quote(names)}.")
    numbers = [as_number(entries.get(name, default), f"{argument}[{name!r}]") for name in names]
    return as_array(numbers, argument)


def quote(names: Sequence[Any], most: int = 12) -> str:
    """`'a', 'b' and 3 more`."""
    shown = ", ".join(repr(name.item() if isinstance(name, np.generic) else name) for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def _is_table(data: Any) -> bool:
    return _is_table_type(type(data))  # type: ignore[arg-type]


@functools.cache
def _is_table_type(kind: type) -> bool:
    return issubclass(kind, Mapping) or (hasattr(kind, "columns") and hasattr(kind, "shape"))


def _columns(table: Any) -> Any:
    return table.items() if hasattr(table, "items") else ((name, table[name]) for name in table.columns)


def _stack(columns: list[Any], argument: str) -> Any:
    shapes = {np.shape(column) for column in columns}
    if len(shapes) != 1 or len(min(shapes)) != 1:
        raise ValueError(
            f"{argument} must have columns of one length, but their shapes are {sorted(shapes)}."
        )
    if _holds_tracer(columns):
        return jnp.stack([as_float(column) for column in columns], axis=1)
    return np.stack(columns).T


def _holds_tracer(items: Sequence[Any]) -> bool:
    kinds = set(map(type, items))
    if any(issubclass(kind, jax.core.Tracer) for kind in kinds):
        return True
    return bool(kinds & {list, tuple}) and any(_holds_tracer(x) for x in items if isinstance(x, list | tuple))


def _holds_text(array: np.ndarray) -> bool:
    return any(isinstance(item, str | bytes) for item in array.flat)
