"""Passes over the samples. Only this package knows a fold, a block size or a platform."""

from relent._kernels.axis import Axis
from relent._kernels.cpu import (
    EVEN_SPLIT,
    FOLD,
    UNROLLED_ROW,
    along_row,
    batches_itself,
    float64_device,
    on_one_device,
    ready_to_share,
    sum_over_blocks,
    tuned_for_cpu,
    weighted_column_sums,
)
from relent._kernels.fusion import stored
from relent._kernels.rows import Rows, sum_each
from relent._kernels.running import add_exactly, map_running_sums
from relent._kernels.vector import all_finite, vector_sums
