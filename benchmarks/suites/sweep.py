"""Every reweighting function through every way of calling it, in units of one softmax."""

import jax
import jax.numpy as jnp
import numpy as np

import relent
from benchmarks.harness import duration, peak_bytes, race

CAPPED = relent.Bounded(relent.KL(), 0, 20)
# Each takes `n` rewards. Those with columns or groups fold the same numbers into a table.
FUNCTIONS = {
    "solve": lambda r: relent.solve(r, 0.8).weights,
    "solve, base weights": lambda r: relent.solve(r, 0.8, base_log_weights=r[::-1]).weights,
    "maximize": lambda r: relent.maximize(r, 0.4).weights,
    "maximize, grouped": lambda r: relent.maximize(r.reshape(-1, 20), 0.4, grouped=True).weights,
    "temper": lambda r: relent.temper(r, 0.4).weights,
    "tilt": lambda r: relent.tilt(r, 0.7).weights,
    "log_partition": lambda r: relent.log_partition(r, 0.7),
    "rate_function": lambda r: relent.rate_function(r, 0.8),
    "dual_value": lambda r: relent.dual_value(r, 0.8, 0.7, 0.3),
    "maximize, ChiSquared": lambda r: relent.maximize(r, 0.4, divergence=relent.ChiSquared()).weights,
    "maximize, CVaR": lambda r: relent.maximize(r, np.inf, divergence=CAPPED).mean,
    "solve, 4 columns": lambda r: relent.solve(r.reshape(-1, 4), np.full(4, 0.5)).weights,
    "maximize, subject_to": lambda r: (
        relent.maximize(r[::4], 0.4, subject_to=(r.reshape(-1, 4)[:, 1:], np.full(3, 0.4))).weights
    ),
}


def rewards(dtype, *shape):
    return np.random.default_rng(7).gumbel(0, 0.7, shape).astype(dtype)


def sweep(dtype, names=FUNCTIONS):
    small, large, batch = (
        rewards(dtype, 140),
        jnp.asarray(rewards(dtype, 777_780)),
        jnp.asarray(rewards(dtype, 1500, 420)),
    )
    softmax = jax.jit(jax.nn.softmax)
    for name in names:
        function = FUNCTIONS[name]
        single, batched = jax.jit(function), jax.jit(jax.vmap(function))
        gradient = jax.jit(jax.grad(lambda r, f=function: jnp.sum(f(r) ** 2)))
        calls = {
            "plain": (function, small),
            "jit": (single, large),
            "grad": (gradient, large),
            "vmap": (batched, batch),
        }
        calls |= {"floor": (softmax, large), "batch floor": (softmax, batch)}
        timed = race({key: lambda f=f, x=x: f(x) for key, (f, x) in calls.items()}, budget=0.06)
        assert all(np.isfinite(timing.result).all() for timing in timed.values())
        floors = {"jit": "floor", "grad": "floor", "vmap": "batch floor"}
        row = {"call": f"`{name}`".replace(", ", "`, ", 1).removesuffix("`" * (", " in name))}
        row |= {"plain, n = 140": duration(timed["plain"].seconds)}
        row |= {key: f"{timed[key].seconds / timed[floor].seconds:.1f}" for key, floor in floors.items()}
        row |= {"compile": duration(timed["jit"].compile_seconds)}
        yield row | {"memory": f"{peak_bytes(single, large) / large.nbytes:.1f}"}


def float32():
    """float32: softmaxes at n = 777,780 and for a batch of 1,500 × 420; memory in copies of the input"""
    yield from sweep("float32")


def float64():
    """The same in float64"""
    yield from sweep("float64")


def growth():
    """Time and memory at ten times the samples, float32"""
    for name in ("maximize", "maximize, ChiSquared", "solve, 4 columns"):
        function, data = (
            jax.jit(FUNCTIONS[name]),
            [jnp.asarray(rewards("float32", n)) for n in (3 * 10**6, 3 * 10**7)],
        )
        small, large = race({len(x): lambda x=x, f=function: f(x) for x in data}, least=2).values()
        memory = peak_bytes(function, data[1]) / peak_bytes(function, data[0])
        yield {
            "call": name,
            "3·10⁶": duration(small.seconds),
            "3·10⁷": duration(large.seconds),
            "memory grows": f"{memory:.1f}×",
        }


TABLES = [float32, float64, growth]
