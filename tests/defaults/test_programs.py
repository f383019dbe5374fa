"""Plain calls share their programs across numbers of rows, and do not keep them all."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relent
from relent.__main__ import main
from relent._reweighting import programs, sharing

CALLS = {
    "solve": lambda r, t, w: relent.solve(r, 0.3),
    "columns": lambda r, t, w: relent.solve(t, [0.1, -0.1], base_weights=w),
    "temper": lambda r, t, w: relent.temper(r, 0.5, base_log_weights=(w > 1).astype(int)),
    "cvar": lambda r, t, w: relent.maximize(r, np.inf, divergence=relent.Bounded(relent.KL(), 0, 3 * w)),
    "subject_to": lambda r, t, w: relent.maximize(r, 0.3, subject_to=(t, relent.Between(0.1, 0.2))),
    "edge": lambda r, t, w: relent.solve(r, r.max()),
    "tilt": lambda r, t, w: relent.tilt(r, -0.7),
    "log_partition": lambda r, t, w: relent.log_partition(r, 0.7),
}


@pytest.fixture(autouse=True)
def no_earlier_calls():
    sharing._own_row_counts.cache_clear()


@pytest.fixture
def compiles():
    events = []

    def listener(event, seconds, **_):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)


def data(rows, convert):
    rng = np.random.default_rng(rows)
    arrays = rng.normal(size=rows), rng.normal(size=(rows, 2)), rng.uniform(0.5, 2, rows)
    return [convert(x) for x in arrays]


@pytest.mark.parametrize(
    ("name", "convert"),
    [*((name, np.asarray) for name in CALLS), ("solve", np.float32), ("columns", jax.device_put)],
)
def test_other_numbers_of_rows_compile_nothing_and_get_the_same_answer(compiles, name, convert):
    call = CALLS[name]
    alone = call(*data(100, convert))
    sharing._own_row_counts.cache_clear()
    call(*data(101, convert))
    padded = call(*data(100, convert))
    if isinstance(alone, relent.Solution):
        alone, padded = (x._replace(steps=0, residual=0) for x in (alone, padded))
    for ours, theirs in zip(*map(jax.tree.leaves, (padded, alone)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-6, strict=True)
    assert compiles
    compiles.clear()
    for rows in (65, 99, 128):
        call(*data(rows, convert))
    assert not compiles


def test_a_message_counts_only_the_users_rows():
    relent.solve(np.arange(50.0), 30)
    with pytest.raises(relent.SolveError, match="INVALID_INPUT") as caught:
        relent.solve(np.r_[np.arange(39.0), np.nan], 30)
    assert caught.value.solution.weights.shape == (40,) and "39" in str(caught.value)


def test_old_programs_are_freed(monkeypatch):
    made = []

    def new(*key):
        made.append(weakref.ref(program := programs._new(*key)))
        return program

    monkeypatch.setattr(programs, "_small", functools.lru_cache(2)(new))
    client = jax.devices()[0].client
    live = []
    for columns in range(1, 7):
        relent.tilt(np.ones((3, columns), ["f", "d"][columns % 2]), np.ones(columns, "f"))
        gc.collect()
        live.append(len(client.live_executables()))
    assert [program() is not None for program in made] == [False] * 4 + [True] * 2
    assert live[-1] <= live[1]


@pytest.mark.slow
def test_the_device_check_passes_and_can_fail(capsys, monkeypatch):
    assert main(["--scale", "0.001"]) == 0
    assert capsys.readouterr().out.count(" ok\n") == 8
    monkeypatch.setattr(relent, "solve", lambda x, _: relent.tilt(x, jnp.zeros(x.shape[1:])))
    monkeypatch.setattr(relent, "maximize", lambda x, *_, **__: relent.tilt(x, 0.5))
    assert main(["--scale", "0.001"]) == 1
    assert capsys.readouterr().out.count("FAILED") == 7
