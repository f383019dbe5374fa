"""Policy search: episodes needed beside `cma` and evosax, and the strategies' own time."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp

from benchmarks.harness import duration, geometric_mean, installed, race
from benchmarks.suites import _control
from benchmarks.suites._bbob import Task, evaluations_per_success, run_peer, run_strategy
from relent import search

UNIMODAL = (1, 2, 6, 8, 9, 10, 11, 12, 14)
RELENT = {
    "Reps": lambda task: run_strategy(search.Reps(), task),
    "default": lambda task: run_strategy(search.default_strategy(task.dimension), task),
}
CMA = {"cma": functools.partial(run_peer, "fmin2")}


def _against_cma(methods, dimensions, instances):
    if not (installed("ioh") and installed("cma")):
        return
    costs, solved = {name: [] for name in methods}, dict.fromkeys(methods, 0)
    for dimension, function in itertools.product(dimensions, UNIMODAL):
        row = {"dimension": dimension, "function": function}
        for name, method in methods.items():
            outcomes = [method(Task(function, dimension, instance)) for instance in instances]
            successes = sum(outcome.solved for outcome in outcomes)
            costs[name].append(evaluations_per_success(outcomes))
            solved[name] += successes
            row[name] = f"{costs[name][-1]:,.0f}" + (f" ({successes})" if successes < len(instances) else "")
        yield row

    def ratio(name):
        ratios = [own / peer for own, peer in zip(costs[name], costs["cma"], strict=True) if peer < math.inf]
        return f"**{geometric_mean(ratios):.2f}×**"

    yield {"dimension": "over cma", **{name: ratio(name) for name in methods}}
    yield {"dimension": "runs solved", **solved}


def bbob():
    """BBOB evaluations per success at 1e-8, instances 1 to 10 (successes in brackets, if fewer)."""
    yield from _against_cma(CMA | RELENT, (5, 10, 20), range(1, 11))


def control():
    """gymnax with a network of 8 hidden units: seeds that end above the bar (median return)."""
    for problem in _control.PROBLEMS if installed("gymnax") else ():
        methods = {"default": _control.by_default, "Reps(64)": _control.by_reps}
        if installed("evosax"):
            methods["evosax CMA-ES(64)"] = _control.by_evosax
        row = {"environment": problem.name, "episodes": f"{problem.episodes:,}", "bar": problem.bar}
        for name, method in methods.items():
            row[name] = _control.summary(method, problem)
        yield row


def _ellipsoid(key, x):
    return -jnp.sum(jnp.linspace(1, 100, len(x), dtype=x.dtype) * x**2)


def _timed_search(learn, dimension, runs):
    keys, start = jax.random.split(jax.random.key(0), runs), jnp.ones(dimension, jnp.float32)
    if runs == 1:
        return functools.partial(jax.jit(learn), keys[0], start)
    return functools.partial(jax.jit(jax.vmap(learn, (0, None))), keys, start)


def own_time():
    """Time per generation in one compiled loop, float32, on a reward that costs almost nothing."""
    for dimension, runs, generations in ((10, 1, 100), (10, 256, 20), (100, 1, 100), (100, 256, 4)):
        population = search.Reps().population_size(dimension)
        shared = {"reward_fn": _ellipsoid, "std": 1.0, "generations": generations, "episodes": 1}

        def reps(key, start, shared=shared):
            return search.run(key, mean=start, strategy=search.Reps(), **shared).mean

        def evosax(key, start, shared=shared, population=population):
            return _control.run_evosax(key, mean=start, population=population, **shared)

        methods = {"Reps": reps} | ({"evosax CMA-ES": evosax} if installed("evosax") else {})
        with jax.enable_x64(False):
            timings = race({name: _timed_search(learn, dimension, runs) for name, learn in methods.items()})
        row = {"dimension": dimension, "population": population, "runs": runs}
        row |= {name: duration(timing.seconds / generations) for name, timing in timings.items()}
        if len(timings) > 1:
            row["ratio"] = f"{timings['Reps'].seconds / timings['evosax CMA-ES'].seconds:.2f}×"
        yield row | {"compile": ", ".join(duration(timing.compile_seconds) for timing in timings.values())}


def cost_by_dimension():
    """Time for one `ask` and `tell` from plain Python, float32, at each strategy's default population."""
    strategies = {
        "More": (search.More(), 200),
        "Reps": (search.Reps(), 500),
        "diagonal Reps": (search.Reps(covariance="diagonal"), math.inf),
    }
    for dimension in (10, 20, 50, 100, 200, 500, 5000, 50_000):
        row = {"dimension": dimension}
        for name, (strategy, largest) in strategies.items():
            row[name] = duration(_generation_time(strategy, dimension)) if dimension <= largest else ""
        yield row


def _generation_time(strategy, dimension):
    key, rewards_of = jax.random.key(0), jax.jit(jax.vmap(_ellipsoid, (None, 0)))
    state = strategy.init(jnp.ones(dimension, jnp.float32), 1.0)

    def generation():
        nonlocal key, state
        key, draw = split(key)
        samples = strategy.ask(draw, state)
        state, _ = strategy.tell(state, samples, rewards_of(key, samples))
        return state

    split = jax.jit(lambda key: tuple(jax.random.split(key)))
    return race({"generation": generation}, budget=0.1)["generation"].seconds


TABLES = [bbob, control, own_time, cost_by_dimension]
