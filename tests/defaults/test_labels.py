"""Input is read as the problem that the user meant, or is refused: labels, containers and dtypes."""

import collections
import decimal

import formulaic
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import patsy
import polars as pl
import pyarrow as pa
import pytest

import relent
from relent import KL, Between, Bounded
from relent._data.arrays import as_array
from tests.defaults.reference import distance, kl_ball, reference, right_or_refused

N = 200
RNG = np.random.default_rng(0)
# Neither the columns nor the rows are in sorted order.
FRAME = pd.DataFrame(
    RNG.normal(size=(N, 2)).astype("f4"), columns=["z", "b"], index=RNG.permutation(N) + 1000
)
TABLE, COLUMNS = FRAME.to_numpy(), {name: column.to_numpy() for name, column in FRAME.items()}
BY_NAME, BY_POSITION = {"b": -0.2, "z": 0.4}, np.array([0.4, -0.2])
WEIGHTS = reference(TABLE, BY_POSITION)
BASE = pd.Series(RNG.lognormal(size=N).astype("f4"), FRAME.index)
CAPS = pd.Series(RNG.uniform(1, 2, N).astype("f4"), FRAME.index)


def assert_weights(solution, expected=WEIGHTS):
    assert distance(solution.weights, expected) < 1e-4


TABLES = {
    "pandas": FRAME,
    "pandas on pyarrow": FRAME.astype("float32[pyarrow]"),
    "polars": pl.DataFrame(COLUMNS),
    "pyarrow table": pa.table(COLUMNS),
    "pyarrow chunks": pa.concat_tables([pa.table(COLUMNS)[:70], pa.table(COLUMNS)[70:]]),
    "pyarrow batch": pa.record_batch(COLUMNS),
    "dict": COLUMNS,
    "dict of Series": dict(FRAME.items()),
    "dict of polars series": pl.DataFrame(COLUMNS).to_dict(),
    "records": FRAME.to_records(index=False),
    "big-endian records": FRAME.to_records(index=False).astype([("z", ">f4"), ("b", ">f4")]).view(np.ndarray),
    "formulaic": formulaic.model_matrix("0 + z + b", FRAME),
    "formulaic on NumPy": formulaic.model_matrix("0 + z + b", FRAME, output="numpy"),
    "formulaic on polars": formulaic.model_matrix("0 + z + b", pl.DataFrame(COLUMNS)),
    "patsy": patsy.dmatrix("0 + z + b", FRAME),
}
NAMED = {
    "dict": BY_NAME,
    "Series": pd.Series(BY_NAME),
    "pandas row": pd.DataFrame([BY_NAME]),
    "polars row": pl.DataFrame([BY_NAME]),
    "pyarrow row": pa.Table.from_pylist([BY_NAME]),
    "record": pd.DataFrame([BY_NAME]).to_records(index=False)[0],
    "named tuple": next(pd.DataFrame([BY_NAME]).itertuples(index=False)),
}


@pytest.mark.parametrize("kind", TABLES)
def test_every_table_has_its_names(kind):
    solution = relent.solve(TABLES[kind], pd.Series(BY_NAME))
    assert_weights(solution)
    assert_weights(relent.solve(TABLES[kind], BY_POSITION))
    assert relent.report(TABLES[kind], solution).names == ("z", "b")


@pytest.mark.parametrize("kind", NAMED)
def test_names_are_matched_or_refused(kind):
    named = NAMED[kind]
    assert_weights(relent.solve(FRAME, named))
    assert_weights(relent.solve(FRAME, Between(named, named)))
    for call in (
        lambda: relent.solve(TABLE, named),
        lambda: relent.solve(TABLE, Between(upper=named)),
        lambda: relent.tilt(TABLE, named),
        lambda: relent.log_partition(TABLE, named),
        lambda: relent.rate_function(TABLE, named),
        lambda: relent.dual_value(TABLE, BY_POSITION, named, 0),
        lambda: relent.maximize(BASE, 1, subject_to=(TABLE, named)),
    ):
        with pytest.raises(ValueError, match="has names but values has none"):
            call()


def test_a_default_index_is_no_names_unless_the_columns_are_numbered():
    assert_weights(relent.solve(TABLE, pd.Series(BY_POSITION)))
    assert_weights(relent.solve(FRAME, pd.Series(BY_POSITION)))
    assert_weights(relent.solve(pd.DataFrame(TABLE)[[1, 0]], pd.Series(BY_POSITION)))
    with pytest.raises(ValueError, match="has names but values has none"):
        relent.solve(TABLE, pd.Series(BY_POSITION)[::-1])


def test_repeated_column_names_work_by_position():
    assert_weights(relent.solve(FRAME.set_axis(["x", "x"], axis=1), BY_POSITION))


@pytest.mark.parametrize(
    "call",
    [
        lambda: jax.jit(relent.solve)(COLUMNS, BY_POSITION),
        lambda: jax.jit(relent.tilt)(COLUMNS, BY_POSITION),
        lambda: jax.jit(relent.solve)(COLUMNS, Between(BY_NAME, softness=np.array([0.0, 1.0]))),
        lambda: jax.jit(lambda table: relent.maximize(BASE, 1, subject_to=(table, [0.4, -0.2])))(COLUMNS),
        lambda: jax.jit(lambda table: relent.maximize(table, 0.1, grouped=True))(COLUMNS),
        lambda: jax.grad(relent.rate_function)(COLUMNS, BY_POSITION),
        lambda: jax.vmap(relent.solve, (None, 0))(COLUMNS, BY_POSITION[None]),
        lambda: jax.vmap(lambda table, _: relent.solve(table, BY_POSITION), (None, 0))(COLUMNS, jnp.ones(1)),
    ],
)
def test_a_dict_that_jax_has_sorted_is_not_read_by_position(call):
    with pytest.raises(ValueError, match="OrderedDict"):
        call()


def test_a_dict_whose_order_is_known_is_read_by_position():
    assert_weights(relent.solve(dict(sorted(COLUMNS.items())), BY_POSITION[::-1]))
    assert_weights(jax.jit(relent.solve)(collections.OrderedDict(COLUMNS), BY_POSITION))
    assert jax.eval_shape(lambda target: relent.solve(COLUMNS, target), BY_POSITION).mean.shape == (2,)


def test_names_pass_through_jit_and_report_follows_them():
    # Equal means cannot show which column is which.
    limits = pd.Series({"z": 0.3, "b": 0.3})
    solution = jax.jit(relent.solve)(
        COLUMNS, Between(limits + np.array([0, -0.5]), limits + np.array([1, -0.5]))
    )
    assert_weights(solution, reference(TABLE, [0.3, -0.2]))
    plain, jitted = (solve(COLUMNS, dict(limits)) for solve in (relent.solve, jax.jit(relent.solve)))
    assert abs(plain.multiplier[0] - jitted.multiplier[0]) > 0.01
    for found in (plain, jitted):
        np.testing.assert_allclose(relent.report(COLUMNS, found).multiplier, plain.multiplier, rtol=1e-4)


PER_SAMPLE = {
    "base_weights": (BASE, lambda x, y: relent.maximize(x, 0.3, base_weights=y).weights),
    "base_log_weights": (BASE, lambda x, y: relent.log_partition(x, 1.0, base_log_weights=y)),
    "limit": (CAPS, lambda x, y: relent.tilt(x, 1.0, divergence=Bounded(KL(), 0, y)).weights),
    "inner limit": (CAPS, lambda x, y: relent.dual_value(x, 0, 1, 0, Bounded(Bounded(KL(), 0, y), 0.1))),
    "subject_to": (FRAME.b, lambda x, y: relent.maximize(x, 0.3, subject_to=(y, 0.1)).weights),
    "report": (BASE, lambda x, y: relent.report(x, relent.maximize(x, 0.3), base_weights=y).base_mean),
}


@pytest.mark.parametrize("argument", PER_SAMPLE)
def test_rows_are_aligned_or_refused(argument):
    other, call = PER_SAMPLE[argument]
    expected = call(COLUMNS["z"], other.to_numpy())
    assert not np.allclose(call(COLUMNS["z"], other.sort_index().to_numpy()), expected)
    np.testing.assert_array_equal(call(FRAME.z, other.sort_index()), expected)

    gappy = FRAME.index.where(FRAME.index != 1000)
    np.testing.assert_array_equal(call(FRAME.z.set_axis(gappy), other.set_axis(gappy).iloc[::-1]), expected)

    halves, positions = FRAME.index // 2, pd.RangeIndex(N)
    np.testing.assert_array_equal(call(FRAME.z.set_axis(halves), other.set_axis(halves)), expected)
    for ours, theirs, cause in [
        (FRAME.index, positions, "another index"),
        (halves, halves[::-1], "duplicated"),
        (positions, positions[::-1], "another order"),
        (positions[::-1], positions, "another order"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call(FRAME.z.set_axis(ours), other.set_axis(theirs))


def test_limits_keep_their_index_through_jit_and_vmap():
    def tilt(divergence):
        return relent.tilt(FRAME.z, 1.0, divergence=divergence).weights

    expected, jitted = tilt(Bounded(KL(), 0, CAPS)), jax.jit(tilt)
    for caps in (CAPS, CAPS.sort_index()):
        np.testing.assert_allclose(jitted(Bounded(KL(), 0, caps)), expected, rtol=1e-5)
    caps = pd.Series([2.0, 3.0])
    assert jax.eval_shape(jax.vmap(tilt), Bounded(KL(), 0 * caps, caps)).shape == (2, N)


def test_indexes_that_disagree_are_refused_when_none_is_the_samples_own():
    with pytest.raises(ValueError, match=r"column 'b' of values.*another order than column 'z'"):
        relent.solve({"z": FRAME.z, "b": FRAME.b.sort_values()}, BY_NAME)
    with pytest.raises(ValueError, match=r"column 'b' of values has another index than column 'z'"):
        relent.solve({"z": FRAME.z, "b": FRAME.b.reset_index(drop=True)}, BY_NAME)
    with pytest.raises(ValueError, match=r"row 1 of rewards.*another order than row 0"):
        relent.maximize([FRAME.z, FRAME.b.sort_values()], 0.1, grouped=True)
    with pytest.raises(ValueError, match=r"upper limit.*another order than base_weights"):
        relent.solve(TABLE, BY_POSITION, base_weights=BASE, divergence=Bounded(KL(), 0, CAPS.sort_index()))


def test_groups_are_aligned_in_rows_and_columns():
    rewards, base = FRAME.T, pd.DataFrame({"z": BASE, "b": CAPS}).T

    def weights(rewards, base):
        return relent.maximize(rewards, 0.1, grouped=True, base_weights=base).weights

    np.testing.assert_array_equal(weights(rewards, base.iloc[::-1, ::-1]), weights(TABLE.T, base.to_numpy()))
    np.testing.assert_array_equal(weights(rewards, BASE.sort_index()), weights(TABLE.T, BASE.to_numpy()))
    with pytest.raises(ValueError, match="has 'other' and lacks 'b'"):
        weights(rewards, base.rename({"b": "other"}))


CODES = [3, 1, 2]


@pytest.mark.parametrize(
    "data",
    [
        pd.Categorical(CODES),
        pd.CategoricalIndex(CODES),
        pd.Series(CODES, dtype="category"),
        pd.DataFrame({"region": pd.Categorical(CODES, ordered=True)}),
        [pd.Categorical(CODES)],
        pl.Series(["3", "1"], dtype=pl.Categorical),
        pl.DataFrame({"region": pl.Series(["3", "1"], dtype=pl.Enum(["1", "3"]))}),
        pa.array(CODES).dictionary_encode(),
        pa.table({"region": pa.array(CODES).dictionary_encode()}),
    ],
)
def test_categories_are_not_numbers(data):
    with pytest.raises(ValueError, match=r"holds categories.*0/1 columns"):
        relent.solve(data, 2)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (np.array([1, np.nan, 0], ">f4"), "f4"),
        (np.array([1, np.nan, 0], ">f8"), "f8"),
        (np.array([1, np.nan, 0], np.float16), "f8"),
        (np.array([1, np.nan, 0], np.longdouble), "f8"),
        (np.ma.array([1, 7, 0], ">i4", mask=[0, 1, 0]), "f8"),
        (np.ma.array([1, 7, 0], "f4", mask=[0, 1, 0]), "f4"),
        ([1, None, 0], "f8"),
        (pd.array([True, None, False]), "f8"),
        (pd.Series([1, pd.NA, 0], dtype=object), "f8"),
        (pd.Series([1, None, 0], dtype="Float32"), "f4"),
        (pd.Series([1, None, 0], dtype="Sparse[float]"), "f8"),
        (pd.Series([1, None, 0], dtype="int8[pyarrow]"), "f8"),
        (pl.Series([1, None, 0], dtype=pl.Int8), "f8"),
        (pl.Series([1, None, 0], dtype=pl.Int128), "f8"),
        (pl.Series([1, None, 0], dtype=pl.Float32), "f4"),
        (pl.Series([True, None, False]), "f8"),
        (pl.Series([decimal.Decimal(1), None, decimal.Decimal(0)]), "f8"),
        (pa.array([True, None, False]), "f8"),
        (pa.chunked_array([[1], [None, 0]]), "f8"),
    ],
)
def test_every_column_gives_native_floats_with_nan_where_missing(data, dtype):
    expected = np.array([1, np.nan, 0], dtype)
    np.testing.assert_array_equal(as_array(data, "x"), expected, strict=True)
    np.testing.assert_array_equal(as_array({"a": data}, "x"), expected[:, None], strict=True)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_other_arrays_of_rows():
    assert_weights(relent.solve(np.matrix(TABLE), BY_POSITION))
    rows = list(np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [0, 0]]))
    np.testing.assert_array_equal(as_array(rows, "x"), [[1, np.nan], [3, 4]])
    mixed = as_array(FRAME.assign(count=1), "x")
    np.testing.assert_array_equal(mixed[:, :2], TABLE.astype(float), strict=True)


def test_a_big_endian_array_of_a_shape_that_is_compiled():
    relent.maximize(COLUMNS["z"], 0.3)
    assert_weights(relent.maximize(COLUMNS["z"].astype(">f4"), 0.3), kl_ball(COLUMNS["z"], 0.3))


NOW = 1_700_000_000_000_000_001
TICKS = NOW + 37 * np.arange(N)
DAYS = NOW + 86_400_000_000_007 * np.arange(N)


@pytest.mark.parametrize(
    "data",
    [
        TICKS,
        TICKS.tolist(),
        [[tick, 0.5] for tick in TICKS.tolist()],
        np.r_[0, TICKS, 2 * NOW],
        np.r_[DAYS, DAYS[-1] + 1],
        np.array([2**53, 2**53 + 1], np.uint64),
        pd.DataFrame({"time": TICKS, "x": 0.5}),
        pd.Series([*TICKS.tolist(), None], dtype="Int64"),
        pl.Series([*TICKS.tolist(), None]),
        pa.array([*TICKS.tolist(), None]),
        [decimal.Decimal(1), 1 + decimal.Decimal("1e-20")],
    ],
)
def test_numbers_that_float64_would_merge_are_refused(data):
    with pytest.raises(ValueError, match="Subtract an offset"):
        relent.solve(data, NOW)


def test_long_integers_are_read_where_rounding_does_no_harm():
    for times in (DAYS, np.full(N, NOW), np.c_[DAYS, DAYS[::-1]]):
        np.testing.assert_array_equal(as_array(times, "x"), times.astype(float))
    with pytest.raises(ValueError, match="Subtract an offset"):
        relent.maximize(DAYS[:, None] + np.arange(3), 0.1, grouped=True)


def test_targets_and_limits_do_not_follow_a_reused_buffer():
    buffer, series = np.ones(2), pd.Series(BY_NAME)
    target, named, divergence = Between(buffer), Between(series), Bounded(KL(), 0, buffer)
    buffer[:], series["z"] = 7, 7
    assert target.lower.tolist() == divergence.upper.tolist() == [1, 1] and named.lower["z"] == 0.4


def test_reusing_the_input_buffer_after_the_call():
    rewards = np.random.default_rng(0).normal(size=2**20).astype("f4")
    expected, memory = kl_ball(rewards, 0.5), np.empty(rewards.nbytes + 64, np.uint8)
    # The CPU device uses an aligned buffer in place.
    buffer = np.ndarray(rewards.shape, "f4", memory.data, offset=-memory.ctypes.data % 64)
    for _ in range(10):
        buffer[:] = rewards
        solution = relent.maximize(buffer, 0.5, on_failure="nan")
        buffer[:] = rewards[::-1]
        assert distance(solution.weights, expected) < 1e-3


@pytest.mark.parametrize("keyword", ["names", "request", "subject_to"])
@pytest.mark.parametrize("name", ["solve", "temper", "tilt", "log_partition", "rate_function"])
def test_a_wrong_keyword_is_named_with_its_function(name, keyword):
    with pytest.raises(
        TypeError, match=rf"^{name}\(\) got an unexpected keyword argument '{keyword}'. It takes"
    ):
        getattr(relent, name)(TABLE[:, 0], 0.5, **{keyword: True})


def test_tables_that_hold_no_target_or_no_numbers():
    with pytest.raises(ValueError, match="target is a table of 200 rows"):
        relent.solve(FRAME, FRAME)
    with pytest.raises(ValueError, match="Collect it first"):
        relent.solve(pl.LazyFrame(COLUMNS), BY_NAME)


def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame({"z": rng.normal(size=200), "b": rng.normal(size=200)})


def weights_of(values, target):
    return np.asarray(relent.solve(values, target).weights, float)


def test_named_target_for_unnamed_values():
    """The Series is read by position, so each column gets the other's target."""
    table, target = frame(), pd.Series({"b": -0.2, "z": 0.4})
    right_or_refused(lambda: relent.solve(table.to_numpy(), target), weights_of(table, target), 1e-3)


def test_dict_of_columns_under_jit():
    """JAX sorts a dict's keys, so a target by position goes to other columns than in a plain call."""
    table, target = {name: column.to_numpy() for name, column in frame().items()}, np.array([0.4, -0.2])
    try:
        plain = weights_of(table, target)
    except ValueError:
        return
    right_or_refused(lambda: jax.jit(relent.solve)(table, target), plain, 1e-3)


def test_dict_of_series_in_different_orders():
    table, target = frame(), {"z": 0.4, "b": -0.2}
    columns = {"z": table.z, "b": table.b.sort_values()}
    right_or_refused(lambda: relent.solve(columns, target), weights_of(table, target), 1e-3)
