"""Every regularizer on every domain: the answer, its derivatives, and the text's Lemma 5."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from benchmarks.suites import _pairings
from relent import bregman

SIZE = 6
REGULARIZERS = _pairings.regularizers(SIZE, np.random.default_rng(0))
del REGULARIZERS["Tsallis(0.5)"]
REGULARIZERS["Tsallis(1.5)"] = bregman.Tsallis(1.5)
DOMAINS = _pairings.domains(SIZE, np.random.default_rng(1))
DOMAINS["Polytope"] = _pairings.polytope(SIZE, 4, np.random.default_rng(1))
# The dense solver treats a simplex alike with and without limits, and is slow to compile.
REPEATS = [("Mahalanobis", "Simplex"), ("Potential", "Simplex with limits")]
PAIRINGS = [(name, kind) for name in REGULARIZERS for kind in DOMAINS if (name, kind) not in REPEATS]
every_pairing = pytest.mark.parametrize(("name", "kind"), PAIRINGS)


@jax.jit
def linearized(data, tangent, cotangent):
    """The projection with its forward and reverse derivatives, from one compiled solver."""
    point, forward = jax.linearize(lambda data: bregman.project(*data).point, data)
    return point, forward(tangent), jax.linear_transpose(forward, data)(cotangent)[0]


def posed(name, kind, seed):
    y = np.random.default_rng(seed).lognormal(size=SIZE)
    return jax.tree.map(np.asarray, (REGULARIZERS[name], DOMAINS[kind], y))


def point_of(data):
    return np.asarray(linearized(data, data, data[2])[0])


@every_pairing
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.slow
def test_agrees_with_cvxpy(name, kind):
    for seed in range(3):
        data = posed(name, kind, seed)
        problem, x = _pairings.cvxpy_problem(REGULARIZERS[name], DOMAINS[kind], data[2])
        problem.solve(solver=cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
        np.testing.assert_allclose(point_of(data), x.value, atol=5e-5)


@every_pairing
def test_derivatives_in_every_parameter(name, kind):
    rng, data = np.random.default_rng(2), posed(name, kind, 3)
    tangent, cotangent = (
        jax.tree.map(lambda x: np.asarray(rng.normal(size=x.shape)), data),
        rng.normal(size=SIZE),
    )
    # Equalities must stay equalities, and a limit of zero cannot move below the regularizer's own.
    if kind == "Polytope":
        tangent[1].upper[...] = tangent[1].lower
        tangent[1].box.lower[...] = 0
    _, forward, reverse = linearized(data, tangent, cotangent)
    ahead, behind = (
        jax.tree.map(lambda x, t, h=h: np.asarray(x + h * t), data, tangent) for h in (1e-6, -1e-6)
    )
    np.testing.assert_allclose(forward, (point_of(ahead) - point_of(behind)) / 2e-6, atol=2e-5)
    pulled = sum(np.vdot(a, b) for a, b in zip(*map(jax.tree.leaves, (reverse, tangent)), strict=True))
    np.testing.assert_allclose(pulled, cotangent @ forward, atol=1e-9)


@every_pairing
def test_lemma_5(name, kind):
    regularizer = REGULARIZERS[name]
    for seed in range(10):
        data = posed(name, kind, seed)
        y, z, x = data[2], point_of(data), point_of(posed(name, kind, seed + 100))
        whole, first, second = (bregman.divergence(regularizer, *pair) for pair in ((x, y), (x, z), (z, y)))
        assert whole >= first + second - 1e-9


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("LogBarrier", "Simplex with limits"),
        ("Tsallis(1.5)", "Ball"),
        ("NegativeEntropy", "Polytope"),
        ("Potential", "Simplex"),
    ],
)
@pytest.mark.slow
def test_second_derivatives(name, kind):
    def cubes(y):
        return jnp.sum(bregman.project(REGULARIZERS[name], DOMAINS[kind], y).point ** 3)

    y, direction = posed(name, kind, 4)[2] ** 0.3, np.random.default_rng(5).normal(size=SIZE)
    curve = jax.jit(lambda y: jax.jvp(jax.grad(cubes), (y,), (direction,)))
    expected = (curve(y + 1e-5 * direction)[0] - curve(y - 1e-5 * direction)[0]) / 2e-5
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(curve(y)[1], expected, atol=1e-5)


def test_derivative_reaches_what_a_potential_closes_over():
    @jax.jit
    def point(weights):
        potential = bregman.Potential(lambda x: jnp.sum(weights * jnp.cosh(x)))
        return bregman.project(potential, bregman.Ball(1.0), jnp.array([1.0, 2.0])).point

    check_grads(point, (jnp.array([1.0, 3.0]),), 1, modes=["rev"])
