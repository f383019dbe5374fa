"""Minimum relative entropy in closed form: a Gaussian tilted by a quadratic reward."""

from relent._gaussian import Gaussian, Quadratic, Tilted, log_partition, maximize, rate_function, solve, tilt

__all__ = ["Gaussian", "Quadratic", "Tilted", "log_partition", "maximize", "rate_function", "solve", "tilt"]
