"""Gaussians tilted by quadratic rewards, behind `relent.gaussian`."""

from relent._gaussian.checks import as_floats, is_weak
from relent._gaussian.distribution import Gaussian, assemble, entropy_of
from relent._gaussian.quadratic import Quadratic, substitute
from relent._gaussian.tilted import Tilted
from relent._gaussian.verbs import log_partition, maximize, maximize_roughly, rate_function, solve, tilt
