"""States in files, in flax's serialization and in exported programs."""

import io
import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from relent import search
from tests.search.support import START, STRATEGIES, go, sphere

STORED = Path(__file__).parent.parent / "data" / "stored"
FIRST_RELEASE = dict(
    zip(["reps", "more", "diagonal", "contextual"], [*STRATEGIES, search.ContextualReps()], strict=True)
)


def scrambled(state):
    """A state of the same form in which no two numbers are alike."""
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(random.uniform(1, 9, x.shape).astype(x.dtype)), state)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), *jax.device_get((found, expected)))


def saved(state):
    search.save(file := io.BytesIO(), state)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("strategy", [*FIRST_RELEASE.values(), search.Restarts(search.More())])
def test_a_state_comes_back_whole(strategy, tmp_path):
    from flax import serialization

    like = strategy.init({"a/b": START, "a": {"b": 1.0}}, 1, bounds=(-5, None))
    state = scrambled(like)
    search.save(tmp_path / "state", like)
    search.save(tmp_path / "state", state)
    assert [path.name for path in tmp_path.iterdir()] == ["state"]
    assert_same(search.load(tmp_path / "state", like), state)
    assert_same(serialization.from_bytes(like, serialization.to_bytes(state)), state)
    assert_same(pickle.loads(pickle.dumps(state)), state)


def test_a_contextual_state_loads_before_its_features_are_known():
    strategy = search.ContextualReps()
    state = scrambled(strategy.init(START, 1, context_size=3))
    assert_same(search.load(saved(state), strategy.init(START, 1)), state)


def test_a_result_goes_through_export_and_flax():
    from flax import serialization

    strategy = search.Reps(covariance="diagonal")
    state = strategy.init(START, 1)
    go_on = jax.jit(
        lambda state: search.run(jax.random.key(0), lambda _, x: -x @ x, state=state, strategy=strategy)
    )
    result = jax.export.deserialize(jax.export.export(go_on)(state).serialize()).call(state)
    assert_allclose(result.mean, 0, atol=1e-3)
    assert_same(serialization.from_bytes(scrambled(result), serialization.to_bytes(result)), result)


@pytest.mark.parametrize("name", FIRST_RELEASE)
def test_the_first_releases_files_open_whole_and_go_on(name):
    strategy = FIRST_RELEASE[name]
    state = search.load(STORED / f"{name}.npz", strategy.init(START, 1))
    for field, value in json.loads((STORED / "expected.json").read_text())[name].items():
        assert_allclose(getattr(state, field), value, 1e-6)
    with np.load(STORED / f"{name}.npz") as file:
        leaves = jax.tree.leaves(state)
        assert_same(leaves[:8] + leaves[len(leaves) - len(file) + 8 :], list(file.values()))
    assert_same(search.load(saved(state), strategy.init(START, 1)), state)
    if name == "contextual":
        samples = strategy.ask(jax.random.key(0), state, contexts := np.zeros((8, 1)))
        assert jax.eval_shape(strategy.tell, state, samples, sphere(samples), contexts)[0].gain.shape == (
            1,
            4,
        )
    else:
        assert_allclose(go(strategy, state, sphere, 150)[0].mean, 0, atol=1e-2)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda: search.More().init(START, 1), "kind is State, but that of like is MoreState"),
        (lambda: search.Reps(20).init(START, 1), "population is 8"),
        (lambda: search.Reps(8).init(START[:3], 1), r"mean is float32 of shape \(4,\).*\(3,\)"),
        (lambda: search.Reps().init(START.astype(float), 1), "mean is float32.*float64"),
        (lambda: search.Reps(covariance="diagonal").init(START, 1), "factor"),
        (lambda: search.Reps().init(START, 1, bounds=(-9, 9)), "Only like has bounds"),
        (lambda: search.Reps().init({"w": START}, 1), "Only the file has best"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_field(like, message):
    with pytest.raises(ValueError, match=message):
        search.load(saved(search.Reps().init(START, 1)), like())


def test_other_files_are_refused():
    like = search.More().init(START, 1)
    with pytest.raises(ValueError, match=r"lacks memory\.rows"):
        search.load(STORED / "reps.npz", like)
    for arrays, message in (({"format_version": 2}, "format 2"), ({"weights": START}, "not bare leaves")):
        np.savez(file := io.BytesIO(), **arrays)
        with pytest.raises(ValueError, match=message):
            search.load(io.BytesIO(file.getvalue()), like)
