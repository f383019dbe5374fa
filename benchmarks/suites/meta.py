"""Meta-learning a short search: gradients through it, beside an antithetic outer ES on equal episodes.

Every method takes the same number of Adam steps, each on the same number of searches, and is judged by the
reward of `result.mean` on held-out tasks. `python -m benchmarks.suites.meta` repeats the tuning.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from examples.learn_to_search import STEPS, TASKS, UNTRAINED, draw_tasks, pendulum, short_search
from relent import search

HIDDEN, HELD_OUT_BATCHES = 40, 32
TUNING_SEEDS, SEEDS = range(100, 102), range(8)
# A search's rewards: the mean over all generations, that of the last, and one episode of `result.mean`.
OBJECTIVES = ("all", "last", "answer")


def cart_pole(task, key, weights):
    """The share of four seconds for which a pole stays up in a wind, pushed left or right by an argmax."""
    length, wind = 0.5 + 0.3 * task[0], 6 * task[1]

    def step(state, _):
        place, speed, angle, spin, alive = state
        lead = jnp.sum(weights * jnp.stack([place, speed, angle, spin, jnp.ones_like(place)]))
        push = (20.0 * jnp.argmax(jnp.stack([-lead, lead])) - 10 + wind) / 1.1
        turning = (9.8 * jnp.sin(angle) - jnp.cos(angle) * push) / (1.25 * length)
        speed, spin = speed + 0.04 * (push - length * turning * jnp.cos(angle) / 11), spin + 0.04 * turning
        place, angle = place + 0.04 * speed, angle + 0.04 * spin
        alive &= (jnp.abs(place) < 1) & (jnp.abs(angle) < 0.21)
        return (place, speed, angle, spin, alive), alive

    start = *jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1), jnp.array(True)
    return jax.lax.scan(step, start, length=100)[1].mean()


PENDULUM, CART_POLE = range(2)


def _simulate(simulator, task, key, weights):
    """One episode. The choice of simulator is traced, so that both share each compiled search."""
    return jax.lax.switch(simulator, [pendulum, cart_pole], task, key, weights)


class Problem(NamedTuple):
    simulator: int
    strategy: type = search.Reps
    turn: float = 0.0
    network: bool = False


class Tuning(NamedTuple):
    objective: str
    step: float
    deviation: float = 0.0
    clipped: bool = False


PROBLEMS = {
    "pendulum, 7 numbers": Problem(PENDULUM),
    "the same with More": Problem(PENDULUM, search.More),
    "pendulum, network": Problem(PENDULUM, network=True),
    "askew sensor, network": Problem(PENDULUM, turn=np.pi, network=True),
    "cart-pole, 7 numbers": Problem(CART_POLE),
}
# The best points that `tune` found. `More` takes those of `Reps`, and is spared a third program.
TUNED = {
    "pendulum, 7 numbers": {
        "smoothed": Tuning("all", 0.4),
        "ES": Tuning("last", 0.8, 1.0),
        "exact": Tuning("answer", 0.4, clipped=True),
    },
    "the same with More": {"smoothed": Tuning("all", 0.4), "ES": Tuning("last", 0.8, 1.0)},
    "pendulum, network": {
        "smoothed": Tuning("all", 0.08),
        "ES": Tuning("all", 0.16, 0.05),
        "exact": Tuning("all", 0.04, clipped=True),
    },
    "askew sensor, network": {
        "smoothed": Tuning("all", 0.08),
        "ES": Tuning("all", 0.16, 0.12),
        "exact": Tuning("all", 0.02, clipped=True),
    },
    "cart-pole, 7 numbers": {
        "smoothed": Tuning("all", 0.4),
        "ES": Tuning("answer", 0.4, 0.5),
        "exact": Tuning("all", 0.4, clipped=True),
    },
}


def _rewards(strategy, gradient, simulator, settings, task, key):
    simulator = functools.partial(_simulate, simulator)
    search_key, episode_key = jax.random.split(key)
    result = short_search(settings, task, search_key, simulator, strategy, gradient)
    curve = result.history.mean_reward
    # The simulator has no useful derivative for the smoothed gradient to start from.
    answer = jax.lax.stop_gradient(result.mean) if gradient == "smoothed" else result.mean
    return jnp.stack([curve.mean(), curve[-1], simulator(task, episode_key, answer)])


@functools.partial(jax.jit, static_argnums=0)
def _values(strategy, simulator, settings, tasks, keys):
    return jax.vmap(functools.partial(_rewards, strategy, "exact", simulator))(settings, tasks, keys)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gradients(strategy, gradient, simulator, settings, tasks, keys, objective):
    def value(*inputs):
        return _rewards(strategy, gradient, simulator, *inputs)[objective]

    return jax.vmap(jax.grad(value))(settings, tasks, keys)


def _first_weights(network, key):
    """What is learned, as a vector, and the function from that to its parts. It starts at `UNTRAINED`."""
    layers = (jax.random.normal(key, (4, HIDDEN)), jnp.zeros(HIDDEN), jnp.zeros((HIDDEN, 5)))
    return ravel_pytree((UNTRAINED, layers if network else ()))


@functools.partial(jax.jit, static_argnums=0)
def _settings(network, weights, tasks):
    """The seven settings for each task, from one row of `weights` each."""

    def forward(weights, task):
        shared, layers = _first_weights(network, jax.random.key(0))[1](weights)
        return shared.at[:5].add(jnp.tanh(task @ layers[0] + layers[1]) @ layers[2]) if network else shared

    return jax.vmap(forward)(weights, tasks)


@functools.partial(jax.jit, static_argnums=0)
def _draw(paired, key, turn, weights, deviation):
    """A batch of weights, tasks and keys. If `paired`, its halves have opposite perturbations."""
    noise_key, task_key, key = jax.random.split(key, 3)
    noise = jax.random.normal(noise_key, (TASKS, len(weights)))
    tasks, keys = draw_tasks(task_key, TASKS, turn), jax.random.split(key, TASKS)
    if paired:
        rows, signs = np.arange(TASKS) % (TASKS // 2), np.repeat([1, -1], TASKS // 2)
        noise, tasks, keys = noise[rows] * signs[:, None], tasks[rows], keys[rows]
    return weights + deviation * noise, tasks, keys


@functools.partial(jax.jit, static_argnums=0)
def _back(network, weights, tasks, gradients):
    return jax.vjp(lambda weights: _settings(network, weights, tasks), weights)[1](gradients)[0].mean(axis=0)


def _direction(problem, method, tuning, weights, key):
    """One method's estimate of the gradient, from `TASKS` searches."""
    objective = OBJECTIVES.index(tuning.objective)
    rows, tasks, keys = _draw(method == "ES", key, problem.turn, weights, tuning.deviation)
    inputs = _settings(problem.network, rows, tasks), tasks, keys
    if method == "ES":
        values = np.asarray(_values(problem.strategy, problem.simulator, *inputs))[:, objective]
        return (
            (values - values.mean()) @ (np.asarray(rows) - np.asarray(weights)) / tuning.deviation**2 / TASKS
        )
    gradients = np.asarray(_gradients(problem.strategy, method, problem.simulator, *inputs, objective))
    if tuning.clipped:
        # No search's gradient is left longer than the median one.
        norms = np.linalg.norm(gradients.astype(float), axis=1, keepdims=True) + 1e-30
        gradients = np.nan_to_num(gradients * np.minimum(1, np.nanmedian(norms) / norms)).astype(np.float32)
    return _back(problem.network, rows, tasks, gradients)


_ADAM = optax.scale_by_adam(b1=0.8, b2=0.95)


@jax.jit
def _ascend(weights, state, direction, step):
    updates, state = _ADAM.update(direction, state)
    return weights + step * updates, state


def _on_new_tasks(function, problem, weights, seed):
    """`function(simulator, settings, tasks, keys)` for each of the held-out searches of this seed."""

    def batch(key):
        rows, tasks, keys = _draw(False, key, problem.turn, weights, 0.0)
        return function(problem.simulator, _settings(problem.network, rows, tasks), tasks, keys)

    return np.concatenate(
        [batch(key) for key in jax.random.split(jax.random.key(10**6 + seed), HELD_OUT_BATCHES)]
    )


def _held_out(problem, weights, seed):
    values = _on_new_tasks(functools.partial(_values, problem.strategy), problem, weights, seed)
    return values[:, OBJECTIVES.index("answer")].mean()


def gain(problem, method, tuning, seed):
    """The held-out reward before meta-learning, and how much higher it is after."""
    with jax.enable_x64(False):
        first_key, *keys = jax.random.split(jax.random.key(seed), 1 + STEPS)
        first = weights = _first_weights(problem.network, first_key)[0]
        state = _ADAM.init(weights)
        for index, key in enumerate(keys):
            direction = _direction(problem, method, tuning, weights, key)
            weights, state = _ascend(weights, state, direction, tuning.step * (1 - index / STEPS))
        before = _held_out(problem, first, seed)
        return before, _held_out(problem, weights, seed) - before


def _gains(strategy):
    for name, problem in PROBLEMS.items():
        if problem.strategy is not strategy:
            continue
        row, means = {"problem": name}, {}
        for method, tuning in TUNED[name].items():
            before, found = np.transpose([gain(problem, method, tuning, seed) for seed in SEEDS])
            means[method], error = found.mean(), found.std(ddof=1) / len(found) ** 0.5
            row |= {"reward at first": f"{before.mean():.3f}", method: f"{found.mean():.3f} ± {error:.3f}"}
        yield row | {"smoothed over ES": f"{means['smoothed'] / means['ES']:.2f}×"}


def gains():
    """Held-out gain of meta-learning on equal episodes: mean and standard error over 8 seeds."""
    yield from _gains(search.Reps)


def default_strategy():
    """The same through the default strategy."""
    yield from _gains(search.More)


def accuracy():
    """The last generation's gradient in the 7 untrained numbers, beside central differences of its mean."""
    for name in ("pendulum, 7 numbers", "cart-pole, 7 numbers"):
        problem, last = PROBLEMS[name], OBJECTIVES.index("last")

        def sample(function, weights, problem=problem):
            with jax.enable_x64(False):
                return np.concatenate([_on_new_tasks(function, problem, weights, seed) for seed in range(4)])

        values = functools.partial(_values, problem.strategy)
        steps = 0.25 * np.eye(len(UNTRAINED), dtype=np.float32)
        truth = np.array(
            [
                2 * (sample(values, UNTRAINED + step) - sample(values, UNTRAINED - step))[:, last].mean()
                for step in steps
            ]
        )
        for method in ("smoothed", "exact"):
            found = sample(
                functools.partial(_gradients, problem.strategy, method, objective=last), UNTRAINED
            ).astype(float)
            mean, norms = found.mean(axis=0), np.linalg.norm(found, axis=1) / np.linalg.norm(truth)
            length = np.linalg.norm(mean) / np.linalg.norm(truth)
            yield {
                "problem": name,
                "gradient": method,
                "cosine of its mean": f"{mean @ truth / (truth @ truth) / length:.2f}" if length else "",
                "length of its mean": f"{length:.3g}",
                "median length": f"{np.median(norms):.3g}",
                "largest": f"{norms.max():.3g}",
            }


def tune(problem, method):
    """The mean gain, on seeds that `gains` does not use, of each point of the method's grid."""
    objectives = OBJECTIVES[:2] if method == "smoothed" or problem.network else OBJECTIVES
    steps = (0.02, 0.04, 0.08, 0.16, 0.32) if problem.network else (0.2, 0.4, 0.8, 1.6)
    deviations = (0.05, 0.12, 0.3) if problem.network else (0.5, 1.0, 2.0)
    others = {"ES": (deviations, [False]), "smoothed": ([0.0], [False, True]), "exact": ([0.0], [True])}[
        method
    ]
    grid = itertools.starmap(Tuning, itertools.product(objectives, steps, *others))
    return {
        point: np.mean([gain(problem, method, point, seed)[1] for seed in TUNING_SEEDS]) for point in grid
    }


TABLES = [gains, default_strategy, accuracy]

if __name__ == "__main__":
    for name, problem in PROBLEMS.items():
        for method in ("smoothed", "ES", "exact") if problem.strategy is search.Reps else ():
            found = tune(problem, method)
            print(name, method, max(found, key=found.get), f"{max(found.values()):.3f}", sep="; ", flush=True)
