"""The solvers see a table only through `Columns`, and the hardware only through the kernels."""

import re
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relent
from relent._base import pytree
from relent._columns import Columns, Dense
from relent._dual import Options, SubjectTo, Target, Tilt, solve_dual
from relent._dual.newton.bfgs import quasi_newton, subsample_stride
from relent._kernels import Axis, Rows
from relent._kernels.rows import FoldedRows
from tests.dual.support import pose, skewed


@pytree
class ByColumn(Columns):
    """A table stored as a tuple of columns, with only the operations that a kind must have."""

    columns: tuple

    @classmethod
    def of(cls, axis, table):
        return cls(axis, tuple(table.T))

    @property
    def shape(self):
        return len(self.columns[0]), len(self.columns)

    def map(self, function, *per_column):
        return replace(
            self, columns=tuple(function(*own) for own in zip(self.columns, *per_column, strict=True))
        )

    def scores(self, multiplier):
        return jnp.stack(self.columns, 1) @ multiplier

    def sums(self, weights):
        return jnp.stack(self.columns) @ weights

    def any_in_row(self, test, *per_column):
        return jnp.stack(self.map(test, *per_column).columns).any(0)

    def extremes(self, kept):
        table = jnp.stack(self.columns)
        return table.min(1, where=kept[None], initial=jnp.inf), table.max(
            1, where=kept[None], initial=-jnp.inf
        )

    def gram(self, weights, anchor, centre, scale, basis):
        rows = (
            self.centred(anchor)
            .centred(centre)
            .scores(jnp.diag(scale) if basis is None else scale[:, None] * basis)
        )
        return rows.T @ (weights[:, None] * rows)

    def precise_scores(self, multiplier, anchor, remainder):
        return self.centred(anchor).scores(multiplier)

    def precise_sums(self, weights, anchor, remainder):
        return self.centred(anchor).sums(weights)

    def every(self, stride):
        return replace(self, columns=tuple(x[::stride] for x in self.columns))

    def after(self, column):
        return replace(self, columns=(column, *self.columns))


GOALS = {
    "target": (200, Target),
    "many rows": pytest.param(25_000, Target, marks=pytest.mark.slow),
    "tilt": (200, lambda c: Tilt(c / 20)),
    "subject_to": pytest.param(200, lambda c: SubjectTo(jnp.asarray(0.4), Target(c)), marks=pytest.mark.slow),
}


@pytest.mark.parametrize(("rows", "goal"), GOALS.values(), ids=GOALS.keys())
def test_another_kind_of_columns_gives_the_same_weights_and_derivatives(rows, goal):
    values, base, target = skewed(rows, 3)
    reward = jnp.sin(jnp.arange(float(rows))) if isinstance(goal(target), SubjectTo) else None

    def weights(kind):
        def solved(values):
            return solve_dual(
                pose(values, goal(target), None, base, kind, reward=reward), Options.of(target)
            )[0].weights

        return jax.jit(lambda x: jax.jvp(solved, (x,), (jnp.cos(x),)))(values)

    np.testing.assert_allclose(weights(ByColumn.of), weights(Dense), atol=1e-12, equal_nan=False)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_fast_attempt_converges_by_itself_beside_padding_and_never_on_invalid_values(dtype):
    values, base, _ = skewed(60_000, 4)
    base[::50] = 0
    planted = base * np.exp(values @ [0.1, -0.2, 0.05, 0.0])
    target = jnp.asarray(planted @ values / planted.sum(), dtype)
    attempt = jax.jit(lambda problem: quasi_newton(problem, Options.of(target), subsample_stride(problem)))
    for padding in (0, np.nan, np.inf):
        values[::50] = padding
        result = attempt(pose(dtype(values), Target(target), base=dtype(base)))
        assert result.converged and result.steps <= 10
        np.testing.assert_allclose(result.iterate.primal.weights, planted / planted.sum(), rtol=1e-4)
    # The second multiplier is negative, so this sample's weight would be zero.
    values[1, 1] = np.inf
    assert not attempt(pose(dtype(values), Target(target), base=dtype(base))).converged


@pytest.mark.parametrize("shape", [(5,), (1001,), (40, 30), (3, 9001), (2**21 + 77,)], ids=str)
def test_the_cpu_arrangement_has_the_plain_sums(shape):
    values, shift = jnp.asarray(skewed(*shape)[0]), jnp.full(shape[:-1], 0.5)

    def sums(kind):
        return jax.jit(lambda x: kind([x], Axis()).sums(lambda x, shift: [x - shift, x * x], shift))(values)

    np.testing.assert_allclose(sums(FoldedRows), sums(Rows), rtol=1e-12)


def test_only_the_kernels_ask_about_the_hardware():
    asks = re.compile(
        r"platform_dependent|default_backend|cpu_count|tuned_for_cpu|\b(FOLD|CACHE_BLOCK|\w+_ROW)\b"
    )
    files = [path for path in Path(relent.__file__).parent.rglob("*.py") if asks.search(path.read_text())]
    assert {path.parent.name for path in files} == {"_kernels"}
