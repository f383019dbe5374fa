"""What a mirror map returns, and the effort that it may spend."""

from jax import Array

from relent._base import record
from relent._dual import Options

# The least and the largest value of each coordinate.
Limits = tuple[Array, Array]

# Generous, since Newton's method may need a step for each limit that starts or stops binding.
_DEFAULT_MAX_STEPS = 500


@record
class Minimizer:
    """The minimizer of `R(x) − θ·x` over a domain. On failure it holds anything, and passes no derivative.

    Attributes:
        point: The minimizer.
        score: Its score, exact even where a coordinate underflows.
        status: A `Status`.
        multiplier: One per row of a polytope, positive where the lower limit binds.
        certificate: One per row of a polytope: the combination of rows that shows it to be empty.
    """

    point: Array
    score: Array
    status: Array
    multiplier: Array | None = None
    certificate: Array | None = None


def effort_for(like: Array, tolerance: Array | None = None, max_steps: Array | None = None) -> Options:
    """How hard the solvers for polytopes and for dense regularizers try. None stands for the default."""
    return Options.of(like, tolerance, _DEFAULT_MAX_STEPS if max_steps is None else max_steps)
