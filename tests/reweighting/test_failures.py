"""A failure never looks like an answer, and its message gives the cause."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import relent
from relent import Between, SolveError, Status

VALUES, ONES = np.array([0.0, 1.0, 2.0, 4.0]), np.ones(4)
FRAME = pd.DataFrame({"age": VALUES, "twice": 2 * VALUES, "other": [1.0, 0, 0, 1]})
NAN = np.array([0.0, np.nan, 2.0, 4.0])

FAILURES = {
    r"values is NaN or infinite for 1 of 4 samples, first at position 1": lambda: relent.solve(NAN, 1),
    r"rewards is NaN or infinite.*position 3": lambda: relent.maximize([0, 1, 2, np.inf], 1),
    r"rewards is NaN or infinite.*position 1": lambda: relent.temper(NAN, 0.5),
    r"values is NaN or infinite.*position 0": lambda: relent.tilt([-np.inf, 1, 2, 3], -1),
    r"values, in column 'other', is NaN": lambda: relent.solve(FRAME.assign(other=NAN), [1, 2, 1]),
    r"base_weights is negative.*position 2": lambda: relent.solve(VALUES, 1, base_weights=[1, 1, -1, 1]),
    r"base_log_weights is NaN": lambda: relent.solve(VALUES, 1, base_log_weights=NAN),
    r"no sample is left: all have zero": lambda: relent.solve(VALUES, 1, base_weights=0 * ONES),
    r"no sample is left in group 1": lambda: relent.maximize([VALUES, -np.inf * ONES], 1, grouped=True),
    r"radius is -1": lambda: relent.maximize(VALUES, -1),
    r"radius is nan": lambda: relent.maximize(VALUES, np.nan),
    r"fraction is 1.5": lambda: relent.temper(VALUES, 1.5),
    r"multiplier is nan": lambda: relent.tilt(VALUES, np.nan),
    r"the target is NaN or infinite\.": lambda: relent.solve(VALUES, np.inf),
    r"lower > upper in column 'twice'": lambda: relent.solve(
        FRAME, Between([0, 3, 0], [1, 2, 1], 0 * ONES[:3])
    ),
    r"softness that is negative": lambda: relent.solve(FRAME, Between(0 * ONES[:3], ONES[:3], -ONES[:3])),
    r"admits no weights.*lower <= 1 <= upper": lambda: relent.solve(
        VALUES, 1, divergence=relent.Bounded(relent.KL(), 0, 0.5)
    ),
    r"strictly convex f": lambda: relent.tilt(VALUES, 1, divergence=relent.Generator(jnp.log)),
    r"INFEASIBLE.*mean of 5, and the samples lie in \[0, 4\].*softness": lambda: relent.solve(VALUES, 5),
    r"INFEASIBLE.*columns 'age', 'twice' cannot be met together.*softness": lambda: relent.solve(
        FRAME, [1, 3, 0.5]
    ),
    r"INFEASIBLE.*for column 'other' calls for a mean of 2": lambda: relent.solve(FRAME, [1, 2, 2]),
    r"INFEASIBLE.*limits on the weights": lambda: relent.solve(
        VALUES, 3.9, divergence=relent.Bounded(relent.KL(), 0, 2)
    ),
    r"INFEASIBLE.*zero weights, which this divergence forbids": lambda: relent.solve(
        VALUES, 4, divergence=relent.ReverseKL()
    ),
    r"NOT_CONVERGED.*Raise max_steps": lambda: relent.solve(VALUES, 3.999, max_steps=1),
}


@pytest.mark.parametrize("message", FAILURES)
def test_failure_names_its_cause(message):
    with pytest.raises(SolveError, match=message) as failure:
        FAILURES[message]()
    solution = failure.value.solution
    assert not solution.ok and all(np.isnan(field).all() for field in solution[:8])
    assert Status(int(solution.status)).name in repr(solution)


MISTAKES = {
    r"values must have shape \(n,\) or \(n, k\), not \(2, 2, 2\)": lambda: relent.solve(
        np.ones((2, 2, 2)), 1
    ),
    r"values must have shape.*no data": lambda: relent.solve([], 1),
    r"target must have shape \(3,\)": lambda: relent.solve(FRAME, 1),
    r"the target's upper must have shape \(3,\)": lambda: relent.solve(FRAME, Between([0, 0, 0], [1, 2])),
    r"multiplier must have shape \(\)": lambda: relent.tilt(VALUES, ONES),
    r"rewards must have shape.*grouped=True": lambda: relent.maximize(FRAME, 1),
    r"radius must be one number": lambda: relent.maximize(VALUES, ONES),
    r"base_weights must have shape \(4,\)": lambda: relent.solve(VALUES, 1, base_weights=[1, 2]),
    r"not both": lambda: relent.solve(VALUES, 1, base_weights=ONES, base_log_weights=ONES),
    r"subject_to have 3 rows": lambda: relent.maximize(VALUES, 1, subject_to=(VALUES[:3], 1)),
    r"on_failure must be": lambda: relent.solve(VALUES, 1, on_failure="ignore"),
    r"tolerance must be positive": lambda: relent.solve(VALUES, 1, tolerance=0),
    r"init has a multiplier of shape \(\)": lambda: relent.solve(
        FRAME, [1, 2, 1], init=relent.solve(VALUES, 1)
    ),
    r"the limit is 8192.*transpose": lambda: relent.solve(np.ones((2, 9000)), np.ones(9000)),
    r"column 'city' of values must be an array of real numbers": lambda: relent.solve(
        FRAME.assign(city="Oslo"), ONES
    ),
    r"values must be an array of real numbers": lambda: relent.solve([[1, 2], [3]], 1),
    r"target names 'Age', which values lacks, and has no entry for 'age'": lambda: relent.solve(
        FRAME, {"Age": 1, "twice": 2, "other": 1}
    ),
    r"target has names but values has none": lambda: relent.solve(FRAME.to_numpy(), {"age": 1}),
    r"values has 'age' more than once": lambda: relent.solve(FRAME[["age", "age"]], {"age": 1}),
    r"index in another order": lambda: relent.solve(FRAME, [1, 2, 1], base_weights=FRAME.age[::-1]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake_names_its_argument(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


def test_wrong_types_are_named():
    with pytest.raises(TypeError, match=r"solve\(\) got an unexpected keyword argument 'weights'"):
        relent.solve(VALUES, 1, weights=ONES)
    with pytest.raises(TypeError, match="divergence must be an instance"):
        relent.solve(VALUES, 1, divergence=relent.KL)


def test_grad_raises_as_the_plain_call_does_and_the_error_pickles():
    with pytest.raises(SolveError, match="mean of 5") as failure:
        jax.grad(lambda target: relent.solve(VALUES, target).divergence)(5.0)
    assert pickle.loads(pickle.dumps(failure.value)).solution.certificate == 1


@pytest.mark.parametrize("on_failure", ["raise", "nan", "base"])
def test_failures_leave_the_rest_of_a_batch_untouched(on_failure):
    base = np.array([1.0, 2, 3, 4])
    solve = jax.vmap(
        lambda values, target: relent.solve(values, target, base_weights=base, on_failure=on_failure)
    )
    solution = solve(np.array([VALUES, VALUES, NAN, VALUES]), np.array([1.0, 5, 1, 4]))
    assert list(solution.status) == [Status.SOLVED, Status.INFEASIBLE, Status.INVALID_INPUT, Status.BOUNDARY]
    np.testing.assert_allclose(solution.weights[0], relent.solve(VALUES, 1, base_weights=base).weights)
    np.testing.assert_allclose(
        solution.weights[1:3], [base / 10 if on_failure == "base" else base * np.nan] * 2
    )
    assert "1 SOLVED, 1 BOUNDARY, 1 INFEASIBLE, 1 INVALID_INPUT" in repr(solution)
