"""One regularizer and one domain of each kind, at any size, and the same problems for CVXPY."""

import jax.numpy as jnp
import numpy as np

from relent import bregman


def softplus_potential(x):
    return jnp.sum(x**2) / 2 + jnp.logaddexp(0, jnp.sum(x)) + jnp.sum(jnp.logaddexp(0, x))


def regularizers(size, rng):
    mixing = rng.normal(size=(size, size)) / np.sqrt(size) if size <= 1000 else None
    separable = {
        "Euclidean": bregman.Euclidean(),
        "NegativeEntropy": bregman.NegativeEntropy(),
        "LogBarrier": bregman.LogBarrier(),
        "Tsallis(0.5)": bregman.Tsallis(0.5),
    }
    if mixing is None:
        return separable
    return separable | {
        "Mahalanobis": bregman.Mahalanobis(mixing @ mixing.T + 0.1 * np.eye(size)),
        "Potential": bregman.Potential(softplus_potential),
    }


def polytope(size, rows, rng):
    """A quarter of the rows are equalities, and the rest ranges, around a point inside a box."""
    matrix = rng.normal(size=(rows, size))
    middle = matrix @ rng.uniform(0.2, 0.8, size)
    width = np.where(np.arange(rows) % 4 == 0, 0, rng.uniform(0, 0.3 * np.sqrt(size), rows))
    return bregman.Polytope(matrix, middle - width, middle + width, box=(0.0, 1.5))


def domains(size, rng):
    return {
        "Simplex": bregman.Simplex(size / 2),
        "Simplex with limits": bregman.Simplex(size / 2, 0.1, 0.73),
        "Box": bregman.Box(0.3, 1.2),
        "Ball": bregman.Ball(np.sqrt(size) / 2),
        "Polytope": polytope(size, 10, rng),
    }


def cvxpy_problem(regularizer, domain, y):
    """The projection as a CVXPY problem, and its variable."""
    import cvxpy as cp

    x = cp.Variable(len(y))
    match regularizer:
        case bregman.Euclidean():
            value = regularizer.scale * cp.sum_squares(x)
        case bregman.NegativeEntropy():
            value = -cp.sum(cp.entr(x))
        case bregman.LogBarrier():
            value = -cp.sum(cp.log(x))
        case bregman.Tsallis(q=q):
            value = (cp.sum(cp.power(x, q)) - q * cp.sum(x)) / (q * (q - 1))
        case bregman.Mahalanobis():
            value = cp.quad_form(x, cp.psd_wrap(regularizer.matrix)) / 2
        case bregman.Potential():
            value = cp.sum_squares(x) / 2 + cp.logistic(cp.sum(x)) + cp.sum(cp.logistic(x))
    constraints = cvxpy_constraints(domain, x) + [x >= 0] * isinstance(regularizer, bregman.Tsallis)
    return cp.Problem(cp.Minimize(value - np.asarray(regularizer.gradient(y)) @ x), constraints), x


def cvxpy_constraints(domain, x):
    import cvxpy as cp

    def between(expression, lower, upper):
        lower, upper = (np.broadcast_to(limit, expression.shape) for limit in (lower, upper))
        equal = lower == upper
        below, above = np.isfinite(lower) & ~equal, np.isfinite(upper) & ~equal
        found = [expression[equal] == lower[equal]] if equal.any() else []
        found += [expression[below] >= lower[below]] if below.any() else []
        return found + ([expression[above] <= upper[above]] if above.any() else [])

    match domain:
        case bregman.Ball():
            return [cp.norm(x) <= domain.radius]
        case bregman.Simplex():
            return [*between(x, *domain.limits), cp.sum(x) == domain.total]
        case bregman.Polytope():
            return between(x, *domain.limits) + between(domain.matrix @ x, domain.lower, domain.upper)
    return between(x, *domain.limits)
