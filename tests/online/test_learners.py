"""Learners as optax transformations, and what they do with bad input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from relent import SolveError, Status, bregman, online

ENTROPY, SIMPLEX = bregman.NegativeEntropy(), bregman.Simplex()
HALVES = jnp.array([0.5, 0.5])
learners = pytest.mark.parametrize(
    "learner",
    [
        online.mirror_descent(optax.linear_schedule(1.0, 0.1, 5), ENTROPY, SIMPLEX),
        online.ftrl(online.inverse_time(1), ENTROPY, SIMPLEX),
        online.ftrl(None, bregman.Euclidean(), SIMPLEX),
    ],
    ids=["agile", "ftrl", "self-tuned"],
)


@pytest.fixture(autouse=True)
def standard_promotion():
    # optax's schedules mix integers and floats.
    with jax.numpy_dtype_promotion("standard"):
        yield


@learners
def test_updates_follow_play_and_survive_a_bad_step(learner):
    losses = np.random.default_rng(0).normal(size=(6, 2))
    spoiled = np.insert(losses, 2, [0, np.nan], axis=0)
    params, state, played, update = HALVES, learner.init(HALVES), [], jax.jit(learner.update)
    for loss in spoiled:
        played.append(params)
        updates, state = update(loss, state, params)
        params = optax.apply_updates(params, updates)
    clean = online.play(learner, losses)
    np.testing.assert_allclose(np.delete(played, 2, axis=0), clean.iterates, atol=1e-12)
    assert (state.status, state.failures, state.count, state.ok) == (Status.INVALID_INPUT, 1, 6, False)

    skipped = online.play(learner, spoiled, on_failure="skip")
    np.testing.assert_allclose(skipped.iterates, played, atol=1e-12)
    np.testing.assert_allclose(skipped.regret([1, 0]), clean.regret([1, 0]))
    np.testing.assert_allclose(skipped.bound([1, 0]), clean.bound([1, 0]))
    assert np.flatnonzero(~skipped.accepted).tolist() == [2]
    failed = online.play(learner, spoiled, on_failure="nan")
    assert not failed.ok and np.isnan(failed.regret([1, 0]))
    with pytest.raises(SolveError, match="loss of round 2 is NaN or infinite at index 1"):
        online.play(learner, spoiled)
    with pytest.raises(SolveError, match="NaN or infinite at index 0"):
        learner.update([np.inf, 0], state, params)


def test_a_skipped_round_leaves_the_gradient_finite():
    def regret(step, data):
        learner = online.mirror_descent(step, ENTROPY, SIMPLEX, on_failure="skip")
        return online.play(learner, data, loss_fn=lambda x, row: -jnp.log(x @ row), start=HALVES).regret(
            HALVES
        )

    data, slope = np.array([[1, 2], [np.nan, 1], [3, 1], [1, 1.5]]), jax.jit(jax.grad(regret))
    np.testing.assert_allclose(slope(0.5, data), slope(0.5, data[[0, 2, 3, 1]]), equal_nan=False)


def test_a_pytree_is_one_vector_last_in_a_chain_and_beside_other_parameters():
    params = {"mix": {"a": jnp.full((2, 2), 0.2, jnp.float32), "b": jnp.float32(0.2)}, "bias": jnp.float32(1)}
    mixing = optax.chain(optax.clip(1.0), online.mirror_descent(np.log(6), ENTROPY, SIMPLEX))
    optimizer = optax.partition({"mix": mixing, "bias": optax.sgd(0.5)}, {"mix": "mix", "bias": "bias"})
    slopes = {"mix": {"a": jnp.zeros((2, 2), jnp.float32), "b": jnp.float32(-9)}, "bias": jnp.float32(1)}
    updates, state = jax.jit(optimizer.update)(slopes, optimizer.init(params), params)
    params = optax.apply_updates(params, updates)
    assert {x.dtype for x in jax.tree.leaves(updates)} == {np.dtype("float32")}
    np.testing.assert_allclose(
        [params["mix"]["b"], params["mix"]["a"][0, 1], params["bias"]], [0.6, 0.1, 0.5], 1e-6
    )
    np.testing.assert_allclose(online.iterate(state)["mix"]["b"], 0.6, 1e-6)


def test_a_weight_that_underflows_in_the_parameters_comes_back():
    learner, params = online.mirror_descent(1, ENTROPY, SIMPLEX), HALVES.astype(jnp.bfloat16)
    state = learner.init(params)
    for loss, expected in (([300, 0], [0, 1]), ([0, 300], [0.5, 0.5])):
        updates, state = learner.update(jnp.array(loss, jnp.bfloat16), state, params)
        params = optax.apply_updates(params, updates)
        assert params.tolist() == expected


def test_play_sees_through_jit_but_refuses_a_wrapper_that_may_change_the_steps():
    learner, losses = online.mirror_descent(np.log(3), ENTROPY, SIMPLEX), [[0, 1], [0, 0]]
    compiled = optax.GradientTransformation(learner.init, jax.jit(learner.update))
    np.testing.assert_allclose(online.play(compiled, losses).iterates[1], [0.75, 0.25])

    @functools.wraps(learner.update)
    def halved(updates, *others):
        return learner.update(updates / 2, *others)

    for wrapper in (learner._replace(update=jax.jit(halved)), optax.chain(optax.scale(0.5), learner)):
        with pytest.raises(TypeError, match="bounds do not hold"):
            online.play(wrapper, losses)


def test_injected_step_size():
    learner = optax.inject_hyperparams(online.mirror_descent)(step_size=1.0, regularizer=bregman.Euclidean())
    state = learner.init(HALVES)
    state.hyperparams["step_size"] = jnp.asarray(3.0)
    assert learner.update(HALVES, state, HALVES)[0].tolist() == [-1.5, -1.5]


@pytest.mark.parametrize(
    ("learner", "start", "status", "message"),
    [
        (online.ftrl(1, ENTROPY, SIMPLEX), [0.5, 0.6], Status.INVALID_INPUT, "outside the Simplex"),
        (online.ftrl(1, ENTROPY, SIMPLEX), [1, 0], Status.INVALID_INPUT, "needs positive coordinates"),
        (online.ftrl(1, ENTROPY, SIMPLEX), [np.nan, 1], Status.INVALID_INPUT, "start is NaN"),
        (online.ftrl(-1, ENTROPY, SIMPLEX), [0.5, 0.5], Status.INVALID_INPUT, "not negative, but it is -1"),
        (online.ftrl(lambda t: 1 / t, ENTROPY), [1, 1], Status.INVALID_INPUT, "count from 0"),
        (online.ftrl(1, ENTROPY, bregman.Box(2, 1)), [1, 1], Status.INFEASIBLE, "Box is empty"),
    ],
)
def test_bad_start(learner, start, status, message):
    start = jnp.array(start, float)
    with pytest.raises(SolveError, match=message):
        learner.init(start)
    with pytest.raises(SolveError, match=message):
        online.play(learner, [[0, 1]], start=start)
    updates, state = jax.jit(lambda x: learner.update(x, learner.init(x), x))(start)
    assert state.status == status and np.isnan(updates).all()


def test_step_with_no_minimizer():
    learner, losses = online.mirror_descent(1, bregman.LogBarrier()), [[-2, 0], [1, 0], [0, 0]]
    with pytest.raises(SolveError, match=r"no minimum on this domain.*Pass start="):
        online.play(learner, losses)
    with pytest.raises(SolveError, match=r"round 0 failed\. There is no minimizer"):
        online.play(learner, losses, start=[1, 1])
    trace = jax.jit(lambda: online.play(learner, losses, start=[1, 1]))()
    assert trace.status == Status.INVALID_INPUT and trace.iterates[:, 0].tolist() == [1, 1, 0.5]


def test_no_best_point_on_an_unbounded_domain():
    trace = online.play(online.ftrl(1, bregman.Euclidean(), bregman.Box(0)), [[1, -1]])
    with pytest.raises(SolveError, match="no least value"):
        _ = trace.best_in_hindsight
    assert np.isnan(jax.jit(lambda trace: trace.best_in_hindsight)(trace)).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: online.mirror_descent(None, ENTROPY), ValueError, "needs a step_size"),
        (lambda: online.ftrl([1, 2], ENTROPY), ValueError, "one number or a schedule"),
        (lambda: online.play(optax.sgd(1), [[1]]), TypeError, "needs a learner"),
        (lambda: online.play(online.ftrl(1, ENTROPY), [1, 2]), ValueError, r"\(rounds, coordinates\)"),
        (
            lambda: online.play(online.ftrl(1, ENTROPY), [[1, 2]], start=[1]),
            ValueError,
            "start must have shape",
        ),
        (lambda: online.play(online.ftrl(1, ENTROPY), [[1, 2]], loss_fn=jnp.vdot), ValueError, "pass start="),
        (
            lambda: online.play(online.ftrl(1, ENTROPY), [[1, 2]]).regret([1]),
            ValueError,
            "shaped like the iterate",
        ),
        (
            lambda: online.play(online.ftrl(1, ENTROPY), [[1, 2]], loss_fn=jnp.vdot, start={}),
            ValueError,
            "at least one parameter",
        ),
        (lambda: online.iterate(optax.sgd(1).init(HALVES)), ValueError, "holds 0"),
    ],
)
def test_wrong_shapes_and_kinds(call, error, message):
    with pytest.raises(error, match=message):
        call()
