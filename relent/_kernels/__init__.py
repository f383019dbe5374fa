"""Passes over the samples. Only this package knows a fold, a block size or a platform."""

from relent._kernels.axis import Axis
from relent._kernels.fusion import batches_itself, inside_loop, stored
from relent._kernels.placement import float64_device, on_one_device, ready_to_share
from relent._kernels.rows import Rows, over_rows, sum_each
from relent._kernels.running import RunningSoftmax, add_exactly
from relent._kernels.table import column_sums, sum_over_blocks
from relent._kernels.tilted import equal_base_weights, exponent, power_sums, tilted_moments
from relent._kernels.vector import all_finite, vector_sums
