"""MPO's two steps: the exact temperature against a descended one, and the speed of the projection."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import relent
from benchmarks.harness import duration, race, times
from benchmarks.suites import _optimistix as peer
from relent import gaussian

SEEDS, BATCHES = 16, 4
RADII, FIRST_TEMPERATURES, RATES = (0.1, 0.3, 1.0), (0.01, 0.1, 1.0), (0.01, 0.1)
MEAN_RADIUS, COVARIANCE_RADIUS = 0.01, 1e-3


def descended_temperature(memory, q_values, radius):
    """MPO's usual first step: a softmax, and a step of Adam on the dual `η·(radius + ψ(1/η))` in `log η`."""
    log_temperature, adam, rate = memory
    temperature = jnp.exp(log_temperature)
    solution = relent.tilt(q_values, 1 / temperature, grouped=True, on_failure="base")
    step, adam = optax.scale_by_adam().update(temperature * (radius - solution.divergence), adam)
    return (log_temperature - rate * step, adam, rate), solution.weights


@functools.partial(jax.jit, static_argnums=0)
def _returns(agent, batch, radius, *descent):
    def learn(key):
        settings = agent.Settings(radius=radius)
        if not descent:
            return agent.learn(key, settings)[0]
        start = jnp.log(descent[0])
        memory = start, optax.scale_by_adam().init(start), descent[1]
        return agent.learn(key, settings, descended_temperature, memory)[0]

    return jax.vmap(learn)(jax.random.split(jax.random.key(1 + batch), SEEDS))


def _train(batch, setting):
    """The updates that each seed of this batch needs, its last return, and whether that is below the bar."""
    from examples import mpo_pendulum as agent

    with jax.enable_x64(False):
        returns = np.asarray(_returns(agent, batch, *setting))
    return agent.updates_needed(returns), returns[:, -1], returns[:, -1] <= agent.BAR


def _with_error(x):
    return f"{x.mean():.0f} ± {x.std(ddof=1) / np.sqrt(x.size):.0f}"


def temperatures():
    """Updates until the MPO example swings up a pendulum, with each temperature tuned on other seeds"""
    grids = {"exact": [RADII], "descended": [RADII, FIRST_TEMPERATURES, RATES]}
    needed = {}
    for name, grid in grids.items():
        tuning = {setting: _train(0, setting)[0].mean() for setting in itertools.product(*grid)}
        best = min(tuning, key=tuning.get)
        needed[name], last, failed = np.stack([_train(1 + batch, best) for batch in range(BATCHES)], axis=1)
        yield {
            "temperature": name,
            f"{SEEDS} seeds": _with_error(needed[name][0]),
            f"{SEEDS * BATCHES} seeds": _with_error(needed[name]),
            "median last return": f"{np.median(last):.0f}",
            "seeds that end below the bar": f"{failed.sum():.0f}",
            "radius, start, rate": ", ".join(map(str, best)),
            "best, median and worst in tuning": ", ".join(
                f"{x:.0f}" for x in np.percentile(list(tuning.values()), [0, 50, 100])
            ),
        }
    gaps = needed["exact"] - needed["descended"]
    yield {
        "temperature": "difference, seed by seed",
        f"{SEEDS} seeds": _with_error(gaps[0]),
        f"{SEEDS * BATCHES} seeds": _with_error(gaps),
    }


def _project(mean, variances, centre, base):
    policy, anchor = gaussian.Gaussian(mean, variances), gaussian.Gaussian(centre, base)
    found = gaussian.project(policy, anchor, MEAN_RADIUS, COVARIANCE_RADIUS).policy
    return found.mean, found.covariance


def _race_projections(shape, dtype):
    rng = np.random.default_rng(0)
    centre, base = rng.normal(size=shape), rng.lognormal(-1, 1, shape)
    fit = centre + 0.3 * np.sqrt(base) * rng.normal(size=shape), base * rng.chisquare(20, shape) / 20
    data = [jnp.asarray(x, dtype) for x in (*fit, centre, base)]
    functions = _project, lambda *arrays: peer.project(*arrays, MEAN_RADIUS, COVARIANCE_RADIUS)
    ours, theirs = race({f: lambda f=f: f(*data) for f in map(jax.jit, map(jax.vmap, functions))}).values()
    np.testing.assert_allclose(ours.result, theirs.result, rtol=1e-4, atol=1e-6)
    return ours, theirs


def projections():
    """`gaussian.project` of diagonal Gaussians under `jit` and `vmap`, and its speed-up on optimistix"""
    for shape in [(256, 6), (4096, 1), (4096, 6), (16_384, 20)]:
        row = {"Gaussians × dimensions": "{:,} × {}".format(*shape)}
        for dtype in ("float32", "float64"):
            ours, theirs = _race_projections(shape, dtype)
            row |= {dtype: duration(ours.seconds), f"speed-up, {dtype}": times(theirs.seconds / ours.seconds)}
        yield row | {"compile": duration(ours.compile_seconds)}


TABLES = [temperatures, projections]
