"""Statuses, the exception, and what a failed problem returns."""

from relent._failure.derivatives import isolate, mask_tangent, spoil
from relent._failure.errors import OnFailure, SolveError, check_on_failure, failure, known_failure
from relent._failure.status import Status, first_failure, is_ok, verdict
