"""Solvers for one multiplier."""

from relent._dual.scalar.general import RaySolution, answer_on_ray, endpoints, solve_general
from relent._dual.scalar.halley import DivergenceEquation, KLEquation, MeanEquation
from relent._dual.scalar.kl import solve_kl
from relent._dual.scalar.pooled import PooledRenyiEquation
from relent._dual.scalar.ray import DualPoint, Ends, Equation, Evaluation, Moments, Ray, Residual
