"""Dual problems, posed without the public interface."""

import jax.numpy as jnp
import numpy as np

import relent
from relent._columns import Dense, Vector
from relent._dual import Problem, base_measure
from relent._kernels import Axis


def pose(values, goal, divergence=None, base=None, kind=Dense, **others):
    values = jnp.asarray(values)
    rows = values if values.ndim == 1 else values[:, 0]
    return Problem(
        values=(Vector if values.ndim == 1 else kind)(Axis(), values),
        measure=base_measure(rows, None if base is None else jnp.asarray(base), None, None, Axis()),
        generator=divergence or relent.KL(),
        goal=goal,
        **others,
    )


def skewed(*shape):
    """Values, base weights, and a target a third of a deviation above the base mean."""
    rng = np.random.default_rng(0)
    values, base = rng.gamma(2.0, size=shape), rng.uniform(0.5, 2, shape[0])
    return values, base, jnp.asarray(base @ values / base.sum() + values.std(0) / 3)
