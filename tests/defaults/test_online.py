"""Learners with x64 off: host data, half precision, and life among optax's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from relent import SolveError, bregman, online

ENTROPY, SIMPLEX = bregman.NegativeEntropy(), bregman.Simplex()
HEDGE, THIRDS = online.mirror_descent(0.5, ENTROPY, SIMPLEX), np.full(3, 1 / 3, np.float32)
LOSSES = np.random.default_rng(0).integers(0, 64, (6, 3)) / 64
SUMS = np.cumsum(LOSSES, 0) - LOSSES


@pytest.fixture(autouse=True)
def standard_promotion():
    # optax mixes integers and floats.
    with jax.numpy_dtype_promotion("standard"):
        yield


def updated(optimizer, losses, params=THIRDS):
    """The parameters before each loss."""
    state, played = optimizer.init(params), []
    for loss in losses:
        played.append(params)
        moves, state = optimizer.update(loss, state, params)
        params = optax.apply_updates(params, moves)
    return np.array(played)


@pytest.mark.parametrize(("offset", "unit"), [(1e9, 1), (0, 1e60), (0, 1e-60)])
def test_float64_host_losses_are_not_rounded(offset, unit):
    learner, losses = online.mirror_descent(0.5 / unit, ENTROPY, SIMPLEX), (LOSSES + offset) * unit
    trace, best = online.play(learner, losses), np.eye(3)[LOSSES.sum(0).argmin()]
    assert trace.iterates.dtype == np.float32
    assert_allclose(trace.iterates, softmax(-0.5 * SUMS, 1), 1e-6)
    assert_allclose(updated(learner, losses), softmax(-0.5 * SUMS, 1), 1e-6)
    assert trace.best_in_hindsight.tolist() == best.tolist()
    if unit == 1:
        assert_allclose(trace.regret(best), np.sum(LOSSES * (softmax(-0.5 * SUMS, 1) - best)), 1e-5)


def test_a_schedule_may_close_over_arrays_beside_host_losses():
    steps = np.linspace(1, 0.4, 7)
    learner = online.ftrl(lambda count: jnp.take(steps, count), ENTROPY, SIMPLEX)
    expected = softmax(-steps[:6, None] * SUMS, 1)
    assert_allclose(online.play(learner, LOSSES.astype("f4")).iterates, expected, 1e-5)
    trace = online.play(learner, LOSSES + 1e9, start=[0.33333] * 3)
    assert_allclose(trace.iterates, expected, 1e-5)
    assert_allclose(trace.step_sizes, steps[:6], 1e-6)
    assert_allclose(updated(learner, LOSSES + 1e9), expected, 1e-5)


def test_ftrl_keeps_what_float32_drops_from_its_sum():
    learner = online.ftrl(1.0, bregman.Euclidean())
    state = learner.init(jnp.zeros(1))
    for loss in (1e9, 1.0, -1e9):
        state = learner.update(np.array([loss]), state)[1]
    assert state.point.tolist() == [-1]
    with pytest.raises(SolveError, match="leave the dtype's range"):
        online.ftrl(1e60, bregman.Euclidean()).update(np.array([1e-60]), learner.init(jnp.zeros(1)))


@pytest.mark.parametrize("regularizer", [ENTROPY, bregman.Euclidean(0.3)])
def test_losses_made_in_the_same_jit(regularizer):
    learner = online.ftrl(0.7, regularizer, SIMPLEX)
    play = jax.jit(lambda a, b: online.play(learner, a * b, start=THIRDS).iterates[1:])
    losses = np.random.default_rng(1).uniform(1, 2, (6, 3)).astype("f4")
    assert_allclose(play(losses, np.float32(1.3e11)), np.eye(3)[losses.cumsum(0)[:-1].argmin(1)], atol=1e-5)


@pytest.mark.parametrize("factory", [online.ftrl, online.mirror_descent])
def test_a_long_run_of_experts_keeps_its_digits_off_the_cpu_path(factory):
    """Data on a mesh takes the path of accelerators. Plain float32 sums would be off by 1e-3."""
    losses = np.random.default_rng(2).uniform(0, 1, (10_000, 3)).astype("f4")
    losses = np.stack([losses, np.roll(losses, 1, 1), np.roll(losses, 2, 1)], 1).reshape(-1, 3)
    mesh = jax.make_mesh((1,), ("devices",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh):
        trace = online.play(factory(lambda count: 1.0, ENTROPY, SIMPLEX), jnp.asarray(losses))
    # The learner rounds each loss once, in subtracting the least of its round.
    sums = np.cumsum(losses - losses.min(1, keepdims=True), 0, dtype=float)
    assert_allclose(trace.iterates[1:], softmax(-sums[:-1], 1), atol=1e-6)
    assert_allclose(trace.state.point, softmax(-sums[-1]), atol=1e-6)


def test_a_learner_that_is_played_often_is_tied_to_no_mesh_or_precision():
    learner, losses = online.ftrl(0.1, ENTROPY, SIMPLEX), LOSSES.astype("f4")
    with jax.set_mesh(jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Auto,))):
        for _ in range(3):
            assert_allclose(online.play(learner, losses).iterates, softmax(-0.1 * SUMS, 1), 1e-6)
    device = jax.devices()[3]
    assert online.play(learner, jax.device_put(losses, device)).iterates.devices() == {device}
    with jax.enable_x64(True):
        for _ in range(3):
            assert_allclose(online.play(learner, LOSSES).iterates, softmax(-0.1 * SUMS, 1), 1e-13)


@pytest.mark.parametrize("dtype", ["f4", ">f4"])
def test_a_trace_keeps_its_own_losses(dtype):
    buffer = LOSSES.astype(dtype)
    trace = online.play(HEDGE, buffer)
    buffer[:] = 0
    assert_allclose(trace.regret(THIRDS), np.sum(LOSSES * (softmax(-0.5 * SUMS, 1) - 1 / 3)), 1e-4)


def test_integer_data_that_would_wrap_is_refused():
    with pytest.raises(ValueError, match="do not fit int32"):
        online.play(HEDGE, np.array([2**40]), loss_fn=lambda x, row: x[0] * row, start=THIRDS)


@pytest.mark.parametrize(("dtype", "size"), [(jnp.bfloat16, 3), (jnp.float16, 700_000)])
def test_a_uniform_start_in_half_precision(dtype, size):
    assert_allclose(online.iterate(HEDGE.init(jnp.full(size, 1 / size, dtype))), 1 / size, 1e-5)
    with pytest.raises(SolveError, match="outside the Simplex"):
        HEDGE.init(jnp.full(size, 1.1 / size, dtype))


def test_bfloat16_in_a_scan():
    dtype = jnp.bfloat16
    learner, start = online.ftrl(0.5, ENTROPY, SIMPLEX), jnp.asarray(THIRDS, dtype)

    def step(carry, loss):
        moves, state = learner.update(loss, carry[1], carry[0])
        return (carry[0] + moves, state), carry[0]

    played = jax.lax.scan(step, (start, learner.init(start)), jnp.asarray(LOSSES, dtype))[1]
    assert played.dtype == dtype
    assert_allclose(played.astype("f4"), softmax(-0.5 * SUMS, 1), atol=4e-3)
    trace = online.play(learner, jnp.asarray(LOSSES, dtype), start=start)
    assert trace.regret(start) <= trace.bound(start) < np.inf


@pytest.mark.parametrize("learner", [HEDGE, online.ftrl(None, bregman.Euclidean(), SIMPLEX)])
def test_a_fresh_state_and_its_parameters_can_be_donated(learner):
    params = jnp.asarray(THIRDS)
    update = jax.jit(learner.update, donate_argnums=(1, 2))
    moves, state = update(jnp.arange(3.0), learner.init(params), params)
    assert moves[0] > 0 and state.count == 1


def test_an_empty_group_and_extra_arguments():
    params = {"bias": jnp.ones(2)}
    optimizer = optax.partition({"mix": HEDGE, "free": optax.sgd(0.5)}, {"bias": "free"})
    moves, state = jax.jit(optimizer.update, donate_argnums=1)(
        params, optimizer.init(params), params, value=1.0
    )
    assert moves["bias"].tolist() == [-0.5, -0.5] and not jax.tree.leaves(online.iterate(state))
    assert HEDGE.update(THIRDS, HEDGE.init(THIRDS), THIRDS, value=1.0, value_fn=abs)[1].count == 1


@pytest.mark.parametrize(
    ("factory", "lazy"),
    [
        (online.ftrl, True),
        (functools.partial(online.mirror_descent, lazy=True), True),
        (online.mirror_descent, False),
    ],
)
def test_an_injected_schedule_takes_the_same_steps(factory, lazy):
    steps = 1 / np.arange(1, 7)[:, None]
    expected = softmax(-steps * SUMS if lazy else steps * LOSSES - np.cumsum(steps * LOSSES, 0), 1)
    optimizer = optax.inject_hyperparams(factory)(lambda count: 1 / (count + 1), ENTROPY, SIMPLEX)
    assert_allclose(updated(optimizer, LOSSES.astype("f4")), expected, 1e-5)
    assert "step_size" in optimizer.init(THIRDS).hyperparams


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.adam(0.1), HEDGE),
        optax.chain(optax.sgd(optax.constant_schedule(0.1)), optax.clip(1.0), optax.chain(HEDGE)),
        optax.chain(optax.inject_hyperparams(optax.adamw)(0.1), optax.masked(HEDGE, True)),
        optax.named_chain(("adam", optax.adam(0.1)), ("learner", HEDGE)),
    ],
)
def test_an_optimizer_before_a_learner_is_warned_of(optimizer):
    with pytest.warns(UserWarning, match="will climb the loss.*scale_by_adam") as caught:
        assert updated(optimizer, jnp.eye(3)[:1].repeat(2, 0))[1, 0] > 1 / 3
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("before", "sign"),
    [([optax.scale_by_adam()], -1), ([optax.adam(0.1), optax.scale(-1)], -1), ([optax.scale(-1)], 1)],
)
def test_a_chain_whose_sign_is_meant_is_silent(before, sign):
    played = updated(optax.chain(*before, HEDGE), jnp.eye(3)[:1].repeat(2, 0))
    assert np.sign(played[1, 0] - 1 / 3) == sign
