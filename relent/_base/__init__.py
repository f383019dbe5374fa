"""Pytrees, guarded arithmetic, control flow, derivative rules and the scalar root-finder."""

from relent._base.arithmetic import (
    divide,
    epsilon,
    exp,
    finite_or_zero,
    gram,
    huge,
    log,
    log_of_mass,
    log_or_minus_inf,
    matmul,
    tiny,
)
from relent._base.compensated import leading_bits, two_sum
from relent._base.derivatives import dense, is_zero, partial_jvp, with_derivative
from relent._base.loops import iterate, rarely, when
from relent._base.records import Portable, pytree, record, select, static
from relent._base.root import Probe, Root, default_tolerance, find_root
from relent._base.series import alpha_series
from relent._base.tracing import (
    concrete,
    eagerly,
    holds_tracer,
    is_traced,
    is_tracer,
    is_transformed,
    without_closure,
)
