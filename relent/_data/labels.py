"""Matching arguments to the samples by label: columns by name, and rows by index."""

import collections
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from relent._base import is_transformed
from relent._data.arrays import as_array, as_number, quote
from relent._data.tables import Names, column_names, columns_of, entries_of, index_of, is_plain, series_of

_BY_HAND = "Use .reindex() to match them by label, or .to_numpy() to match them by position."


class Labels:
    """The labels along one axis: a pandas index or a tuple. It can be a static field of a pytree."""

    def __init__(self, labels: Any) -> None:
        self._labels = labels

    def __hash__(self) -> int:
        return len(self._labels)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Labels):
            return False
        ours, theirs = self._labels, other._labels
        return (not isinstance(ours, tuple) and ours.equals(theirs)) or self.to_list() == other.to_list()

    def __repr__(self) -> str:
        return f"Labels({quote(self._labels, 3)})"

    def to_list(self) -> list[Hashable]:
        """The labels, with None for a missing one, as NaN is not equal to itself."""
        if isinstance(self._labels, tuple):
            return list(self._labels)
        index = self._labels.to_flat_index()
        return [None if missing else label for label, missing in zip(index, index.isna(), strict=True)]

    def order_in(self, other: "Labels", argument: str, owner: str, may_reorder: bool) -> np.ndarray:
        """Where each of these labels of `owner` lies among the `other` labels, those of `argument`."""
        ours, theirs = self.to_list(), other.to_list()
        places, known = {label: place for place, label in enumerate(theirs)}, set(ours)
        if known != places.keys():
            unknown = [label for label in places if label not in known]
            missing = [label for label in dict.fromkeys(ours) if label not in places]
            faults = [f"has {quote(unknown, 3)}"] * bool(unknown) + [f"lacks {quote(missing, 3)}"] * bool(
                missing
            )
            raise ValueError(
                f"{argument} has another index than {owner}: it {' and '.join(faults)}. {_BY_HAND}"
            )
        if len(known) < max(len(ours), len(theirs)):
            raise ValueError(
                f"{argument} has the index of {owner} in another order, and the labels "
                f"{quote(_repeated(ours) or _repeated(theirs), 3)} are duplicated. Make the index unique, or "
                "use .to_numpy() to match them by position."
            )
        # After `reset_index`, 0, 1, 2, ... are no longer the labels that the other index holds.
        if not may_reorder or _are_positions(ours) or _are_positions(theirs):
            raise ValueError(f"{argument} has the samples' index in another order than {owner}. {_BY_HAND}")
        return np.array([places[label] for label in ours])


# The labels of an array's rows and columns, with None for an axis that has none; empty if neither has.
Axes = tuple[Labels | None, ...]


def axes_of(data: Any, argument: str) -> Axes:
    """The labels of `data`. The series in a mapping or a list must all have one index."""
    if is_plain(data):
        return ()
    if isinstance(data, list | tuple):
        has_index = bool(data) and index_of(data[0]) is not None
        return (None, _shared_index(list(enumerate(data)), "row", argument)) if has_index else ()
    names, index = column_names(data), index_of(data)
    rows = None if index is None else Labels(index)
    if isinstance(data, Mapping):
        rows = _shared_index(columns_of(data) or [], "column", argument)
    return (rows, Labels(names)) if names is not None else () if rows is None else (rows,)


class Layout:
    """The labels of one call's samples, to which its other arguments are matched.

    Attributes:
        argument: The name of the argument that holds the samples.
        shape: Its shape.
        names: Its column names, if it is a table that has them.
        name: Its own name, if it is one series that has one.
    """

    def __init__(self, data: Any, argument: str, shape: tuple[int, ...]) -> None:
        self.argument, self.shape, self._data = argument, shape, data
        self.axes = axes_of(data, argument)
        self.names: Names | None = None
        self.name: Hashable | None = None
        # For each axis, the first argument that has labels there.
        self._known: dict[int, tuple[Labels, str]] = {}
        if not is_plain(data):
            self._known = {axis: (x, argument) for axis, x in enumerate(self.axes) if x is not None}
            if len(self.axes) == 2 and (columns := self.axes[1]) is not None:
                self.names = tuple(columns.to_list())
            elif (series := series_of(data)) is not None and series.name != "":
                self.name = series.name

    def align(self, array: Any, axes: Axes, argument: str, first_axis: int = 0) -> Any:
        """A per-sample `array` in the samples' order. Its `axes` are theirs from `first_axis` on."""
        for axis, labels in enumerate(axes):
            if labels is None:
                continue
            known, owner = self._known.setdefault(first_axis + axis, (labels, argument))
            if known is not labels and known != labels:
                # If the samples have no labels, either of two arguments might be the one in their order.
                array = array.take(known.order_in(labels, argument, owner, owner == self.argument), axis)
        return array

    def per_column(self, data: Any, argument: str, default: float | None = None) -> Any:
        """`data` as an array in the order of the columns. `default` stands for names that it leaves out."""
        entries = named_entries(data, argument)
        names = self.names if self.name is None else (self.name,)
        if entries is not None:
            if not _are_positions(list(entries)) or (names and not entries.keys().isdisjoint(names)):
                array = self._by_name(entries, names, argument, default)
                return array if self.name is None else array[0]
            data = list(entries.values())
        array = as_array(data, argument)
        if self.names is not None and np.ndim(array):
            self.check_order(
                f"{argument} cannot be matched by position", f"Give {argument} as a dict too, or pass"
            )
        return array

    def orders(self) -> list[np.ndarray]:
        """Where each column lies in a result: in its own place, or where JAX sorts it if it is in a dict."""
        own = np.arange(math.prod(self.shape[1:]))
        if (keys := _sorted_keys(self._data)) is None:
            return [own]
        places = {key: place for place, key in enumerate(keys)}
        return [own, np.array([places[key] for key in self._data])]

    def check_order(self, consequence: str, remedy: str) -> None:
        """Refuse a mapping of columns that JAX may have rebuilt with its keys sorted.

        Its columns need not be tracers then: `vmap` also rebuilds the arguments that it does not map.
        """
        keys = _sorted_keys(self._data)
        if keys is not None and len(keys) > 1 and keys == list(self._data) and is_transformed():
            raise ValueError(
                f"{self.argument} is a dict, whose keys jit, vmap and grad sort, so {consequence}. {remedy} "
                f"{self.argument} as a collections.OrderedDict, which keeps its order."
            )

    def _by_name(
        self, entries: dict[Hashable, Any], names: Names | None, argument: str, default: float | None
    ) -> Any:
        if names is None:
            raise ValueError(
                f"{argument} has names but values has none, so {quote(list(entries), 3)} cannot be matched. "
                f"Pass values as a data frame or a dict of columns, or {argument} as a list or an array in "
                "the order of the columns."
            )
        _check_unique(names, "values")
        known = set(names)
        unknown = [label for label in entries if label not in known]
        missing = [name for name in names if name not in entries] if default is None else []
        if unknown or missing:
            faults = [f"names {quote(unknown)}, which values lacks"] * bool(unknown)
            faults += [f"has no entry for {quote(missing)}"] * bool(missing)
            raise ValueError(f"{argument} {', and '.join(faults)}. The columns of values are {quote(names)}.")
        numbers = [as_number(entries.get(name, default), f"{argument}[{quote([name])}]") for name in names]
        return as_array(numbers, argument)


def named_entries(data: Any, argument: str) -> dict[Hashable, Any] | None:
    """The entries of a mapping, a Series, a record or a table of one row, by name; None for other data."""
    if (entries := entries_of(data, argument)) is None:
        return None
    _check_unique([name for name, _ in entries], argument)
    return dict(entries)


def _shared_index(parts: list[tuple[Hashable, Any]], kind: str, argument: str) -> Labels | None:
    indexed = [(name, Labels(index)) for name, part in parts if (index := index_of(part)) is not None]
    if not indexed:
        return None
    first, shared = indexed[0]
    for name, labels in indexed[1:]:
        if labels != shared:
            # No part has a better claim than another to set the order of the weights, so this raises.
            shared.order_in(
                labels, f"{kind} {quote([name])} of {argument}", f"{kind} {quote([first])}", False
            )
    return shared


def _check_unique(names: Sequence[Hashable], argument: str) -> None:
    if twice := _repeated(names):
        raise ValueError(f"{argument} has {quote(twice)} more than once, so names cannot be matched.")


def _repeated(labels: Sequence[Hashable]) -> list[Hashable]:
    return [label for label, count in collections.Counter(labels).items() if count > 1]


def _are_positions(labels: list[Any]) -> bool:
    """Whether these are 0, 1, 2, ..., which pandas gives to data that has no labels."""
    return bool(labels) and all(
        isinstance(label, int | np.integer) and label == place for place, label in enumerate(labels)
    )


def _sorted_keys(data: Any) -> list[Any] | None:
    """The keys of a mapping in the order that JAX would give them; None if JAX would not reorder `data`."""
    if not isinstance(data, Mapping) or isinstance(data, collections.OrderedDict):
        return None
    try:
        return sorted(data)
    except TypeError:
        return None
