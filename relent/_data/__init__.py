"""Data as users hold it: containers, labels, dtypes and buffers."""

from relent._data.arrays import as_array, as_float, as_kept, as_number, cast_floats, quote, shorten
from relent._data.labels import Axes, Labels, Layout, axes_of, named_entries
from relent._data.precision import finished, in_float64, is_traced, loses_precision, owned
from relent._data.tables import Names, is_plain
