import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose, assert_array_equal

from relent import Status, search

KEY = jax.random.key(0)
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(8, 8)))[0]


def landscape(which, key, x):
    """A rotated ellipsoid of condition 10⁶, Rosenbrock's valley, or a sum of magnitudes."""
    turned = ROTATION @ (x - 1)
    valley = jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (x[:-1] - 1) ** 2)
    return -jnp.stack([np.logspace(0, 6, 8) @ turned**2, valley, jnp.sum(jnp.abs(turned))])[which]


@pytest.mark.parametrize(
    ("strategy", "budgets"), [(search.Reps(), [2900, 3600, 3000]), (None, [600, 1700, 2400])]
)
def test_hard_landscapes_are_solved_within_budget(strategy, budgets):
    for which, budget in enumerate(budgets):
        needed = []
        for seed in range(3):
            key, reward = jax.random.key(seed), Partial(landscape, which)
            history = search.run(key, reward, [0] * 8, 1, max(budgets) // 10, strategy).history
            needed.append(np.min(history.episodes, where=history.best_reward > -1e-8, initial=10**6))
        assert np.median(needed) < budget


def test_a_diagonal_search_learns_scales_in_linear_memory():
    def reward(key, x):
        return -jnp.sum((jnp.logspace(0, 2, len(x)) * (x - 1)) ** 2)

    strategy = search.default_strategy(5000)
    assert sum(leaf.size for leaf in jax.tree.leaves(strategy.init(np.zeros(5000), 1))) < 6 * 5000
    assert_allclose(search.run(KEY, reward, np.zeros(60), 1, 900, strategy).mean, 1, atol=1e-4)


def test_pytrees_shared_episodes_failures_and_progress(capfd):
    def reward(key, params):
        luck = jax.random.normal(key, dtype=np.float32)
        cost = jnp.sum((params["w"] - 2) ** 2) + (params["b"] + 1) ** 2
        return jnp.where(luck > 1, jnp.nan, 0.1 * luck - cost)

    start = {"w": np.zeros((2, 2), np.float32), "b": 0}
    result = search.run(KEY, reward, start, {"w": 1, "b": 2}, 30, search.More(10), episodes=3, progress=True)
    jax.effects_barrier()
    assert_allclose(result.mean["w"], 2, atol=5e-3)
    assert_allclose(result.mean["b"], -1, atol=5e-3)
    assert result.mean["w"].shape == (2, 2) and result.mean["b"].dtype == np.float32
    assert_array_equal(result.history.episodes, 30 * np.arange(1, 31))
    # A key that fails does so for every candidate.
    assert np.sum(result.history.failures) > 0 and np.all(result.history.failures % 10 == 0)
    assert "30/30" in capfd.readouterr().err


def extreme(which, key, x):
    """Converging at zero or far from it, a flat direction, no maximum, and pure noise."""
    noise = jax.random.normal(
        jax.random.fold_in(key, jax.lax.bitcast_convert_type(x[0], jnp.uint32)), (), x.dtype
    )
    return jnp.stack([-jnp.sum(x**2), -jnp.sum((x - 100) ** 2), -((x[0] - x[1]) ** 2), x[0], noise])[which]


@pytest.mark.parametrize("strategy", [search.Reps(), search.More()], ids=["reps", "more"])
@pytest.mark.slow
def test_ten_thousand_generations_leave_the_state_finite(strategy):
    results = [
        search.run(KEY, Partial(extreme, which), np.ones(3, np.float32), 1, 10_000, strategy)
        for which in range(5)
    ]
    for result in results:
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))
    assert_allclose(results[0].mean, 0, atol=1e-10)
    assert_allclose(results[1].mean, 100, 1e-5)


@pytest.mark.parametrize(
    "make",
    [
        search.Reps,
        functools.partial(search.Reps, shaping="linear"),
        functools.partial(search.More, shaping="linear"),
    ],
    ids=["reps-rank", "reps-linear", "more-linear"],
)
@pytest.mark.slow
def test_gradients_match_finite_differences_and_stay_finite(make):
    traces = []

    def outcome(inputs, failing):
        mean, std, radius, goal = inputs[:2], inputs[2], inputs[3], inputs[4]
        traces.append(None)

        def reward(key, x):
            # Below `failing` both the value and the derivative are NaN.
            return -jnp.sum(jnp.cosh(x - goal)) + 0 * jnp.sqrt(x[0] - goal - failing)

        result = search.run(KEY, reward, mean, std, 400, make(radius=radius))
        return jnp.stack([result.history.mean_reward[4] + result.history.entropy[4], jnp.sum(result.mean)])

    @jax.jit
    def derive(inputs, failing, use):
        value, pull_back = jax.vjp(lambda inputs: outcome(inputs, failing), inputs)
        return value, pull_back(use)[0]

    inputs, early, late = np.array([1.0, -1.0, 0.7, 0.5, 0.2]), np.array([1.0, 0.0]), np.array([0.0, 1.0])
    differences = [
        (derive(inputs + step, -1e3, early)[0][0] - derive(inputs - step, -1e3, early)[0][0]) / 2e-6
        for step in 1e-6 * np.eye(5)
    ]
    assert_allclose(derive(inputs, -1e3, early)[1], differences, 1e-4, 1e-6)
    for failing in (-1e3, 0.3, 1e3):
        assert np.isfinite(derive(inputs, failing, late)[1]).all()
    assert len(traces) == 1


def test_vmap_over_seeds_and_radii_matches_single_runs():
    def final(key, radius):
        return search.run(key, Partial(landscape, 1), [0] * 8, 1, 10, search.Reps(radius=radius)).mean

    keys, radii = jax.random.split(KEY, 2), jnp.array([0.3, 0.9])
    assert_allclose(jax.vmap(final)(keys, radii), [final(keys[i], radii[i]) for i in range(2)], 1e-7)


def test_a_search_and_its_gradient_export_for_accelerators():
    def final(std):
        result = search.run(KEY, lambda key, x: -jnp.sum(x**2), np.ones(3, np.float32), std, 2)
        return jnp.sum(result.mean)

    text = jax.export.export(jax.jit(jax.grad(final)), platforms=["cuda", "tpu"])(np.float32(1)).mlir_module()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products and all("HIGHEST, HIGHEST" in product for product in products)
    assert "callback" not in text and not re.search(r"tensor<(\d+x)+f64>", text)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"reward_fn": lambda key, x: x}, ValueError, "one number"),
        ({"generations": 2.5}, ValueError, "generations"),
        ({"episodes": 0}, ValueError, "episodes"),
        ({"strategy": search.ContextualReps()}, TypeError, "ask and tell"),
        ({"gradient": "smooth"}, ValueError, "'exact' or 'smoothed'"),
        ({"has_aux": True}, ValueError, "a pair"),
        ({"reward_fn": lambda key, x: (x[0], x)}, ValueError, "has_aux=True"),
        ({"std": None}, TypeError, "both mean and std"),
        ({"mean": None, "std": None}, TypeError, "or the state"),
        ({"state": 0}, TypeError, "not both"),
        ({"mean": None, "std": None, "state": {}}, TypeError, "result.state"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        search.run(KEY, **{"reward_fn": lambda key, x: x[0], "mean": [0, 0], "std": 1} | arguments)


def test_a_result_has_the_worst_status_of_its_generations():
    def run(radius):
        strategy = search.Reps(radius=radius, covariance="diagonal")
        return search.run(KEY, lambda key, x: -jnp.sum(x**2), [1.0, 1.0], 1, 2, strategy)

    results = jax.vmap(run)(jnp.array([0.5, -1.0]))
    assert_array_equal(results.status, [Status.SOLVED, Status.INVALID_INPUT])
    assert_array_equal(results.ok, [True, False])
    assert_array_equal(results.history.ok, [[True, True], [False, False]])


def logged(key, x):
    luck = jax.random.normal(key)
    return luck - jnp.sum(x**2), {"luck": luck, "x": x, "inside": x[0] < 1}


def test_a_resumed_search_is_the_same_search_and_keeps_each_episodes_aux():
    options = {"strategy": search.Reps(6, covariance="diagonal"), "episodes": 2, "has_aux": True}
    whole = search.run(KEY, logged, [1.0, 2.0, 3.0], 1, 8, **options)
    first = search.run(KEY, logged, [1.0, 2.0, 3.0], 1, 4, **options)
    second = search.run(KEY, logged, state=jax.device_get(first.state), generations=4, **options)
    joined = jax.tree.map(
        lambda *x: np.concatenate(x), (first.history, first.aux), (second.history, second.aux)
    )
    jax.tree.map(
        functools.partial(assert_allclose, rtol=1e-12),
        (second.state, joined),
        (whole.state, (whole.history, whole.aux)),
    )
    assert_array_equal(second.history.episodes, [60, 72, 84, 96])

    assert whole.aux["x"].shape == (8, 6, 2, 3) and whole.aux["inside"].dtype == bool
    assert_allclose(whole.history.rewards, np.mean(whole.aux["luck"] - np.sum(whole.aux["x"] ** 2, 3), 2))


def test_without_a_strategy_only_the_default_ones_state_is_resumed():
    def resume(state):
        return search.run(KEY, lambda key, x: x[0], state=state, generations=3)

    result = jax.eval_shape(resume, search.default_strategy(2).init([0, 0], 1))
    assert isinstance(result.state, search.MoreState) and result.aux is None
    for other in (search.Reps(), search.More(20)):
        with pytest.raises(ValueError, match=r"but (More takes|this strategy's is)"):
            resume(other.init([0, 0], 1))


def test_a_reward_may_capture_keys_and_integers_and_its_aux_has_derivatives():
    @jax.jit
    @jax.grad
    def gradient(goal, task_key, index):
        def reward(key, x):
            scale = jax.random.uniform(task_key, (2,))[index]
            return -scale * jnp.sum((x - goal) ** 2), (scale * goal**2, index)

        strategy = search.Reps(covariance="diagonal")
        return search.run(KEY, reward, [0.0], 1, 1, strategy, has_aux=True).aux[0].mean()

    assert_allclose(gradient(3.0, KEY, 1), 6 * jax.random.uniform(KEY, (2,))[1])
