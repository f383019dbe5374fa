"""Gaussians in closed form: tilted by a quadratic reward, or projected onto a trust region."""

from relent._gaussian import (
    Gaussian,
    Projected,
    Quadratic,
    Tilted,
    log_partition,
    maximize,
    project,
    rate_function,
    solve,
    tilt,
)

__all__ = [
    "Gaussian",
    "Projected",
    "Quadratic",
    "Tilted",
    "log_partition",
    "maximize",
    "project",
    "rate_function",
    "solve",
    "tilt",
]
