"""Sums of products to twice the precision of their dtype. None of this is differentiated.

Factors are cut in halves whose products are exact, so it does not matter whether XLA fuses a
multiplication into an addition. As in `factors`, a vector may stand for a diagonal matrix.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from relent._base import epsilon, iterate, leading_bits, matmul, tiny, two_sum
from relent._gaussian.factors import matrix_product

# Above this size some twenty matrix products cost less than one pass in twice the precision.
_LARGEST_BY_TERMS = 32


class Pair(NamedTuple):
    """The number `high + low`, of which `high` is the nearest float."""

    high: Array
    low: Array

    def scaled(self, factor: Array | float) -> "Pair":
        """This times a sign or a power of two."""
        return Pair(factor * self.high, factor * self.low)

    def transposed(self) -> "Pair":
        """The transpose of a matrix."""
        return Pair(self.high.T, self.low.T)


def pair_sum(*terms: Pair | Array) -> Pair:
    """The sum of `terms`."""
    total, *rest = (x if isinstance(x, Pair) else Pair(x, jnp.zeros_like(x)) for x in terms)
    for term in rest:
        rough, dropped = two_sum(total.high, term.high)
        total = _normalized(rough, dropped + (total.low + term.low))
    return total


def pair_times(left: Array, right: Pair | Array) -> Pair:
    """The elementwise product."""
    if isinstance(right, Pair):
        rough = pair_times(left, right.high)
        return _normalized(rough.high, rough.low + left * right.low)
    (a, small_a), (b, small_b) = _halves(left), _halves(right)
    first = _normalized(a * b, a * small_b)
    second = _normalized(first.high, small_a * b)
    return _normalized(second.high, first.low + second.low + small_a * small_b)


def pair_dot(left: Array, right: Pair | Array) -> Pair:
    """The sum of the elementwise product along the last axis."""
    terms = pair_times(left, right)
    zero = jax.tree.map(lambda x: np.zeros((), x.dtype), terms)
    return jax.lax.reduce(terms, zero, pair_sum, (terms.high.ndim - 1,))


def pair_matvec(matrix: Array, vector: Pair | Array) -> Pair:
    """`matrix · vector`."""
    return (
        pair_times(matrix, vector)
        if matrix.ndim == 1
        else pair_dot(matrix, jax.tree.map(lambda x: x[None], vector))
    )


def pair_matmul(left: Array, right: Pair | Array) -> Pair:
    """The product of two matrices of the same form."""
    if left.ndim == 1:
        return pair_times(left, right)
    high = right.high if isinstance(right, Pair) else right
    rest = matrix_product(left, right.low) if isinstance(right, Pair) else jnp.zeros_like(left)
    return (_by_terms if len(left) <= _LARGEST_BY_TERMS else _by_slices)(left, high, pair_sum(rest))


def pair_matmuls(lefts: list[Array], rights: list[Array]) -> list[Pair]:
    """`pair_matmul` of each two, compiled once."""
    stacks = jnp.stack(lefts), jnp.stack(rights)
    # In a batch, every product would take as many slices as the hardest, and select its result after each.
    is_sliced = lefts[0].ndim == 2 and len(lefts[0]) > _LARGEST_BY_TERMS
    found = (
        jax.lax.map(lambda two: pair_matmul(*two), stacks) if is_sliced else jax.vmap(pair_matmul)(*stacks)
    )
    return list(map(Pair, *found))


def _by_terms(left: Array, right: Array, total: Pair) -> Pair:
    """`total + left · right`, as a sum of outer products."""

    def step(state: tuple[Array, Pair]) -> tuple[Array, Pair]:
        index, total = state
        return index + 1, pair_sum(total, pair_times(left.T[index][:, None], right[index][None]))

    return iterate(lambda state: state[0] < len(left), step, (jnp.int32(0), total))[1]


def _by_slices(left: Array, right: Array, total: Pair) -> Pair:
    """`total + left · right` by Ozaki's scheme: slices so short that their matrix products are exact."""
    bits = (jnp.finfo(left.dtype).nmant + 1 - (len(left) - 1).bit_length()) // 2
    negligible = epsilon(left) * matmul(jnp.abs(left), jnp.abs(right))

    def matters(a: Array, b: Array) -> Array:
        return jnp.any(jnp.outer(jnp.sum(jnp.abs(a), 1), jnp.max(jnp.abs(b), 0)) > negligible)

    def by_rows(state: tuple[Array, Pair]) -> tuple[Array, Pair]:
        rows, rest = _sliced(state[0], 1, bits)

        def by_columns(state: tuple[Array, Pair]) -> tuple[Array, Pair]:
            columns, rest = _sliced(state[0], 0, bits)
            return rest, pair_sum(state[1], matmul(rows, columns))

        last, total = iterate(lambda state: matters(rows, state[0]), by_columns, (right, state[1]))
        return rest, pair_sum(total, matmul(rows, last))

    last, total = iterate(lambda state: matters(state[0], right), by_rows, (left, total))
    return pair_sum(total, matmul(last, right))


def _sliced(x: Array, axis: int, bits: int) -> tuple[Array, Array]:
    """`x` rounded to so many bits of its largest entry along `axis`, and the rest."""
    top = leading_bits(jnp.max(jnp.abs(x), axis, keepdims=True), 0)
    grid = jnp.maximum(top * 2.0 ** (1 - bits), tiny(x))
    leading = jnp.round(x / grid) * grid
    # No grid is finer than the normal floats, so a subnormal rest would never shrink.
    return leading, jnp.where(jnp.abs(x - leading) < tiny(x), 0, x - leading)


def _normalized(large: Array, small: Array) -> Pair:
    """`two_sum` in half the operations, for terms that are known to be in this order of size."""
    high = large + small
    return Pair(high, small - (high - large))


def _halves(x: Array) -> tuple[Array, Array]:
    """Two parts of `x`, each so short that a product of two is exact."""
    high = leading_bits(x, (jnp.finfo(x.dtype).nmant - 1) // 2)
    return high, x - high
