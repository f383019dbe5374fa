"""The tests in this folder run with x64 off, as JAX does by default."""

import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def x64_off():
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", True)
