"""All 24 BBOB functions with restarts: the share of 51 targets that is reached within each budget.

The peers are slow and seeded, so `_bbob.remembered` keeps their runs.
"""

import contextlib
import warnings

import numpy as np

from benchmarks.suites._bbob import DEVIATION, Finished, Objective, drive, remembered

# Evaluations per dimension, and gaps to the optimum.
BUDGETS = (100, 500, 2500)
TARGETS = np.logspace(2, -8, 51)


class Recorded(Objective):
    """An objective that notes its least gap at each budget that its task allows."""

    def __init__(self, task):
        self.budgets = [budget for budget in BUDGETS if budget <= task.budget]
        self.gaps = [np.inf] * len(self.budgets)
        super().__init__(task._replace(budget=self.budgets[-1]))

    def __call__(self, x):
        try:
            return super().__call__(x)
        finally:
            for index, budget in enumerate(self.budgets):
                if self.outcome.evaluations <= budget * self.task.dimension:
                    self.gaps[index] = self.outcome.gap

    @property
    def shares(self):
        return [float(np.mean(gap <= TARGETS)) for gap in self.gaps]


def shares_of_strategy(strategy, task):
    objective = Recorded(task)
    for _ in drive(strategy, objective):
        pass
    return objective.shares


def shares_of_peer(name, task):
    """`cma.fmin2` or `cma.fmin_lq_surr2` with IPOP: each start is uniform, and doubles the population."""
    import cma

    def run():
        objective = Recorded(task)
        starts = iter([objective.start, *objective.random.uniform(-4, 4, (99, task.dimension))])
        options = {"seed": objective.seed, "verbose": -9, "verb_log": 0, "verb_disp": 0}
        with contextlib.suppress(Finished), warnings.catch_warnings(action="ignore"):
            getattr(cma, name)(objective, lambda: next(starts), DEVIATION, options, restarts=20)
        return objective.shares

    return remembered([name, "IPOP", cma.__version__, *task], run)
