"""Reweighting in NumPy float64, by textbook methods that share no code with relent."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special


class Unsolved(Exception):
    """The reference did not reach an answer that it can vouch for."""


class Alpha(NamedTuple):
    """The α-divergence, with densities clipped to limits that are numbers or one per sample."""

    a: float
    lower: object = 0.0
    upper: object = np.inf

    def f(self, x):
        a = self.a
        if a == 1:
            return special.xlogy(x, x) - x + 1
        return x - 1 - np.log(x) if a == 0 else (x**a - 1 - a * (x - 1)) / (a * (a - 1))

    @np.errstate(divide="ignore")
    def density(self, y):
        b = self.a - 1
        return np.clip(np.exp(y) if b == 0 else np.maximum(1 + b * y, 0) ** (1 / b), self.lower, self.upper)

    @np.errstate(divide="ignore")
    def curvature(self, x):
        return np.where((x > self.lower) & (x < self.upper), x ** (2.0 - self.a), 0)


class Logit(NamedTuple):
    lower: float
    upper: float

    def f(self, x):
        low, high = self
        inner = special.rel_entr(x - low, 1 - low) + special.rel_entr(high - x, high - 1)
        return inner * (1 - low) * (high - 1) / (high - low)

    def density(self, y):
        low, high = self
        slope = (high - low) / (1 - low) / (high - 1)
        return np.clip(low + (high - low) * special.expit(slope * y + np.log((1 - low) / (high - 1))), *self)

    def curvature(self, x):
        return (x - self.lower) * (self.upper - x) / (1 - self.lower) / (self.upper - 1)


def tilt(divergence, base, scores):
    """The weights of `scores`, for each row if there are several."""
    if scores.ndim > 1:
        rows = [type(divergence)(*(x[i] if np.ndim(x) else x for x in divergence)) for i in range(len(base))]
        return np.stack([tilt(*row) for row in zip(rows, base, scores, strict=True)])
    scores = np.where(base > 0, scores - scores[base > 0].max(), 0)
    if (
        isinstance(divergence, Alpha)
        and divergence.a == 1
        and np.isscalar(divergence.upper)
        and divergence.upper == np.inf
    ):
        return special.softmax(np.log(base) + scores)

    def weights(level):
        return np.where(base > 0, base * divergence.density(scores + level), 0)

    low, high = -1.0, 1.0
    while weights(low).sum() > 1 and low > -1e300:
        low *= 4
    while weights(high).sum() < 1 and high < 1e300:
        high *= 4
    while low < (middle := low / 2 + high / 2) < high and high - low > 1e-17:
        low, high = (middle, high) if weights(middle).sum() < 1 else (low, middle)
    # The answer lies between those at two neighbouring levels.
    under, over = weights(low), weights(high)
    if not np.isfinite(over).all() or over.sum() - under.sum() > 1e-2:
        raise Unsolved
    return under + (over - under) * ((1 - under.sum()) / (over - under).sum() if np.any(over > under) else 0)


def divergence_of(divergence, base, weights):
    return np.where(base > 0, base * divergence.f(weights / base), 0).sum(-1).mean()


def meet(divergence, base, values, target, softness=None, offset=0.0):
    """The weights and multipliers for independent `(n, k)` columns, by Newton's method."""
    present = base > 0
    # Orthonormal columns, made in extended precision, keep nearly equal ones apart.
    basis = np.c_[np.ones(len(base)), np.where(present[:, None], values.astype(np.longdouble) - target, 0)]
    mixing, even = np.eye(basis.shape[1], dtype=np.longdouble), present / present.sum()
    for j in range(basis.shape[1]):
        for _ in range(2):
            overlap = (even * basis[:, j]) @ basis[:, :j]
            basis[:, j] -= basis[:, :j] @ overlap
            mixing[:, j] -= mixing[:, :j] @ overlap
        length = np.sqrt(even @ basis[:, j] ** 2 + (0 if softness is None or not j else softness[j - 1]))
        basis[:, j], mixing[:, j] = basis[:, j] / length, mixing[:, j] / length
    basis, mixing = basis.astype(float), mixing.astype(float)
    ridge = np.sqrt(np.r_[0, np.zeros(len(target)) if softness is None else softness])[:, None] * mixing

    def state(scores, duals):
        density = np.where(present, divergence.density(scores), 0)
        return density, mixing[0] - (base * density) @ basis - ridge.T @ (ridge @ duals)

    duals, scores = np.zeros(len(mixing)), np.zeros(len(base)) + offset
    for _ in range(200):
        density, gradient = state(scores, duals)
        stiffness = base * divergence.curvature(density)
        if not np.isfinite(np.r_[stiffness, gradient]).all():
            break
        rows = np.r_[np.sqrt(stiffness)[:, None] * basis, ridge, 1e-10 * np.eye(len(duals))]
        root = np.linalg.qr(rows, mode="r")
        step = np.linalg.solve(root, np.linalg.solve(root.T, gradient))
        change = basis @ step
        if stiffness @ np.abs(change) < 1e-9 and np.abs(gradient).max() < 1e-9:
            return base * density, (mixing @ duals)[1:]
        length, low, high = 1.0, 0.0, np.inf
        for _ in range(120):
            slope = state(scores + length * change, duals + length * step)[1] @ step
            if abs(slope) <= 0.3 * (gradient @ step):
                break
            low, high = (length, high) if slope > 0 else (low, length)
            length = min(4 * length, low / 2 + high / 2)
        else:
            length = low
        scores, duals = scores + length * change, duals + length * step
    raise Unsolved


def along_ray(weights_at, excess, unit):
    """The weights at the multiplier, about `1 / unit`, where `excess(weights)` crosses zero."""

    def miss(log_multiplier):
        return excess(weights_at(np.exp(log_multiplier) / unit))

    low, high = -1.0, 0.0
    while miss(low) > 0 and low > -60:
        low -= 3
    while miss(high) < 0 and high < 40:
        high += 1.5
    if not miss(low) <= 0 <= miss(high):
        raise Unsolved
    log_multiplier = optimize.brentq(miss, low, high, xtol=1e-12)
    weights, *around = (weights_at(np.exp(log_multiplier + x) / unit) for x in (0, -1e-11, 1e-11))
    if np.abs(around[0] - around[1]).sum() > 1e-7:
        raise Unsolved
    return weights
