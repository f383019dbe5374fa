"""Runs on the BBOB functions of the `ioh` package, counted in evaluations.

The peers are slow and seeded, so their runs are kept in `benchmarks/results/bbob_peers.jsonl`, by
version. Delete that file to run them again.
"""

import contextlib
import json
import math
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

PEER_RUNS = Path(__file__).parent.parent / "results" / "bbob_peers.jsonl"
DEVIATION = 2.0


class Task(NamedTuple):
    function: int
    dimension: int
    instance: int
    budget: int = 3000  # Evaluations per dimension.


class Outcome(NamedTuple):
    evaluations: int
    gap: float

    @property
    def solved(self):
        return self.gap <= 1e-8


class Finished(Exception):
    """The target is reached or the budget spent."""


class Objective:
    """The gap to the optimum, which ends the run by raising `Finished`."""

    def __init__(self, task):
        import ioh

        self.task, self.outcome = task, Outcome(0, math.inf)
        self.problem = ioh.get_problem(task.function, task.instance, task.dimension)
        self.random = np.random.default_rng(task[:3])
        self.start = self.random.uniform(-4, 4, task.dimension)
        self.seed = int(self.random.integers(1, 2**31))

    def __call__(self, x):
        gap = self.problem(x) - self.problem.optimum.y
        self.outcome = Outcome(self.outcome.evaluations + 1, min(self.outcome.gap, gap))
        if self.outcome.solved or self.outcome.evaluations >= self.task.budget * self.task.dimension:
            raise Finished
        return gap


def drive(strategy, objective):
    """Ask and tell until the objective ends the run, yielding each generation's gaps."""
    state, key = strategy.init(objective.start, DEVIATION), jax.random.key(objective.seed)
    with contextlib.suppress(Finished):
        while True:
            key, samples = ask(strategy, key, state)
            gaps = np.array([objective(x) for x in np.asarray(samples)])
            state, _ = strategy.tell(state, samples, -gaps)
            yield gaps


def run_strategy(strategy, task):
    """One run. Like `cma`, it gives up once the values are within 1e-11."""
    objective, flat = Objective(task), 0
    for gaps in drive(strategy, objective):
        flat = flat + 1 if np.ptp(gaps) < 1e-11 else 0
        if flat == 10:
            break
    return objective.outcome


@jax.jit
def ask(strategy, key, state):
    key, draw = jax.random.split(key)
    return key, strategy.ask(draw, state)


def run_peer(name, task):
    """One run of `cma.fmin2` or `cma.fmin_lq_surr` with its defaults."""
    import cma

    def run():
        objective = Objective(task)
        options = {"seed": objective.seed, "verbose": -9, "verb_log": 0, "verb_disp": 0}
        with contextlib.suppress(Finished), warnings.catch_warnings(action="ignore"):
            getattr(cma, name)(objective, objective.start, DEVIATION, options)
        return objective.outcome

    return Outcome(*remembered([name, cma.__version__, *task], run))


def remembered(label, run):
    """The numbers that `run()` gives, from `PEER_RUNS` if it has them."""
    for line in PEER_RUNS.read_text().splitlines() if PEER_RUNS.exists() else []:
        kept, numbers = json.loads(line)
        if kept == label:
            return numbers
    numbers = run()
    PEER_RUNS.parent.mkdir(exist_ok=True)
    with PEER_RUNS.open("a") as file:
        print(json.dumps([label, numbers]), file=file)
    return numbers


def evaluations_per_success(outcomes):
    """All evaluations spent, failed runs included, over the number of successes."""
    successes = sum(outcome.solved for outcome in outcomes)
    return sum(outcome.evaluations for outcome in outcomes) / successes if successes else math.inf
