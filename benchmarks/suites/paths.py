"""The paths that users `vmap`, each beside jitted optimistix on its optimality conditions."""

import jax
import jax.numpy as jnp
import numpy as np

import relent
from benchmarks.harness import duration, geometric_mean, race, times
from benchmarks.suites import _optimistix as peer

RADIUS, FRACTION, TAIL = 0.3, 0.5, 0.1
ROWS = [(12_007, 45), (1700, 420), (90, 7001)]


def rewards(rng, *shape):
    return (rng.normal(size=shape) + 0.3 * rng.exponential(size=shape),)


def with_target(rng, *shape):
    (values,) = rewards(rng, *shape)
    return values, values.mean(-1) + 0.5 * values.std(-1)


def with_base_weights(rng, *shape):
    return *with_target(rng, *shape), rng.lognormal(0, 0.5, shape)


def table(rng, *shape, shift=0.2):
    values = rng.normal(size=shape) + 0.5 * rng.normal(size=(*shape[:-1], 1))
    return values, values.mean(-2) + shift * rng.uniform(-1, 1, (*shape[:-2], shape[-1]))


def with_constraints(rng, *shape):
    values, target = table(rng, *shape, shift=0.1)
    return rewards(rng, *shape[:-1])[0] + 0.3 * values[..., 0], values, target


def gradient_of(weights):
    return jax.grad(lambda values, target: jnp.sum(weights(values, target) * values**2))


# For each path: relent, the peer, the data, the rank of one problem, and the shapes.
PATHS = {
    "base weights": (
        lambda values, target, base: relent.solve(values, target, base_weights=base).weights,
        peer.solve,
        with_base_weights,
        1,
        ROWS,
    ),
    "`maximize`": (
        lambda r: relent.maximize(r, RADIUS).weights,
        lambda r: peer.maximize(r, RADIUS),
        rewards,
        1,
        ROWS,
    ),
    "`grouped`": (
        lambda r: relent.maximize(r, RADIUS, grouped=True).weights,
        lambda r: peer.maximize(r, RADIUS),
        rewards,
        2,
        [(25_000, 24), (50, 128, 100)],
    ),
    "`temper`": (
        lambda r: relent.temper(r, FRACTION).weights,
        lambda r: peer.temper(r, FRACTION),
        rewards,
        1,
        ROWS,
    ),
    "small tables": (
        lambda values, target: relent.solve(values, target).weights,
        peer.solve,
        table,
        2,
        [(1500, 120, 2), (600, 250, 5), (80, 900, 10)],
    ),
    "`subject_to`": (
        lambda r, values, target: relent.maximize(r, RADIUS, subject_to=(values, target)).weights,
        lambda r, values, target: peer.subject_to(r, RADIUS, values, target),
        with_constraints,
        2,
        [(120_000, 4), (800, 150, 3), (150, 700, 6)],
    ),
    "`ChiSquared`": (
        lambda r: relent.maximize(r, RADIUS, divergence=relent.ChiSquared()).weights,
        lambda r: peer.chi_squared(r, RADIUS),
        rewards,
        1,
        ROWS,
    ),
    "CVaR": (
        lambda r: relent.maximize(r, np.inf, divergence=relent.Bounded(relent.KL(), 0, 1 / TAIL)).mean,
        lambda r: peer.cvar(r, TAIL),
        rewards,
        1,
        ROWS,
    ),
    "gradient of `solve`": (
        gradient_of(lambda values, target: relent.solve(values, target).weights),
        gradient_of(peer.solve),
        with_target,
        1,
        ROWS,
    ),
}


def compare(name, shape, dtype):
    """The timings of relent and the peer, whose results must agree."""
    ours, theirs, draw, rank, _ = PATHS[name]
    data = [jnp.asarray(x, dtype) for x in draw(np.random.default_rng(0), *shape)]
    functions = [jax.jit(jax.vmap(f) if len(shape) > rank else f) for f in (ours, theirs)]
    ours, theirs = race({f: lambda f=f: f(*data) for f in functions}, budget=0.15).values()
    assert np.isfinite(ours.result).all()
    # The peer has no safeguard, and may lose a few members of a batch.
    gaps = np.abs(np.asarray(ours.result) - theirs.result) / np.abs(ours.result).max()
    assert np.mean(gaps < (1e-4 if dtype == "float32" else 1e-7)) > 0.98
    return ours, theirs


def batches():
    """Each path under `jit` and `vmap`: relent's time, and its speed-up on optimistix"""
    ratios = {"float32": [], "float64": []}
    for name, (*_, shapes) in PATHS.items():
        for shape in shapes:
            row = {"path": name, "size": " × ".join(f"{size:,}" for size in shape)}
            for dtype, found in ratios.items():
                ours, theirs = compare(name, shape, dtype)
                found.append(theirs.seconds / ours.seconds)
                row |= {dtype: duration(ours.seconds), f"speed-up, {dtype}": times(found[-1])}
            yield row | {"compile": duration(ours.compile_seconds)}
    yield {"path": "geometric mean"} | {
        f"speed-up, {dtype}": f"**{times(geometric_mean(found))}**" for dtype, found in ratios.items()
    }


TABLES = [batches]
