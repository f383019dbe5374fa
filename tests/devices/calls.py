"""A call of each reweighting function on `(rewards, table, base)`, as an array to differentiate."""

import jax.numpy as jnp
import numpy as np

import relent

TARGET = np.array([0.1, -0.1, 0.0])
CAPPED = relent.Bounded(relent.Alpha(1.5), 0.1, 3.0)

CALLS = {
    "solve": lambda r, t, w, **k: relent.solve(r, 0.4, **k).weights,
    "maximize": lambda r, t, w, **k: relent.maximize(r, 0.3, base_weights=w, **k).weights,
    "capped": lambda r, t, w, **k: (
        relent.maximize(r, 0.1, base_log_weights=jnp.log(w), divergence=CAPPED, **k).weights
    ),
    "grouped": lambda r, t, w, **k: relent.maximize(t.T, 0.3, grouped=True, **k).weights.sum(0),
    "temper": lambda r, t, w, **k: relent.temper(r, 0.5, on_failure="base", **k).weights,
    "tilt": lambda r, t, w, **k: (
        relent.tilt(t, TARGET, base_weights=w, **k).weights * relent.tilt(r, 0.5, **k).density
    ),
    "columns": lambda r, t, w, **k: relent.solve(t, TARGET, base_weights=w, **k).weights,
    "ranges": lambda r, t, w, **k: (
        relent.solve(t, relent.Between(TARGET, 1, 0.1), divergence=relent.ReverseKL(), **k).weights
    ),
    "subject_to": lambda r, t, w, **k: relent.maximize(r, 0.5, subject_to=(t, TARGET), **k).weights,
    "numbers": lambda r, t, w, **k: (
        r
        * (
            relent.log_partition(r, 0.5, **k)
            + relent.rate_function(r, 0.4, **k)
            + relent.dual_value(t, TARGET, TARGET, 0.1, **k)
        )
    ),
}


def data(rows=64):
    rng = np.random.default_rng(0)
    return rng.normal(size=rows), rng.normal(size=(rows, 3)), rng.uniform(0.5, 2, rows)
