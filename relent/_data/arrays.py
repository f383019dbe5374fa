"""Turning data as users hold it into arrays, with errors that name the argument."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from jax import Array

from relent._base import holds_tracer
from relent._data.dtypes import as_float
from relent._data.tables import columns_of, series_of

_NUMBERS = float, int, np.floating, np.integer
# Rounding to float64 may move numbers by at most this share of their spread.
_MOST_ROUNDING = 1e-6


def as_array(data: Any, argument: str, sample_axis: int = 0) -> Any:
    """`data` as a JAX array, a NumPy float array or a Python float, ready to pass to a jitted function.

    Host data stays on the host, where `jit` moves it faster than `jnp.asarray` would. It becomes float64
    unless all of it is float32, and missing entries become NaN. Text, categories, and numbers that float64
    cannot tell apart along `sample_axis` raise `ValueError`.
    """
    if isinstance(data, _NUMBERS):
        return float(data)
    if type(data) is np.ndarray and data.dtype.char in "fd" and data.dtype.isnative:
        # JAX remembers each array object's conversion, even after `jax.enable_x64` has changed.
        return data.view()
    if isinstance(data, Array):
        return data
    if isinstance(data, list | tuple):
        if holds_tracer(data):
            return jnp.stack([as_float(as_array(item, argument)) for item in data])
        if any(map(_is_more_than_numbers, {type(row): row for row in data}.values())):
            # NumPy would drop the rows' masks and categories.
            data = [as_array(row, argument) for row in data]
    elif (columns := columns_of(data)) is not None:
        return _stack([as_array(x, f"column {quote([name])} of {argument}") for name, x in columns], argument)
    try:
        numbers, missing = _numbers(data)
        # Once a shape is compiled, `jit` reads any byte order as the native one.
        with np.errstate(over="ignore"):
            array = numbers.astype(np.float32 if numbers.dtype.char == "f" else float, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        cause = shorten(str(error).rstrip("."), 200)
        raise ValueError(
            f"{argument} must be an array of real numbers, but {cause}. Encode categories "
            "as 0/1 columns, and pad ragged rows with zero base weights."
        ) from None
    if missing is not None:
        array = np.where(missing, np.nan, array)
    _check_digits(numbers, array, argument, sample_axis)
    return array.view()


def as_kept(data: Any, argument: str) -> Any:
    """`as_array` for an object that outlives the call, and must not see later writes to the user's buffer."""
    array = as_array(data, argument)
    return array.copy() if isinstance(array, np.ndarray) else array


def as_number(data: Any, argument: str) -> Any:
    """`as_array` for an argument that must be one number."""
    number = as_array(data, argument)
    if type(number) is float:
        return number
    if number.ndim:
        raise ValueError(f"{argument} must be one number, not shape {np.shape(number)}. Batch with jax.vmap.")
    return number if isinstance(number, Array) else float(number)


def quote(names: Sequence[Any], most: int = 12) -> str:
    """`'a', 'b' and 3 more`, in at most about 150 characters."""
    shown: list[str] = []
    for name in names[:most]:
        text = shorten(repr(name.item() if isinstance(name, np.generic) else name))
        if sum(map(len, [*shown, text])) + 2 * len(shown) > 130:
            break
        shown.append(text)
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")


def shorten(text: str, most: int = 60) -> str:
    """`text`, without its middle if it is longer than `most`. Long labels often differ only at the end."""
    return text if len(text) <= most else f"{text[: most // 2]}...{text[3 - most // 2 :]}"


def _is_more_than_numbers(row: Any) -> bool:
    return isinstance(row, np.ma.MaskedArray) or series_of(row) is not None


def _numbers(data: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The entries of `data` without any rounding, and which of them are missing if it can tell."""
    missing = None
    if isinstance(data, np.ma.MaskedArray):
        numbers, missing = np.asarray(data.filled(0)), np.ma.getmaskarray(data)
    elif (series := series_of(data)) is not None:
        numbers, missing = _series_numbers(series)
    else:
        numbers = np.asarray(data)
        if isinstance(data, list | tuple) and numbers.dtype == float and (np.abs(numbers) >= 2.0**53).any():
            numbers = np.asarray(data, object)
    if data is None or (numbers.dtype == object and any(isinstance(x, str | bytes) for x in numbers.flat)):
        raise TypeError("it holds text or None")
    if numbers.dtype.kind in "Mm":
        raise TypeError("it holds dates or durations. Convert them to a number of days or seconds")
    if numbers.dtype.kind in "USTc":
        raise TypeError(f"it holds {quote(list(numbers.flat[:1])) or numbers.dtype}")
    return numbers, missing


def _series_numbers(series: nw.Series[Any]) -> tuple[np.ndarray, np.ndarray | None]:
    dtype = series.dtype
    if dtype in (nw.Categorical, nw.Enum):
        raise TypeError("it holds categories. If they stand for amounts, cast them to a numeric type")
    if dtype in (nw.Int128, nw.UInt128):
        return np.array(series.to_list(), object), None
    if dtype.is_float() or not (missing := np.asarray(series.is_null().to_numpy(), bool)).any():
        return series.to_numpy(), None
    # With its nulls in place, a column of integers would be rounded to make room for NaN.
    present = series.drop_nulls().to_numpy()
    numbers = np.zeros((len(series), *present.shape[1:]), present.dtype if present.size else float)
    numbers[~missing] = present
    return numbers, missing.reshape(-1, *[1] * (numbers.ndim - 1))


def _check_digits(numbers: np.ndarray, rounded: np.ndarray, argument: str, sample_axis: int) -> None:
    """Refuse `numbers` whose differences are not those of their float64 form, `rounded`."""
    is_wider = numbers.dtype == object or numbers.dtype.itemsize > 8
    if not numbers.ndim or not numbers.size or not (is_wider or _has_long_integers(numbers)):
        return
    count = numbers.shape[sample_axis]
    lines = (np.moveaxis(x, sample_axis, -1).reshape(-1, count) for x in (numbers, rounded))
    for exact, line in zip(*lines, strict=True):
        exact, line = exact[np.isfinite(line)].astype(object), line[np.isfinite(line)]
        # Python compares an integer with a float exactly, and NumPy does not.
        moved = np.sort(line[exact != line.astype(object)])
        if not moved.size:
            continue
        middle = moved[len(moved) // 2]
        reach = np.spacing(abs(middle)) / _MOST_ROUNDING
        # The weights rest on differences within the bulk of the samples, and on which are the extremes.
        crowds = [line == line.min(), line == line.max()]
        crowds += [np.abs(line - middle) < reach] * bool(np.mean(np.abs(moved - middle) < reach) >= 0.5)
        if any((exact[crowd] != exact[crowd][0]).any() for crowd in crowds):
            raise ValueError(
                f"{argument} holds numbers near {middle:.3g} whose differences float64 cannot keep. Subtract "
                "an offset first, such as the least of them, and the same from any target."
            )


def _has_long_integers(numbers: np.ndarray) -> bool:
    return numbers.dtype.kind in "iu" and max(int(numbers.max()), -int(numbers.min())) > 2**53


def _stack(columns: list[Any], argument: str) -> Any:
    shapes = sorted({np.shape(column) for column in columns})
    if len(shapes) != 1 or len(shapes[0]) != 1:
        raise ValueError(
            f"{argument} must have columns of one length, but their shapes are [{quote(shapes)}]."
        )
    if holds_tracer(columns):
        return jnp.stack([as_float(column) for column in columns], axis=1)
    return as_array(np.stack(columns).T, argument)
