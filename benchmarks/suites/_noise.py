"""Searches whose every evaluation has its own noise. A run's result is the true gap at its final mean."""

import jax
import numpy as np

from benchmarks.suites._bbob import ask
from relent import search


def gaussian(gaps, random, severe, dimension):
    return gaps * np.exp((1 if severe else 0.01) * random.normal(size=gaps.shape))


def uniform(gaps, random, severe, dimension):
    beta = 1 if severe else 0.01
    first, second = random.uniform(size=(2, *gaps.shape))
    return (
        gaps * first**beta * np.maximum(1, (1e9 / (gaps + 1e-99)) ** (beta * (0.49 + 1 / dimension) * second))
    )


def cauchy(gaps, random, severe, dimension):
    size, chance = (1, 0.2) if severe else (0.01, 0.05)
    outliers = (random.uniform(size=gaps.shape) < chance) * random.standard_cauchy(gaps.shape)
    return gaps + size * np.maximum(0, 1000 + outliers)


# The noise models of BBOB's noisy testbed.
MODELS = {"Gaussian": gaussian, "uniform": uniform, "Cauchy": cauchy}


def by_default(costs_of, start, std, budget, seed):
    strategy = search.default_strategy(len(start))
    state, key = strategy.init(start, std), jax.random.key(seed)
    for _ in range(budget // state.population):
        key, samples = ask(strategy, key, state)
        state, _ = strategy.tell(state, samples, -costs_of(np.asarray(samples)))
    return np.asarray(state.mean)


def by_cma(costs_of, start, std, budget, seed):
    import cma

    method = cma.CMAEvolutionStrategy(start, std, {"seed": seed + 1, "verbose": -9})
    while method.countevals < budget and not method.stop():
        samples = method.ask()
        method.tell(samples, costs_of(np.array(samples)).tolist())
    return method.mean


def by_lr_adapt(costs_of, start, std, budget, seed):
    from cmaes import CMA

    method = CMA(start.copy(), std, seed=seed, lr_adapt=True)
    for _ in range(budget // method.population_size):
        samples = np.array([method.ask() for _ in range(method.population_size)])
        method.tell(list(zip(samples, costs_of(samples), strict=True)))
    return method.mean


METHODS = {"default": by_default, "cma": by_cma, "cmaes, lr_adapt": by_lr_adapt}
