"""Data as users hold it: containers, labels, dtypes and buffers."""

from relent._data.arrays import as_array, as_kept, as_number, quote, shorten
from relent._data.calls import (
    call,
    call_precisely,
    call_wide,
    explained,
    fits_float32,
    may_be_rounding,
    needs_float64,
)
from relent._data.dtypes import as_float, cast_floats, is_weak, working_dtype
from relent._data.effort import read_effort
from relent._data.labels import Axes, Labels, Layout, axes_of, named_entries
from relent._data.precision import finished, in_float64, loses_precision, narrowed, owned
from relent._data.tables import Names, is_plain
from relent._data.vectors import (
    as_coordinates,
    as_floats,
    as_vector,
    count_parameters,
    flatten,
    is_list_of_numbers,
    unflatten,
)
