"""Bregman divergences, and projections onto simplices, boxes, balls and polytopes."""

from relent._bregman import (
    Ball,
    Box,
    Domain,
    Euclidean,
    LogBarrier,
    Mahalanobis,
    NegativeEntropy,
    Polytope,
    Potential,
    Projection,
    Regularizer,
    Simplex,
    Tsallis,
    divergence,
    project,
)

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
