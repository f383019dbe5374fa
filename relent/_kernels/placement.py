"""Where arrays live, and how they get there."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

# From this many bytes, the allocator takes fresh pages from the system.
_LARGE_BUFFER = 2**25
# The CPU device uses a buffer in place only if it starts at a multiple of this.
_ALIGNMENT = 64


def ready_to_share(x: Any, dtype: DTypeLike | None = None) -> Any:
    """A large NumPy array in a buffer that the CPU device can use in place; anything else as it is.

    JAX would copy it into fresh small pages, which takes up to five times as long as NumPy's own copy.
    """
    if type(x) is not np.ndarray or x.nbytes < _LARGE_BUFFER or jax.default_backend() != "cpu":
        return x
    wanted = np.dtype(dtype or jax.dtypes.canonicalize_dtype(x.dtype))
    memory = np.empty(x.size * wanted.itemsize + _ALIGNMENT, np.uint8)
    aligned = np.ndarray(x.shape, wanted, memory.data, offset=-memory.ctypes.data % _ALIGNMENT)
    aligned[...] = x
    return aligned


def float64_device() -> Any:
    """Where to compute in float64, which a TPU lacks."""
    on_tpu = jax.default_backend() == "tpu"
    return jax.local_devices(backend="cpu")[0] if on_tpu else jax.default_device.value


def on_one_device(x: Array) -> bool:
    """Whether `x` belongs to no mesh, so that slicing or reshaping it moves nothing between devices."""
    return jax.typeof(x).sharding.mesh.empty and jax.sharding.get_abstract_mesh().empty
