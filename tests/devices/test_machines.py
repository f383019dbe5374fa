"""Programs do not depend on the number of cores, except for their speed on CPU."""

import subprocess
import sys

PROGRAM = """
import hashlib, os, sys
os.cpu_count = lambda: int(sys.argv[1])
import jax, numpy as np, relent
jax.config.update("jax_disable_most_optimizations", True)
values = np.random.default_rng(0).normal(size=150_000)
assert abs(relent.solve(values, 0.3).weights @ values - 0.3) < 1e-5
solve = jax.jit(lambda x: relent.solve(x, 0.3).weights)
program = solve.trace(np.float32(values)).lower(lowering_platforms=("cuda",)).as_text()
print(hashlib.sha256(program.encode()).hexdigest())
"""


def test_machines_with_many_cores_solve_and_lower_the_same_gpu_program():
    runs = [
        subprocess.run([sys.executable, "-c", PROGRAM, n], capture_output=True, text=True)
        for n in ("6", "180")
    ]
    assert [run.returncode for run in runs] == [0, 0], [run.stderr[-300:] for run in runs]
    assert runs[0].stdout == runs[1].stdout
