"""Reweight samples as little as possible, so that expectations meet targets."""

from relent import bregman, gaussian, online, search
from relent._divergences import (
    KL,
    Alpha,
    Bounded,
    ChiSquared,
    Divergence,
    Generator,
    Hellinger,
    Logit,
    ReverseKL,
)
from relent._failure import SolveError, Status
from relent._reweighting import (
    Between,
    Report,
    Solution,
    dual_value,
    log_partition,
    maximize,
    rate_function,
    report,
    solve,
    temper,
    tilt,
)

__version__ = "0.1.0"

__all__ = [
    "KL",
    "Alpha",
    "Between",
    "Bounded",
    "ChiSquared",
    "Divergence",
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
