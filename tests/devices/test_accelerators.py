"""The programs for accelerators, run on CPU: their waits for the host, and a TPU's rough `exp` and `log`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relent

rng = np.random.default_rng(0)
REWARDS, TABLE = np.float32(rng.normal(size=50_000)), np.float32(rng.normal(size=(30_000, 32)))
BASE = np.float32(rng.lognormal(size=50_000))
TARGET = np.float32(rng.uniform(-0.1, 0.1, 32))


@pytest.fixture
def as_accelerator(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *, default, **_: default())
    jax.clear_caches()
    with jax.enable_x64(False):
        yield
    jax.clear_caches()


@pytest.mark.parametrize(
    ("function", "values", "most"),
    [
        (lambda x: relent.solve(x, 0.5), REWARDS, 2),
        (lambda x: relent.maximize(x, 0.5, base_weights=BASE), REWARDS, 2),
        (lambda x: relent.solve(x, TARGET), TABLE, 7),
        (lambda x: relent.maximize(x, 0.3, divergence=relent.Alpha(1.5)), REWARDS, 10),
        (lambda x: relent.solve(x, relent.Between(TARGET - 0.02, TARGET + 0.02)), TABLE, 10),
    ],
    ids=["solve", "maximize", "columns", "alpha", "ranges"],
)
@pytest.mark.slow
def test_few_loop_tests_block_the_host(as_accelerator, monkeypatch, function, values, most):
    tests, while_loop = [], jax.lax.while_loop

    def counting(going, step, state):
        jax.debug.callback(lambda: tests.append(1))
        return while_loop(going, lambda x: (jax.debug.callback(lambda: tests.append(1)), step(x))[1], state)

    monkeypatch.setattr(jax.lax, "while_loop", counting)
    assert jax.jit(function)(values).ok
    jax.effects_barrier()
    assert 2 <= len(tests) <= most


@pytest.fixture(params=["heeded", "ignored"])
def rough_functions(request, monkeypatch):
    """The largest errors that JAX documents for a TPU, whether or not a request for accuracy lessens them."""
    for name, ulps in (("exp", 116), ("log", 4030)):
        exact = getattr(jax.lax, name)

        def rough(x, accuracy=None, exact=exact, ulps=ulps):
            if accuracy is not None and request.param == "heeded":
                return exact(x)
            wobble = 0.5 + 0.5 * jnp.sin(37 * jnp.clip(x if ulps < 200 else exact(x), -99, 99))
            return exact(x) * (1 + ulps * 2.0**-23 * jnp.where(x == 0, 0, wobble))

        monkeypatch.setattr(jax.lax, name, rough)
        monkeypatch.setattr(
            jnp, name, lambda x, rough=rough: rough(jnp.asarray(x, jnp.result_type(float, x)))
        )
    jax.clear_caches()
    with jax.enable_x64(False):
        assert abs(jnp.log(100.0) / np.log(100) - 1) > 1e-5
        yield request.param
    jax.clear_caches()


def relative_entropy(weights, base):
    return np.mean(np.sum(weights * np.log(weights / (base / base.sum(-1, keepdims=True))), -1))


@pytest.mark.parametrize("rows", [12, 50_000])
@pytest.mark.parametrize(
    "keywords",
    [
        lambda n: {},
        lambda n: {"base_weights": BASE[:n]},
        lambda n: {"base_log_weights": np.log(BASE[:n])},
        lambda n: {"subject_to": (REWARDS[::-1][:n], REWARDS[::-1][:n].mean() + np.float32(0.1))},
    ],
    ids=["plain", "weights", "logs", "subject_to"],
)
def test_mass_and_radius_survive_rough_functions(rough_functions, keywords, rows):
    keywords = keywords(rows)
    base = BASE[:rows] if any(name.startswith("base") for name in keywords) else np.ones(rows)
    function = lambda x: relent.maximize(x, 0.2, **keywords)  # noqa: E731
    for solution in (function(REWARDS[:rows]), jax.jit(function)(REWARDS[:rows])):
        weights = np.asarray(solution.weights, float)
        assert solution.ok
        # Where no better `exp` can be had, its error of 1.4e-5 is in the weights too.
        assert abs(weights.sum() - 1) < (1e-5 if rough_functions == "heeded" else 2e-5)
        assert relative_entropy(weights / weights.sum(), np.float64(base)) == pytest.approx(0.2, rel=2e-4)
