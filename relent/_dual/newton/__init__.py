"""The solver for several multipliers: Newton's method on the dual."""

from relent._dual.newton.bfgs import subsample_stride
from relent._dual.newton.constrained import solve_constrained
from relent._dual.newton.iterate import Iterate, hessian_centre, reweigh
from relent._dual.newton.solve import solve_by_bfgs, solve_columns
from relent._dual.newton.step import Gradient
