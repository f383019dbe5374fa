"""The divergence between two points, and the projection of one onto a domain."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import pytree
from relent._bregman.arrays import as_vector, fits_float32
from relent._bregman.domains import Domain
from relent._bregman.explain import pair_fault, point_fault, search_fault
from relent._bregman.geometry import Geometry, check_pair, default_options, fit
from relent._bregman.image import unless
from relent._bregman.plain import call_precisely, call_wide, explained, may_be_rounding, needs_float64
from relent._bregman.regularizers import Regularizer
from relent._data import as_float, as_number, finished, is_traced, owned
from relent._failure import (
    OnFailure,
    SolveError,
    Status,
    check_on_failure,
    concrete,
    is_ok,
    isolate,
    known_failure,
    spoil,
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
    tolerance: Any = None,
    max_steps: Any = None,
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
        max_steps: The most Newton steps for those solvers.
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
    tolerance = None if tolerance is None else as_number(tolerance, "tolerance")
    max_steps = None if max_steps is None else as_number(max_steps, "max_steps")
    arguments, to_base = (regularizer, domain, y, tolerance, max_steps), on_failure == "base"
    if wide := needs_float64(*arguments):
        result = call_wide(_compiled(to_base, True), *arguments)
    if not wide or may_be_rounding(result.status, domain):
        result = _compiled(to_base, False)(*(_settled(*arguments) if is_traced(arguments) else arguments))
    if on_failure != "raise":
        return finished(result)
    if known_failure(result.status):
        failed = concrete(result)
        raise SolveError(explained(wide, _fault, *concrete(arguments[:3]), failed), failed)
    return result


def _settled(regularizer: Regularizer, domain: Domain | None, *others: Any) -> tuple[Any, ...]:
    """Traced arguments that will read the same in every kernel. A plain call need not pay for that."""
    return *_stored((regularizer, domain)), *owned(others)


def _fault(regularizer: Regularizer, domain: Domain | None, y: Any, failed: Projection) -> str:
    fault = pair_fault(regularizer, domain, y) or point_fault(regularizer, y, "y")
    return fault or search_fault(regularizer, domain, int(failed.status), failed.certificate)


@jax.jit
def _divergence(regularizer: Regularizer, x: Array, y: Array) -> Array:
    dtype = max((as_float(x).dtype, as_float(y).dtype), key=lambda dtype: dtype.itemsize)
    x, y = stored((as_float(x, dtype), as_float(y, dtype)))
    regularizer = fit(regularizer, y)
    return jnp.where(regularizer.admits(y) & regularizer.is_valid(), regularizer.divergence(x, y), jnp.nan)


@functools.cache
def _compiled(to_base: bool, narrowed: bool) -> Callable[..., Projection]:
    @jax.jit
    def projection(
        regularizer: Regularizer, domain: Domain | None, y: Array, tolerance: Any, max_steps: Any
    ) -> Projection:
        y = as_float(y)
        geometry, options = Geometry.of(regularizer, domain, y), default_options(y)
        if tolerance is not None:
            options = options._replace(tolerance=as_float(tolerance, y.dtype))
        if max_steps is not None:
            options = options._replace(max_steps=jnp.minimum(as_float(max_steps), 1e9).astype(jnp.int32))
        status = unless(geometry.regularizer.admits(y), Status.INVALID_INPUT, geometry.status)
        # A problem that is already known to fail must not hold up the rest of a batch.
        options = options._replace(max_steps=jnp.where(is_ok(status), options.max_steps, jnp.int32(0)))
        posed, point = isolate(is_ok(status), (geometry, y))
        image = posed.project(point, options)
        status = jnp.where(is_ok(status), image.status, status)
        if narrowed:
            status = unless(fits_float32(image.point) | ~is_ok(status), Status.INVALID_INPUT, status)
        ok, answer = is_ok(status), (image.point, image.multiplier)
        if to_base:
            multiplier = None if image.multiplier is None else jnp.where(ok, image.multiplier, 0)
            answer = jnp.where(ok, image.point, jax.lax.stop_gradient(y)), multiplier
        else:
            answer = spoil(ok, answer, (regularizer, domain, y))
        return Projection(answer[0], status, answer[1], image.certificate)

    return projection
