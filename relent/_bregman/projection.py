"""The divergence between two points, and the projection of one onto a domain."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from relent._base import is_traced, pytree
from relent._bregman.domains import Domain
from relent._bregman.explain import Diagnosis
from relent._bregman.geometry import Geometry, check_pair, prepared
from relent._bregman.minimizer import effort_for
from relent._bregman.regularizers import Regularizer
from relent._data import (
    as_float,
    as_vector,
    call_precisely,
    call_wide,
    explained,
    finished,
    fits_float32,
    may_be_rounding,
    needs_float64,
    owned,
    read_effort,
    working_dtype,
)
from relent._dual import Options
from relent._failure import (
    OnFailure,
    check_on_failure,
    first_failure,
    is_ok,
    isolate,
    known_failure,
    spoil,
    verdict,
)
from relent._kernels import stored

_stored = jax.jit(stored)


@pytree
class Projection:
    """The result of `project`.

    Attributes:
        point: The projection, `(d,)`.
        status: A `relent.Status`.
        multiplier: For a `Polytope`, the `λ` with `∇R(point) = ∇R(y) + λ·matrix` wherever the box does not
            bind. It is positive where a row's lower limit binds. None for other domains.
        certificate: For an empty `Polytope`, weights `c` on its rows such that `c·matrix·x` stays below what
            the row limits demand, for every `x` in the box and the regularizer's own domain. Else zeros.
    """

    point: Array
    status: Array
    multiplier: Array | None = None
    certificate: Array | None = None

    @property
    def ok(self) -> Array:
        """Whether `point` is the projection."""
        return is_ok(self.status)


def divergence(regularizer: Regularizer, x: Any, y: Any) -> Array:
    """The Bregman divergence `D(x, y) = R(x) − R(y) − ∇R(y)·(x − y)` between two `(d,)` points.

    Except for a `Potential`, it keeps its relative precision when the points are close. It is `inf` if `x`
    is outside the regularizer's own domain, and NaN if `y` is or if the regularizer is not valid.

    >>> from relent import bregman
    >>> print(f"{bregman.divergence(bregman.NegativeEntropy(), [1, 0], [0.5, 0.5]):.4f}")
    0.6931
    """
    check_pair(regularizer, None)
    x, y = as_vector(x, "x"), as_vector(y, "y")
    if x.shape != y.shape:
        raise ValueError(f"x and y must have one shape, not {x.shape} and {y.shape}.")
    return call_precisely(_divergence, regularizer, x, y)


def project(
    regularizer: Regularizer,
    domain: Domain | None,
    y: Any,
    *,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    on_failure: OnFailure = "raise",
) -> Projection:
    """The Bregman projection: the `x` in `domain` with the least `D(x, y)`.

    The result has the dtype of `y`. It is differentiable in `y` and in the parameters of the regularizer
    and the domain, forward and reverse, to second order, with the binding constraints held fixed.

    Args:
        regularizer: `R`.
        domain: A convex set, or None for no constraint.
        y: `(d,)`, in the regularizer's own domain. Under `NegativeEntropy` its zeros stay zero.
        tolerance: The relative residual at which a `Polytope`'s rows count as met, and at which the dense
            solver stops. The default follows the dtype. Other pairings are solved to rounding.
        max_steps: The most Newton steps for those solvers. The default is 500.
        on_failure: `"raise"` raises `relent.SolveError` if the status is concrete, and otherwise acts as
            `"nan"`, which gives a NaN point. `"base"` gives `y`, with zero derivatives. An empty domain is
            `INFEASIBLE`; NaN, or a `y` outside the regularizer's own domain, is `INVALID_INPUT`.

    >>> from relent import bregman
    >>> bregman.project(bregman.Euclidean(), bregman.Simplex(), [1.0, 0.5, -1.0]).point.tolist()
    [0.75, 0.25, 0.0]
    """
    check_pair(regularizer, domain)
    check_on_failure(on_failure)
    y = as_vector(y, "y")
    arguments, to_base = (regularizer, domain, y, *read_effort(tolerance, max_steps)), on_failure == "base"
    if wide := needs_float64(*arguments):
        result = call_wide(_compiled(to_base, True), *arguments)
    if not wide or may_be_rounding(result.status, domain):
        result = _compiled(to_base, False)(*(_kept(*arguments) if is_traced(arguments) else arguments))
    if on_failure != "raise":
        return finished(result)
    if known_failure(result.status):
        raise explained(result.status, result, _cause, regularizer, domain, y, wide=wide)
    return result


def _kept(regularizer: Regularizer, domain: Domain | None, *others: Any) -> tuple[Any, ...]:
    """Traced arguments that will read the same in every kernel. A plain call need not pay for that."""
    return *_stored((regularizer, domain)), *owned(others)


def _cause(failed: Projection, regularizer: Regularizer, domain: Domain | None, y: ArrayLike) -> str:
    diagnosis = Diagnosis(regularizer, domain)
    fault = diagnosis.of_pair(y) or diagnosis.of_point(y, "y")
    return fault or diagnosis.of_search(int(failed.status), failed.certificate)


@jax.jit
def _divergence(regularizer: Regularizer, x: Array, y: Array) -> Array:
    dtype = working_dtype(x, y)
    x, y = stored((as_float(x, dtype), as_float(y, dtype)))
    regularizer = prepared(regularizer, y)
    return jnp.where(regularizer.admits(y) & regularizer.is_valid(), regularizer.divergence(x, y), jnp.nan)


@functools.cache
def _compiled(to_base: bool, narrowed: bool) -> Callable[..., Projection]:
    """`project`. A `narrowed` one computes in float64 for a caller who gets the result in float32."""

    @jax.jit
    def projection(
        regularizer: Regularizer,
        domain: Domain | None,
        y: Array,
        tolerance: Array | None,
        max_steps: Array | None,
    ) -> Projection:
        y = as_float(y)
        geometry = Geometry.of(regularizer, domain, y)
        status = first_failure(verdict(valid=geometry.regularizer.admits(y)), geometry.status)
        posed, point = isolate(is_ok(status), (geometry, y))
        found = posed.project(point, _effort(y, tolerance, max_steps, wanted=is_ok(status)))
        status = first_failure(status, found.status)
        if narrowed:
            status = first_failure(status, verdict(valid=fits_float32(found.point)))
        ok = is_ok(status)
        if to_base:
            point = jnp.where(ok, found.point, jax.lax.stop_gradient(y))
            multiplier = None if found.multiplier is None else jnp.where(ok, found.multiplier, 0)
        else:
            point, multiplier = spoil(ok, (found.point, found.multiplier), (regularizer, domain, y))
        return Projection(point=point, status=status, multiplier=multiplier, certificate=found.certificate)

    return projection


def _effort(y: Array, tolerance: Array | None, max_steps: Array | None, wanted: Array) -> Options:
    """The user's effort. A problem that is not `wanted` gets no steps, so as not to hold up its batch."""
    effort = effort_for(y, tolerance, max_steps)
    return replace(effort, max_steps=jnp.where(wanted, effort.max_steps, jnp.int32(0)))
