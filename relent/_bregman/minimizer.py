"""What a mirror map returns, and the effort that it may spend."""

from jax import Array

from relent._base import default_tolerance, record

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


@record
class Effort:
    """How hard the solvers for polytopes and for dense regularizers try.

    Attributes:
        tolerance: The relative residual that counts as solved.
        max_steps: The most Newton steps.
        start: A polytope's multipliers to start from, or None.
    """

    tolerance: Array | float
    max_steps: Array | int
    start: Array | None = None


def default_effort(like: Array, start: Array | None = None) -> Effort:
    """The default for the dtype of `like`."""
    return Effort(tolerance=default_tolerance(like), max_steps=_DEFAULT_MAX_STEPS, start=start)
