"""Timing and tables for the benchmark suites.

A suite is a module in `benchmarks/suites` with a list `TABLES` of functions. Each yields rows, as
dicts with the same keys, and its docstring is the table's heading.
"""

import importlib.util
import statistics
import time
from typing import Any, NamedTuple

import jax


class Timing(NamedTuple):
    seconds: float
    first_call: float
    result: Any

    @property
    def compile_seconds(self):
        return max(self.first_call - self.seconds, 0.0)


def race(calls, budget=0.3, least=3):
    """Time each of `{name: function of no arguments}`, in turns so that all meet the same noise.

    Gives `{name: Timing}`: the median after the first call, which is timed apart as it compiles.
    """
    first = {name: _once(call) for name, call in calls.items()}
    times = {name: [] for name in calls}
    for _ in range(least):
        for name, call in calls.items():
            deadline = time.perf_counter() + budget / least
            times[name].append(_once(call)[0])
            while time.perf_counter() < deadline:
                times[name].append(_once(call)[0])
    return {name: Timing(statistics.median(times[name]), *first[name]) for name in calls}


def _once(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def peak_bytes(function, *args):
    """The memory that XLA plans for `function(*args)`, beyond its arguments."""
    plan = jax.jit(function).lower(*args).compile().memory_analysis()
    return plan.temp_size_in_bytes + plan.output_size_in_bytes


def installed(peer):
    """Whether a peer can be imported. Suites leave out those that cannot."""
    return importlib.util.find_spec(peer) is not None


def duration(seconds):
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size * 0.9995 or unit == "µs":
            return f"{seconds / size:.3g} {unit}"


def times(ratio):
    return f"{ratio:.0f}×" if ratio >= 20 else f"{ratio:.1f}×"


def geometric_mean(ratios):
    return statistics.geometric_mean(ratios)
