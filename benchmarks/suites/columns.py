"""Many constraints, against the NumPy packages and a plain jitted Newton method. All in float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import relent
from benchmarks.harness import duration, geometric_mean, installed, peak_bytes, race, times
from benchmarks.suites._numpy_peers import PEERS, miss, time_peers


def problem(rows, columns, ordered=False):
    """Correlated columns, of which a third are dummies and a third are skewed, and a target 0.5 nats away."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((rows, columns))
    values += 0.5 * rng.standard_normal((rows, 1))
    values[:, 1::3], values[:, 2::3] = values[:, 1::3] > 0.5, np.exp(0.4 * values[:, 2::3])
    values = values[np.argsort(values[:, 0])] if ordered else values
    score = values @ rng.standard_normal(columns)
    planted = 1 / (1 + np.exp(2 - 1.5 * (score - score.mean()) / score.std()))
    return values, planted @ values / planted.sum()


@jax.jit
def plain_newton(values, target):
    """Exact Newton steps with no safeguard, until the miss is below 1e-10."""

    def moments(multiplier):
        weights = jax.nn.softmax(values @ multiplier)
        return multiplier, weights, weights @ values

    def step(state):
        (multiplier, weights, mean), count = state
        hessian = (values * weights[:, None]).T @ values - jnp.outer(mean, mean)
        return moments(multiplier - jnp.linalg.solve(hessian, mean - target)), count + 1

    def going(state):
        return (jnp.max(jnp.abs(state[0][2] - target)) > 1e-10) & (state[1] < 30)

    return jax.lax.while_loop(going, step, (moments(jnp.zeros_like(target)), 0))[0][1]


def compare(name, values, target):
    on_device = jnp.asarray(values), jnp.asarray(target)
    calls = {
        "relent": lambda: relent.solve(*on_device).weights,
        "numpy": lambda: relent.solve(values, target).weights,
        "loose": lambda: relent.solve(*on_device, tolerance=1e-7).weights,
        "newton": lambda: plain_newton(*on_device),
    }
    ours, from_numpy, loose, newton = race(calls, least=2).values()
    assert miss(ours.result, values, target) < 1e-10
    assert miss(loose.result, values, target) < 2e-7
    row = {"problem": name, "relent": duration(ours.seconds), "from NumPy": duration(from_numpy.seconds)}
    row |= {"compile": duration(ours.compile_seconds), "miss": f"{miss(ours.result, values, target):.0e}"}
    ratios = (
        {"over Newton": newton.seconds / ours.seconds} if miss(newton.result, values, target) < 1e-9 else {}
    )
    row |= {"Newton": duration(newton.seconds) if ratios else "fails", "over Newton": ""}
    peers = time_peers(list(filter(installed, PEERS)), values, target)
    for peer in filter(installed, PEERS):
        row[peer] = f"{duration(peers[peer][0])} ({peers[peer][1]:.0e})" if peer in peers else "fails"
    if finished := [seconds for seconds, error in peers.values() if error < 1e-3]:
        ratios["over the fastest"] = min(finished) / ours.seconds
        ratios["at tolerance 1e-7"] = min(finished) / loose.seconds
    return row | {"over the fastest": "", "at tolerance 1e-7": ""} | {
        key: times(ratio) for key, ratio in ratios.items()
    }, ratios


def large():
    """`solve` with many rows. Peers' misses are in brackets"""
    every = []
    for rows, columns, ordered in [
        (10**5, 10, 0),
        (10**6, 10, 1),
        (10**5, 50, 1),
        (10**6, 50, 0),
        (10**5, 200, 0),
    ]:
        row, ratios = compare(
            f"{rows:,} × {columns}" + ", sorted" * ordered, *problem(rows, columns, ordered)
        )
        every.append(ratios)
        yield row
    means = {key: geometric_mean([ratios[key] for ratios in every if key in ratios]) for key in every[0]}
    yield {"problem": "geometric mean"} | {key: f"**{times(mean)}**" for key, mean in means.items()}


def lalonde():
    """The CPS sample's 52 moments, in raw dollars, and the NSW trainees' means of them."""
    from causaldata import cps_mixtape, nsw_mixtape

    def moments(table):
        table = table.assign(u74=table.re74 == 0, u75=table.re75 == 0)
        names = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75", "u74", "u75"]
        x, implied = table[names].to_numpy(float).T, {(2, 3), (1, 5), (6, 7), (6, 8), (7, 9)}
        pairs = [
            (0, 0),
            (1, 1),
            *(pair for pair in itertools.combinations(range(10), 2) if pair not in implied),
        ]
        return np.column_stack([*x, *(x[a] * x[b] for a, b in pairs)])

    return moments(cps_mixtape.load_pandas().data), moments(
        nsw_mixtape.load_pandas().data.query("treat == 1")
    ).mean(0)


def small():
    """`solve` on a small table and on a real one"""
    yield compare("1,000 × 5", *problem(1000, 5))[0]
    if installed("causaldata"):
        yield compare("15,992 × 52, LaLonde", *lalonde())[0]


def variants():
    """Other divergences and targets at 100,000 × 20, and a bootstrap"""
    values, target = map(jnp.asarray, problem(10**5, 20))
    target = (target + values.mean(0)) / 2
    divergences = [
        relent.KL(),
        relent.ChiSquared(),
        relent.Hellinger(),
        relent.ReverseKL(),
        relent.Alpha(1.5),
    ]
    divergences += [relent.Bounded(relent.KL(), 0.2, 3), relent.Logit(0.2, 3)]
    cases = {f"`{d}`": (target, d) for d in divergences}
    cases["`Generator(lambda x: (x - 1) * log(x))`"] = (
        target,
        relent.Generator(lambda x: (x - 1) * jnp.log(x)),
    )
    cases["ranges of ±0.02"] = relent.Between(target - 0.02, target + 0.02), relent.KL()
    cases["softness 0.1"] = relent.Between(target, target, 0.1), relent.KL()
    calls = {name: lambda c=c, d=d: relent.solve(values, c, divergence=d) for name, (c, d) in cases.items()}

    counts = jnp.asarray(np.random.default_rng(0).poisson(1.0, (256, 2000)), float)
    resolve = jax.jit(jax.vmap(lambda base: relent.solve(values[:2000], target, base_weights=base)))
    calls["bootstrap of 256 at 2,000 × 20"] = lambda: resolve(counts)
    for name, timing in race(calls, least=2).items():
        assert np.all(timing.result.ok)
        steps = np.max(timing.result.steps)
        yield {
            "case": name,
            "time": duration(timing.seconds),
            "steps": steps,
            "compile": duration(timing.compile_seconds),
        }


def memory():
    """Time, and the memory that XLA plans beyond the table itself"""

    def size(values, target):
        return relent.solve(values, target).effective_size

    for shape in ((10**7, 10), (20_000, 1000)):
        values, target = map(jnp.asarray, problem(*shape))
        row = {"problem": f"{shape[0]:,} × {shape[1]:,}", "table": f"{values.nbytes / 1e6:.0f} MB"}
        for name, function in (("value", jax.jit(size)), ("gradient", jax.jit(jax.grad(size, (0, 1))))):
            timing = race({name: lambda f=function, x=values, c=target: f(x, c)}, least=1)[name]
            assert all(np.isfinite(x).all() for x in jax.tree.leaves(timing.result))
            row[name] = f"{duration(timing.seconds)}, {peak_bytes(function, values, target) / 1e6:.0f} MB"
        yield row


TABLES = [large, small, variants, memory]
