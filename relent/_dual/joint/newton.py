"""Newton's method on all the optimality conditions at once.

The design `Z` has a row of ones, then any reward, then the columns, each less an anchor. The scores are
`θ·Z`, and the conditions are that `Z π` meet a target: 1 for the mass, and the columns' own. Their
Jacobian is the Hessian `H = Z diag(h) Zᵀ`. The reward's equation is that the divergence be the radius.
"""

import dataclasses
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._base import epsilon, iterate, record, tiny
from relent._divergences import Divergence
from relent._dual.goals import Target
from relent._dual.measure import Measure
from relent._dual.newton import Gradient
from relent._dual.options import Options
from relent._dual.primal import Primal, divergence_terms, primal_of
from relent._kernels import Design, DesignSums, Line, diagonal_of, inverse, short_sum

# After this many steps, the safeguarded solvers are the better bet.
_MOST_STEPS = 25
# A step that does not raise the dual is cut to this share.
_RETREAT = 0.4
# The reward's multiplier keeps at least this share of itself in a step.
_LEAST_SHARE = 0.25
# The dual's value may seem to fall by this many roundings.
_ROUNDINGS = 200
# The last step needs no Hessian of its own. It may be this share of `√tolerance` long, as its error is its
# square; or, if it could cross a kink, so many tolerances.
_LAST_SMOOTH_STEP, _LAST_STEP = 1 / 20, 4
# A density within this many tolerances of a limit counts as on it, so that an edge makes `H` singular.
_ON_LIMIT = 30


@record
class Standing:
    """The last point that was accepted, and the Hessian of the last that was tried.

    Attributes:
        theta: `θ`, whose first entry is measured from the generator's origin.
        step: The step to try from it.
        dual: The Lagrangian there.
        sums: Those of the point tried, among which is `H`.
        inverse: That of `H + diag(softness)` in the multipliers that are free to move, and 0 in the others.
        converged: Whether the point tried was accepted, and `step` is the last.
    """

    theta: Array
    step: Array
    dual: Array
    sums: DesignSums
    inverse: Array
    converged: Array

    @property
    def hessian(self) -> Array:
        return cast(Array, self.sums.second)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conditions:
    """The optimality conditions. `target` has an entry for each row of the design, and 0 for the reward's."""

    design: Design
    measure: Measure
    generator: Divergence
    target: Target
    radius: Array | None
    options: Options

    def unit(self, index: int) -> np.ndarray:
        return np.eye(1, len(self.target.lower), index, self.target.lower.dtype)[0]

    def primal(self, theta: Array) -> Primal:
        return primal_of(self.generator, self.measure, self.design.scores(theta))

    def weigh(self, scores: Array, base: Array) -> list[Array]:
        """`π`; and except under KL, where the sums of `π` give them, `h` and `μ f(ξ)`."""
        generator, kind = self.generator, self.measure.kind if self.generator.is_kl else "linear"
        measure = Measure(weights=base, log_weights=base, kind=kind)
        primal = primal_of(generator, measure, scores)
        if generator.is_kl:
            return [primal.weights]
        (lower, upper), margin = generator.limits, _ON_LIMIT * self.options.tolerance
        free = primal.density > lower + (0 if generator.forbids_zero(margin) is True else margin)
        free &= primal.density < upper * (1 - margin)
        h = jnp.where(free, primal.hessian_weights, 0)
        return [primal.weights, h, divergence_terms(generator, measure, primal)]

    def divergence(self, theta: Array, sums: DesignSums) -> Array:
        """`Σ μ f(ξ)`."""
        return short_sum(theta * sums.first) + (1 - sums.first[0]) if sums.cost is None else sums.cost

    def residuals(self, theta: Array, sums: DesignSums) -> tuple[Array, Array]:
        """Each condition's miss, and the size that makes it relative. The reward's is the divergence's."""
        miss, size = jnp.abs(self.miss(theta, sums.first)), cast(Array, sums.spread)
        size = size if self.target.soft is None else size + jnp.abs(self.target.soft * theta)
        if self.radius is None:
            return miss, size
        # Under KL, the divergence is a difference of terms near 1.
        excess = (
            jnp.abs(self.divergence(theta, sums) - self.radius) + 2 * epsilon(miss) * self.generator.is_kl
        )
        reward = self.unit(1) > 0
        return jnp.where(reward, excess, miss), jnp.where(reward, self.radius + jnp.sqrt(self.radius), size)

    def miss(self, theta: Array, sums: Array) -> Array:
        """The dual's gradient, where `Z π` is `sums`."""
        target = self.target
        taken = sums if target.soft is None else sums + target.soft * theta
        upper = None if target.upper is None else target.upper - taken
        return Gradient(lower=target.lower - taken, upper=upper).at(theta)

    def solve(self, start: Array, wanted: Array) -> tuple[Standing, Array]:
        """Where the search ends, with its last step still to take, and the number of steps.

        The multipliers in `start` are tried as a step from zero, so that bad ones are cut back.
        """
        max_steps = jnp.minimum(self.options.max_steps, _MOST_STEPS)

        def going(state: tuple[Standing, Array]) -> Array:
            last, steps = state
            return wanted & ~last.converged & (steps < max_steps) & ((steps == 0) | jnp.any(last.step != 0))

        def advance(state: tuple[Standing, Array]) -> tuple[Standing, Array]:
            last, steps = state
            here, is_sound = self._expand(last.theta + last.step)
            accepted = is_sound & self._improves(last, here)
            return replace(
                here,
                theta=jnp.where(accepted, here.theta, last.theta),
                step=jnp.where(accepted, here.step, _RETREAT * last.step),
                dual=jnp.where(accepted, here.dual, last.dual),
                converged=accepted & here.converged,
            ), steps + 1

        # Constants that are not uniform take no kernel to make.
        identity = jnp.asarray(np.eye(len(start), dtype=start.dtype))
        ones, zero = jnp.asarray(self.unit(0)), jnp.zeros((), start.dtype)
        first = Standing(
            theta=-self.generator.origin * ones,
            step=start,
            dual=zero,
            sums=DesignSums(
                first=ones,
                second=identity,
                spread=ones if isinstance(self.design, Line) else None,
                cost=None if self.generator.is_kl else zero,
            ),
            inverse=identity,
            converged=jnp.array(False),
        )
        return iterate(going, advance, (first, jnp.int32(0)))

    def _expand(self, theta: Array) -> tuple[Standing, Array]:
        """One pass at `theta`, Newton's step from there, and whether the Hessian is fit to give it."""
        generator, target, ones = self.generator, self.target, self.unit(0)
        sums = self.design.moments(theta, self.weigh)
        if generator.is_kl:
            # Here the best `ν` has a closed form.
            mass = sums.first[0]
            theta, sums = theta - ones * jnp.log(mass), jax.tree.map(lambda x: x * (1 / mass), sums)
        miss, costs = (
            self.miss(theta, sums.first),
            theta * sums.first if sums.cost is None else ones * sums.cost,
        )
        costs += (theta + generator.origin * ones) * miss
        dual = short_sum(costs if target.soft is None else costs + target.soft * theta**2 / 2)

        inverted, is_sound = self._invert(cast(Array, sums.second), theta, miss)
        step = short_sum(inverted * miss[None])
        if self.radius is not None:
            step, pull = _to_radius(
                self.radius - dual - short_sum(step * miss) / 2, theta[1], step, inverted[1]
            )
            miss += pull * self.unit(1)
        if sums.spread is None:
            converged = short_sum(step * miss) <= self._last_step**2
        else:
            misses, sizes = self.residuals(theta, sums)
            converged = jnp.all(misses <= self.options.tolerance * sizes) & self._stays(theta, step, sums)
        if target.upper is not None:
            side = jnp.where(theta == 0, miss, theta)
            step = jnp.where(
                (target.lower < target.upper) & (jnp.sign(side) * (theta + step) < 0), -theta, step
            )
        return Standing(
            theta=theta, step=step, dual=dual, sums=sums, inverse=inverted, converged=converged
        ), is_sound

    def _stays(self, theta: Array, step: Array, sums: DesignSums) -> Array:
        """Whether the scores hardly move as `step` is taken and they are rounded anew, so `sums` hold."""
        squares = diagonal_of(cast(Array, sums.second))
        moves = (jnp.abs(step) + epsilon(step) * jnp.abs(theta)) * jnp.sqrt(squares / squares[0])
        return short_sum(moves) * jnp.maximum(squares[0], 1) <= _LAST_STEP * self.options.tolerance

    @property
    def _last_step(self) -> Array:
        tolerance, is_smooth = self.options.tolerance, self.generator.is_kl and self.target.upper is None
        return _LAST_SMOOTH_STEP * jnp.sqrt(tolerance) if is_smooth else _LAST_STEP * tolerance

    def _invert(self, hessian: Array, theta: Array, miss: Array) -> tuple[Array, Array]:
        """The inverse, and whether it has kept half of the dtype's digits and no square has underflowed."""
        target, kept = self.target, None
        hessian = hessian if target.soft is None else hessian + jnp.diag(target.soft)
        if target.upper is not None:
            free = (target.lower == target.upper) | (theta != 0) | (miss != 0)
            kept = free[:, None] & free[None]
            hessian = jnp.where(kept, hessian, np.eye(len(theta), dtype=theta.dtype))
        inverted, diagonal = inverse(hessian), diagonal_of(hessian)
        inflation = diagonal * diagonal_of(inverted)
        is_sound = (inflation > 0.5) & (inflation < epsilon(theta) ** -0.5) & (diagonal > tiny(theta) ** 0.75)
        return inverted if kept is None else jnp.where(kept, inverted, 0), jnp.all(is_sound)

    def _improves(self, last: Standing, here: Standing) -> Array:
        """Whether the dual rose. With a radius, the bound `(radius − dual) / η` on the reward must fall."""
        dual = here.dual + _ROUNDINGS * epsilon(here.dual) * (1 + jnp.abs(here.dual))
        if self.radius is None:
            return dual >= last.dual
        return (self.radius - dual) * last.theta[1] <= (self.radius - last.dual) * here.theta[1]


def _to_radius(room: Array, eta: Array, step: Array, column: Array) -> tuple[Array, Array]:
    """`step + s·column` and `s`, at which a quadratic model of the divergence is the radius.

    `step` would bring the mean reward to its anchor, where the divergence is `room` below the radius. Raising
    that mean by `s` adds `η·s + s²·column[1] / 2`, so that `η²` rises by `2·room·column[1]`.
    """
    anchored = eta + step[1]
    after = jnp.sqrt(jnp.maximum(anchored**2 + 2 * room * column[1], (_LEAST_SHARE * eta) ** 2))
    rise = (after - anchored) / column[1]
    return step + rise * column, rise
