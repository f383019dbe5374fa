"""Independent answers for the reweighting tests."""

import warnings
from pathlib import Path

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import relent

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"


def reference_table(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs {name}, an outside table that no test dependency ships")
    return pd.read_csv(SHARED / name)


def alpha_f(a, x):
    with np.errstate(divide="ignore", invalid="ignore"):
        if a == 1:
            return np.where(x > 0, x * np.log(x), 0) - x + 1
        return x - 1 - np.log(x) if a == 0 else (x**a - 1 - a * (x - 1)) / (a * (a - 1))


def _alpha_cvx(a):
    if a == 1:
        return lambda x: -cp.entr(x) - x + 1
    if a == 0:
        return lambda x: x - 1 - cp.log(x)
    return lambda x: (cp.power(x, a) - 1 - a * (x - 1)) / (a * (a - 1))


def _logit_cvx(x, low=0.3, high=3.0):
    inner = cp.rel_entr(x - low, 1 - low) + cp.rel_entr(high - x, high - 1)
    return inner * (1 - low) * (high - 1) / (high - low)


def jeffreys(x):
    return (x - 1) * jnp.log(x)


# Each divergence, with its f for CVXPY and the limits on the density.
DIVERGENCES = {
    "kl": (relent.KL(), _alpha_cvx(1), (0, None)),
    "reverse": (relent.ReverseKL(), _alpha_cvx(0), (0, None)),
    "chi": (relent.ChiSquared(), _alpha_cvx(2), (0, None)),
    "hellinger": (relent.Hellinger(), _alpha_cvx(0.5), (0, None)),
    "alpha-1": (relent.Alpha(-1), _alpha_cvx(-1), (0, None)),
    "alpha1.5": (relent.Alpha(1.5), _alpha_cvx(1.5), (0, None)),
    "alpha1.05": (relent.Alpha(1.05), _alpha_cvx(1.05), (0, None)),
    "bounded": (relent.Bounded(relent.KL(), 0.5, 1.8), _alpha_cvx(1), (0.5, 1.8)),
    "logit": (relent.Logit(0.3, 3.0), _logit_cvx, (0.3, 3.0)),
    "generator": (relent.Generator(jeffreys), lambda x: -cp.entr(x) - cp.log(x), (0, None)),
}


def convex_program(name, base, values=None, target=None, rewards=None, radius=None):
    """Weights and optimal value by Clarabel. `target` is (lower, upper, softness)."""
    _, f, (least, most) = DIVERGENCES[name]
    base = base / base.sum()
    density = cp.Variable(len(base))
    weights, cost = cp.multiply(base, density), base @ f(density)
    constraints = [cp.sum(weights) == 1, density >= least] + ([density <= most] if most else [])
    for column, lower, upper, softness in zip(values.T, *target, strict=True) if target else ():
        mean = weights @ column
        if softness:
            miss = cp.Variable()
            mean, cost = mean + miss, cost + cp.square(miss) / (2 * softness)
        constraints += [mean == lower] if lower == upper else []
        constraints += [mean >= lower] if -np.inf < lower < upper else []
        constraints += [mean <= upper] if lower < upper < np.inf else []
    if rewards is None:
        program = cp.Problem(cp.Minimize(cost), constraints)
    else:
        program = cp.Problem(
            cp.Maximize(weights @ rewards), constraints + [cost <= radius] * (radius < np.inf)
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program.solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    return (None if density.value is None else base * density.value), program.value


def distance(weights, expected):
    return np.abs(np.asarray(weights, float) - np.asarray(expected)).sum()


def margin(values, lower, upper, certificate):
    """By how much `certificate` separates the target from every sample."""
    y = np.atleast_1d(np.asarray(certificate, float))
    limits = np.where(y > 0, lower, np.where(y < 0, upper, 0))
    return limits @ y - (np.asarray(values, float).reshape(len(values), -1) @ y).max()
