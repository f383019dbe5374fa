"""`python -m relent`: check the accuracy and the speed of relent on the default device, in float32.

Each row compares its first problem with SciPy's answer in float64. The exit code is 1 if any fails.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import root
from scipy.special import softmax, xlogy

import relent

_RADIUS, _SHIFT = 0.3, 0.2
# What an ok status promises in float32.
_LARGEST_ERROR = 1e-3


class _Case(NamedTuple):
    """`solve` and `exact` take one problem's values. A `batch` of 0 is a single problem."""

    name: str
    batch: int
    shape: tuple[int, ...]
    solve: Callable[[Any], Any]
    exact: Callable[[np.ndarray], np.ndarray]


def _root_of(
    weights: Callable[[np.ndarray], np.ndarray], misses: Callable[[np.ndarray], Any], start: Any
) -> np.ndarray:
    return weights(root(lambda duals: misses(weights(duals)), start, tol=1e-12).x)


def _tilted(values: np.ndarray, misses: Callable[[np.ndarray], Any], first: float = 0.0) -> np.ndarray:
    table = values.reshape(len(values), -1)
    return _root_of(lambda duals: softmax(table @ duals), misses, first * np.eye(table.shape[1])[0])


def _at_target(values: np.ndarray) -> np.ndarray:
    return _tilted(values, lambda weights: weights @ values - _SHIFT)


def _at_radius(values: np.ndarray) -> np.ndarray:
    """Any columns after the first must keep a mean of 0."""
    others = values.reshape(len(values), -1)[:, 1:]
    return _tilted(values, lambda w: [xlogy(w, w * len(w)).sum() - _RADIUS, *(w @ others)], 1.0)


def _chi_squared(values: np.ndarray) -> np.ndarray:
    return _root_of(
        lambda duals: np.maximum(duals[0] + duals[1] * values, 0) / len(values),
        lambda w: [w.sum() - 1, np.mean((w * len(w) - 1) ** 2) / 2 - _RADIUS],
        [1.0, 1.0],
    )


def _slopes(values: np.ndarray) -> np.ndarray:
    """The derivative of the least divergence in the values, `−λπ`."""
    weights = _at_target(values)
    return -np.polyfit(values, np.log(weights), 1)[0] * weights


def _cases(scale: float) -> Iterator[_Case]:
    def solve(x: Any) -> Any:
        return relent.solve(x, np.full(x.shape[1:], _SHIFT, np.float32)).weights

    def maximize(**keywords: Any) -> Callable[[Any], Any]:
        return lambda x: relent.maximize(x, _RADIUS, **keywords).weights

    def constrained(x: Any) -> Any:
        return maximize(subject_to=(x[:, 1:], np.zeros(3, np.float32)))(x[:, 0])

    batch, rows = max(round(4096 * scale), 2), max(round(10**6 * scale), 1000)
    yield _Case("solve", batch, (256,), solve, _at_target)
    yield _Case("solve", 0, (6 * rows,), solve, _at_target)
    yield _Case("maximize", batch, (256,), maximize(), _at_radius)
    yield _Case("ChiSquared", batch, (256,), maximize(divergence=relent.ChiSquared()), _chi_squared)
    yield _Case("gradient", batch, (256,), jax.grad(lambda x: relent.rate_function(x, _SHIFT)), _slopes)
    yield _Case("columns", batch // 4 + 1, (256, 4), solve, _at_target)
    yield _Case("columns", 0, (rows // 10, 10), solve, _at_target)
    yield _Case("subject_to", batch // 4 + 1, (256, 4), constrained, _at_radius)


def _timed(function: Callable[[Any], Any], values: Any) -> tuple[Any, float, float]:
    """The result, the seconds of the first call, and the median of later ones."""
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        result = jax.block_until_ready(function(values))
        seconds.append(time.perf_counter() - start)
    return result, seconds[0], statistics.median(seconds[1:])


def _check(case: _Case) -> bool:
    """Print the case's row, and say whether it passed."""
    shape = (case.batch, *case.shape) if case.batch else case.shape
    values = jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))
    found, first, seconds = _timed(jax.jit(jax.vmap(case.solve) if case.batch else case.solve), values)
    floor = _timed(jax.jit(jax.nn.softmax), values.reshape(case.batch or 1, -1))[2]
    one, answer = (np.asarray(x[0] if case.batch else x, float) for x in (values, found))
    exact = case.exact(one)
    error = np.abs(answer - exact).sum() / np.abs(exact).sum() / 2
    passed = bool(error <= _LARGEST_ERROR and jnp.isfinite(found).all())
    size = " x ".join(f"{length:,}" for length in shape)
    print(
        f"{case.name:<12}{size:>18}{error:>10.0e}{seconds * 1e3:>9.2f} ms{seconds / floor:>11.1f}"
        f"{first:>10.1f} s  {'ok' if passed else 'FAILED'}",
        flush=True,
    )
    return passed


def main(arguments: list[str] | None = None) -> int:
    """Print the table, and return the exit code."""
    device = jax.devices()[0]
    parser = argparse.ArgumentParser(prog="python -m relent", description=__doc__)
    parser.add_argument(
        "--scale",
        type=float,
        default=1 if device.platform == "cpu" else 16,
        help="multiplies the sizes; by default 1 on CPU, and 16 on an accelerator",
    )
    scale = parser.parse_args(arguments).scale
    if not 0 < scale < float("inf"):
        parser.error(f"--scale must be a positive number, not {scale}")
    print(f"relent {relent.__version__}, JAX {jax.__version__}, {device.device_kind}")
    print(f"{'':<12}{'size':>18}{'error':>10}{'time':>12}{'softmaxes':>11}{'first call':>12}")
    return int(not all(list(map(_check, _cases(scale)))))


if __name__ == "__main__":
    sys.exit(main())
