"""`gaussian.project` against a general-purpose optimizer and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from scipy.optimize import minimize

import relent
from relent.gaussian import Gaussian, project

RNG = np.random.default_rng(0)
MEANS, FACTORS = RNG.normal(size=(2, 3)), RNG.normal(size=(2, 3, 5))
FULL = [Gaussian(mean, factor @ factor.T / 3) for mean, factor in zip(MEANS, FACTORS, strict=True)]
DIAGONAL = [Gaussian(x.mean, np.diag(x.covariance)) for x in FULL]


def square(covariance):
    return np.diag(covariance) if covariance.ndim == 1 else np.asarray(covariance)


def by_slsqp(policy, anchor, mean_radius, covariance_radius):
    """Both fits as they are stated, over a mean and over a Cholesky factor."""
    own, precision, lower = square(policy.covariance), np.linalg.inv(square(anchor.covariance)), np.tri(3) > 0

    def covariance(entries):
        factor = np.zeros((3, 3))
        factor[lower] = entries
        return factor @ factor.T

    def gap(matrix):
        return (np.trace(matrix) - 3 - np.linalg.slogdet(matrix)[1]) / 2

    def distance(offset):
        return offset @ precision @ offset / 2

    def best(cost, slack, start):
        bound = {"type": "ineq", "fun": slack}
        return minimize(cost, start, method="SLSQP", jac="3-point", constraints=bound, tol=1e-14).x

    p, a = np.asarray(policy.mean), np.asarray(anchor.mean)
    entries = best(
        lambda x: gap(np.linalg.solve(covariance(x), own)),
        lambda x: covariance_radius - gap(precision @ covariance(x)),
        np.linalg.cholesky(square(anchor.covariance))[lower],
    )
    return best(lambda m: distance(m - p), lambda m: mean_radius - distance(m - a), a), covariance(entries)


@pytest.mark.parametrize("radii", [(0.01, 0.003), (0.3, 0.1), (0.01, 99.0), (99.0, 0.01)])
@pytest.mark.parametrize(
    "forms",
    [
        pytest.param((FULL, FULL), id="full"),
        pytest.param((DIAGONAL, DIAGONAL), id="diagonal"),
        pytest.param((DIAGONAL, FULL), id="full anchor", marks=pytest.mark.slow),
        pytest.param((FULL, DIAGONAL), id="full policy", marks=pytest.mark.slow),
    ],
)
def test_it_solves_the_stated_problems(forms, radii):
    policy, anchor = forms[0][0], forms[1][1]
    found, (mean, covariance) = project(policy, anchor, *radii), by_slsqp(policy, anchor, *radii)
    assert found.ok and found.policy.covariance.ndim == max(policy.covariance.ndim, anchor.covariance.ndim)
    np.testing.assert_allclose(found.policy.mean, mean, atol=1e-6)
    np.testing.assert_allclose(square(found.policy.covariance), covariance, atol=1e-5)
    if max(radii) < 1:
        assert float(found.policy.kl(anchor)) == pytest.approx(sum(radii), rel=1e-10)


@pytest.mark.parametrize("pair", [FULL, DIAGONAL], ids=["full", "diagonal"])
def test_each_part_is_kept_to_the_bit_or_is_the_anchors(pair):
    policy, anchor = pair
    for loose in (99.0, np.inf):
        first, second = project(*pair, loose, 0.0).policy, project(*pair, 0.0, loose).policy
        assert (first.mean == policy.mean).all() and (first.covariance == anchor.covariance).all()
        assert (second.mean == anchor.mean).all() and (second.covariance == policy.covariance).all()


def flattened(policy, anchor, *radii):
    point, unravel = ravel_pytree((policy, anchor, *radii))
    return point, lambda x: ravel_pytree(project(*unravel(x)).policy)[0]


@pytest.mark.parametrize("full", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_orders_of_derivatives_inside_scan_and_at_repeated_eigenvalues(full):
    pair, form = (FULL, np.eye(3)) if full else (DIAGONAL, np.ones(3))
    point, flat = flattened(*pair, 0.05, 0.02)
    direction, mixture = RNG.normal(size=point.shape), RNG.normal(size=3 + form.size)

    def loss(x):
        return jax.lax.scan(lambda total, _: (total + jnp.sin(flat(x)) @ mixture, None), 0.0, length=2)[0]

    def along(x):
        value, gradient = jax.value_and_grad(loss)(x)
        return gradient @ direction, (value, gradient)

    both = jax.jit(jax.value_and_grad(along, has_aux=True))
    isotropic = Gaussian(MEANS[0], 3 * form), Gaussian(MEANS[1], 0.5 * form)
    for case in (pair, isotropic, (pair[1], pair[1])):
        x = flattened(*case, 0.05, 0.02)[0]
        (slope, _), bend = both(x)
        ahead, behind = (both(x + step * direction)[0][1] for step in (1e-6, -1e-6))
        assert slope == pytest.approx(float(ahead[0] - behind[0]) / 2e-6, rel=1e-6)
        np.testing.assert_allclose(bend, (ahead[1] - behind[1]) / 2e-6, rtol=1e-5, atol=1e-6)


def test_a_batch_has_finite_derivatives_at_the_ends_and_keeps_a_failure_to_itself():
    policy, anchor = DIAGONAL
    radii = jnp.array([0.0, np.inf, -1.0])

    def total(policy, anchor, radii, kept):
        found = jax.vmap(lambda radius: project(policy, anchor, radius, radius))(radii)
        sums = jnp.sum(found.policy.mean + found.policy.covariance, axis=1)
        return jnp.sum(jnp.where(kept, sums, 0)), found.status

    gradient = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))
    slopes, status = gradient(policy, anchor, radii, jnp.array([True, True, False]))
    assert status.tolist() == [0, 0, relent.Status.INVALID_INPUT]
    np.testing.assert_array_equal(ravel_pytree(slopes)[0], [1] * 12 + [0] * 3)
    assert np.isnan(gradient(policy, anchor, radii, jnp.ones(3, bool))[0][0].mean).all()


BAD = {
    "The policy must be finite": (Gaussian([0, np.nan, 0], 1.0), DIAGONAL[1], 0.1, 0.1),
    "The anchor must be finite": (DIAGONAL[0], Gaussian(MEANS[1], [1, 0, 1]), 0.1, 0.1),
    "mean_radius is negative": (*DIAGONAL, -0.1, 0.1),
    "covariance_radius is negative or NaN": (*DIAGONAL, 0.1, np.nan),
    "NOT_CONVERGED: The anchor is too thin": (
        Gaussian(MEANS[0], 1e300),
        Gaussian(MEANS[1], 1e-300),
        0.1,
        0.1,
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_failures_raise_or_give_nan_or_the_anchor(message):
    with pytest.raises(relent.SolveError, match=message):
        project(*BAD[message])
    assert np.isnan(project(*BAD[message], on_failure="nan").policy.covariance).all()
    kept = project(*BAD[message], on_failure="base")
    assert not kept.ok and (kept.policy.covariance == BAD[message][1].covariance).all()


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match=r"anchor must be a gaussian\.Gaussian"):
        project(FULL[0], (0, 1), 0.1, 0.1)
    with pytest.raises(ValueError, match=r"anchor has a mean of shape \(1,\)"):
        project(FULL[0], Gaussian(0, 1), 0.1, 0.1)
    with pytest.raises(ValueError, match="mean_radius must be one number"):
        project(*FULL, [0.1, 0.2], 0.1)
    with pytest.raises(ValueError, match=r"batch of Gaussians.*jax\.vmap"):
        project(*[jax.vmap(Gaussian)(MEANS, np.ones((2, 3)))] * 2, 0.1, 0.1)
    with pytest.raises(ValueError, match="same labels in the same order"):
        project(*(Gaussian(pd.Series([0.0, 1.0], list(names)), 1.0) for names in ("ab", "ba")), 0.1, 0.1)
