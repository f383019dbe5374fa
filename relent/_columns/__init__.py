"""The samples' values, as the few operations through which the solvers see them."""

from relent._columns.compensated import precise_dot
from relent._columns.dense import Dense
from relent._columns.protocol import Columns, Values
from relent._columns.vector import Vector
