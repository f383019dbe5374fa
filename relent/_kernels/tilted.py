"""The passes of exponential tilting, `μ·exp(λ(R − top))`, for one multiplier.

`top` is the value that `λ` favours most, so nothing overflows.
"""

import dataclasses
import itertools
import operator
from typing import Literal, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._base import exp, log_of_mass
from relent._kernels.cpu import along_row
from relent._kernels.fusion import inside_loop
from relent._kernels.rows import Rows

Kind = Literal["uniform", "linear", "log"]

# For each kind, the entries of a sample that has no weight.
FILLERS = {"uniform": (-jnp.inf,), "linear": (0.0, 0.0), "log": (0.0, -jnp.inf)}
# Linear base weights are summed at this scale, so that products with the least of them stay normal.
_HEADROOM = 2.0**40


@dataclasses.dataclass(frozen=True)
class Samples:
    """`rows` holds the values and then, as `kind` says, nothing, the base weights or their logarithms.

    Equal base weights count as 1 each, but a value of `−inf` then has none. Unless that `removes` its sample,
    it shows in the `extremes`. If the search `doubles`, each pass also takes moments at `2λ`.
    """

    rows: Rows
    kind: Kind
    removes: bool
    doubles: bool = False

    def subsample(self, axis: int = -1) -> Self | None:
        rows = self.rows.subsample(axis)
        return None if rows is None else dataclasses.replace(self, rows=rows)

    def extremes(self) -> tuple[Array, Array]:
        """The least and the largest value that has weight. If none has, the least is the larger."""

        def terms(*arrays: Array) -> list[Array]:
            both = [-arrays[0], arrays[0]]
            is_whole = self.kind == "uniform" and not self.removes
            return both if is_whole else [self._masked(arrays, x, _lowest(x)) for x in both]

        negated_low, high = self.rows.maxima(terms)
        return -negated_low, high

    def base_sums(self, high: Array, scale: Array) -> tuple[Array, Array, Array]:
        """`log Σ μ`; `−log` of the share at `high`; and the mean of `(R − high)·scale`."""
        shift = jnp.zeros_like(high)
        if self.kind == "log":
            (shift,) = self.rows.maxima(lambda x, logs, high: [jnp.where(x == high, logs, _lowest(x))], high)

        def terms(*arguments: Array) -> list[Array]:
            *arrays, high, scale, shift = arguments
            mass = self._base(arrays)
            best = jnp.where(arrays[0] == high, exp(arrays[1] - shift) if self.kind == "log" else mass, 0)
            return [mass, best, jnp.where(mass > 0, mass * ((arrays[0] - high) * scale), 0)]

        mass, best, gap = self.rows.sums(terms, high, scale, shift)
        return log_of_mass(mass), log_of_mass(mass / best) - shift, gap / mass

    def power_sums(self, centre: Array, scale: Array) -> list[Array]:
        """`Σ μ x`, `Σ μ x²`, … for `x = (R − centre)·scale`."""

        def terms(*arguments: Array) -> list[Array]:
            *arrays, centre, scale = arguments
            x = self._masked(arrays, (arrays[0] - centre) * scale, 0)
            return _powers(
                x if self.kind == "uniform" else self._base(arrays) * x, x, self.rows.orders(self.doubles)[0]
            )

        return self.rows.sums(terms, centre, scale)

    def tilted_moments(
        self, multiplier: Array, top: Array, centre: Array, scale: Array
    ) -> list[tuple[Array, Array, list[Array]]]:
        """The log mass; and for `x = (R − centre)·scale` under the tilted weights, `E|x|`, `E x`, `E x²`, …

        The list has them at `multiplier` and, if the search `doubles`, at twice that.
        """
        kind, doubles, order = self.kind, self.doubles, self.rows.orders(self.doubles)[1]
        multiples, count = range(1, 2 + doubles), 2 + order
        headroom = _HEADROOM if kind == "linear" else None
        # Tied to the loop, before which XLA would store the mask and the scaled weights.
        constant = inside_loop(np.array(headroom or -np.inf, top.dtype), multiplier)

        def logits(values: Array, logs: Array, multiplier: Array, top: Array) -> list[Array]:
            raw = exponent(values, multiplier, top)
            return [self._masked((values, logs), m * raw + logs, _lowest(logs)) for m in multiples]

        def terms(*arguments: Array) -> list[Array]:
            arrays = arguments[: len(self.rows.arrays)]
            multiplier, top, centre, scale, constant, *shifts = arguments[len(arrays) :]
            arrays = (arrays[0], arrays[1] * constant) if headroom else arrays
            masses = [
                _masked(kind, arrays, _tilted(kind, arrays, m * multiplier, top, shift), 0, constant)
                for m, shift in zip(multiples, shifts, strict=True)
            ]
            masses[1:] = [masses[0] ** 2] if doubles and kind == "uniform" else masses[1:]
            x = jnp.where(masses[0] > 0, (arrays[0] - centre) * scale, 0)
            return [y for mass in masses for y in (mass, jnp.abs(mass * x), *_powers(mass * x, x, order))]

        shifts = self.rows.maxima(logits, multiplier, top) if kind == "log" else [0 * top] * len(multiples)
        sums = self.rows.sums(terms, multiplier, top, centre, scale, constant, *shifts, is_long=doubles)
        found = []
        for index, shift in enumerate(shifts):
            mass, *others = sums[index * count : (index + 1) * count]
            spread, *powers = (total * (1 / mass) for total in others)
            log_mass = log_of_mass(mass / (headroom or 1))
            found.append((log_mass + shift if kind == "log" else log_mass, spread, powers))
        return found

    def _masked(self, arrays: "_Arrays", x: Array, fill: float) -> Array:
        return _masked(self.kind, arrays, x, fill)

    def _base(self, arrays: "_Arrays") -> Array:
        if self.kind == "uniform":
            return self._masked(arrays, jnp.ones_like(arrays[0]), 0)
        return arrays[1] if self.kind == "linear" else exp(arrays[1])


_Arrays = list[Array] | tuple[Array, ...]


def tilted_weights(kind: Kind, arrays: _Arrays, multiplier: Array, top: Array, scale: Array) -> Array:
    """The tilted weights of `arrays` as in `Samples`, which are all NaN if `scale` is.

    `scale` is the inverse of their mass, or for logarithms the logarithm of that.
    """

    def scaled(*arrays: Array) -> Array:
        weighted = (arrays[0], arrays[1] * scale) if kind == "linear" else arrays
        mass = _masked(kind, arrays, _tilted(kind, weighted, multiplier, top, -scale), 0)
        return mass * scale if kind == "uniform" else mass + 0 * scale

    return along_row(scaled, *arrays)


def exponent(values: Array, multiplier: Array, top: Array) -> Array:
    """`λ(R − top)`."""
    return multiplier * (values - top)


def _powers(first: Array, x: Array, order: int) -> list[Array]:
    return list(itertools.accumulate([first] + [x] * (order - 1), operator.mul))


def _lowest(x: Array) -> float:
    """A finite stand-in for `−inf`, with which LLVM would not vectorize a masked maximum."""
    return float(jnp.finfo(x.dtype).min)


def _masked(kind: Kind, arrays: _Arrays, x: Array, fill: float, minus_inf: Array | float = -np.inf) -> Array:
    """`x`, with `fill` for the samples that have no weight."""
    if kind == "uniform":
        return jnp.where(arrays[0] == minus_inf, fill, x)
    return jnp.where(arrays[1] > (0 if kind == "linear" else minus_inf), x, fill)


def _tilted(kind: Kind, arrays: _Arrays, multiplier: Array, top: Array, shift: Array) -> Array:
    """`μ·exp(λ(R − top))`, and for logarithms that over `exp(shift)`."""
    if kind == "linear":
        # In two halves, since the whole would underflow where a large base weight still counts.
        half = exp(exponent(arrays[0], multiplier / 2, top))
        return arrays[1] * half * half
    raw = exponent(arrays[0], multiplier, top)
    return exp(raw if kind == "uniform" else (raw + arrays[1]) - shift)
