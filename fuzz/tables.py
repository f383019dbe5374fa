"""Columns as people hold them: in any units, far from zero, skewed, nearly or exactly redundant.

Each kind gives its columns, and how many of the last ones are combinations of the others and of 1.
"""

import numpy as np


def measurement(rng, n):
    return [(rng.normal(size=n) + rng.choice([0, 0, 3, 300, 1e4])) * 10 ** rng.uniform(-6, 6)], 0


def income(rng, n):
    return [np.round(rng.lognormal(10, rng.uniform(0.3, 1.5), n)) * (rng.random(n) < 0.8)], 0


def returns(rng, n):
    return [0.01 * rng.standard_t(rng.choice([1.5, 3, 8]), n)], 0


def rating(rng, n):
    return [rng.integers(1, 6, n) * rng.choice([1, 0.1])], 0


def timestamp(rng, n):
    return [1.7e9 + np.round(rng.uniform(0, 10 ** rng.uniform(2, 8), n))], 0


def flag(rng, n):
    return [rng.permutation(np.arange(n) < max(3, n * rng.choice([0.02, 0.3, 0.9]))) * 1.0], 0


def constant(rng, n):
    return [np.full(n, rng.choice([1, 0.1, 2020, -1 / 3]))], 1


def age_powers(rng, n):
    age = rng.integers(18, 90, n) * 1.0
    return [age**power for power in range(1, rng.integers(3, 6))], 0


def year_powers(rng, n):
    year = 2024.0 - rng.integers(0, rng.choice([4, 10, 25, 80]), n)
    return [year**power for power in range(1, rng.integers(3, 5))], 0


def start_and_end(rng, n):
    start = rng.choice([0, 1.7e9]) + np.round(rng.uniform(0, 3e7, n))
    return [start, start + np.round(rng.exponential(10 ** rng.uniform(1, 6), n))], 0


def close_pair(rng, n):
    x = rng.normal(size=n)
    return [x, x + 10 ** rng.uniform(-7, -1) * rng.normal(size=n)], 0


def dummies(rng, n):
    levels = rng.integers(2, 5)
    codes = np.r_[np.arange(3 * levels) % levels, rng.choice(levels, n, p=rng.dirichlet([2] * levels))][:n]
    return list(np.eye(levels)[rng.permutation(codes)].T), 1


def other_units(rng, n):
    celsius = rng.normal(15, 8, n)
    return [celsius, rng.choice([1, 1.8, 1e-3]) * celsius + rng.choice([0, 32, 273.15]) * 1e-3], 1


def parts_and_total(rng, n):
    large, small = rng.lognormal(8, 0.7, n), rng.lognormal(rng.uniform(3, 8), 0.7, n)
    return [large, small, large + small], 1


SINGLE = [measurement, measurement, income, returns, rating, timestamp, flag]
KINDS = [*SINGLE, constant, age_powers, year_powers, start_and_end, close_pair, dummies, dummies]
KINDS += [other_units, parts_and_total]


def table(rng, n, k):
    """`(n, k)` float64 values in a random column order, which are independent, and their kinds' names."""
    columns, independent, names = [], [], []
    while len(columns) < k:
        kind = rng.choice(KINDS if columns or k > 1 else SINGLE)
        block, redundant = kind(rng, n)
        if len(columns) + len(block) <= k and (k > 1 or not redundant):
            columns, names = columns + block, [*names, kind.__name__]
            independent += [True] * (len(block) - redundant) + [False] * redundant
    order, values = rng.permutation(k), np.stack(columns, axis=1)
    if rng.random() < 0.2:
        values = values[np.argsort(values[:, 0])]
    return values[:, order], np.array(independent)[order], "+".join(names)


def varies_clearly(values, dtype):
    """Whether every combination of the columns varies by well over the rounding of their entries."""
    centred = values - values[0]
    centred -= centred.mean(0)
    lengths = np.linalg.norm(centred, axis=0)
    if not lengths.size or not lengths.all():
        return False
    _, variation, directions = np.linalg.svd(centred / lengths, full_matrices=False)
    exact = (values == values.round()).all(0) & (np.abs(values).max(0) < 2**23)
    sizes = np.where(exact, 0, np.linalg.norm(values, axis=0) / lengths) + 3
    return bool(np.all(variation > 4 * np.finfo(dtype).eps * np.linalg.norm(directions * sizes, axis=1)))
