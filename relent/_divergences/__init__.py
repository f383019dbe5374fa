"""Convex generators `f`, which define f-divergences and separable Bregman divergences."""

from relent._divergences.alpha import KL, Alpha, ChiSquared, Hellinger, ReverseKL
from relent._divergences.base import Divergence
from relent._divergences.bounded import Bounded, Logit
from relent._divergences.custom import Generator
from relent._divergences.extended import Extended
from relent._divergences.square import Square
