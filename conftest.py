"""JAX's settings for the tests and the doctests: strict ones, or with `--as-users` JAX's own."""

import gc
import os

# Test workers fill the cores, and contending BLAS threads make small factorizations very slow.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest


def pytest_addoption(parser):
    parser.addoption("--as-users", action="store_true", help="optimize code and allow implicit promotion")


def pytest_configure(config):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 4)
    if not config.getoption("--as-users"):
        jax.config.update("jax_numpy_rank_promotion", "raise")
        jax.config.update("jax_numpy_dtype_promotion", "strict")
        # Optimizing machine code would take much of the suite's time.
        jax.config.update("jax_disable_most_optimizations", True)
        if jax.__version__.startswith("0.10."):
            # This version's older emitters compile three times as fast. Later ones refuse the flag.
            os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Each kernel is a memory mapping, and Linux allows a process only about 65,000."""
    yield
    jax.clear_caches()
    gc.collect()
