"""One multiplier under KL, against the best route in JAX and against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np

import relent
from benchmarks.harness import duration, geometric_mean, race, times
from benchmarks.suites import _optimistix

ROUND = [(1, 10**6), (1, 10**7), (32768, 32), (4096, 256), (256, 4096)]
UNEVEN = [(1, 1_234_567), (1, 7_654_321), (21011, 50), (3001, 333), (199, 5003)]
# On an accelerator the sizes above are too small to fill the device.
LARGE = [(65536, 256), (1, 10**8)]


def problems(batch, size, dtype, skewed=False):
    """Normal rewards, or sorted gamma ones, with targets half a deviation above each row's mean."""
    rng = np.random.default_rng(0)
    rewards = np.sort(rng.gamma(4.0, size=(batch, size))) if skewed else rng.normal(size=(batch, size))
    arrays = rewards, rewards.mean(1) + 0.5 * rewards.std(1)
    return [jnp.asarray(x if batch > 1 else x[0], dtype) for x in arrays]


def relent_weights(rewards, target):
    return relent.solve(rewards, target).weights


def call(function, rewards, target):
    compiled = jax.jit(jax.vmap(function) if rewards.ndim > 1 else function)
    return lambda: compiled(rewards, target)


def miss(weights, rewards, target):
    """The worst row's miss of its target, in deviations."""
    weights, rewards = np.asarray(weights, float), np.asarray(rewards, float)
    return np.max(
        np.abs((weights * (rewards - np.asarray(target, float)[..., None])).sum(-1)) / rewards.std(-1)
    )


def label(batch, size):
    return f"{batch:,} × {size:,}" if batch > 1 else f"{size:,}"


def against_newton(shapes, skewed):
    for dtype, accuracy in (("float32", 1e-5), ("float64", 1e-11)):
        ratios = []
        for shape in shapes:
            data = problems(*shape, dtype, skewed)
            calls = {
                "relent": relent_weights,
                "softmax": lambda rewards, target: jax.nn.softmax(rewards * target),
                "peer": _optimistix.solve,
            }
            timed = race({name: call(function, *data) for name, function in calls.items()})
            ours = timed["relent"]
            assert miss(ours.result, *data) < accuracy
            row = {"dtype": dtype, "size": label(*shape), "relent": duration(ours.seconds)}
            row |= {"softmaxes": f"{ours.seconds / timed['softmax'].seconds:.1f}"}
            row |= {"compile": duration(ours.compile_seconds), "miss": f"{miss(ours.result, *data):.0e}"}
            peer = timed["peer"]
            ratios.append(peer.seconds / ours.seconds)
            reached = miss(peer.result, *data)
            row |= {
                "optimistix": duration(peer.seconds),
                "its miss": f"{reached:.0e}" + "!" * (not reached < accuracy),
            }
            yield row | {"speed-up": times(ratios[-1])}
        yield {"dtype": dtype, "size": "geometric mean", "speed-up": f"**{times(geometric_mean(ratios))}**"}


def normal():
    """`solve` on normal rewards"""
    yield from against_newton(ROUND + LARGE * (jax.default_backend() != "cpu"), skewed=False)


def skewed():
    """`solve` on sorted, skewed rewards of uneven sizes"""
    yield from against_newton(UNEVEN, skewed=True)


def gradient():
    """Value and gradient of `Σ weights·rewards²` in the rewards and the target, over the value alone"""

    def loss(rewards, target):
        return jnp.sum(relent_weights(rewards, target) * rewards**2)

    for shape in ROUND:
        row = {"size": label(*shape)}
        for dtype in ("float32", "float64"):
            data = problems(*shape, dtype)
            timed = race({"value": call(loss, *data), "both": call(jax.value_and_grad(loss, (0, 1)), *data)})
            row[dtype] = (
                f"{duration(timed['both'].seconds)}, {times(timed['both'].seconds / timed['value'].seconds)}"
            )
        yield row


def reps_dual():
    """`maximize` at radius 0.5 against SciPy's L-BFGS-B on the REPS dual, float64 NumPy input"""
    from scipy.optimize import minimize
    from scipy.special import softmax

    def by_scipy(rewards):
        gaps = rewards - rewards.max()

        def dual(eta):
            mass = np.exp(gaps / eta[0])
            log_mean = np.log(mass.mean())
            return eta[0] * (0.5 + log_mean), [0.5 + log_mean - mass @ gaps / mass.sum() / eta[0]]

        options = {"ftol": 1e-15, "gtol": 1e-9}
        return softmax(gaps / minimize(dual, [1.0], jac=True, bounds=[(1e-8, None)], options=options).x[0])

    for size in (100, 10**4, 10**6):
        rewards = np.random.default_rng(0).normal(size=size)
        timed = race(
            {
                "relent": lambda r=rewards: relent.maximize(r, 0.5).weights,
                "scipy": lambda r=rewards: by_scipy(r),
            }
        )
        ours, theirs = timed.values()
        assert np.abs(ours.result - theirs.result).sum() < 1e-6
        row = {"size": f"{size:,}", "relent": duration(ours.seconds), "SciPy": duration(theirs.seconds)}
        yield row | {"speed-up": times(theirs.seconds / ours.seconds)}


def small_call():
    """One call from Python at n = 100, float32"""
    rewards, target = problems(1, 100, "float32")
    on_host = np.asarray(rewards), float(target)
    calls = {
        "`relent.solve`, JAX arrays": lambda: relent.solve(rewards, target).weights,
        "`relent.solve`, NumPy input": lambda: relent.solve(*on_host).weights,
        "`jax.jit` of its weights": call(relent_weights, rewards, target),
    }
    peer = jax.jit(_optimistix.solve)
    calls["`jax.jit` of the optimistix route, JAX arrays"] = lambda: peer(rewards, target)
    calls["`jax.jit` of the optimistix route, NumPy input"] = lambda: peer(*on_host)
    for name, timing in race(calls, least=10).items():
        assert miss(timing.result, rewards, target) < 1e-5
        yield {"call": name, "time": duration(timing.seconds)}


TABLES = [normal, skewed, gradient, reps_dual, small_call]
