"""Projections and runs for GPU and TPU, checked by lowering them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.suites import _pairings
from relent import bregman, online

SIZE = 12
REGULARIZERS = _pairings.regularizers(SIZE, np.random.default_rng(0)) | {"Tsallis(1.5)": bregman.Tsallis(1.5)}
DOMAINS = _pairings.domains(SIZE, np.random.default_rng(1))


def projected(regularizer, domain, losses):
    point = bregman.project(regularizer, domain, losses[0]).point
    return bregman.divergence(regularizer, point, losses[1])


def played(regularizer, domain, losses, step=None):
    learner = online.mirror_descent(step, regularizer, domain, lazy=step is None)
    trace = online.play(learner, losses)
    best = trace.best_in_hindsight
    return (
        trace.regret(best)
        + trace.bound(best)
        + jnp.sum(learner.update(losses[0], learner.init(best), best)[0])
    )


def scheduled(regularizer, domain, losses):
    return played(regularizer, domain, losses, online.inverse_sqrt(losses[0, 0]))


@pytest.mark.parametrize(
    ("function", "name", "kind"),
    [
        (projected, "Euclidean", "Simplex"),
        (projected, "Tsallis(1.5)", "Simplex with limits"),
        (projected, "LogBarrier", "Ball"),
        (projected, "NegativeEntropy", "Polytope"),
        (projected, "Potential", "Box"),
        (scheduled, "NegativeEntropy", "Simplex"),
        (played, "Mahalanobis", "Ball"),
    ],
)
@pytest.mark.slow
def test_value_and_gradient_lower_cleanly(function, name, kind):
    data = jax.tree.map(np.float32, (REGULARIZERS[name], DOMAINS[kind], np.ones((10, SIZE))))
    both = jax.jit(lambda *data: (function(*data), jax.grad(function, (0, 1, 2))(*data)))
    exported = jax.export.export(
        jax.jit(lambda leaves: jax.tree.leaves(both(*jax.tree.structure(data).unflatten(leaves)))),
        platforms=["cuda", "tpu"],
    )(jax.tree.leaves(data))
    program = exported.mlir_module()
    assert {aval.dtype for aval in exported.out_avals} == {np.dtype("float32")}
    assert "callback" not in program
    # With x64 on, Python's own numbers enter as float64, but no array may be.
    assert not re.search(r"tensor<\d\d+x[\dx]*f64>", program)
    assert all("HIGHEST" in line for line in program.splitlines() if "stablehlo.dot_general" in line)
