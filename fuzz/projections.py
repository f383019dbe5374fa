"""`relent.bregman` and `relent.online` in every pairing, against bisection and an active-set method."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, optimize, special

from relent import SolveError, Status, bregman, online

POWERS = {"NegativeEntropy": 1.0, "LogBarrier": 0.0, "Tsallis(0.5)": 0.5, "Tsallis(2)": 2.0}
REGULARIZERS = "Euclidean", *POWERS, "Mahalanobis", "Potential"
DOMAINS = "Simplex", "capped Simplex", "Box", "Ball", "Polytope", "Simplex"
VERBS = "project", "project", "mirror_descent", "ftrl"
# "host" is float64 NumPy data with x64 off.
MODES = "plain", "jit", "vmap", "product", "host"
Long = np.longdouble


class Setup(NamedTuple):
    verb: str
    regularizer: str
    domain: str
    size: int
    rounds: int
    mode: str
    decays: bool


class Problem(NamedTuple):
    """`points` is `y`, or the losses. `inside` lies in the domain, and is where runs start."""

    points: np.ndarray
    step: np.ndarray
    inside: np.ndarray
    scale: np.ndarray
    metric: np.ndarray
    total: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    rows: np.ndarray
    least: np.ndarray
    most: np.ndarray


def draw(rng: np.random.Generator, setup: Setup, dtype: Any) -> Problem:
    size, host, positive = setup.size, setup.mode == "host", setup.regularizer in POWERS
    precise = dtype == np.float64 and setup.regularizer != "Potential"
    unit = 1.0 if setup.regularizer == "Potential" else 10.0 ** rng.choice([0, 0, -3, 3])
    inside = rng.dirichlet(np.full(size, 3.0)) * unit
    lower, upper = inside * rng.uniform(0, 0.9, size), inside * rng.uniform(1.1, 4, size)
    rows = rng.normal(size=(3, size)) * 10 ** rng.uniform(-3, 3, (3, 1))
    width = np.abs(rows) @ inside * rng.uniform(0.01, 0.3, (2, 3)) * (np.arange(3) > 0)
    least, most = rows @ inside - width[0], np.where([0, 0, 1], np.inf, rows @ inside + width[1])
    turn = np.linalg.qr(rng.normal(size=(size, size)))[0]
    metric = turn * 10 ** (-rng.choice([1, 3, 7 if precise else 5]) * rng.random(size)) @ turn.T
    metric, scale = (metric + metric.T) / 2 * 10 ** rng.uniform(-3, 3), rng.choice([0.5, 0.3])
    total = unit if "Simplex" in setup.domain else np.linalg.norm(inside) * rng.uniform(1.05, 2)
    problem = Problem(inside, 1.0, inside, scale, metric, total, lower, upper, rows, least, most)

    offset = rng.choice([0, 1e3, 1e8 if precise else 1e6]) if "Simplex" in setup.domain else 0
    if setup.verb != "project":
        step = 10.0 ** (rng.choice([-60, 0, 60]) if host and precise else rng.uniform(-4, 4))
        reach = np.abs(hessian(setup, problem, inside)) @ inside * 10 ** rng.uniform(-2, 0)
        losses = rng.random((setup.rounds, size)) - 0.4
        points = (losses + offset) * np.min(reach) / step
        problem = problem._replace(points=points, step=step)
    elif positive:
        points = inside * np.exp(rng.normal(size=size) * rng.choice([0.1, 1, 3]))
        if setup.regularizer == "Tsallis(2)":
            points += offset * unit
        elif host and "Simplex" in setup.domain and setup.regularizer == "NegativeEntropy":
            points *= 10.0 ** rng.choice([-60, 0, 60])
        problem = problem._replace(points=points)
    else:
        points = inside + rng.normal(size=size) * unit / size * rng.choice([0.1, 1, 30])
        problem = problem._replace(points=points + offset * unit * (setup.regularizer == "Euclidean"))
    return Problem(*(np.asarray(x, dtype) for x in problem))


def terms(setup: Setup, problem: Problem, x: np.ndarray) -> np.ndarray:
    """The terms whose sum is `R(x)`."""
    if setup.regularizer in POWERS:
        q = POWERS[setup.regularizer]
        if q in (0, 1):
            return x * np.log(x) if q else -np.log(x)
        return np.concatenate([x**q, -q * x, [(q - 1) * len(x)]]) / (q * (q - 1))
    if setup.regularizer == "Potential":
        return np.append(x**2 / 2, special.logsumexp(x.astype(float)))
    return problem.metric * np.outer(x, x) / 2 if setup.regularizer == "Mahalanobis" else problem.scale * x**2


def gradient(setup: Setup, problem: Problem, x: np.ndarray) -> np.ndarray:
    if setup.regularizer in POWERS:
        q = POWERS[setup.regularizer]
        return np.log(x) if q == 1 else x ** (q - 1) / (q - 1)
    if setup.regularizer == "Potential":
        return x + special.softmax(x.astype(float))
    return problem.metric @ x if setup.regularizer == "Mahalanobis" else 2 * problem.scale * x


def hessian(setup: Setup, problem: Problem, x: np.ndarray) -> np.ndarray:
    if setup.regularizer in POWERS:
        return np.diag(x ** (POWERS[setup.regularizer] - 2))
    if setup.regularizer == "Potential":
        weights = special.softmax(x.astype(float))
        return np.diag(1 + weights) - np.outer(weights, weights)
    return problem.metric if setup.regularizer == "Mahalanobis" else 2 * problem.scale * np.eye(len(x))


def invert(setup: Setup, problem: Problem, score: np.ndarray) -> np.ndarray:
    """The point of a separable regularizer that has this gradient."""
    if setup.regularizer == "Euclidean":
        return score / (2 * problem.scale)
    q = POWERS[setup.regularizer]
    return np.exp(score) if q == 1 else np.abs(np.maximum((q - 1) * score, 0)) ** (1 / (q - 1))


def bisect(is_above: Any, shape: tuple[int, ...] = ()) -> np.ndarray:
    """The number, of any sign and magnitude, at which `is_above` turns true."""
    low, high = np.full(shape, Long(-120)), np.full(shape, Long(120))
    for _ in range(66):
        above = is_above(np.sinh(middle := (low + high) / 2) * 1e-20)
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return np.sinh(high) * 1e-20


def active_set(setup: Setup, problem: Problem, score: np.ndarray, limits: Any, pull: float = 0) -> np.ndarray:
    """The minimizer of `R(x) + pull·‖x‖²/2 − score·x` by feasible Newton steps, with exact residuals."""
    x, identity = problem.inside, np.eye(setup.size)
    blocks = [(identity, *(np.broadcast_to(limit, x.shape) for limit in limits))]
    if "Simplex" in setup.domain:
        blocks.append((np.ones((1, len(x))), problem.total[None], problem.total[None]))
    if setup.domain == "Polytope":
        blocks.append((problem.rows, problem.least, problem.most))
    rows, least, most = (np.concatenate(part) for part in zip(*blocks, strict=True))
    side = np.where(least == most, 1, 0)
    for _ in range(400):
        held, residual = side != 0, score - gradient(setup, problem, x) - pull * x
        norms = np.abs(rows[held]).sum(1).astype(float)
        normals, bend = rows[held] / norms[:, None], hessian(setup, problem, x) + pull * identity
        missed = (np.where(side > 0, least, most) - rows @ x)[held] / norms
        inverse, free = np.linalg.pinv(normals.astype(float)), linalg.null_space(normals.astype(float))
        residual = residual - (inverse.T @ residual) @ normals
        step = inverse @ missed
        reduced, right = (
            (free.T @ bend @ free).astype(float),
            (free.T @ (residual - bend @ step)).astype(float),
        )
        step = step + free @ np.linalg.solve(reduced, right)
        rate = rows @ step
        room = np.where(held | (rate == 0), np.inf, (np.where(rate < 0, least, most) - rows @ x) / rate)
        length = min(1, 0.9 / np.max(-step / x, initial=1e-9)) if POWERS.get(setup.regularizer, 2) <= 1 else 1
        x = x + min(length, max(room.min(), 0)) * step
        if room.min() < length:
            side[room.argmin()] = -np.sign(rate[room.argmin()])
        elif np.abs(step).max() <= 1e-10 * np.abs(x).max():
            forces = np.zeros(len(rows))
            forces[held] = inverse.T @ (gradient(setup, problem, x) + pull * x - score)
            forces = np.where(least == most, 0, forces * side)
            if forces.min() >= 0:
                return x
            side[forces.argmin()] = 0
    raise ArithmeticError("the reference did not converge")


def mirror(setup: Setup, problem: Problem, score: np.ndarray) -> np.ndarray:
    """The minimizer of `R(x) − score·x` over the domain."""
    separable = setup.regularizer not in ("Mahalanobis", "Potential")
    limits = {"Simplex": (0, np.inf), "Ball": (-np.inf, np.inf)}.get(
        setup.domain, (problem.lower, problem.upper)
    )
    if setup.domain == "Ball":

        def at(pull: float) -> np.ndarray:
            if not separable:
                return active_set(setup, problem, score, limits, pull)
            moved = bisect(lambda s: ~(s + pull * invert(setup, problem, s) < score), score.shape)
            return invert(setup, problem, moved)

        def excess(log_pull: float) -> float:
            return float(np.log(np.linalg.norm(at(np.exp(log_pull))) / problem.total + 1e-300))

        return at(np.exp(-60 if excess(-60) <= 0 else optimize.brentq(excess, -60, 40, xtol=1e-11)))
    if not separable or setup.domain == "Polytope":
        return active_set(setup, problem, score, limits)

    def clipped(score: np.ndarray) -> np.ndarray:
        return np.clip(invert(setup, problem, score), *limits)

    if setup.domain == "Box":
        return clipped(score)
    score = score - score.max()
    return clipped(score - bisect(lambda threshold: clipped(score - threshold).sum() <= problem.total))


def reference(setup: Setup, problem: Problem) -> np.ndarray:
    """The projection, or the iterates."""
    problem = Problem(*(np.asarray(x, Long) for x in problem))
    if setup.verb == "project":
        return mirror(setup, problem, gradient(setup, problem, problem.points))
    losses = problem.points - problem.points.min(1, keepdims=True) * ("Simplex" in setup.domain)
    iterates, score = [problem.inside], gradient(setup, problem, problem.inside)
    steps = problem.step / np.arange(1, setup.rounds + 1) ** (0.5 * setup.decays)
    for t, loss in enumerate(losses[:-1]):
        if setup.verb == "ftrl":
            moved = score - steps[t + 1] * losses[: t + 1].sum(0)
        else:
            moved = gradient(setup, problem, iterates[-1]) - steps[t] * loss
        iterates.append(mirror(setup, problem, moved))
    return np.stack(iterates)


def least_total(setup: Setup, problem: Problem, loss: np.ndarray) -> float:
    """The least `loss·x` over the domain."""
    if setup.domain == "Ball":
        return -problem.total * np.linalg.norm(np.minimum(loss, 0) if setup.regularizer in POWERS else loss)
    # The linear solver's tolerances are absolute.
    unit, size, posed = problem.inside.sum(), np.abs(loss).max(), {}
    if "Simplex" in setup.domain:
        posed["constraints"] = np.ones(setup.size), *[problem.total / unit] * 2
    if setup.domain == "Polytope":
        norms = np.abs(problem.rows).sum(1)
        posed["constraints"] = problem.rows / norms[:, None], *(x / norms / unit for x in problem[-2:])
    if setup.domain != "Simplex":
        posed["bounds"] = problem.lower / unit, problem.upper / unit
    posed = jax.tree.map(lambda x: np.asarray(x, float), posed)
    return optimize.milp((loss / size).astype(float), **posed).fun * unit * size


def side_errors(
    setup: Setup, problem: Problem, want: np.ndarray, sides: dict[str, Any], eps: float
) -> dict[str, float]:
    """The relative errors of what was computed beside the points. Sums may lose `eps` of their terms."""
    problem = Problem(*(np.asarray(x, Long) for x in problem))
    x, y = problem.inside, problem.points
    if setup.verb == "project":
        slope = gradient(setup, problem, y)
        linear = {"NegativeEntropy": 1, "Tsallis(0.5)": 2, "Tsallis(2)": -1}.get(setup.regularizer, 0)
        own, other = terms(setup, problem, x), terms(setup, problem, y)
        parts = np.concatenate([own.ravel(), -other.ravel(), (slope + linear) * (y - x)])
        errors = {
            name: (abs(sides[name] - sum_.sum()) - 8 * eps * np.abs(sum_).sum()) / abs(sum_.sum())
            for name, sum_ in (("value", own), ("divergence", parts))
            if abs(sum_.sum()) < np.finfo(sides[name].dtype).max
        }
        slope = gradient(setup, problem, x)
        errors["gradient"] = np.abs(sides["gradient"] - slope - linear).max() / (
            np.abs(slope).max() + abs(linear)
        )
        return errors | {"contains": float(not sides["contains"] or sides["contains_far"])}
    losses = y - y.min(1, keepdims=True) * ("Simplex" in setup.domain)
    size, total = np.sum(np.abs(losses) * (np.abs(want) + x.max())), losses.sum(0)
    errors = {"best_in_hindsight": abs(total @ sides["best"] - least_total(setup, problem, total)) / size}
    fits = 1e-30 < size < 1e30
    # FTRL's state holds the sum of the losses, so it may refuse those that float32 cannot hold.
    if fits or setup.verb != "ftrl" or sides["update_ok"]:
        errors["update"] = distance(sides["update"], want, problem) if sides["update_ok"] else np.inf
    if fits:
        regret = np.sum(losses * (want - x))
        errors["regret"] = abs(sides["regret"] - regret) / size
        errors["bound"] = (regret - sides["bound"]) / size
    return errors


def potential(x: jax.Array) -> jax.Array:
    return jnp.sum(x**2) / 2 + jax.nn.logsumexp(x)


@functools.lru_cache(maxsize=1)
def program(setup: Setup) -> Any:
    def call(problem: Problem) -> Any:
        regularizer = {
            "Euclidean": lambda: bregman.Euclidean(problem.scale),
            "NegativeEntropy": bregman.NegativeEntropy,
            "LogBarrier": bregman.LogBarrier,
            "Mahalanobis": lambda: bregman.Mahalanobis(problem.metric),
            "Potential": lambda: bregman.Potential(potential),
        }.get(setup.regularizer, lambda: bregman.Tsallis(POWERS[setup.regularizer]))()
        box = problem.lower, problem.upper
        domain = {
            "Simplex": lambda: bregman.Simplex(problem.total),
            "capped Simplex": lambda: bregman.Simplex(problem.total, *box),
            "Box": lambda: bregman.Box(*box),
            "Ball": lambda: bregman.Ball(problem.total),
            "Polytope": lambda: bregman.Polytope(problem.rows, problem.least, problem.most, box),
        }[setup.domain]()
        if setup.verb == "project":
            projection = bregman.project(regularizer, domain, problem.points, on_failure="nan")
            sides = {
                "value": regularizer.value(problem.inside),
                "gradient": regularizer.gradient(problem.inside),
                "divergence": bregman.divergence(regularizer, problem.inside, problem.points),
                "contains": domain.contains(projection.point),
                "contains_far": domain.contains(5 * problem.inside),
            }
            return projection.point, projection.status, sides
        step = online.inverse_sqrt(problem.step) if setup.decays else problem.step
        learner = getattr(online, setup.verb)(step, regularizer, domain, on_failure="skip")
        trace = online.play(learner, problem.points, start=problem.inside, on_failure="nan")
        state, played = updated(learner, problem)
        sides = {
            "update": played,
            "update_ok": state.ok,
            "best": trace.best_in_hindsight,
            "regret": trace.regret(problem.inside),
            "bound": trace.bound(problem.inside),
        }
        return trace.iterates, trace.status, sides

    def updated(learner: Any, problem: Problem) -> Any:
        def step(state: Any, loss: Any) -> Any:
            return learner.update(loss, state)[1], online.iterate(state)

        state, played = learner.init(problem.inside), []
        if setup.mode not in ("plain", "host"):
            return jax.lax.scan(step, state, problem.points)
        for loss in problem.points:
            state, point = step(state, loss)
            played.append(point)
        return state, jnp.stack(played)

    def batched(problem: Problem) -> Any:
        both = jnp.stack([jnp.flip(problem.points), problem.points])
        answers = jax.vmap(lambda points: call(problem._replace(points=points)))(both)
        return jax.tree.map(lambda x: x[1], answers)

    def from_products(problem: Problem, factor: jax.Array) -> Any:
        return call(Problem(*(x * factor for x in problem)))

    transformed = {"jit": call, "vmap": batched, "product": from_products}
    return jax.jit(transformed[setup.mode]) if setup.mode in transformed else call


def distance(got: np.ndarray, want: np.ndarray, problem: Problem) -> float:
    return float(np.abs(got - want).max() / max(np.abs(want).max(), problem.inside.max()))


def trial(seed: int) -> tuple[str, str]:
    """The verdict on one problem, and what the problem was."""
    block, rng = seed // 100, np.random.default_rng([seed, 1])
    choose = np.random.default_rng(block).choice
    regularizer, domain = REGULARIZERS[block % 7], DOMAINS[block % 6]
    simple = regularizer not in ("Mahalanobis", "Potential") and domain not in ("Ball", "Polytope")
    size, rounds = int(choose([2, 5, 40, 300] if simple else [4, 7])), int(choose([3, 20]) if simple else 3)
    setup = Setup(str(choose(VERBS)), regularizer, domain, size, rounds, MODES[block % 5], choose(2) == 0)
    wide = setup.mode != "host" and choose(4) == 0
    dtype, bound = (np.float64, 1e-6) if wide else (np.float32, 1e-3)
    about = f"{setup.verb}, {regularizer} on a {domain}, d={size}, {dtype.__name__}, {setup.mode}"

    # A `Potential` runs in the dtype that JAX gives its point.
    given = np.float64 if setup.mode == "host" and regularizer != "Potential" else dtype
    problem = draw(rng, setup, given)
    arguments: tuple[Any, ...] = (problem,)
    if setup.mode == "product":
        factor = dtype(1.1)
        arguments = Problem(*(x / factor for x in problem)), factor
        problem = Problem(*(x * factor for x in arguments[0]))
    with jax.enable_x64(bool(wide)):
        try:
            got, status, sides = jax.tree.map(np.asarray, program(setup)(*arguments))
        except SolveError as error:
            return "refused", f"{about}: {error}"
    about = f"{about}: {Status(int(status)).name}"
    try:
        with np.errstate(all="ignore"):
            want = reference(setup, problem)
            if status <= Status.BOUNDARY:
                errors = side_errors(setup, problem, want, sides, float(np.finfo(given).eps))
                errors["the point"] = distance(got, want, problem)
                off = [
                    f"{name} is off by {error:.1e}" for name, error in errors.items() if not error <= bound
                ]
                return "wrong" if off else "right", ", ".join([about, *off])
            for _ in range(6):
                signs = (rng.choice([-1, 1], x.shape) for x in problem)
                eps = Long(np.finfo(given).eps)
                moved = Problem(*(x * (1 + eps * sign) for x, sign in zip(problem, signs, strict=True)))
                moved = moved._replace(most=np.where(problem.least == problem.most, moved.least, moved.most))
                if distance(reference(setup, moved), want, problem) > bound / 10:
                    return "unresolvable", about
    except (ArithmeticError, ValueError, np.linalg.LinAlgError):
        return "skipped", about
    return "refused" if status == Status.NOT_CONVERGED else "wrong", about
