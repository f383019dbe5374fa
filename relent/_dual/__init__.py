"""The dual problem behind every verb: its solvers and its one derivative rule."""

from relent._dual.columns import solve_columns
from relent._dual.implicit import differentiable
from relent._dual.measure import Measure, base_measure, combine
from relent._dual.problem import (
    Goal,
    Noise,
    Options,
    Outcome,
    Point,
    Problem,
    Radius,
    Size,
    Stage,
    Target,
    Tilt,
)
from relent._dual.solve import solve_dual
from relent._dual.weighing import encloses_mass, has_pole, normalize
