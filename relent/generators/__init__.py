"""Convex generators `f`, which define f-divergences and separable Bregman divergences."""

from relent.generators.alpha import KL, Alpha, ChiSquared, Hellinger, ReverseKL
from relent.generators.base import Divergence
from relent.generators.bounded import Bounded, Logit
from relent.generators.custom import Generator

__all__ = [
    "KL", "Alpha", "Bounded", "ChiSquared", "Divergence", "Generator", "Hellinger", "Logit", "ReverseKL",
]  # fmt: skip
