"""Minimum relative entropy in closed form: a Gaussian tilted by a quadratic reward."""

from relent.gaussian.distribution import Gaussian
from relent.gaussian.quadratic import Quadratic
from relent.gaussian.tilted import Tilted
from relent.gaussian.verbs import log_partition, maximize, rate_function, solve, tilt

__all__ = ["Gaussian", "Quadratic", "Tilted", "log_partition", "maximize", "rate_function", "solve", "tilt"]
