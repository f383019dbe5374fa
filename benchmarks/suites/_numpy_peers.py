"""The NumPy and SciPy packages for entropy balancing, timed in a process that holds no JAX threads."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np


def empirical_calibration(values, target):
    import empirical_calibration as ec

    return lambda: ec.calibrate(values, target[None], objective=ec.Objective.ENTROPY)[0]


def entropy_pooling(values, target):
    from entropy_pooling import ep

    prior, matrix = np.full((len(values), 1), 1 / len(values)), np.vstack([np.ones(len(values)), values.T])
    return lambda: ep(prior, matrix, np.r_[1, target][:, None])[:, 0]


def ebal(values, target):
    from ebal import ebal_bin

    # One treated row holds the target.
    table, treated = np.vstack([target, values]), np.r_[1, np.zeros(len(values))]
    balancer = ebal_bin(PCA=False, print_level=-1, constraint_tolerance=1e-8)
    return lambda: balancer.ebalance(treated, table, np.zeros(len(table)))["w"][1:]


PEERS = {peer.__name__: peer for peer in (empirical_calibration, entropy_pooling, ebal)}


def miss(weights, values, target):
    """The worst column's miss of its target, in deviations."""
    weights = np.asarray(weights, float)
    return float(np.max(np.abs(weights @ values / weights.sum() - target) / values.std(0)))


def time_peers(names, values, target):
    """`{name: (seconds, miss)}`. A peer that raises or runs out of memory is left out."""
    # These two pin OpenBLAS to an older kernel on some machines.
    environment = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "problem.npz"), values=values, target=target)
        command = [sys.executable, __file__, str(Path(folder, "problem.npz")), *names]
        output = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, text=True, check=False
        ).stdout
    return dict(json.loads(line) for line in output.splitlines())


def main(path, *names):
    warnings.simplefilter("ignore")
    values, target = np.load(path).values()
    for name in names:
        with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
            call, spent = PEERS[name](values, target), []
            while sum(spent) < 0.5:
                start = time.perf_counter()
                weights = call()
                spent.append(time.perf_counter() - start)
            print(
                json.dumps([name, (min(spent), miss(weights, values, target))]),
                file=sys.__stdout__,
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
