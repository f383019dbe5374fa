"""The containers that data comes in: frames, series, model matrices, records and mappings."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np
from narwhals import dependencies

Names = tuple[Hashable, ...]
_PLAIN = float, int, np.number, jax.Array


def is_plain(data: Any) -> bool:
    """Whether `data` is a number or an array, which can hold no labels."""
    if type(data) is np.ndarray:
        return data.dtype.names is None
    return isinstance(data, _PLAIN)


def columns_of(data: Any) -> list[tuple[Hashable, Any]] | None:
    """The names and the columns of a table, or None if `data` is not one."""
    if is_plain(data) or isinstance(data, list | tuple):
        return None
    # Narwhals refuses the repeated names that pandas allows, and which do no harm by position.
    if isinstance(data, Mapping) or dependencies.is_pandas_like_dataframe(data):
        return list(data.items())
    frame = nw.from_native(_wrappable(data), pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise ValueError("A lazy frame holds no numbers yet. Collect it first.")
    if isinstance(frame, nw.DataFrame):
        return [(column.name, column.to_native()) for column in frame.iter_columns()]
    if not isinstance(data, np.ndarray | np.void):
        return None
    if data.dtype.names:
        return [(name, data[name]) for name in data.dtype.names]
    if (names := _model_names(data)) is not None:
        return list(zip(names, np.asarray(data).T, strict=True))
    return None


def column_names(data: Any) -> Names | None:
    """The column names of a table."""
    if dependencies.is_pandas_like_dataframe(data):
        return tuple(data.columns)
    columns = columns_of(data)
    return None if columns is None else tuple(name for name, _ in columns)


def series_of(data: Any) -> nw.Series[Any] | None:
    """One column of a frame library, or None if `data` is not one."""
    if is_plain(data) or isinstance(data, list | tuple):
        return None
    series = nw.from_native(_wrappable(data), series_only=True, pass_through=True)
    return series if isinstance(series, nw.Series) else None


def index_of(data: Any) -> Any:
    """The row labels of a frame or a series, or None if its library has none."""
    is_indexed = dependencies.is_pandas_like_dataframe(data) or dependencies.is_pandas_like_series(data)
    return data.index if is_indexed else None


def entries_of(data: Any, argument: str) -> list[tuple[Hashable, Any]] | None:
    """The names and the entries of a mapping, a Series, a record or a table of one row; else None."""
    if is_plain(data):
        return None
    if isinstance(data, Mapping) or dependencies.is_pandas_like_series(data):
        return list(data.items())
    if isinstance(data, tuple) and hasattr(data, "_fields"):
        return list(zip(data._fields, data, strict=True))
    columns = columns_of(data)
    if columns is None or isinstance(data, np.void):
        return columns
    if columns and (rows := len(columns[0][1])) != 1:
        raise ValueError(
            f"{argument} is a table of {rows} rows. It must have one row, of one number a column."
        )
    return [(name, _first(column)) for name, column in columns]


def _first(column: Any) -> Any:
    series = series_of(column)
    entry = column[0] if series is None else series.item()
    return np.nan if entry is None else entry


def _model_names(matrix: Any) -> Any:
    """The column names that formulaic or patsy attached to a NumPy matrix."""
    description = getattr(matrix, "model_spec", None) or getattr(matrix, "design_info", None)
    return getattr(description, "column_names", None)


def _wrappable(data: Any) -> Any:
    """`data`, as the table or series of its library if narwhals does not take its own type."""
    if (arrow := dependencies.get_pyarrow()) is not None:
        if isinstance(data, arrow.RecordBatch):
            return arrow.Table.from_batches([data])
        if isinstance(data, arrow.Array):
            return arrow.chunked_array([data])
    pandas = dependencies.get_pandas()
    if pandas is not None and isinstance(data, pandas.Index | pandas.api.extensions.ExtensionArray):
        return pandas.Series(data.to_flat_index() if isinstance(data, pandas.MultiIndex) else data)
    return data
