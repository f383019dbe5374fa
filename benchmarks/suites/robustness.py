"""Policy search under noise, within bounds and among many local maxima, counted in evaluations."""

import itertools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import lsq_linear

from benchmarks.harness import geometric_mean, installed
from benchmarks.suites import _control, _noise
from benchmarks.suites._bbob import DEVIATION, Objective, Task, ask
from benchmarks.suites._targets import BUDGETS, shares_of_peer, shares_of_strategy
from relent import search

# For each dimension, the instances.
SUITE = {5: (1, 2), 6: (1, 2, 3, 4, 5), 10: (1, 2), 20: (1,)}
# The testbed's functions, and whether their noise is severe.
NOISY = [(1, False), (8, False), *((function, True) for function in (1, 8, 7, 10, 14, 17, 19, 21))]


def whole_suite():
    """All 24 BBOB functions with restarts: the share of 51 targets reached"""
    methods = {
        "Restarts(default)": lambda task: shares_of_strategy(
            search.Restarts(search.default_strategy(task.dimension)), task
        ),
        "cma": lambda task: shares_of_peer("fmin2", task),
        # In 20 dimensions the longest budget takes it over five minutes for each multimodal function.
        "lq-cma": lambda task: shares_of_peer(
            "fmin_lq_surr2", task if task.dimension < 20 else task._replace(budget=500)
        ),
    }
    for dimension, instances in SUITE.items() if installed("ioh") and installed("cma") else ():
        tasks = [Task(function, dimension, instance) for function in range(1, 25) for instance in instances]
        shares = {name: np.mean([method(task) for task in tasks], axis=0) for name, method in methods.items()}
        for index, budget in enumerate(BUDGETS):
            row = {"dimension": dimension, "runs": len(tasks), "evaluations": f"{budget:,}·d"}
            yield row | {name: f"{found[index]:.3f}" for name, found in shares.items() if index < len(found)}


def noisy_sphere():
    """A 10-d sphere plus N(0, 1): the median gap of 16 seeds (and the largest)"""
    for budget in (2000, 20_000) if installed("cma") and installed("cmaes") else ():
        row = {"episodes": f"{budget:,}"}
        for name, method in _noise.METHODS.items():
            gaps = []
            for seed in range(16):
                random = np.random.default_rng(seed)

                def costs_of(x, random=random):
                    return np.sum(x**2, axis=1) + random.normal(size=len(x))

                gaps.append(np.sum(method(costs_of, random.uniform(-3, 3, 10), 1.0, budget, seed) ** 2))
            row[name] = f"{statistics.median(gaps):.2g} ({max(gaps):.2g})"
        yield row


def _noisy_gap(method, model, severe, task):
    objective = Objective(task)

    def gaps_of(x):
        return np.array(objective.problem(x.tolist())) - objective.problem.optimum.y

    def costs_of(x):
        return model(gaps_of(x), objective.random, severe, task.dimension)

    return max(
        gaps_of(method(costs_of, objective.start, DEVIATION, 2000 * task.dimension, task.instance)), 1e-8
    )


def noisy_bbob():
    """BBOB's noise models in 5 dimensions, after 10,000 evaluations: the median gap of 3 instances"""
    for function, severe in NOISY if all(map(installed, ("ioh", "cma", "cmaes"))) else ():
        row = {"function": function, "noise": "severe" if severe else "moderate"}
        for name, model in _noise.MODELS.items():
            gaps = (
                statistics.median(_noisy_gap(method, model, severe, Task(function, 5, i)) for i in (1, 2, 3))
                for method in _noise.METHODS.values()
            )
            row[name] = " / ".join(f"{gap:.2g}" for gap in gaps)
        yield row


def noisy_control():
    """gymnax, with episodes of its own for each candidate: seeds above the bar (median return)"""
    for problem in _control.NOISY_PROBLEMS if installed("gymnax") and installed("evosax") else ():
        row = {
            "environment": problem.name,
            "episodes": f"{problem.episodes:,}",
        }
        for name, method in _control.INDEPENDENT.items():
            row[name] = _control.summary(method, problem)
        yield row


def _bounded_quadratic(dimension, condition, reach, seed):
    """The gap to the least value within [−1, 1]ᵈ, a start, and the number of active bounds."""
    random = np.random.default_rng([dimension, seed])
    rotation = np.linalg.qr(random.normal(size=(dimension, dimension)))[0]
    matrix = np.logspace(0, np.log10(condition) / 2, dimension)[:, None] * rotation
    peak = random.uniform(-reach, reach, dimension)
    peak[0] = reach
    best = lsq_linear(matrix, matrix @ peak, (-1, 1), method="bvls", tol=1e-14).x
    active = np.abs(best) > 1 - 1e-12
    slope = np.where(active, 2 * matrix.T @ matrix @ (best - peak), 0)

    def gaps_of(x):
        return np.sum(((x - best) @ matrix.T) ** 2, axis=1) + (x - best) @ slope

    return gaps_of, random.uniform(-0.8, 0.8, dimension), active.sum()


def _bounded_default(gaps_of, start, seed, scale):
    strategy = search.default_strategy(len(start))
    state, key = strategy.init(start, 0.5, bounds=(-1, 1)), jax.random.key(seed)
    while True:
        key, samples = ask(strategy, key, state)
        yield (gaps := gaps_of(np.asarray(samples)))
        state, _ = strategy.tell(state, samples, -scale * gaps)


def _bounded_cma(gaps_of, start, seed):
    import cma

    method = cma.CMAEvolutionStrategy(start, 0.5, {"bounds": [-1, 1], "seed": seed + 1, "verbose": -9})
    while True:
        samples = method.ask()
        yield (gaps := gaps_of(np.array(samples)))
        method.tell(samples, gaps.tolist())


def _evaluations(generations):
    """Those spent until a gap is below 10⁻⁶, or 60,000."""
    spent = 0
    for gaps in generations:
        spent += len(gaps)
        if gaps.min() < 1e-6 or spent >= 60_000:
            return spent


def bounds():
    """Rotated quadratics with active bounds: evaluations to 10⁻⁶, as a geometric mean of 5"""
    scales, ratios = {"default": 1, "rewards × 10⁻¹²": 1e-12, "rewards × 10¹²": 1e12}, []
    kinds = (10, 2), (1e3, 4), (1e6, 1.5)
    for dimension, (condition, reach) in itertools.product((4, 10, 20), kinds) if installed("cma") else ():
        problems = {seed: _bounded_quadratic(dimension, condition, reach, seed) for seed in range(10, 15)}
        active = [problem[2] for problem in problems.values()]
        row = {
            "dimension": dimension,
            "condition": f"{condition:,.0f}",
            "active": f"{min(active)}–{max(active)}",
        }
        spent = {"cma": [_evaluations(_bounded_cma(*p[:2], seed)) for seed, p in problems.items()]}
        for name, scale in scales.items():
            spent[name] = [
                _evaluations(_bounded_default(*p[:2], seed, scale)) for seed, p in problems.items()
            ]
        own = np.divide(spent["default"], spent["cma"])
        ratios.extend(own)
        row |= {name: f"{geometric_mean(counts):,.0f}" for name, counts in spent.items()}
        yield row | {"over cma": f"{geometric_mean(own):.2f}×", "worst run": f"{own.max():.2f}×"}
    if ratios:
        yield {"dimension": "all", "over cma": f"**{geometric_mean(ratios):.2f}×**"}


def _rastrigin(key, x):
    return jnp.sum(10 * jnp.cos(2 * jnp.pi * x) - 10 - x**2)


def population():
    """10-d Rastrigin from 3 with deviation 2: runs of 80 that find the global maximum in 400 generations"""
    for size in (10, 50, 200, 800):

        def is_solved(key, size=size):
            result = search.run(
                key, _rastrigin, jnp.full(10, 3.0), 2.0, 400, search.default_strategy(10, size)
            )
            return _rastrigin(key, result.mean) > -0.5

        yield {
            "population": size,
            "solved": int(jax.lax.map(is_solved, jax.random.split(jax.random.key(0), 80)).sum()),
        }


TABLES = [whole_suite, noisy_sphere, noisy_bbob, noisy_control, bounds, population]
