"""`objective` against closed forms and JAX's derivatives, and each solver against `objective`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relent
from relent._dual import Options, Target, solve_dual
from relent._dual.objective import dual, dual_gradient, dual_hessian, optimal_density, psi
from relent._dual.scalar.taylor import taylor_psi
from relent._kernels import Axis, Rows, Samples
from tests.dual.support import pose, skewed


def test_a_coin_has_the_closed_forms():
    multiplier, mean = jnp.asarray(0.7), np.tanh(0.7)
    problem = pose([-1.0, 1.0], Target(jnp.asarray(mean)))
    normalizer = psi(problem, multiplier)
    assert normalizer == pytest.approx(np.log(np.cosh(0.7)))
    np.testing.assert_allclose(optimal_density(problem, multiplier, normalizer), [1 - mean, 1 + mean])
    entropy = ((1 + mean) * np.log1p(mean) + (1 - mean) * np.log1p(-mean)) / 2
    assert dual(problem, multiplier, normalizer) == pytest.approx(entropy)


@pytest.mark.parametrize("divergence", [relent.KL(), relent.ChiSquared(), relent.ReverseKL()], ids=repr)
def test_the_gradient_and_the_hessian_are_those_of_the_dual(divergence):
    values, base, target = skewed(40, 3)
    problem = pose(values, Target(target, target + 1, jnp.array([0, 0.1, 0.2])), divergence, base)

    def flat_dual(duals):
        return dual(problem, duals[:3], duals[3])

    @jax.jit
    def both(at):
        whole = jax.hessian(flat_dual)(at)
        # With ν following λ, the Hessian is a Schur complement.
        automatic = (
            jax.grad(flat_dual)(at),
            whole[:3, :3] - jnp.outer(whole[3, :3], whole[3, :3]) / whole[3, 3],
        )
        return automatic, (
            jnp.hstack(dual_gradient(problem, at[:3], at[3])),
            dual_hessian(problem, at[:3], at[3]),
        )

    for automatic, written in zip(*both(jnp.array([0.05, -0.1, 0.02, 0.1])), strict=True):
        np.testing.assert_allclose(written, automatic, atol=1e-12)


SOLVERS = {
    "Taylor": ((500,), relent.KL()),
    "Taylor from a subsample": ((140_000,), relent.KL()),
    "general": ((500,), relent.Hellinger()),
    "damped Newton": ((500, 3), relent.ChiSquared()),
    "BFGS": ((25_000, 3), relent.KL()),
}


@pytest.mark.parametrize(("shape", "divergence"), SOLVERS.values(), ids=SOLVERS.keys())
def test_each_solver_maximizes_the_dual(shape, divergence):
    values, base, target = skewed(*shape)
    problem = pose(values, Target(target), divergence, base)
    point, outcome = jax.jit(solve_dual)(problem, Options.of(target))
    duals = point.multiplier, point.normalizer[0]
    assert outcome.status == relent.Status.SOLVED.value
    np.testing.assert_allclose(np.hstack(dual_gradient(problem, *duals)), 0, atol=1e-11)
    np.testing.assert_allclose(point.density, optimal_density(problem, *duals), atol=1e-10)
    assert point.divergence == pytest.approx(float(dual(problem, *duals)), abs=1e-11)
    if divergence.is_kl:
        assert duals[1] == pytest.approx(float(psi(problem, duals[0])), abs=1e-12)


def test_the_derivative_rule_inverts_the_hessian():
    values, base, target = skewed(200, 3)
    divergence = relent.Hellinger()
    solution = relent.solve(values, target, base_weights=base, divergence=divergence)
    jacobian = jax.jacfwd(
        lambda c: relent.solve(values, c, base_weights=base, divergence=divergence).multiplier
    )
    problem = pose(values, Target(target), divergence, base)
    hessian = dual_hessian(problem, solution.multiplier, solution.normalizer)
    np.testing.assert_allclose(jacobian(target) @ hessian, -np.eye(3), atol=1e-9)


@pytest.mark.parametrize("move", [0.01, -0.05, 0.15])
def test_the_taylor_polynomial_is_within_its_remainder_of_psi(move):
    values = jnp.asarray(skewed(300)[0])
    problem, t, centre, move = pose(values, None), jnp.asarray(0.2), jnp.asarray(2.5), jnp.asarray(move)
    here = taylor_psi(
        Samples(Rows([values], Axis()), "uniform", False), t, values.max(), centre, jnp.asarray(1.0)
    )[0]
    exact = jax.grad(lambda d: jnp.exp(psi(problem, t + d) - psi(problem, t) - d * centre))(move)
    error, bound = (
        abs(here.generating_function(move)[1] - exact),
        here.remainder(move, abs(values - centre).max()),
    )
    assert bound / 1000 < error <= bound
