"""The Newton step when multipliers have signs to keep: a small quadratic program."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from relent._base import divide, gram, iterate, matmul, when
from relent._dual.hessian import upper_root


class Need(NamedTuple):
    """The least and the most by which each mean may rise. `most=None` stands for `most = least`."""

    least: Array
    most: Array | None

    def toward(self, sign: Array) -> Array:
        """The rise that a multiplier of this sign calls for: at zero, the least that is needed."""
        if self.most is None:
            return self.least
        return jnp.where(
            sign > 0, self.least, jnp.where(sign < 0, self.most, jnp.clip(0, self.least, self.most))
        )

    def gain(self, multiplier: Array, step: Array) -> Array:
        """The change of `Σ min(λ·least, λ·most)` over a step, without cancellation."""
        before, after = self.toward(multiplier), self.toward(multiplier + step)
        return jnp.sum(step * after + jnp.where(before == after, 0, multiplier * (after - before)))


class _ActiveSet(NamedTuple):
    step: Array
    sign: Array
    done: Array
    moves: Array


def model_step(root: Array, scale: Array, multiplier: Array, need: Need, careful: Array) -> Array:
    """The `p` that maximizes `need.gain(λ, p) − |root · (scale·p)|² / 2`.

    With ranges this is an active-set method. Every move improves the model, so stopping early still
    gives an ascent direction. If `careful`, the Gram matrix of `root` is too ill-conditioned to use.
    """
    if need.most is None:
        return cho_solve((root, False), need.least / scale) / scale
    least, most, start = need.least / scale, need.most / scale, multiplier * scale
    hessian, equality = gram(root), least == most

    def solve(free: Array, right: Array) -> Array:
        fixed = jnp.diag(jnp.where(free, 0, jnp.ones_like(right)))
        factor = upper_root(jnp.where(free[:, None] & free[None], hessian, fixed))
        stacked = jnp.concatenate([jnp.where(free[None], root, 0), fixed])
        factor = when(careful, lambda: jnp.linalg.qr(stacked, mode="r"), factor)
        return cho_solve((factor, False), jnp.where(free, right, 0))

    def pull(step: Array) -> Array:
        return matmul(root.T, matmul(root, step))

    def wanted_signs(step: Array) -> Array:
        here, pulled = start + step, pull(step)
        return jnp.sign(jnp.where(here != 0, here, Need(least - pulled, most - pulled).toward(here)))

    def improve(state: _ActiveSet) -> _ActiveSet:
        here, sign = start + state.step, state.sign
        slope = jnp.where(sign < 0, most, least) - pull(state.step)
        move = solve((sign != 0) | equality, slope)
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
        return _ActiveSet(step, jnp.where(full, wanted, jnp.where(stopped, 0, sign)), done, state.moves + 1)

    zero = jnp.zeros_like(start)
    first = _ActiveSet(zero, wanted_signs(zero), jnp.array(False), jnp.int32(0))
    step = iterate(lambda state: ~state.done & (state.moves < 2 * len(start) + 8), improve, first).step
    return jnp.where(start + step == 0, -multiplier, step / scale)


def longest_step(multiplier: Array, step: Array, need: Need) -> Array:
    """How many times `step` can be taken, at least once, before a multiplier of a range changes sign."""
    if need.most is None:
        return jnp.full((), jnp.inf, step.dtype)
    shrinks = (need.least != need.most) & (multiplier * jnp.sign(step) < 0)
    return jnp.maximum(jnp.min(jnp.where(shrinks, divide(-multiplier, step) * 0.999, jnp.inf)), 1)
