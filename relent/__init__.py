"""Reweight samples as little as possible, so that expectations meet targets."""

from relent import bregman, gaussian, online, search
from relent.duality import dual_value, log_partition, rate_function
from relent.errors import SolveError
from relent.generators import KL, Alpha, Bounded, ChiSquared, Generator, Hellinger, Logit, ReverseKL
from relent.reporting import Report, report
from relent.reweight import maximize, solve, temper, tilt
from relent.solution import Solution
from relent.status import Status
from relent.targets import Between

__all__ = [
    "KL",
    "Alpha",
    "Between",
    "Bounded",
    "ChiSquared",
    "Generator",
    "Hellinger",
    "Logit",
    "Report",
    "ReverseKL",
    "Solution",
    "SolveError",
    "Status",
    "bregman",
    "dual_value",
    "gaussian",
    "log_partition",
    "maximize",
    "online",
    "rate_function",
    "report",
    "search",
    "solve",
    "temper",
    "tilt",
]
