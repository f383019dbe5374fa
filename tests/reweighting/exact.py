"""Answers to the hard cases at 100 digits, from the optimality conditions. Nothing here uses relent.

Under `Alpha(a)`, a density `ξ` is optimal if it meets the constraints and `ξ_i = f*'(λ·R_i − ν)`, where
`λ` is positive at a lower limit, negative at an upper one, zero in between, and positive for a radius.
"""

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 100
SOLVED = mp.mpf(10) ** -40  # the residual, far below what float64 can store
RIDGE = mp.mpf(10) ** -70  # lets Newton's method pass redundant columns, and does not move its limit
numbers = np.vectorize(lambda x: mp.mpf(float(x)), otypes=[object])


def f(a, x):
    if a == 1:
        return x * mp.log(x) - x + 1 if x else mp.one
    return x - 1 - mp.log(x) if a == 0 else (x**a - 1 - a * (x - 1)) / (a * (a - 1))


def slope(a, x):
    return mp.log(x) if a == 1 else (x ** (a - 1) - 1) / (a - 1)


def density(a, score):
    """`f*'`, the inverse of `slope`, cut off at zero."""
    return mp.exp(score) if a == 1 else max(1 + (a - 1) * score, mp.zero) ** (1 / mp.mpf(a - 1))


def newton(a, mu, columns, start, radius=None):
    """`ξ = f*'(columns·z)` and `z` such that `Σ μξ·columns = (1, 0, …)`.

    With a radius, the second equation is `Σ μ f(ξ) = radius` instead.
    """
    xi, z = start, 0 * columns[0]
    for step in range(20):
        free = xi > 0
        scores, gains = (
            np.array([g(x) for x in xi[free]]) for g in (lambda x: slope(a, x), lambda x: x ** (2 - a))
        )
        rows, residual = columns[free].copy(), (mu * xi) @ columns
        residual[0] -= 1
        if radius is not None:
            rows[:, 1], residual[1] = scores, mu @ [f(a, x) for x in xi] - radius
        if step and max(abs(residual)) < SOLVED:
            return xi, z
        # Linearize `ξ` about each sample's present score, so that the first step needs no guess at `z`.
        weighted = rows.T * (mu[free] * gains)
        jacobian = mp.matrix((weighted @ columns[free]).tolist()) + RIDGE * mp.eye(len(z))
        z = z + list(mp.lu_solve(jacobian, list(weighted @ (scores - columns[free] @ z) - residual)))
        xi = np.array([density(a, score) for score in columns @ z])
    raise AssertionError("the stored weights are not near a solution")


def within_radius(a, mu, rewards, radius, start):
    best = rewards == max(rewards)
    greedy = numbers(best) / sum(mu[best])
    if (a > 0 or best.all()) and mu @ [f(a, x) for x in greedy] <= radius:
        return greedy
    scaled = (rewards - max(rewards)) / (max(rewards) - min(rewards))
    xi, z = newton(a, mu, np.c_[numbers(np.ones(len(mu))), scaled], start, radius)
    assert z[1] > 0
    return xi


def within_limits(a, mu, values, lower, upper, start):
    """`start` suggests which limits bind, and the signs of the multipliers then prove it."""
    mean, scale = (mu * start) @ values, abs(values).max(0)
    at_lower, at_upper = ((lower == upper) | (abs(mean - x) < 1e-12 * scale) for x in (lower, upper))
    binds = at_lower | at_upper
    centred = values[:, binds] - np.where(at_lower, lower, upper)[binds]
    # An equality at a column's extreme leaves only the samples there.
    extreme = (lower == upper)[binds] & ((centred.min(0) == 0) | (centred.max(0) == 0))
    kept = (centred[:, extreme] == 0).all(1)
    columns = np.c_[numbers(np.ones(len(mu))), centred][kept]
    xi = 0 * start
    xi[kept], z = newton(a, mu[kept], columns / [max(abs(x)) or 1 for x in columns.T], start[kept])
    assert (z[1:][~at_upper[binds]] >= 0).all() and (z[1:][~at_lower[binds]] <= 0).all()
    mean = (mu * xi) @ values
    assert (binds | ((lower <= mean) & (mean <= upper))).all()
    return xi


def answer(case):
    """The weights and their divergence. The stored weights are only where the search starts."""
    a, base = case["alpha"], np.array(case["weights"] or [1] * len(case["values"]))
    present = base > 0
    values = numbers(np.reshape(case["values"], (len(base), -1))[present])
    mu = numbers(base[present]) / sum(numbers(base))
    start = numbers(case["expected_weights"])[present] / mu
    if case["mode"] == "radius":
        xi = within_radius(a, mu, values[:, 0], mp.mpf(case["radius"]), start)
    else:
        lower, upper = (numbers(np.atleast_1d(case.get(x, case.get("target")))) for x in ("lower", "upper"))
        xi = within_limits(a, mu, values, lower, upper, start)
    weights = np.zeros(len(base))
    weights[present] = mu * xi
    return weights, float(mu @ [f(a, x) for x in xi])
