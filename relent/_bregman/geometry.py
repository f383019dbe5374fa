"""A regularizer paired with a domain, and the mirror map that projections and learners share."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from relent._base import default_tolerance, finite_or_zero, pytree
from relent._bregman.arrays import DENSE_LIMIT, all_finite, clip
from relent._bregman.ball import euclidean_onto_ball, power_onto_ball
from relent._bregman.dense import dense_image
from relent._bregman.domains import Ball, Domain, Polytope, Simplex, tolerance_for
from relent._bregman.image import Image, Limits, score_limits, unless
from relent._bregman.polytope import onto_polytope
from relent._bregman.powers import Power
from relent._bregman.regularizers import Euclidean, Mahalanobis, Potential, Regularizer
from relent._bregman.simplex import onto_simplex, rescaled
from relent._dual import Options
from relent._failure import Status, is_ok, isolate

DEFAULT_MAX_STEPS = 500


def check_pair(regularizer: Any, domain: Any) -> None:
    """Refuse arguments of the wrong kind, such as a class in place of an instance."""
    if not isinstance(regularizer, Euclidean | Power | Mahalanobis | Potential):
        raise TypeError(f"regularizer must be one such as bregman.NegativeEntropy(), not {regularizer!r}.")
    if domain is not None and not isinstance(domain, Domain):
        raise TypeError(f"domain must be None or one such as bregman.Simplex(), not {domain!r}.")


def fit(regularizer: Regularizer, like: Array) -> Regularizer:
    """`regularizer.prepare(like)`, after checking that their sizes agree."""
    if regularizer.dimension not in (None, len(like)):
        raise ValueError(
            f"The regularizer has {regularizer.dimension} coordinates, but the point has {len(like)}."
        )
    return regularizer.prepare(like)


@pytree
class Geometry:
    """A prepared regularizer and domain, with the `status` that they show without a search."""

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
        regularizer, domain = fit(regularizer, like), None if domain is None else domain.prepare(like)
        status = unless(regularizer.is_valid(), Status.INVALID_INPUT)
        if domain is not None:
            limits = Geometry(regularizer, domain, status).limits(like)
            empty = domain.is_empty(*limits)
            if isinstance(regularizer, Power):
                empty |= (regularizer.generator.a <= 0) & _forces_zero(domain, limits)
            status = unless(
                domain.is_valid() & is_ok(status), Status.INVALID_INPUT, unless(~empty, Status.INFEASIBLE)
            )
        return Geometry(*isolate(is_ok(status), (regularizer, domain)), status)

    def limits(self, like: Array) -> Limits:
        """The range of each coordinate by itself, within the regularizer's own domain."""
        limits = (-math.inf, math.inf) if self.domain is None else self.domain.limits
        lower, upper = (jnp.zeros_like(like) + limit for limit in limits)
        return jnp.where(lower < 0, 0, lower) if isinstance(self.regularizer, Power) else lower, upper

    def contains(self, x: Array, dtype: DTypeLike) -> Array:
        """Whether `x` is finite and lies in the domain, up to a rounding to `dtype`."""
        return all_finite(x) if self.domain is None else self.domain.contains(x, tolerance_for(x, dtype))

    def mirror(self, score: Array, guess: Array, options: Options | None = None) -> Image:
        """The minimizer of `R(x) − θ·x` over the domain, where `θ = score + origin` is not NaN.

        A `Potential` is searched from `guess`. The status is `INVALID_INPUT` if no minimizer exists; it does
        not include `self.status`.
        """
        regularizer, options = self.regularizer, options or default_options(score)
        if isinstance(regularizer, Mahalanobis | Potential):
            return dense_image(regularizer, self.domain, score, guess, options)
        if isinstance(regularizer, Euclidean):
            image = self._separable(None, score / (2 * regularizer.scale), options)
            return image._replace(score=regularizer.score(image.point))
        assert isinstance(regularizer, Power)
        return self._separable(regularizer, score, options)

    def project(self, y: Array, options: Options) -> Image:
        """`mirror` at the score of `y`, avoiding scores where it can. Its own score is not to be used."""
        regularizer, domain, solved = self.regularizer, self.domain, jnp.int32(Status.SOLVED.value)
        if domain is None:
            return Image(y, y, solved)
        if isinstance(regularizer, Euclidean):
            return self._separable(None, y, options)
        if isinstance(regularizer, Power) and not isinstance(domain, Simplex | Ball | Polytope):
            x = clip(y, *self.limits(y))
            stuck = (regularizer.generator.a <= 1) & jnp.any((y == 0) & (x > 0))
            return Image(x, x, unless(~stuck, Status.INFEASIBLE))
        if is_softmax(regularizer, domain):
            assert isinstance(domain, Simplex)
            return rescaled(y, jnp.asarray(domain.total))
        return self.mirror(regularizer.score(y), y, options)

    def stability(self, x: Array, score: Array, shift: Array) -> Array:
        """`D(x, y)`, where `x` has the score `score` and `y` has `score − shift`; `inf` if none does."""
        regularizer = self.regularizer
        if isinstance(regularizer, Power):
            return regularizer.stability(x, score, shift)
        if not isinstance(regularizer, Potential):
            return regularizer.dual_norm(x, shift) ** 2 / 2
        image = Geometry(regularizer, None, self.status).mirror(score - shift, x)
        exists = is_ok(image.status)
        return jnp.where(exists, regularizer.divergence(x, jnp.where(exists, image.point, x)), jnp.inf)

    def interior(self, like: Array) -> Array:
        """A point inside a `Potential`'s own domain: the one it names, or the first obvious one that is."""
        potential, zeros = self.regularizer, jnp.zeros_like(like)
        if not isinstance(potential, Potential):
            return zeros
        if potential.interior is not None:
            return potential.interior
        lower, upper = self.limits(like)
        middle = jnp.clip(finite_or_zero(lower / 2 + upper / 2), lower, upper)
        middle = zeros + self.domain.total / len(like) if isinstance(self.domain, Simplex) else middle
        candidates = jnp.stack([middle, zeros, zeros + 0.5 / len(like), zeros + 1, middle + 1, zeros - 1])
        return candidates[jnp.argmax(jax.vmap(potential.admits)(candidates))]

    def _separable(self, power: Power | None, score: Array, options: Options) -> Image:
        """The mirror map of `power`, or for None that of `‖x‖²/2`."""
        domain, limits = self.domain, self.limits(score)
        if isinstance(domain, Simplex):
            return onto_simplex(power, domain, limits, score)
        if isinstance(domain, Polytope):
            return onto_polytope(power, domain, limits, score, options)
        if isinstance(domain, Ball):
            radius = jnp.asarray(domain.radius)
            return (
                euclidean_onto_ball(radius, score) if power is None else power_onto_ball(power, radius, score)
            )
        if power is None:
            x = clip(score, *limits)
            return Image(x, x, unless(all_finite(x), Status.INVALID_INPUT))
        score = clip(score, *score_limits(power, limits))
        exists = all_finite(power.point(score))
        power, score, (lower, upper) = isolate(exists, (power, score, limits))
        x = power.point(score)
        # Only rounding can cross the limits here, so the derivatives stay those of `x`.
        x += jax.lax.stop_gradient(jnp.clip(x, lower, upper) - x)
        return Image(x, score, unless(exists, Status.INVALID_INPUT))


def is_softmax(regularizer: Regularizer, domain: Domain | None) -> bool:
    """Whether the pair is known, while tracing, to be entropy on a plain simplex."""
    entropy = isinstance(regularizer, Power) and regularizer.generator.is_kl
    return entropy and isinstance(domain, Simplex) and domain.is_plain


def default_options(like: Array, start: Array | None = None) -> Options:
    """The solvers' options for the dtype of `like`."""
    return Options(default_tolerance(like), DEFAULT_MAX_STEPS, start)


def _forces_zero(domain: Domain, limits: Limits) -> Array:
    """Whether every non-negative point of `domain` plainly has a zero coordinate."""
    lower, upper = limits
    if isinstance(domain, Ball):
        return jnp.asarray(domain.radius <= 0)
    full = (jnp.sum(lower) >= domain.total) & jnp.any(lower == 0) if isinstance(domain, Simplex) else False
    return jnp.any(upper <= 0) | full
