"""Gaussians tilted by quadratic rewards, behind `relent.gaussian`."""

from relent._gaussian.distribution import Gaussian, assemble, entropy_of
from relent._gaussian.factors import (
    check_full_size,
    cholesky,
    covariance_factor,
    identity_like,
    invert_factor,
    like_rows,
    log_determinant,
    matrix_product,
    matvec,
    scatter_matrix,
    whiten,
)
from relent._gaussian.projection import Projected, project
from relent._gaussian.quadratic import Quadratic, substitute
from relent._gaussian.tilted import Tilted
from relent._gaussian.verbs import log_partition, maximize, maximize_roughly, rate_function, solve, tilt
