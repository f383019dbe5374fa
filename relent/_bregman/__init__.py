"""Regularizers, domains and their solvers, behind `relent.bregman`."""

from relent._bregman.arrays import all_finite, as_coordinates, fits_float32, norm, slack
from relent._bregman.domains import Ball, Box, Domain, Polytope, Simplex
from relent._bregman.explain import pair_fault, point_fault, search_fault
from relent._bregman.geometry import Geometry, check_pair, default_options, is_softmax
from relent._bregman.image import Image, unless
from relent._bregman.linear import minimize_linear
from relent._bregman.plain import call, call_wide, explained, may_be_rounding, needs_float64
from relent._bregman.polytope import typical_size
from relent._bregman.powers import LogBarrier, NegativeEntropy, Power, Tsallis
from relent._bregman.projection import Projection, divergence, project
from relent._bregman.regularizers import Euclidean, Mahalanobis, Potential, Regularizer
