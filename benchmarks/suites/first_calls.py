"""What a user with one table waits for. Each figure is from a fresh process that has started JAX."""

import json
import statistics
import subprocess
import sys
import time

import jax
import numpy as np

import relent
from benchmarks.harness import duration, times

SHAPES = [(1500,), (40_000,), (1_500_000,), (1500, 7), (12_000, 20), (150_000, 10)]
PROCESSES = 3


def seconds_for(solve, shapes):
    """The time to solve a float64 NumPy table of each shape, with JAX's default settings."""
    rng, total = np.random.default_rng(0), 0.0
    for shape in shapes:
        values = rng.normal(size=shape)
        target = np.asarray(values.mean(0) + 0.1)
        start = time.perf_counter()
        weights = np.asarray(solve(values, target))
        total += time.perf_counter() - start
        assert np.abs(weights @ values - target).max() < 1e-4
    return total


def in_fresh_process(name, *runs):
    command = [sys.executable, "-m", __spec__.name, name, json.dumps(runs), jax.default_backend()]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def first_call(name, shape):
    return statistics.median(in_fresh_process(name, [shape])[0] for _ in range(PROCESSES))


def one_table():
    """The first plain call, against the first call of jitted optimistix"""
    for shape in SHAPES:
        ours, theirs = (first_call(name, shape) for name in ("relent", "optimistix"))
        row = {"size": " × ".join(f"{size:,}" for size in shape), "relent": duration(ours)}
        yield row | {"optimistix": duration(theirs), "ratio": times(ours / theirs)}


def row_counts():
    """After a call with 1,000 rows, forty with 1,100 to 4,000; and then one with each of 100 to 2,099"""
    for columns in ([], [7]):
        runs = [1000], np.linspace(1100, 4000, 40).round().tolist(), range(100, 2100)
        _, forty, many = in_fresh_process("relent", *([[int(n), *columns] for n in run] for run in runs))
        unit = first_call("optimistix", [1000, *columns])
        row = {"columns": columns[0] if columns else 1, "forty": duration(forty)}
        yield row | {"in first calls of optimistix": f"{forty / unit:.1f}", "2,000": duration(many)}


TABLES = [one_table, row_counts]

if __name__ == "__main__":
    from benchmarks.suites import _optimistix

    jax.config.update("jax_platforms", "cuda,cpu" if sys.argv[3] == "gpu" else sys.argv[3])
    solvers = {"relent": lambda *x: relent.solve(*x).weights, "optimistix": jax.jit(_optimistix.solve)}
    jax.jit(lambda x: x + 1)(np.ones(3)).block_until_ready()
    print(json.dumps([seconds_for(solvers[sys.argv[1]], run) for run in json.loads(sys.argv[2])]))
