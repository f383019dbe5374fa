"""Bregman divergences, and projections onto simplices, boxes, balls and polytopes."""

from relent.bregman.domains import Ball, Box, Domain, Polytope, Simplex
from relent.bregman.powers import LogBarrier, NegativeEntropy, Tsallis
from relent.bregman.projection import Projection, divergence, project
from relent.bregman.regularizers import Euclidean, Mahalanobis, Potential, Regularizer

__all__ = [
    "Ball",
    "Box",
    "Domain",
    "Euclidean",
    "LogBarrier",
    "Mahalanobis",
    "NegativeEntropy",
    "Polytope",
    "Potential",
    "Projection",
    "Regularizer",
    "Simplex",
    "Tsallis",
    "divergence",
    "project",
]
