"""Passes over a design `Z`: a row of ones above `k` rows of values, with the samples innermost."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import matmul, record
from relent._kernels.axis import Axis
from relent._kernels.cpu import DESIGN_BLOCK, NARROW_DESIGN, tuned_for_cpu
from relent._kernels.fusion import apart, stored
from relent._kernels.rows import Rows, over_rows

T = TypeVar("T")
# From the scores and an array of base weights: `π`, and then either nothing or `h` and some costs.
Weigh = Callable[[Array, Array], list[Array]]

# Beyond so many blocks' worth of samples, one reduction of them all is slower than a product. From the
# second number, cutting them into blocks repays its compiling.
_WHOLE_BLOCKS, _LEAST_BLOCKS = 4, 16


@record
class DesignSums:
    """Sums over the samples, or None for those that a pass does not take.

    Attributes:
        first: `Z π`.
        second: `Z diag(h) Zᵀ`, where `h` is `π` unless it is given.
        spread: `|Z| π`.
        cost: The sum of any costs.
    """

    first: Array
    second: Array | None = None
    spread: Array | None = None
    cost: Array | None = None


class Design:
    """`Z`, from parts of its rows of values. In `base`, the `filler` stands for no weight."""

    def __init__(self, parts: list[Array], base: Array, filler: float, axis: Axis) -> None:
        self._base, self._axis = base, axis
        self._array = jnp.concatenate([jnp.ones_like(parts[0][:1]), *parts])

    def scores(self, theta: Array) -> Array:
        """`θ·Z`."""
        return self._scores(theta)

    def moments(self, theta: Array, weigh: Weigh) -> DesignSums:
        """The sums that Newton's step needs."""
        weights, *others = weigh(self._scores(theta), self._base)
        second = self._total(self._second(others[0] if others else weights))
        return replace(self._first(weights, others) if others else DesignSums(first=second[0]), second=second)

    def check(self, theta: Array, weigh: Weigh) -> DesignSums:
        """The sums that a test of convergence needs."""
        weights, *others = weigh(self._scores(theta), self._base)
        spread = self._total(jnp.sum(jnp.abs(self._array) * weights[..., None, :], axis=-1))
        return replace(self._first(weights, others), spread=spread)

    def _scores(self, theta: Array) -> Array:
        return matmul(theta, self._array)

    def _total(self, sums: Array) -> Array:
        return self._axis.across(sums)

    def _first(self, weights: Array, others: list[Array]) -> DesignSums:
        # Weights that two sums share would be stored once for each row of the design.
        first = self._total(jnp.sum(self._array * apart(weights)[..., None, :], axis=-1))
        return DesignSums(first=first, cost=self._total(others[1].sum(-1)) if others else None)

    def _second(self, h: Array) -> Array:
        design, weighted = self._array, self._array * h[..., None, :]

        def product() -> Array:
            return matmul(weighted, design.T) if design.ndim == 2 else jax.vmap(matmul)(weighted, design.mT)

        def reduction() -> Array:
            return jnp.sum(weighted[..., None, :] * design[..., None, :, :], axis=-1)

        is_narrow = design.shape[-2] * design.dtype.itemsize <= NARROW_DESIGN
        is_short = h.shape[-1] <= _WHOLE_BLOCKS * DESIGN_BLOCK
        return tuned_for_cpu(reduction if is_narrow and is_short else product, product, h)


class _Blocks(Design):
    """A long design on CPU, as `(blocks, m, size)`. Only blocks are shared out among the cores."""

    def __init__(self, parts: list[Array], base: Array, filler: float, axis: Axis) -> None:
        def cut(x: Array, fill: float) -> Array:
            padded = jnp.pad(x, ((0, 0), (0, -len(base) % DESIGN_BLOCK)), constant_values=fill)
            return padded.reshape(len(x), -1, DESIGN_BLOCK).swapaxes(0, 1)

        self._length, self._base = len(base), cut(base[None], filler)[:, 0]
        self._array = stored(
            jnp.concatenate([jnp.ones_like(self._base)[:, None], *(cut(x, 0) for x in parts)], 1)
        )

    def scores(self, theta: Array) -> Array:
        return self._scores(theta).reshape(-1)[: self._length]

    def _scores(self, theta: Array) -> Array:
        return jnp.sum(theta[None, :, None] * self._array, axis=1)

    def _total(self, sums: Array) -> Array:
        return sums.sum(0)


class Line(Design):
    """A design with one row of values. One pass takes every sum, so it needs no `check`."""

    def __init__(self, parts: list[Array], base: Array, filler: float, axis: Axis) -> None:
        self._base, self._filler, self._axis, self._x = base, filler, axis, parts[0][0]

    def scores(self, theta: Array) -> Array:
        return theta[0] + theta[1] * self._x

    def moments(self, theta: Array, weigh: Weigh) -> DesignSums:
        def terms(x: Array, base: Array, level: Array, slope: Array) -> list[Array]:
            weights, *others = weigh(level + slope * x, base)
            h = others[0] if others else weights
            own = [weights, weights * x, others[1]] if others else []
            return [h, h * x, h * x * x, jnp.abs(weights * x), *own]

        def sums(rows: Rows) -> list[Array]:
            return rows.sums(terms, theta[0], theta[1])

        found = over_rows(sums, [self._x, self._base], self._axis, (0.0, self._filler))
        mass, mean = found[4:6] or found[:2]
        return DesignSums(
            first=jnp.stack([mass, mean]),
            second=jnp.stack([found[0], found[1], found[1], found[2]]).reshape(2, 2),
            spread=jnp.stack([mass, found[3]]),
            cost=found[6] if found[4:] else None,
        )


def over_design(
    function: Callable[[Design], T],
    parts: list[Array],
    base: Array,
    filler: float,
    axis: Axis,
    in_order: bool,
) -> T:
    """`function(design)`, arranged for the platform. With `in_order`, no samples are cut or padded."""

    def using(kind: type[Design]) -> Callable[[], T]:
        return lambda: function(kind(parts, base, filler, axis))

    if not in_order and sum(map(len, parts)) == 1:
        return using(Line)()
    is_long = not in_order and axis.name is None and len(base) >= _LEAST_BLOCKS * DESIGN_BLOCK
    plain = using(Design)
    return tuned_for_cpu(using(_Blocks) if is_long else plain, plain, parts[-1])
