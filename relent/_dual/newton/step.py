"""The Newton step, which is a small quadratic program when multipliers have signs to keep."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from relent._base import divide, gram, iterate, matmul, record, when
from relent._dual.hessian import Factor, upper_root

# A long step stops just short of where a multiplier changes sign, which its model does not cover.
_SHORT_OF_KINK = 0.999


@record
class Gradient:
    """The dual's gradient in `λ`: how far each mean lies below its `lower` and its `upper` limit.

    The dual has a kink where a range's multiplier is 0, and its slopes there span the two. `upper=None`
    stands for equalities.
    """

    lower: Array
    upper: Array | None

    def at(self, multiplier: Array) -> Array:
        """The slope at a multiplier of this sign, and at zero the least one."""
        if self.upper is None:
            return self.lower
        least = jnp.clip(0, self.lower, self.upper)
        return jnp.where(multiplier > 0, self.lower, jnp.where(multiplier < 0, self.upper, least))

    def gain(self, multiplier: Array, step: Array) -> Array:
        """The first-order gain of the dual over a step, across any kinks and without cancellation."""
        before, after = self.at(multiplier), self.at(multiplier + step)
        return jnp.sum(step * after + jnp.where(before == after, 0, multiplier * (after - before)))


def newton_step(factor: Factor, multiplier: Array, gradient: Gradient, ill_conditioned: Array) -> Array:
    """The `p` that maximizes `gradient.gain(λ, p) − |root · (scale·p)|² / 2`."""
    scale = factor.scale
    if gradient.upper is None:
        return cho_solve((factor.root, False), gradient.lower / scale) / scale
    start = multiplier * scale
    step = _active_set(factor.root, start, gradient.lower / scale, gradient.upper / scale, ill_conditioned)
    return jnp.where(start + step == 0, -multiplier, step / scale)


@record
class _ActiveSet:
    """A step, and the `sign` that each multiplier is taken to have, or 0 if it is held at zero."""

    step: Array
    sign: Array
    done: Array
    moves: Array


def _active_set(root: Array, start: Array, lower: Array, upper: Array, ill_conditioned: Array) -> Array:
    """The step with ranges. Every move improves the model, so stopping early still gives an ascent."""
    hessian, equality = gram(root), lower == upper

    def product(step: Array) -> Array:
        return matmul(root.T, matmul(root, step))

    def wanted_signs(step: Array) -> Array:
        here, taken = start + step, product(step)
        return jnp.sign(
            jnp.where(here != 0, here, Gradient(lower=lower - taken, upper=upper - taken).at(here))
        )

    def improve(state: _ActiveSet) -> _ActiveSet:
        here, sign = start + state.step, state.sign
        slope = jnp.where(sign < 0, upper, lower) - product(state.step)
        move = _solve_free(root, hessian, (sign != 0) | equality, slope, ill_conditioned)
        crosses = ~equality & (sign * (here + move) < 0)
        room = jnp.where(crosses, divide(-here, move), 1)
        # Either stop where the first multiplier reaches zero, or go on and hold all that cross at zero.
        first, projected = jnp.min(room) * move, jnp.where(crosses, -here, move)

        def worth(move: Array) -> Array:
            return jnp.sum(jnp.where(move == 0, 0, move * slope)) - jnp.sum(matmul(root, move) ** 2) / 2

        project = worth(projected) > worth(first)
        stopped = crosses & (project | (room <= jnp.min(room)))
        step = jnp.where(stopped, -start, state.step + jnp.where(project, projected, first))
        full, wanted = ~jnp.any(crosses), wanted_signs(step)
        done = full & jnp.all(equality | (wanted == sign) | (wanted == 0))
        return _ActiveSet(
            step=step,
            sign=jnp.where(full, wanted, jnp.where(stopped, 0, sign)),
            done=done,
            moves=state.moves + 1,
        )

    # Enough for each multiplier to enter and to leave, and a few more.
    zero, most_moves = jnp.zeros_like(start), 2 * len(start) + 8
    first = _ActiveSet(step=zero, sign=wanted_signs(zero), done=jnp.array(False), moves=jnp.int32(0))
    return iterate(lambda state: ~state.done & (state.moves < most_moves), improve, first).step


def _solve_free(root: Array, hessian: Array, free: Array, right: Array, ill_conditioned: Array) -> Array:
    """Solve in the `free` entries: by Cholesky's method, or by QR if `hessian` has too few digits."""
    fixed = jnp.diag(jnp.where(free, 0, jnp.ones_like(right)))
    factor = upper_root(jnp.where(free[:, None] & free[None], hessian, fixed))
    stacked = jnp.concatenate([jnp.where(free[None], root, 0), fixed])
    factor = when(ill_conditioned, lambda: jnp.linalg.qr(stacked, mode="r"), factor)
    return cho_solve((factor, False), jnp.where(free, right, 0))


def longest_step(multiplier: Array, step: Array, gradient: Gradient) -> Array:
    """How many times `step` can be taken, at least once, before a multiplier of a range changes sign."""
    if gradient.upper is None:
        return jnp.full((), jnp.inf, step.dtype)
    shrinks = (gradient.lower != gradient.upper) & (multiplier * jnp.sign(step) < 0)
    return jnp.maximum(jnp.min(jnp.where(shrinks, divide(-multiplier, step) * _SHORT_OF_KINK, jnp.inf)), 1)
