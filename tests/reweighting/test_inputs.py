"""Data as users hold it, dtypes and compilation."""

import chex
import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pandas as pd
import pytest

import relent
from relent import Between

TABLE = np.array([[30, 1, 2.5], [45, 0, 1.0], [52, 1, 0.5], [23, 0, 4.0], [61, 0, 3.0], [38, 1, 1.5]])
TARGET = {"age": 42, "owner": 0.5, "$cost_$": 2.0}
FRAME = pd.DataFrame(TABLE, columns=list(TARGET))


@pytest.fixture(scope="module")
def expected():
    return relent.solve(jnp.asarray(TABLE), jnp.asarray(list(TARGET.values())))


@pytest.mark.parametrize(
    ("values", "target"),
    [
        (TABLE.tolist(), (42, 0.5, 2)),
        (FRAME.astype({"age": int, "owner": bool}), pd.Series(TARGET)[::-1]),
        (FRAME.astype({"age": "Int64", "owner": "boolean", "$cost_$": "Float64"}), TARGET),
        (FRAME.astype(object).iloc[:, ::-1], TARGET),
        (FRAME.to_dict("list"), TARGET),
        (FRAME, Between(pd.Series(TARGET)[::-1], TARGET, softness={"age": 0})),
    ],
)
def test_every_form_of_a_table_gives_the_same_weights(expected, values, target):
    np.testing.assert_allclose(relent.solve(values, target).weights, expected.weights, rtol=1e-10)


def test_missing_entries_can_be_removed_by_zero_weights(expected):
    frame = FRAME.astype({"age": "Int64", "owner": "boolean"}).reindex(range(7))
    solution = relent.solve(frame, TARGET, base_weights=frame.age.notna())
    np.testing.assert_allclose(solution.weights, np.r_[expected.weights, 0], rtol=1e-10)


def test_every_form_of_a_column_gives_the_same_weights():
    flags = [True, False, False, True, False]
    for values in (flags, np.array(flags, np.int8), jnp.array(flags), pd.Series(flags, dtype="boolean")):
        np.testing.assert_allclose(relent.solve(values, 0.7).weights, [0.35, 0.1, 0.1, 0.35, 0.1])
    assert relent.solve(pd.Series(flags, name="owner"), {"owner": 0.7}).mean == pytest.approx(0.7)


def test_a_large_strided_host_array_is_copied_whole():
    values = np.sin(np.arange(2.0**23 + 2))[::2]
    np.testing.assert_array_equal(
        relent.tilt(values, 0.5).weights, relent.tilt(jnp.asarray(values), 0.5).weights
    )


@pytest.mark.slow
def test_a_batch_of_ranges_passes_through_vmap():
    solution = jax.vmap(relent.solve, (None, 0))(TABLE[:, 0], Between(np.array([30.0, 50.0])))
    np.testing.assert_allclose(solution.mean, [TABLE[:, 0].mean(), 50])


def test_traced_entries_of_a_named_target(expected):
    slope = jax.grad(lambda age: relent.rate_function(FRAME, TARGET | {"age": age}))(42.0)
    assert slope == pytest.approx(float(expected.multiplier[0]))


def test_float64_data_keeps_its_digits_when_jax_is_in_float32(expected):
    offsets = np.array([1.7e9, 0, 0])
    with jax.enable_x64(False):
        columns = relent.solve(
            TABLE + offsets, np.array([42, 0.5, 2]) + offsets, base_weights=np.full(6, 1e-200)
        )
        single = relent.maximize(TABLE[:, 0] + 1.7e9, 0.3, base_log_weights=np.full(6, -1e12))
        tiny = relent.maximize(TABLE[:, 0] * 1e-50, 0.3)
        with pytest.raises(ValueError, match="too small for float32"):
            jax.jit(lambda radius: relent.maximize(TABLE[:, 0] * 1e-50, radius))(0.3)
    np.testing.assert_allclose(tiny.weights, single.weights, rtol=1e-4)
    np.testing.assert_allclose(columns.weights, expected.weights, rtol=1e-4)
    np.testing.assert_allclose(columns.mean, expected.mean + offsets, rtol=1e-5)
    np.testing.assert_allclose(single.weights, relent.maximize(TABLE[:, 0], 0.3).weights, rtol=1e-4)


@pytest.mark.parametrize(
    "rewards",
    [
        np.r_[np.full(30, -1e9), TABLE[:, 2]],
        np.r_[np.full(30, 1e-50), TABLE[:, 2]],
        np.r_[1.7e9 + np.arange(35), -1],
        np.r_[1.7e9 + np.arange(35), np.nan],
    ],
    ids=["mostly masked", "mostly tiny", "offset with a sentinel", "offset with padding"],
)
def test_an_offset_is_removed_only_where_that_helps(rewards):
    def both():
        base, target = np.isfinite(rewards), np.nanmax(rewards) - 1
        return [
            relent.maximize(rewards, 2.5, base_weights=base),
            relent.solve(rewards, target, base_weights=base),
        ]

    with jax.enable_x64(False):
        found = [np.asarray(solution.weights) for solution in both()]
    np.testing.assert_allclose(found, [solution.weights for solution in both()], atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_values_set_the_dtype(dtype):
    divergence = relent.Bounded(relent.Alpha(1.5), np.zeros(6), np.float64(3))
    solution = jax.eval_shape(
        lambda x: relent.solve(x, np.float64(42), base_weights=np.ones(6), divergence=divergence),
        jnp.ones(6, dtype),
    )
    assert {x.dtype.name for x in solution} == {"float32", "int32"}


def test_changing_a_value_never_recompiles():
    compilations = []

    def note(event, duration, **_):
        compilations.append(event)

    def call(x):
        divergence = relent.Bounded(relent.Alpha(x - 0.7), 0, x)
        relent.maximize(
            TABLE[:, 0] * x, x / 20, divergence=divergence, tolerance=1e-9 * x, max_steps=int(20 * x)
        )
        relent.solve(TABLE[:, 0], 20 * x)

    call(2)
    jax.monitoring.register_event_duration_secs_listener(note)
    call(2.5), call(np.float64(2.25)), call(3)
    assert not compilations
    relent.solve(np.arange(23.0), 3)
    jax.monitoring.unregister_event_duration_listener(note)
    assert compilations


def test_jit_keeps_divergences_of_the_same_shape_apart():
    family = [relent.KL(), relent.ReverseKL(), relent.ChiSquared(), relent.Hellinger(), relent.Logit(0, 4)]
    chex.clear_trace_counter()
    value = jax.jit(
        chex.assert_max_traces(lambda divergence: divergence.value(jnp.asarray(2.0)), len(family))
    )
    expected = [2 * np.log(2) - 1, 1 - np.log(2), 0.5, 2 * (np.sqrt(2) - 1) ** 2, 1.5 * np.log(4 / 3)]
    np.testing.assert_allclose([value(divergence) for divergence in family * 2], expected * 2)


def test_report_labels_its_table_and_plot():
    base, target = np.array([1.0, 2, 1, 1, 2, 1]), Between(TARGET, TARGET | {"age": np.inf})
    solution = relent.solve(FRAME, target, base_weights=base)
    report = relent.report(FRAME, solution, target)
    np.testing.assert_allclose(report.base_mean, base @ TABLE / 8)
    np.testing.assert_allclose(
        [report.achieved_mean, report.multiplier], [solution.mean, solution.multiplier]
    )
    assert report.weight_range == (solution.weights.min(), solution.weights.max())
    lines = str(report).splitlines()
    assert lines[1].split()[:4] == ["age", "44.375", "[42,", "inf]"] and lines[3].startswith("$cost_$")
    assert f"effective size {solution.effective_size:.2f} of 6" in lines[4]
    ax = report.plot(matplotlib.figure.Figure().subplots())
    ax.figure.draw_without_rendering()
    assert [label.get_text() for label in ax.get_yticklabels()] == list(TARGET)
    assert np.isnan(relent.report(FRAME.iloc[:, ::-1], solution).multiplier).all()


def test_report_recovers_the_base_of_samples_that_lost_their_weight():
    solution = relent.solve(TABLE[:, 0], 55, divergence=relent.ChiSquared())
    assert solution.weights.min() == 0
    assert relent.report(TABLE[:, 0], solution).base_mean == pytest.approx(TABLE[:, 0].mean())
