"""What a learner remembers between rounds.

These are named tuples, as all of optax's states are: its tree utilities and checkpoint libraries expect that.
"""

from typing import Any, NamedTuple

from jax import Array

from relent._failure import is_ok


class Ledger(NamedTuple):
    """FTRL's dual point `anchor − η·(total + carry)`.

    Attributes:
        anchor: The score of the start.
        total: The sum of the losses so far.
        carry: What rounding has dropped from `total`, so that late losses still count in float32.
        multiplier: The last projection's multipliers on a polytope, to start the next from.
    """

    anchor: Array
    total: Array
    carry: Array
    multiplier: Array | None


class Tuning(NamedTuple):
    """The self-tuning step.

    Attributes:
        first: The first iterate, at which losses are measured.
        span: About the largest divergence from it within the domain.
        gaps: The sum of the rounds' gaps.
        inverse_step: `1/η`, or 0 until a loss has told the coordinates apart.
    """

    first: Array
    span: Array
    gaps: Array
    inverse_step: Array


class LearnerState(NamedTuple):
    """A learner's optax state. A bad step changes only `status` and `failures`.

    Attributes:
        point: The iterate, shaped like the parameters. NaN if the learner could not start.
        score: The iterate in dual coordinates, flat. It stays finite where a weight underflows.
        count: Steps taken. Schedules receive it, so their first argument is 0.
        status: `SOLVED`, or the `relent.Status` of the first failure.
        failures: How many steps were skipped.
        started: Whether the start was valid. If not, every step fails.
        ledger: FTRL's sums, or None.
        tuning: The self-tuning step's sums, or None.
    """

    point: Any
    score: Array
    count: Array  # type: ignore[assignment]
    status: Array
    failures: Array
    started: Array
    ledger: Ledger | None
    tuning: Tuning | None

    @property
    def ok(self) -> Array:
        """Whether the start and every step so far were good."""
        return is_ok(self.status)
