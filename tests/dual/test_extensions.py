"""A divergence and a kind of goal that the library does not have, added as the manual says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import xlogy
from scipy.optimize import brentq
from scipy.special import softmax

import relent
from relent._base import divide, pytree
from relent._dual.goal import Response
from relent._dual.scalar import Equation, Residual
from relent._reweighting.request import Request
from relent._reweighting.verbs import reweight
from tests.dual.support import skewed
from tests.reweighting.support import distance


def jensen_shannon(x):
    return xlogy(x, x) - (x + 1) * jnp.log((x + 1) / 2)


@pytree
class JensenShannon(relent.Divergence):
    """`f' = log(2x / (x + 1))` tends to log 2."""

    origin = float(np.log(2))

    def forbids_zero(self, like):
        return False

    def value(self, density):
        return jensen_shannon(density)

    def slope(self, density):
        return self.score(density) + self.origin

    def score(self, density):
        return -jnp.log1p(1 / density)

    def inverse_curvature(self, density):
        return density * (density + 1)

    def density(self, score):
        return jnp.where(score < 0, 1 / jnp.expm1(-score), jnp.inf)


@pytree
class ThirdMoment(Equation):
    """`Σ μ ξ³ = level`."""

    level: jax.Array

    @property
    def is_valid(self):
        return self.level >= 1

    def fault(self):
        return f"level is {self.level}, but no weights have less than 1."

    def terms(self, ray, primal, x):
        rate = 3 * primal.hessian_weights * primal.density**2
        return [primal.weights * primal.density**2, rate, rate * x]

    def residual(self, sums, moments):
        slope = jnp.mean(sums[2] - moments.mean * sums[1])
        return Residual(excess=jnp.mean(sums[0]) - self.level, scale=self.level, slope=slope)

    def linearize(self, change, at):
        density, total = at.point.density, at.problem.measure.total
        by_data = total(
            3 * at.problem.measure.weights * density**2 * at.with_unit_mass(at.partial.score).density
        )
        by_data += total(density**3 * at.base_change)
        slope = 3 * at.centred.sums(at.hessian_weights * density**2)
        return Response(move=divide(change.level - by_data, jnp.where(at.outcome.free, slope, 0)))


def planted(values, base):
    """The optimal weights at a multiplier of 1.5, found by the best sample's distance from the pole."""

    def weights(log_gap):
        return base / np.expm1(np.exp(log_gap) + 1.5 * (values.max() - values))

    return weights(brentq(lambda log_gap: weights(log_gap).sum() - 1, -80, 3, xtol=1e-14))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_divergence_with_a_pole_is_solved_and_as_a_generator_is_right_or_refused(dtype):
    values = np.linspace(-1, 1, 9)
    for least in (1e-3, 1e-9, 1e-12, 1e-15, 1e-18):
        base = np.r_[np.ones(8), least] / (8 + least)
        wanted = planted(values, base)
        problem = jnp.asarray(values, dtype), wanted @ values
        for divergence in (JensenShannon(), relent.Generator(jensen_shannon)):
            found = relent.solve(*problem, base_weights=base, divergence=divergence, on_failure="nan")
            if found.ok:
                assert distance(found.weights, wanted) < (1e-3 if dtype == np.float32 else 1e-6)
            else:
                assert isinstance(divergence, relent.Generator) and least < 1e-6


def test_a_new_goal_is_met_and_differentiated():
    values, base, _ = skewed(30)

    def weights(values, base, level):
        return reweight(Request(values, ThirdMoment(level), weights=base)).weights

    def exact(values, base, level):
        def tilted(multiplier):
            return softmax(multiplier * values + np.log(base))

        return tilted(
            brentq(lambda t: np.sum(tilted(t) ** 3 / (base / base.sum()) ** 2) - level, 0, 9, xtol=1e-15)
        )

    data, change = (values, base, 2.0), (np.cos(values), np.sin(base), 0.5)
    found, slope = jax.jit(lambda: jax.jvp(weights, data, change))()
    ahead, behind = (exact(*(x + h * dx for x, dx in zip(data, change, strict=True))) for h in (1e-6, -1e-6))
    np.testing.assert_allclose(found, exact(*data), rtol=1e-9)
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, atol=1e-8)
    with pytest.raises(relent.SolveError, match="no weights have less than 1"):
        weights(values, base, 0.5)
    with pytest.raises(TypeError, match="takes one column"):
        weights(values.reshape(15, 2), None, 2.0)
