"""The peer for each path: jitted optimistix on its optimality conditions. Each function gives the weights."""

import jax
import jax.numpy as jnp
import optimistix


def _root(residual, start):
    tolerance = 1e-4 if start.dtype == jnp.float32 else 1e-8
    solver = optimistix.Newton(rtol=tolerance, atol=tolerance)
    return optimistix.root_find(lambda x, _: residual(x), solver, start, max_steps=30, throw=False).value


def _dot(a, b):
    return jnp.dot(a, b, precision="highest")


def _relative_entropy(scores):
    logs = jax.nn.log_softmax(scores)
    return jnp.mean(jnp.sum(jnp.exp(logs) * logs, -1)) + jnp.log(scores.shape[-1]).astype(scores.dtype)


def solve(values, target, base_weights=None):
    """One column or several."""
    logs = 0 if base_weights is None else jnp.log(base_weights)

    def weights(multiplier):
        return jax.nn.softmax(logs + (_dot(values, multiplier) if values.ndim > 1 else multiplier * values))

    return weights(
        _root(lambda multiplier: _dot(weights(multiplier), values) - target, jnp.zeros_like(target))
    )


def maximize(rewards, radius):
    """One row or groups of them, from the multiplier that a normal distribution would have."""
    start = jnp.sqrt(2 * radius / jnp.mean(jnp.var(rewards, -1)))
    return jax.nn.softmax(_root(lambda x: _relative_entropy(x * rewards) - radius, start) * rewards)


def temper(rewards, fraction):
    def residual(multiplier):
        return jnp.log(len(rewards) * fraction * jnp.sum(jax.nn.softmax(multiplier * rewards) ** 2))

    return jax.nn.softmax(_root(residual, jnp.sqrt(-jnp.log(fraction) / jnp.var(rewards))) * rewards)


def subject_to(rewards, radius, values, target):
    def scores(multipliers):
        return multipliers[0] * rewards + _dot(values, multipliers[1:])

    def residual(multipliers):
        misses = _dot(jax.nn.softmax(scores(multipliers)), values) - target
        return jnp.append(_relative_entropy(scores(multipliers)) - radius, misses)

    start = jnp.append(jnp.sqrt(2 * radius / jnp.var(rewards)), jnp.zeros_like(target))
    return jax.nn.softmax(scores(_root(residual, start)))


def chi_squared(rewards, radius):
    def density(duals):
        return jnp.maximum(1 + duals[0] * rewards - duals[1], 0)

    def residual(duals):
        return jnp.stack([jnp.mean((density(duals) - 1) ** 2) / 2 - radius, jnp.mean(density(duals)) - 1])

    multiplier = jnp.sqrt(2 * radius / jnp.var(rewards))
    return density(_root(residual, jnp.stack([multiplier, multiplier * jnp.mean(rewards)]))) / len(rewards)


def cvar(losses, share):
    """The tail's mean. The condition on its threshold is a step function, so this bisects."""
    tolerance = 1e-5 if losses.dtype == jnp.float32 else 1e-9
    threshold = optimistix.root_find(
        lambda x, _: share - jnp.mean(losses > x, dtype=losses.dtype),
        optimistix.Bisection(rtol=tolerance, atol=tolerance, flip=False),
        jnp.mean(losses),
        options={"lower": jnp.min(losses), "upper": jnp.max(losses)},
        max_steps=24 if losses.dtype == jnp.float32 else 40,
        throw=False,
    ).value
    return threshold + jnp.mean(jnp.maximum(losses - threshold, 0)) / share


def project(mean, variances, centre, base, mean_radius, covariance_radius):
    """A diagonal Gaussian's bounded fit, its mean and variances, by Newton's method in logarithms."""
    excess = (variances - base) / base

    def change(log_step):
        step = jnp.exp(jnp.minimum(log_step, 0))
        return 2 * step * excess / (1 + jnp.sqrt(1 + 4 * step * (1 - step) * excess))

    def log_cost(change):
        return jnp.log(jnp.sum(change - jnp.log1p(change)) / (2 * covariance_radius))

    inside = log_cost(excess) <= 0
    start = jnp.minimum(jnp.log(4 * covariance_radius / jnp.sum(excess**2)) / 2, -0.01)
    log_step = _root(lambda x: jnp.where(inside, x - start, log_cost(change(x))), start)
    share = jnp.minimum(jnp.sqrt(2 * mean_radius / jnp.sum((mean - centre) ** 2 / base)), 1)
    return centre + share * (mean - centre), jnp.where(inside, variances, base + base * change(log_step))
