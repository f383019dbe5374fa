"""Passes over the samples. Only this package knows a fold, a block size or a platform."""

from relent._kernels.axis import Axis
from relent._kernels.cpu import (
    CACHE_BLOCK,
    EVEN_SPLIT,
    FOLD,
    SHORT_ROW,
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
from relent._kernels.fusion import stored, sum_together
from relent._kernels.rows import Rows, sum_each
