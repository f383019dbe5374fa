"""`relent.gaussian` on badly scaled problems, against 60-digit arithmetic."""

import functools
from typing import Any, NamedTuple

import jax
import mpmath
import numpy as np

from relent import Status, gaussian

VERBS = "solve", "maximize", "tilt"
FORMS = ("full", "full"), ("full", "full"), ("diagonal", "full"), ("diagonal", "diagonal")
# "host" is float64 NumPy data with x64 off.
MODES = "plain", "jit", "vmap", "product", "host"


class Problem(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray
    matrix: np.ndarray
    vector: np.ndarray
    constant: np.ndarray
    goal: np.ndarray


class Answer(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray
    multiplier: float
    divergence: float
    reward: float
    whitener: np.ndarray


class Exact:
    """A problem along the axes where the covariance is `I` and the matrix diagonal, in mpmath."""

    def __init__(self, problem: Problem) -> None:
        mean, covariance, matrix, vector = (
            mpmath.matrix(np.asarray(x, float).tolist())
            for x in (problem.mean, dense(problem.covariance), dense(problem.matrix), problem.vector)
        )
        factor, matrix = mpmath.cholesky(covariance, tol=0), (matrix + matrix.T) / 2
        curvature, turn = mpmath.eigsy(-2 * factor.T * matrix * factor)
        self.mean, self.axes = mean, factor * turn
        self.terms = list(zip(curvature, self.axes.T * (vector + 2 * matrix * mean), strict=True))
        self.level = (mean.T * (matrix * mean + vector))[0] + float(problem.constant)

    def reward(self, m: Any) -> Any:
        return self.level + sum(
            m * g**2 * (2 + m * h) / (1 + m * h) ** 2 / 2 - h / (1 + m * h) / 2 for h, g in self.terms
        )

    def divergence(self, m: Any) -> Any:
        precisions = ((1 + m * h, g) for h, g in self.terms)
        return sum((m * g / p) ** 2 + 1 / p - 1 + mpmath.log(p) for p, g in precisions) / 2

    def multiplier(self, sign: int, size: float) -> Any:
        """A λ that runs through all that are valid as `size` runs through the reals."""
        scale = max(max(abs(h), abs(g)) for h, g in self.terms)
        return sign / (scale * mpmath.mpf(10) ** -size + max(0, *(-sign * h for h, _ in self.terms)))

    def answer(self, verb: str, goal: float) -> Answer | None:
        """The tilt, or None if there is none."""
        m = mpmath.mpf(goal)
        if verb != "tilt":
            measure = self.reward if verb == "solve" else self.divergence
            sign, low, high = 1 if goal > measure(0) else -1, -25.0, 45.0
            if sign * (measure(self.multiplier(sign, high)) - goal) < 0:
                return None
            for _ in range(55):
                m = self.multiplier(sign, middle := (low + high) / 2)
                low, high = (middle, high) if sign * (measure(m) - goal) < 0 else (low, middle)
        if min(1 + m * h for h, _ in self.terms) <= 0:
            return None
        root = self.axes * mpmath.diag([(1 + m * h) ** -0.5 for h, _ in self.terms])
        mean = self.mean + self.axes * mpmath.matrix([m * g / (1 + m * h) for h, g in self.terms])
        mean, covariance, whitener = (np.array(x.tolist(), float) for x in (mean, root * root.T, root**-1))
        return Answer(
            mean[:, 0], covariance, float(m), float(self.divergence(m)), float(self.reward(m)), whitener
        )


def dense(matrix: np.ndarray) -> np.ndarray:
    return np.diag(matrix) if matrix.ndim == 1 else matrix


def draw(rng: np.random.Generator, verb: str, size: int, forms: tuple[str, str], dtype: Any) -> Problem:
    """Scales that span decades, along the coordinates and across them, far from the origin."""
    digits = 6.5 if dtype == np.float32 else 13

    def square(form: str, signs: np.ndarray) -> np.ndarray:
        units = 10 ** (rng.choice([0, 1, 3, 6]) * rng.uniform(-1, 1, size))
        if form == "diagonal":
            return signs * units**2
        spectrum = signs * 10 ** (-rng.choice([0, 0.3, 0.6, 1]) * digits * rng.random(size))
        turn = np.linalg.qr(rng.normal(size=(size, size)))[0] if rng.random() < 0.8 else np.eye(size)
        matrix = turn * spectrum @ turn.T * np.outer(units, units)
        return (matrix + matrix.T) / 2

    covariance = square(forms[0], np.ones(size))
    signs = rng.choice([[-1, -1, -1], [-1, -1, -1], [-1, -1, 0], [-1, 1, 0], [1, 1, 1]])
    matrix = square(forms[1], rng.choice(signs, size)) * 10 ** rng.uniform(-6, 6)
    deviation = np.sqrt(np.diag(dense(covariance)))
    peak, away = (deviation * rng.normal(size=size) * rng.choice([0, 1, 30, 1e4]) for _ in range(2))
    reach = np.abs(dense(matrix)) @ deviation @ deviation or 1.0
    vector = -2 * dense(matrix) @ peak + (rng.random() < 0.3) * reach * rng.normal(size=size) / deviation
    vector += not (vector.any() or matrix.any())
    constant = rng.choice([0, peak @ dense(matrix) @ peak, 1e4 * reach * rng.normal()])
    problem = Problem(*(np.asarray(x, dtype) for x in (peak + away, covariance, matrix, vector, constant, 0)))
    exact, sign = Exact(problem), 1 if verb == "maximize" or rng.random() < 0.7 else -1
    stiff = all(sign * h >= 0 for h, _ in exact.terms)
    multiplier = exact.multiplier(sign, rng.uniform(-4, rng.choice([2, 8, 14]) if stiff else 4))
    goal = {"tilt": lambda m: m, "solve": exact.reward, "maximize": exact.divergence}[verb](multiplier)
    if verb == "solve" and rng.random() < 0.1:
        goal += (goal - exact.reward(0)) * rng.random()
    return problem._replace(goal=np.asarray(float(goal), dtype))


def distance(got: Answer, want: Answer, start: np.ndarray, rounding: float) -> float:
    """The largest relative error, beyond the `rounding` of the answer's own entries."""
    deviation, white = np.sqrt(np.diag(want.covariance)), want.whitener
    scale = deviation + np.minimum(np.abs(want.mean), np.abs(want.mean - start))
    change = got.covariance - want.covariance
    allowed = rounding * np.abs(white) @ np.abs(want.covariance) @ np.abs(white).T
    errors = [
        np.max((np.abs(got.mean - want.mean) - 2 * rounding * np.abs(want.mean)) / scale),
        np.max(np.abs(change) / np.outer(deviation, deviation)),
        np.max(np.abs(white @ change @ white.T) - allowed),
        abs(got.multiplier - want.multiplier) / (abs(want.multiplier) + 1e-300),
        abs(got.divergence - want.divergence) / (want.divergence + 1e-30),
    ]
    return float(np.max(errors))


def reward_error(got: float, want: Answer, problem: Problem, rounding: float) -> float:
    """The error of an expected reward, relative to its size and to the reward's variation under the tilt."""
    matrix, vector, axes = dense(problem.matrix).astype(float), problem.vector, np.linalg.inv(want.whitener)
    slope = vector + (matrix + matrix.T) @ want.mean
    variation = np.linalg.norm(slope @ axes) + np.linalg.norm(axes.T @ matrix @ axes)
    travel = np.abs(slope) @ np.minimum(np.abs(want.mean), np.abs(want.mean - problem.mean))
    return (abs(got - want.reward) - rounding * abs(want.reward)) / (abs(want.reward) + variation + travel)


def dual_error(verb: str, got: float, want: Answer, problem: Problem, rounding: float) -> float:
    """The relative error of `rate_function` beside `solve`, or of `log_partition` beside `tilt`."""
    if verb == "solve":
        return abs(got - want.divergence) / (want.divergence + 1e-30)
    # ψ = λ·E[R] − KL, of which each term may be off.
    reward = (got + want.divergence) / want.multiplier
    share = abs(got - (want.multiplier * want.reward - want.divergence)) / (want.divergence + 1e-30)
    return min(reward_error(reward, want, problem, rounding), share)


def method_error(rng: np.random.Generator, problem: Problem, wide: bool, rounding: float) -> float:
    """The largest error of the classes' methods, in units of what rounding their inputs could cause."""
    covariance, size, eps = dense(problem.covariance), len(problem.mean), np.finfo(problem.mean.dtype).eps
    deviation = np.sqrt(np.diag(covariance))
    noise = 4 * size * eps * np.linalg.cond(covariance.astype(float) / np.outer(deviation, deviation))
    if noise > 0.1:
        return 0.0
    point = (problem.mean + deviation * rng.normal(size=size)).astype(deviation.dtype)
    other = point, (deviation**2 * rng.uniform(0.5, 2, size)).astype(deviation.dtype)
    with jax.enable_x64(wide):
        policy, reward = gaussian.Gaussian(*problem[:2]), gaussian.Quadratic(*problem[2:5])
        got = policy.entropy(), policy.log_prob(point), gaussian.Gaussian(*other).kl(policy), reward(point)
        got = np.array(got, float)

    mean, covariance, matrix, vector, x, variances = (
        mpmath.matrix(np.asarray(a, float).tolist())
        for a in (problem.mean, covariance, dense(problem.matrix), problem.vector, *other)
    )
    factor = mpmath.cholesky(covariance, tol=0)
    white, volume = factor**-1, sum(mpmath.log(factor[i, i]) for i in range(size))
    distance, entropy = mpmath.norm(white * (x - mean)) ** 2, volume + size * np.log(2 * np.pi * np.e) / 2
    spread = sum(v * mpmath.norm(white[:, i]) ** 2 - mpmath.log(v) for i, v in enumerate(variances))
    value = (x.T * (matrix * x + vector))[0] + float(problem.constant)
    want = [entropy, (size - distance) / 2 - entropy, (distance + spread - size) / 2 + volume, value]
    want, reach = np.array(want, float), np.abs(point, dtype=float)
    allowed = noise * (size + np.abs(want) + np.abs(np.log(deviation)).sum())
    terms = reach @ (np.abs(dense(problem.matrix)) @ reach + np.abs(problem.vector)) + abs(problem.constant)
    allowed[-1] = 4 * size * eps * terms + 1e-37
    return float(np.max(np.abs(got - want) / (allowed + rounding * np.abs(want))))


def is_sensitive(rng: np.random.Generator, verb: str, problem: Problem, dtype: Any, bound: float) -> bool:
    """Whether one rounding of the inputs to `dtype` moves the answer by more than `bound`."""
    want = Exact(problem).answer(verb, float(problem.goal))
    for _ in range(6):
        signs = (rng.choice([-1.0, 1.0], x.shape) for x in problem)
        signs = (np.triu(x) + np.triu(x, 1).T if x.ndim == 2 else x for x in signs)
        eps = float(np.finfo(dtype).eps)
        moved = Problem(*(x * (1 + eps * sign) for x, sign in zip(problem, signs, strict=True)))
        try:
            got = Exact(moved).answer(verb, float(moved.goal))
        except ValueError:
            return True
        if (got is None) != (want is None) or (got and want and distance(got, want, problem.mean, 0) > bound):
            return True
    return False


@functools.cache
def program(verb: str, mode: str) -> Any:
    """The verb, and the value of the dual function that goes with it."""
    dual = {"tilt": gaussian.log_partition, "solve": gaussian.rate_function}.get(verb, lambda *_: None)

    def call(*data: Any) -> Any:
        policy, reward = gaussian.Gaussian(*data[:2]), gaussian.Quadratic(*data[2:5])
        return getattr(gaussian, verb)(policy, reward, data[5], on_failure="nan"), dual(
            policy, reward, data[5]
        )

    def batched(*data: Any) -> Any:
        return jax.tree.map(lambda x: x[1], jax.vmap(call)(*(jax.numpy.stack([2 * x, x]) for x in data)))

    def from_products(*data: Any) -> Any:
        return call(*(x * data[-1] for x in data[:-1]))

    transformed = {"jit": call, "vmap": batched, "product": from_products}
    return jax.jit(transformed[mode]) if mode in transformed else call


def trial(seed: int) -> tuple[str, str]:
    """The verdict on one problem, and what the problem was."""
    setup, rng = np.random.default_rng(seed // 100), np.random.default_rng([seed, 1])
    verb, forms, mode = VERBS[seed // 100 % 3], FORMS[setup.integers(4)], MODES[seed // 100 % 5]
    size, wide = int(setup.choice([1, 2, 3, 3, 5, 8])), mode != "host" and setup.random() < 0.25
    dtype, bound = (np.float64, 1e-6) if wide else (np.float32, 1e-3)
    about = f"gaussian.{verb}, d={size}, {'/'.join(forms)}, {dtype.__name__}, {mode}"

    with mpmath.workdps(60), np.errstate(all="ignore"):
        try:
            arguments = problem = draw(rng, verb, size, forms, np.float64 if mode == "host" else dtype)
            if mode == "product":
                factor = dtype(1.1)
                arguments = *(x / factor for x in problem), factor
                problem = Problem(*(x * factor for x in arguments[:-1]))
            want = Exact(problem).answer(verb, float(problem.goal))
        except (ValueError, ZeroDivisionError, OverflowError):
            return "skipped", about
        with jax.enable_x64(wide):
            tilted, dual = jax.tree.map(np.asarray, program(verb, mode)(*arguments))
        status, rounding = Status(int(tilted.status)), float(np.finfo(dtype).eps)
        about = f"{about}: {status.name}"
        if not (error := method_error(rng, problem, wide, rounding)) <= 1:
            return "wrong", f"{about}, but a method is off by {error:.1e} of its allowance"
        if dual is not None and np.isfinite(dual):
            error = dual_error(verb, float(dual), want, problem, rounding) if want else np.inf
            if not error <= bound:
                return "wrong", f"{about}, but the dual function is off by {error:.1e}"
        if status <= Status.BOUNDARY:
            if want is None:
                return "wrong", f"{about}, but there is no answer"
            policy = tilted.policy
            got = policy.mean, dense(policy.covariance), float(tilted.multiplier), float(tilted.divergence)
            got = Answer(*got, float(tilted.mean), want.whitener)
            errors = (
                distance(got, want, problem.mean, rounding),
                reward_error(got.reward, want, problem, rounding),
            )
            error = np.max(errors) if dual is None or np.isfinite(dual) else np.inf
            return "right" if error <= bound else "wrong", f"{about}, off by {error:.1e}"
        if want is None and status != Status.NOT_CONVERGED:
            return "right", about
        if is_sensitive(rng, verb, problem, dtype, bound / 10):
            return "unresolvable", about
        return "refused" if status == Status.NOT_CONVERGED else "wrong", about
