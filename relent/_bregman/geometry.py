"""A regularizer paired with a domain: all that projections and learners ask of the two."""

import math
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from relent._base import finite_or_zero, record
from relent._bregman.arrays import DENSE_LIMIT, clip
from relent._bregman.dense import dense_minimizer
from relent._bregman.domains import Ball, Domain, Polytope, Simplex, tolerance_for
from relent._bregman.extent import far_point
from relent._bregman.linear import linear_minimizer
from relent._bregman.minimizer import Limits, Minimizer, effort_for
from relent._bregman.powers import Power
from relent._bregman.regularizers import Euclidean, Mahalanobis, Potential, Regularizer
from relent._bregman.separable import separable_minimizer
from relent._bregman.simplex import rescaled
from relent._dual import Options
from relent._failure import first_failure, is_ok, isolate, verdict
from relent._kernels import all_finite


def check_pair(regularizer: object, domain: object) -> None:
    """Refuse arguments of the wrong kind, such as a class in place of an instance."""
    if not isinstance(regularizer, Euclidean | Power | Mahalanobis | Potential):
        raise TypeError(f"regularizer must be one such as bregman.NegativeEntropy(), not {regularizer!r}.")
    if domain is not None and not isinstance(domain, Domain):
        raise TypeError(f"domain must be None or one such as bregman.Simplex(), not {domain!r}.")


def is_softmax(regularizer: Regularizer, domain: Domain | None) -> bool:
    """Whether the pair is known, while tracing, to be entropy on a plain simplex."""
    plain = isinstance(domain, Simplex) and domain.is_plain
    return plain and isinstance(regularizer, Power) and regularizer.generator.is_kl


def prepared(regularizer: Regularizer, like: Array) -> Regularizer:
    """`regularizer.prepare(like)`, after checking that their sizes agree."""
    if regularizer.dimension not in (None, len(like)):
        raise ValueError(
            f"The regularizer has {regularizer.dimension} coordinates, but the point has {len(like)}."
        )
    return regularizer.prepare(like)


@record
class Geometry:
    """A prepared regularizer and domain, with the `status` that they show without a search.

    The statuses that its methods return do not include that one.
    """

    regularizer: Regularizer
    domain: Domain | None
    status: Array

    @staticmethod
    def of(regularizer: Regularizer, domain: Domain | None, like: Array) -> "Geometry":
        """The pair for points with the shape and dtype of `like`. If it fails, it passes no derivative."""
        if isinstance(regularizer, Potential | Mahalanobis) and len(like) > DENSE_LIMIT:
            raise ValueError(
                f"{type(regularizer).__name__} factors a dense Hessian, so it takes at most {DENSE_LIMIT} "
                f"coordinates, not {len(like)}. The other regularizers have no limit."
            )
        regularizer, domain = prepared(regularizer, like), None if domain is None else domain.prepare(like)
        valid, empty = regularizer.is_valid(), jnp.array(False)
        if domain is not None:
            limits = _limits(regularizer, domain, like)
            valid, empty = domain.is_valid() & valid, domain.is_empty(*limits)
            if isinstance(regularizer, Power):
                empty |= (regularizer.generator.a <= 0) & _forces_zero(domain, limits)
        status = verdict(valid=valid, infeasible=empty)
        regularizer, domain = isolate(is_ok(status), (regularizer, domain))
        return Geometry(regularizer=regularizer, domain=domain, status=status)

    @property
    def is_positive(self) -> bool:
        """Whether the regularizer is a `Power`: its coordinates are not negative, and may underflow."""
        return isinstance(self.regularizer, Power)

    def zero_multiplier(self) -> Array | None:
        """A multiplier for `mirror` to start from, or None if the domain has no rows."""
        return jnp.zeros_like(self.domain.row_limits[0]) if isinstance(self.domain, Polytope) else None

    def contains(self, x: Array, dtype: DTypeLike) -> Array:
        """Whether `x` is finite and lies in the domain, up to a rounding to `dtype`."""
        return all_finite(x) if self.domain is None else self.domain.contains(x, tolerance_for(x, dtype))

    def centred(self, costs: Array) -> Array:
        """On a simplex, each row of `costs` less its least. That moves no minimizer, and saves digits."""
        return costs - jnp.min(costs, axis=-1, keepdims=True) if isinstance(self.domain, Simplex) else costs

    def mirror(self, score: Array, guess: Array, multiplier: Array | None = None) -> Minimizer:
        """The minimizer of `R(x) − θ·x` over the domain, where `θ = score + origin` is not NaN.

        A `Potential` is searched from `guess`, and a polytope from `multiplier`. The status is
        `INVALID_INPUT` if no minimizer exists.
        """
        return self._mirror(score, guess, replace(effort_for(score), start=multiplier))

    def minimum(self, like: Array) -> tuple[Minimizer, Array]:
        """The minimizer of `R` over the domain, and the score of `θ = 0`, which maps to it."""
        score = jnp.zeros_like(like) - self.regularizer.origin
        return self.mirror(score, self._interior(like)), score

    def admit(self, x: Array, dtype: DTypeLike) -> tuple[Minimizer, Array]:
        """`x`, which was given in `dtype`, as a minimizer, and the score that maps to it.

        The status is `INVALID_INPUT` unless `x` lies in the domain and strictly inside the regularizer's own.
        """
        regularizer = self.regularizer
        valid = regularizer.admits(x) & all_finite(regularizer.score(x)) & self.contains(x, dtype)
        x, status = isolate(valid, x), verdict(valid=valid)
        score = regularizer.score(x)
        if jnp.finfo(dtype).bits > 16:
            return Minimizer(point=x, score=score, status=status), score
        # Half precision leaves a point visibly outside the domain.
        found = self.mirror(score, x)
        return replace(found, status=first_failure(status, found.status)), score

    def project(self, y: Array, effort: Options) -> Minimizer:
        """`mirror` at the score of `y`, avoiding scores where it can. Its own score is not to be used."""
        regularizer, domain, limits = self.regularizer, self.domain, self._limits(y)
        if domain is None:
            return Minimizer(point=y, score=y, status=verdict())
        if isinstance(regularizer, Euclidean):
            return separable_minimizer(None, domain, limits, y, effort)
        if isinstance(regularizer, Power) and not isinstance(domain, Simplex | Ball | Polytope):
            x = clip(y, *limits)
            leaves_zero = (regularizer.generator.a <= 1) & jnp.any((y == 0) & (x > 0))
            return Minimizer(point=x, score=x, status=verdict(infeasible=leaves_zero))
        if isinstance(domain, Simplex) and is_softmax(regularizer, domain):
            return rescaled(y, jnp.asarray(domain.total))
        return self._mirror(regularizer.score(y), y, effort)

    def stability(self, x: Array, score: Array, shift: Array) -> Array:
        """`D(x, y)`, where `x` has the score `score` and `y` has `score − shift`; `inf` if none does."""
        regularizer = self.regularizer
        if isinstance(regularizer, Power):
            return regularizer.stability(x, score, shift)
        if not isinstance(regularizer, Potential):
            return regularizer.dual_norm(x, shift) ** 2 / 2
        y = replace(self, domain=None).mirror(score - shift, x)
        exists = is_ok(y.status)
        return jnp.where(exists, regularizer.divergence(x, jnp.where(exists, y.point, x)), jnp.inf)

    def minimize_linear(self, cost: Array, inside: Array) -> tuple[Array, Array]:
        """A minimizer of `cost·x` and a status, which is `INVALID_INPUT` if there is no least value.

        The domain is cut to the closure of a separable regularizer's own. `inside` is any point of it.
        """
        return linear_minimizer(self.domain, self._limits(cost), self.is_positive, cost, inside)

    def far_from(self, x: Array) -> Array:
        """A point of the domain far from `x`, or one that is a typical distance away if none is known."""
        return far_point(self.domain, self._limits(x), self.is_positive, x)

    def _limits(self, like: Array) -> Limits:
        return _limits(self.regularizer, self.domain, like)

    def _mirror(self, score: Array, guess: Array, effort: Options) -> Minimizer:
        regularizer, domain = self.regularizer, self.domain
        if isinstance(regularizer, Mahalanobis | Potential):
            return dense_minimizer(regularizer, domain, score, guess, effort)
        if isinstance(regularizer, Euclidean):
            y = score / (2 * regularizer.scale)
            found = separable_minimizer(None, domain, self._limits(y), y, effort)
            return replace(found, score=regularizer.score(found.point))
        return separable_minimizer(cast(Power, regularizer), domain, self._limits(score), score, effort)

    def _interior(self, like: Array) -> Array:
        """A point inside a `Potential`'s own domain: the one it names, or the first obvious one that is."""
        potential, zeros = self.regularizer, jnp.zeros_like(like)
        if not isinstance(potential, Potential):
            return zeros
        if potential.interior is not None:
            return potential.interior
        lower, upper = self._limits(like)
        middle = jnp.clip(finite_or_zero(lower / 2 + upper / 2), lower, upper)
        middle = zeros + self.domain.total / len(like) if isinstance(self.domain, Simplex) else middle
        candidates = jnp.stack([middle, zeros, zeros + 0.5 / len(like), zeros + 1, middle + 1, zeros - 1])
        return candidates[jnp.argmax(jax.vmap(potential.admits)(candidates))]


def _limits(regularizer: Regularizer, domain: Domain | None, like: Array) -> Limits:
    """The range of each coordinate by itself, within the regularizer's own domain."""
    limits = (-math.inf, math.inf) if domain is None else domain.limits
    lower, upper = (jnp.zeros_like(like) + limit for limit in limits)
    return jnp.where(lower < 0, 0, lower) if isinstance(regularizer, Power) else lower, upper


def _forces_zero(domain: Domain, limits: Limits) -> Array:
    """Whether every non-negative point of `domain` plainly has a zero coordinate."""
    lower, upper = limits
    if isinstance(domain, Ball):
        return jnp.asarray(domain.radius <= 0)
    full = (jnp.sum(lower) >= domain.total) & jnp.any(lower == 0) if isinstance(domain, Simplex) else False
    return jnp.any(upper <= 0) | full
