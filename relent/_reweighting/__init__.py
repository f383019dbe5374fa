"""The reweighting interface: from a call to a dual problem, and from its answer to a `Solution`."""

from relent._reweighting.between import Between
from relent._reweighting.duality import dual_value, log_partition, rate_function
from relent._reweighting.reporting import Report, report
from relent._reweighting.solution import Solution
from relent._reweighting.verbs import maximize, solve, temper, tilt
