"""Programs for GPU and TPU, checked by lowering them."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relent
from relent import bregman, gaussian, online, search
from tests.devices.calls import CALLS, data


def tilts(rewards, table, base):
    policy, reward = (
        gaussian.Gaussian(table[0], jnp.diag(base[3:6])),
        gaussian.Quadratic(-jnp.diag(base[:3]), table[1]),
    )
    results = [
        verb(policy, reward, rewards[0]) for verb in (gaussian.tilt, gaussian.solve, gaussian.maximize)
    ]
    numbers = [f(policy, reward, rewards[0]) for f in (gaussian.log_partition, gaussian.rate_function)]
    numbers += [policy.entropy(), policy.log_prob(policy.sample(jax.random.key(0), 2)).sum()]
    return sum(numbers) + sum(result.policy.kl(policy) for result in results)


def update(rewards, table, base):
    return search.update(gaussian.Gaussian(table[0], jnp.diag(base[:3])), table, rewards)[0].covariance


def contextual(rewards, table, base):
    strategy = search.ContextualReps(population=len(rewards))
    state = strategy.init(table[0], base[0], context_size=3)
    return strategy.tell(state, strategy.ask(jax.random.key(0), state, table), rewards, table)[0].mean


PROGRAMS = CALLS | {"gaussian": tilts, "update": update, "contextual": contextual}


def lowered(function, *args):
    return jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*args).mlir_module()


@pytest.mark.parametrize(
    ("name", "rows"), [*((name, 64) for name in PROGRAMS), ("solve", 200_000), ("columns", 200_000)]
)
@pytest.mark.slow
def test_value_and_gradient_lower_cleanly(name, rows):
    function = jax.value_and_grad(lambda *args: jnp.sum(PROGRAMS[name](*args) ** 2), (0, 1, 2))
    with jax.enable_x64(False):
        assert "f64" not in lowered(function, *(x.astype(np.float32) for x in data(rows)))
    program = lowered(function, *(x.astype(np.float32) for x in data(rows)))
    assert "callback" not in program
    # With x64 on, Python's own numbers enter as float64, but no array may be.
    assert not re.search(r"tensor<\d\d+x[\dx]*f64>", program)
    assert all("HIGHEST" in line for line in program.splitlines() if "stablehlo.dot_general" in line)


def test_accelerators_are_spared_the_cpu_arrangement():
    function = jax.jit(jax.vmap(lambda rewards: relent.maximize(rewards, 0.3).weights))
    rewards = jax.ShapeDtypeStruct((64, 256), np.float32)
    folded = [
        "64x8x32xf32" in jax.export.export(function, platforms=[p])(rewards).mlir_module()
        for p in ("cpu", "cuda")
    ]
    assert folded == [True, False]


def learns(rewards, table, base):
    simplex = bregman.Simplex()
    run = online.play(online.ftrl(0.1, bregman.NegativeEntropy(), simplex), table)
    return run.iterates[:, 0] + bregman.project(bregman.Euclidean(), simplex, rewards).point


@pytest.mark.parametrize("name", ["maximize", "grouped", "capped", "columns", "subject_to", "learns"])
@pytest.mark.slow
def test_cpu_constants_shape_only_the_cpu_program(monkeypatch, name):
    function = (PROGRAMS | {"learns": learns})[name]

    def programs():
        jax.clear_caches()
        gradient = jax.jit(jax.grad(lambda *args: jnp.sum(function(*args) ** 2), (0, 1)))
        traced = gradient.trace(*(x.astype(np.float32) for x in data(150_001)))
        return [traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda", "tpu")]

    before = programs()
    for module in [module for name, module in sys.modules.items() if name.startswith("relent._kernels.")]:
        for constant, value in list(vars(module).items()):
            if constant.isupper() and type(value) is int:
                monkeypatch.setattr(module, constant, value * 2)
    monkeypatch.setattr("relent._dual.newton.bfgs._STRIDES", (5,))
    after = programs()
    jax.clear_caches()
    assert [a == b for a, b in zip(before, after, strict=True)] == [False, True, True]
