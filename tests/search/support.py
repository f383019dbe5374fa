"""Small searches driven from plain Python."""

import jax
import numpy as np
import pytest

from relent import search

START = np.array([1.0, -2.0, 3.0, 0.5], np.float32)
STRATEGIES = [search.Reps(), search.More(), search.Reps(covariance="diagonal", shaping="linear")]
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=["reps", "more", "diagonal-linear"])


def sphere(samples):
    return -np.sum(np.asarray(samples, float) ** 2, axis=1)


def go(strategy, state, rewards_of, generations, repair=np.asarray):
    for _ in range(generations):
        samples = repair(np.asarray(strategy.ask(jax.random.key(int(state.generation)), state)))
        state, info = strategy.tell(state, samples, rewards_of(samples))
    return state, info
