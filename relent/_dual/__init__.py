"""The dual problem and its solvers. `objective` states the mathematics, and `solve` chooses a solver."""

from relent._dual.attempt import has_attempt
from relent._dual.derivative import differentiable
from relent._dual.envelope import least_cost, log_partition_at
from relent._dual.goal import Goal
from relent._dual.goals import Greedy, Radius, Size, SubjectTo, Target, Tilt, map_target, target_of
from relent._dual.measure import Measure, base_measure
from relent._dual.newton import solve_columns
from relent._dual.normalizer import encloses_mass, has_pole, normalize
from relent._dual.objective import dual
from relent._dual.options import DEFAULT_MAX_STEPS, Noise, Options, Stage
from relent._dual.problem import Outcome, Point, Problem
from relent._dual.solve import solve_dual
