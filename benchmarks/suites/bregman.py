"""Projections against optax and CVXPY."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import duration, installed, race, times
from benchmarks.suites import _pairings
from relent import bregman


def simplex():
    """Euclidean projection onto the simplex, under jit, against optax's projection_simplex."""

    def ours(y):
        return bregman.project(bregman.Euclidean(), bregman.Simplex(), y).point

    rng = np.random.default_rng(0)
    for shape in [(100,), (10**4,), (10**6,), (4096, 256)]:
        batch = jax.vmap if len(shape) > 1 else lambda function: function
        contenders = {"relent": ours, "optax": optax.projections.projection_simplex}
        contenders = {name: jax.jit(batch(function)) for name, function in contenders.items()}
        for dtype in ("float32", "float64"):
            # Normal scores leave a few coordinates positive, and those near the simplex most of them.
            for kind, scale in (("normal", 1.0), ("near", 1 / shape[-1])):
                y = jnp.asarray(scale * (1 + rng.normal(size=shape)), dtype)
                timed = race({name: functools.partial(f, y) for name, f in contenders.items()}, budget=0.1)
                yield {
                    "shape": "×".join(map(str, shape)),
                    "dtype": dtype,
                    "input": kind,
                    "relent": duration(timed["relent"].seconds),
                    "optax": duration(timed["optax"].seconds),
                    "speed-up": times(timed["optax"].seconds / timed["relent"].seconds),
                }


def _against_cvxpy(regularizer, domain, y, peer=True):
    """A plain call on NumPy input, beside CVXPY's faster solver, posed anew and already compiled."""
    ours = race({"": lambda: bregman.project(regularizer, domain, y).point}, budget=0.1)[""]
    row = {"relent": duration(ours.seconds), "compile": duration(ours.compile_seconds)}
    if not (peer and installed("cvxpy")):
        return row
    from cvxpy import SolverError

    def solve(posed, solver):
        problem, x = posed or _pairings.cvxpy_problem(regularizer, domain, y)
        with warnings.catch_warnings(action="ignore"):
            problem.solve(
                solver=solver, warm_start=False, **({"polishing": False} if solver == "OSQP" else {})
            )
        return x.value

    posed = _pairings.cvxpy_problem(regularizer, domain, y)
    try:
        solvers, expected = ["CLARABEL", *["OSQP"] * posed[0].is_qp()], solve(posed, "CLARABEL")
    except SolverError:
        solvers, expected = ["SCS"], solve(posed, "SCS")
    for column, given in (("CVXPY", None), ("CVXPY, compiled", posed)):
        timed = race({name: functools.partial(solve, given, name) for name in solvers}, budget=0.02, least=1)
        fastest = min(timing.seconds for timing in timed.values())
        row[column] = f"{duration(fastest)} ({times(fastest / ours.seconds)})"
    return row | {"largest difference": f"{np.abs(expected - ours.result).max():.0e}"}


def polytopes():
    """Projection onto a polytope in a box, float64, against CVXPY."""
    rng = np.random.default_rng(1)
    for size, rows in [(20, 4), (200, 20), (2000, 20), (500, 100)]:
        domain, y = _pairings.polytope(size, rows, rng), rng.lognormal(size=size)
        for regularizer in (bregman.Euclidean(), bregman.NegativeEntropy()):
            row = {"regularizer": type(regularizer).__name__, "coordinates": size, "rows": rows}
            yield row | _against_cvxpy(regularizer, domain, y)


def pairings():
    """Every pairing with 100 coordinates, float64, against CVXPY."""
    yield from _every_pairing(100, peer=True)


def large():
    """The separable pairings with 100,000 coordinates, float64."""
    yield from _every_pairing(100_000, peer=False)


def _every_pairing(size, peer):
    rng = np.random.default_rng(2)
    y, domains = rng.lognormal(size=size), _pairings.domains(size, rng)
    for name, regularizer in _pairings.regularizers(size, rng).items():
        for kind, domain in domains.items():
            yield {"regularizer": name, "domain": kind} | _against_cvxpy(regularizer, domain, y, peer)


TABLES = [simplex, polytopes, pairings, large]
