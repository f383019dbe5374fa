"""Runs of learners against a hand-written scan, jaxopt and a NumPy loop."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import duration, installed, race, times
from benchmarks.suites import _pairings
from relent import bregman, online

STEP = 0.1


@jax.jit
def _bare_scan(losses):
    def one_round(logits, loss):
        return logits - STEP * loss, jax.nn.softmax(logits)

    return jax.lax.scan(one_round, jnp.zeros_like(losses[0]), losses)[1]


def _numpy_loop(losses):
    weights, iterates = np.full_like(losses[0], 1 / losses.shape[1]), np.empty_like(losses)
    for t, loss in enumerate(losses):
        iterates[t] = weights
        weights = weights * np.exp(-STEP * loss)
        weights /= weights.sum()
    return iterates


def _jaxopt_scan():
    with warnings.catch_warnings(action="ignore"):
        from jaxopt import MirrorDescent

    step = MirrorDescent.make_projection_grad(lambda logits, _: jax.nn.softmax(logits), jnp.log)
    solver = MirrorDescent(lambda x, loss: x @ loss, step, stepsize=STEP)

    @jax.jit
    def run(losses):
        def one_round(carry, loss):
            return tuple(solver.update(*carry, None, loss)), carry[0]

        start = jnp.full_like(losses[0], 1 / losses.shape[1])
        return jax.lax.scan(one_round, (start, solver.init_state(start, None, losses[0])), losses)[1]

    return run


def experts():
    """Entropic mirror descent on the simplex: play, called from plain Python, against other loops."""
    learner = online.mirror_descent(STEP, bregman.NegativeEntropy(), bregman.Simplex())
    lazy = online.ftrl(STEP, bregman.NegativeEntropy(), bregman.Simplex())
    contenders = {
        "play": lambda losses: online.play(learner, losses).iterates,
        "play (FTRL)": lambda losses: online.play(lazy, losses).iterates,
        "bare scan": _bare_scan,
    }
    contenders |= {"jaxopt in a scan": _jaxopt_scan()} if installed("jaxopt") else {}
    rng = np.random.default_rng(0)
    for shape in [(1000, 10), (10_000, 2), (10_000, 10), (10_000, 100), (1000, 1000), (100, 10_000)]:
        for dtype in ("float32", "float64"):
            losses = rng.uniform(size=shape).astype(dtype)
            calls = {name: functools.partial(run, jnp.asarray(losses)) for name, run in contenders.items()}
            timed = race(calls | {"NumPy": functools.partial(_numpy_loop, losses)}, budget=0.1)
            seconds = {name: timing.seconds for name, timing in timed.items()}
            peer = min(seconds["NumPy"], seconds.get("jaxopt in a scan", np.inf))
            yield {
                "rounds × experts": "×".join(map(str, shape)),
                "dtype": dtype,
                **{name: duration(time) for name, time in seconds.items()},
                "play / bare scan": f"{seconds['play'] / seconds['bare scan']:.2f}",
                "speed-up on the faster peer": times(peer / seconds["play"]),
            }


def pairings():
    """One round of agile mirror descent in every pairing, 20 coordinates, float64."""
    rng, rounds = np.random.default_rng(1), 200
    losses = jnp.asarray(rng.normal(size=(rounds, 20)))
    domains = {"None": None} | _pairings.domains(20, rng)
    for name, regularizer in _pairings.regularizers(20, rng).items():
        row = {"regularizer": name}
        for kind, domain in domains.items():
            learner, start = online.mirror_descent(0.01, regularizer, domain), np.full(20, 0.5)
            run = functools.partial(online.play, learner, losses, start=None if kind == "Polytope" else start)
            row[kind] = duration(race({"": run}, budget=0.05)[""].seconds / rounds)
        yield row


TABLES = [experts, pairings]
