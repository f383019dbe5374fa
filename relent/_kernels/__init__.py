"""Passes over the samples. Only this package knows a fold, a block size or a platform."""

from relent._kernels.axis import Axis
from relent._kernels.design import Design, DesignSums, Line, over_design
from relent._kernels.fusion import apart, batches_itself, inside_loop, stored
from relent._kernels.linear import fused_spread
from relent._kernels.matrix import diagonal_of, inverse, short_sum
from relent._kernels.placement import float64_device, on_one_device, ready_to_share
from relent._kernels.rows import Rows, max_each, over_rows, sum_each
from relent._kernels.running import RunningSoftmax, add_exactly
from relent._kernels.table import sum_over_blocks, where_subsamples_pay
from relent._kernels.tilted import FILLERS, Kind, Samples, exponent, tilted_weights
from relent._kernels.vector import all_finite, vector_sums
