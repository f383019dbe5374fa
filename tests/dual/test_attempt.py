"""The first stage must solve ordinary problems by itself, as the safeguarded solvers do, and no others."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relent
from relent._base import rarely
from relent._dual import Options, Radius, Stage, SubjectTo, Target, solve_dual
from tests.dual.support import pose, skewed


def at_stage(stage, problem):
    like = problem.measure.weights
    return jax.jit(solve_dual)(problem, replace(Options.of(like), stage=stage))


def ordinary(name, dtype, divergence=None, rows=500):
    values, base, target = (jnp.asarray(x, dtype) for x in skewed(rows, 3))
    radius, width = jnp.asarray(0.4, dtype), jnp.asarray([0, 0.1, 5], dtype)
    ranges = Target(target - width, target + width, 0 * width)
    return {
        "target": lambda: pose(values[:, 0], Target(target[0]), divergence, base),
        "radius": lambda: pose(values[:, 0], Radius(radius), divergence),
        "columns": lambda: pose(values, Target(target), divergence),
        "ranges": lambda: pose(values, ranges, divergence, base),
        "soft": lambda: pose(values, Target(target, target, width), divergence),
        "subject_to": lambda: pose(
            values, SubjectTo(radius, ranges), divergence, base, reward=jnp.sin(7 * values[:, 0])
        ),
    }[name]()


@pytest.mark.parametrize(
    ("name", "divergence"),
    [
        ("target", relent.KL()),
        ("radius", relent.ChiSquared()),
        ("columns", relent.KL()),
        pytest.param("ranges", relent.Hellinger(), marks=pytest.mark.slow),
        pytest.param("soft", relent.KL(), marks=pytest.mark.slow),
        pytest.param("subject_to", relent.KL(), marks=pytest.mark.slow),
    ],
)
def test_the_attempt_agrees_with_the_safeguarded_solver(name, divergence):
    problem = ordinary(name, float, divergence)
    (ours, outcome), (theirs, direct) = (at_stage(stage, problem) for stage in (Stage.ATTEMPT, Stage.DIRECT))
    assert outcome.status == direct.status == relent.Status.SOLVED.value
    np.testing.assert_array_equal(outcome.free, direct.free)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-10), ours, theirs)


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("target", 5000),
        ("radius", 50),
        ("columns", 500),
        ("columns", 9001),
        ("ranges", 500),
        ("subject_to", 500),
    ],
)
def test_the_attempt_is_enough_in_float32(name, rows):
    """A failure here would not show in any answer, only in its time."""
    outcome = at_stage(Stage.ATTEMPT, ordinary(name, np.float32, rows=rows))[1]
    assert outcome.status == relent.Status.SOLVED.value and outcome.steps <= 8


def test_the_attempt_gives_up_on_whatever_needs_a_safeguard():
    values, _, target = skewed(500, 3)
    flags = np.c_[values[:, :2], values[:, 2] > 2]
    for table, mean in [
        (values, target + 100),
        (flags, target.at[2].set(0)),
        (values[:, [0, 1, 1]], target[np.array([0, 1, 1])]),
        (np.where(values == values.max(), np.nan, values), target),
    ]:
        assert (
            at_stage(Stage.ATTEMPT, pose(table, Target(mean)))[1].status == relent.Status.NOT_CONVERGED.value
        )


@pytest.mark.parametrize("hard", [[], [19], [0, 3, 4, 7, 11, 18], range(20)], ids=len)
def test_a_rare_computation_runs_for_the_members_that_need_it(hard):
    seen, needs = [], np.isin(np.arange(20), hard)

    def one(needed, x, shared):
        def compute():
            jax.debug.callback(lambda x: seen.append(int(x)), x)
            return x * shared

        return rarely(needed, compute, -x)

    x = jnp.arange(20.0)
    found = jax.jit(jax.vmap(one, (0, 0, None)))(needs, x, 3.0)
    np.testing.assert_array_equal(found, np.where(needs, 3 * x, -x))
    jax.effects_barrier()
    # The last member fills the last share.
    assert set(seen) - {19} == set(hard) - {19}
    nested = jax.vmap(jax.vmap(one, (0, 0, None)), (1, None, 0))(
        np.c_[needs, ~needs], x, jnp.array([2.0, 3.0])
    )
    np.testing.assert_array_equal(nested, [np.where(needs, 2 * x, -x), np.where(needs, -x, 3 * x)])


@pytest.mark.slow
def test_hard_members_leave_the_rest_of_a_batch_and_its_gradient_alone():
    values = np.random.default_rng(0).normal(size=(11, 60, 2))
    targets = values.mean(1) + 0.2
    values[3, :, 1], targets[3, 1], targets[7] = values[3, :, 0], targets[3, 0], 50

    def size(values, target):
        solution = relent.solve(values, target, on_failure="nan")
        return solution.effective_size, solution.status

    both = jax.jit(jax.value_and_grad(size, has_aux=True))
    batch = jax.jit(jax.vmap(both))(values, targets)
    assert batch[0][1].tolist() == [0] * 7 + [relent.Status.INFEASIBLE] + [0] * 3
    alone = jax.tree.map(lambda *x: np.stack(x), *map(both, values, targets))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-10), batch, alone)


def test_samples_split_over_a_mapped_axis_fall_back_together():
    rewards = np.repeat(np.arange(6.0), 2)

    def greedy(part):
        return relent.maximize(part, 9.0, divergence=relent.ChiSquared(), axis_name="parts").weights

    np.testing.assert_allclose(
        jax.vmap(greedy, axis_name="parts")(rewards.reshape(4, 3)).ravel(), (rewards == 5) / 2
    )


@pytest.mark.parametrize("divergence", [relent.KL(), relent.ChiSquared()], ids=repr)
def test_a_long_design_in_blocks_has_weights_of_the_optimal_form(divergence):
    problem = ordinary("subject_to", np.float32, divergence, rows=33_001)
    point, outcome = at_stage(Stage.ATTEMPT, problem)
    assert outcome.status == relent.Status.SOLVED.value
    table, base = np.float64(np.c_[problem.reward, problem.values.array]), np.float64(problem.measure.weights)
    scores = table @ np.float64(point.multiplier) - np.float64(point.normalizer)
    density = np.exp(scores) if divergence.is_kl else np.maximum(1 + scores, 0)
    assert np.abs(base * density - np.float64(point.weights)).sum() < 1e-5
    assert base @ np.float64(divergence.value(density)) == pytest.approx(0.4, rel=1e-4)
    assert base * density @ table[:, 1] == pytest.approx(float(problem.goal.target.lower[0]), rel=1e-5)
