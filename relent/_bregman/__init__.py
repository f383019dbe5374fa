"""Regularizers, domains and their solvers, behind `relent.bregman`."""

from relent._bregman.domains import Ball, Box, Domain, Polytope, Simplex
from relent._bregman.explain import Diagnosis
from relent._bregman.geometry import Geometry, check_pair, is_softmax
from relent._bregman.powers import LogBarrier, NegativeEntropy, Tsallis
from relent._bregman.projection import Projection, divergence, project
from relent._bregman.regularizers import Euclidean, Mahalanobis, Potential, Regularizer
