"""Products at full precision, and the guarded arithmetic that every solver needs."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for vectors and matrices, never in TF32 or bfloat16. The summed axis may be sharded."""
    left, right = jax.typeof(a).sharding.spec, jax.typeof(b).sharding.spec
    sharded = left[-1] is not None or right[0] is not None
    out = PartitionSpec(*tuple(left)[:-1], *tuple(right)[1:]) if sharded else None
    sharding = None if out is None else jax.typeof(a).sharding.update(spec=out)
    return jnp.dot(a, b, precision=jax.lax.Precision.HIGHEST, out_sharding=sharding)


def gram(rows: Array) -> Array:
    """`rows.T @ rows`."""
    return matmul(rows.T, rows)


def divide(numerator: ArrayLike, denominator: Array) -> Array:
    """The quotient, or 0 with finite derivatives where `denominator` is 0."""
    zero = denominator == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


def finite_or_zero(x: Array) -> Array:
    """`x` with 0, of zero derivative, in place of NaN and infinities."""
    return jnp.where(jnp.isfinite(x), x, 0)


def exp(x: Array) -> Array:
    """`exp(x)` by the most accurate method that the device has. A TPU's default loses two digits."""
    return jax.lax.exp(x, accuracy=jax.lax.AccuracyMode.HIGHEST)


def log(x: Array) -> Array:
    """`log(x)` by the most accurate method that the device has. A TPU's default loses four digits."""
    return jax.lax.log(jnp.asarray(x), accuracy=jax.lax.AccuracyMode.HIGHEST)


def log_of_mass(x: Array) -> Array:
    """`log(x)`, with a step of Newton's method if it is off, so that the device's `exp` undoes it."""
    rough = log(x)
    miss = jax.lax.stop_gradient(x * exp(-rough) - 1)
    # A larger miss comes from underflow.
    is_off = (jnp.abs(miss) > 4 * epsilon(rough) * (1 + jnp.abs(rough))) & (jnp.abs(miss) < 0.5)
    return rough + jnp.where(is_off, miss, 0)


def log_or_minus_inf(x: Array) -> Array:
    """`log(x)`, and `−inf` with zero derivative where `x` is not positive."""
    return jnp.where(x > 0, _log(jnp.where(x > 0, x, 1)), -jnp.inf)


@jax.custom_jvp
def _log(x: Array) -> Array:
    return log(x)


@_log.defjvp
def _log_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # JAX's own second derivative forms 1/x², which overflows where x itself does not.
    size = jax.lax.stop_gradient(primals[0])
    return _log(*primals), (tangents[0] / size) / (primals[0] / size)


def epsilon(x: Array) -> float:
    """The spacing of floats near 1 in the dtype of `x`."""
    return float(jnp.finfo(x.dtype).eps)


def tiny(x: Array) -> float:
    """The smallest normal float in the dtype of `x`."""
    return float(jnp.finfo(x.dtype).tiny)


def huge(x: Array) -> float:
    """A float near the largest in the dtype of `x`, whose reciprocal is still normal."""
    return 1 / tiny(x)
