"""`jax.jit` for large programs on tiny arrays, where optimizing the machine code takes longest."""

import functools

import jax

quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
