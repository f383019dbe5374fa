"""Every reweighting function, on realistic tables, in each dtype and under each transformation."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import relent
from fuzz import exact, tables

VERBS = ["solve"] * 5 + ["between", "soft", "edge", "infeasible", "subject_to", "rate_function"]
VERBS += ["solve_one", "maximize", "grouped", "temper", "tilt", "tilt_one", "log_partition"]
EXPONENTS = {"reverse": 0, "chi": 2, "hellinger": 0.5, "neyman": -1, "near_kl": 1.05, "mild": 1.5, "steep": 6}
DIVERGENCES = ["kl"] * 6 + [*EXPONENTS, "bounded", "caps", "reverse_caps", "logit"]
# The same divergences as a user would write them for `Generator`.
CUSTOM = {
    "reverse": lambda x: -jnp.log(x),
    "hellinger": lambda x: -4 * jnp.sqrt(x),
    "neyman": lambda x: 0.5 / x,
    "mild": lambda x: x**1.5 / 0.75,
}
# What the user holds, and what they wrap the call in. Only "double" has x64 on.
SETTINGS = [("single", way) for way in ("plain", "jit", "jit", "vmap", "scan", "product", "jvp")]
SETTINGS += [("host", "plain"), ("host", "plain"), ("host", "closure")]
SETTINGS += [("double", way) for way in ("plain", "product", "jvp")]


class Program(NamedTuple):
    """All that decides what is compiled."""

    verb: str
    divergence: str
    held: str
    way: str
    n: int
    k: int
    weighted: bool

    @property
    def dtype(self):
        return np.float32 if self.held == "single" else np.float64

    @property
    def resolution(self):
        """The dtype that decides whether a problem can be resolved."""
        return np.float32 if self.held == "single" or self.way == "closure" else np.float64


class Data(NamedTuple):
    """One problem. `goal` is the target, radius, fraction or multiplier."""

    values: object
    goal: object
    base: object
    rewards: object = None
    radius: object = None
    upper: object = None
    softness: object = None
    caps: object = None


def program_for(block):
    rng = np.random.default_rng([block, 1])
    verb = VERBS[block % len(VERBS)]
    divergence = str(rng.choice(DIVERGENCES))
    if verb == "log_partition" or (verb == "edge" and divergence not in ("chi", "mild", "hellinger")):
        divergence = "kl"
    one = verb in ("solve_one", "maximize", "grouped", "temper", "tilt_one")
    n = int(rng.choice([40, 150, 600, 2500] + [22_000] * (verb in ("solve", "between", "solve_one"))))
    k = 1 if one else int(rng.choice([2, 3, 5] if n < 100 or verb == "subject_to" else [2, 4, 7, 12]))
    if divergence in CUSTOM and block % 7 == 0:
        divergence = f"custom_{divergence}"
    return Program(verb, divergence, *SETTINGS[rng.integers(len(SETTINGS))], n, k, rng.random() < 0.5)


def generators(name, caps):
    """relent's divergence, and the reference's."""
    if (member := name.removeprefix("custom_")) != name:
        return relent.Generator(CUSTOM[member]), exact.Alpha(EXPONENTS[member])
    if name == "logit":
        return relent.Logit(0.25, 4.0), exact.Logit(0.25, 4.0)
    if name in ("bounded", "caps", "reverse_caps"):
        a, limits = int(name != "reverse_caps"), (0.25, 3.0) if name == "bounded" else caps
        return relent.Bounded(relent.Alpha(a), *limits), exact.Alpha(a, *limits)
    return relent.Alpha(EXPONENTS.get(name, 1)), exact.Alpha(EXPONENTS.get(name, 1))


def call(program, data):
    """The verb's weights or value, and its status."""
    verb, (values, goal, base, rewards, radius, upper, softness, caps) = program.verb, data
    keywords = {"base_weights": base} if program.weighted else {}
    if verb == "log_partition":
        value = relent.log_partition(values, goal, **keywords)
        return value, jnp.where(jnp.isnan(value), 3, 0)
    keywords["divergence"] = generators(program.divergence, caps)[0]
    if verb == "rate_function":
        value = relent.rate_function(values, goal, **keywords)
        return value, jnp.where(jnp.isnan(value), 3, jnp.where(jnp.isinf(value), 2, 0))
    keywords["on_failure"] = "nan"
    if verb == "subject_to":
        solution = relent.maximize(rewards, radius, subject_to=(values, goal), **keywords)
    elif verb in ("maximize", "grouped"):
        solution = relent.maximize(values, goal, grouped=verb == "grouped", **keywords)
    elif verb in ("between", "soft"):
        solution = relent.solve(values, relent.Between(goal, upper, softness), **keywords)
    else:
        function = {"temper": relent.temper, "tilt": relent.tilt, "tilt_one": relent.tilt}.get(
            verb, relent.solve
        )
        solution = function(values, goal, **keywords)
    return solution.weights, solution.status


@functools.cache
def transformed(program):
    """A function of the data, a factor and a change of the goal, which gives a result, status and tangent."""
    plain = functools.partial(call, program)

    def first(tree):
        return jax.tree.map(lambda x: x[0], tree)

    def run(data, factor, change):
        twice = jax.tree.map(
            lambda x: np.stack([x, x]) if program.way == "closure" else jnp.stack([x, x]), data
        )
        if program.way == "closure":
            return *first(jax.vmap(lambda goal: plain(data._replace(goal=goal)))(twice.goal)), None
        if program.way == "jvp":
            moving = jax.jvp(
                lambda goal: plain(data._replace(goal=goal)), (data.goal,), (change,), has_aux=True
            )
            return moving[0], moving[2], moving[1]
        if program.way in ("vmap", "scan"):
            return *first(
                jax.vmap(plain)(twice) if program.way == "vmap" else jax.lax.map(plain, twice)
            ), None
        return *plain(data._replace(values=data.values * factor) if program.way == "product" else data), None

    if program.way == "plain":
        return lambda data, *_: (*plain(data), None)
    return run if program.way == "closure" else jax.jit(run)


class Problem(NamedTuple):
    """The data as passed, what else the reference needs, and the factors of the values."""

    data: Data
    used: np.ndarray
    kept: np.ndarray
    factors: tuple
    kinds: str


def draw(program, rng):
    """A random problem. Its goal is that of some admissible weights, unless it is to be infeasible."""
    verb, n, dtype = program.verb, program.n, program.dtype

    def held(x):
        return np.asarray(x, dtype).astype(float)

    def as_goal(x):
        return np.asarray(x, program.resolution).astype(float)

    factor = dtype(rng.uniform(0.5, 2) if program.way == "product" else 1)
    for _ in range(100):
        values, used, kinds = tables.table(rng, n, program.k)
        base = np.ones(n)
        if program.weighted:
            base = held(rng.lognormal(0, rng.choice([0.3, 1, 2]), n) * 10 ** rng.uniform(-5, 5))
            base *= rng.random(n) > rng.choice([0, 0.1])
        kept, raw = base > 0, values.astype(dtype)
        values = (raw * factor).astype(float)
        if verb == "edge":
            # All the weight goes to the samples at one end of a column.
            column = rng.integers(program.k)
            if not tables.varies_clearly(values[kept][:, [column]], dtype):
                continue
            kept &= values[:, column] == (np.min if rng.random() < 0.7 else np.max)(values[kept, column])
            used = used & (np.ptp(values[kept], axis=0) > 0)
        if kept.sum() > 3 * program.k and tables.varies_clearly(values[kept][:, used], dtype):
            break
    else:
        raise exact.Unsolved
    caps = None
    if program.divergence.endswith("caps"):
        # Some samples must lose weight, some must gain it, and some have no cap.
        upper = np.where(rng.random(n) < rng.choice([0, 0.2]), np.inf, rng.uniform(0.7, 6, n))
        caps = held(np.minimum(upper, 4) * rng.choice([0, 0.3]) * rng.random(n)), held(upper)
    divergence, prior = generators(program.divergence, caps)[1], base * kept / base[kept].sum()
    centred = np.where(kept[:, None], values[:, used] - prior @ values[:, used], 0)
    white = np.linalg.qr(centred / centred.std(0))[0] * np.sqrt(n)
    strength = rng.choice([0, 0.03, 0.3, 0.3, 1, 2])
    scores = strength * (np.tanh(white @ rng.normal(size=used.sum()) / 2) + 0.3 * rng.normal(size=n))
    weights = exact.tilt(divergence, prior, scores)
    # The mean as users compute it: exactly, or in the table's own dtype.
    mean = weights @ values if rng.random() < 0.5 else held(weights.astype(dtype) @ values.astype(dtype))
    if verb == "edge":
        # A mean that rounding has put well inside a coarse column's range poses another problem.
        edge = values[kept, column][0]
        gaps = (values[(base > 0) & ~kept, column] - edge) / (as_goal(mean)[column] - edge)
        if np.any((gaps > 0) & (gaps < 0.01 / np.finfo(program.resolution).eps)):
            raise exact.Unsolved
    data, spread = Data(values, as_goal(mean), base, caps=caps), values[kept].std(0)

    if verb == "infeasible":
        direction = rng.normal(size=used.sum()) / spread[used]
        moves = (values[kept] - mean) * rng.choice([1.05, 1.5, 20])
        data = data._replace(goal=as_goal(mean + moves[np.argmax(values[kept][:, used] @ direction)]))
        reach = np.max((values[kept] - mean)[:, used] @ direction)
        if direction @ (data.goal - mean)[used] < 1.02 * reach + 1e-3:
            raise exact.Unsolved
    elif verb == "between":
        # Limits on the side that each multiplier presses on, and loose ones for the other columns.
        used = used & (rng.random(program.k) < 0.7)
        answer, multipliers = exact.meet(divergence, prior, values[:, used], data.goal[used])
        sign, width = (
            np.zeros(program.k),
            rng.choice([0.1, np.inf], program.k) * (spread + 1e-3 * np.abs(mean)),
        )
        sign[used], width = np.sign(multipliers), np.where(np.isnan(width), 1, width)
        centre = np.where(used, data.goal, answer @ values)
        lower, upper = np.where(sign > 0, centre, centre - width), np.where(sign < 0, centre, centre + width)
        data = data._replace(goal=as_goal(lower), upper=as_goal(upper), softness=np.zeros(program.k))
        used = sign
    elif verb == "soft":
        unit = np.where(spread > 1e-6 * np.abs(mean), spread, np.abs(mean))
        goal = as_goal(mean + rng.choice([0, 0.01, 0.3]) * unit * rng.normal(size=program.k))
        softness = held((unit * 10 ** rng.uniform(-4, 0.5)) ** 2)
        data, used = data._replace(goal=goal, upper=goal, softness=softness), used | True
    elif verb == "subject_to":
        least = exact.divergence_of(divergence, prior, weights)
        rewards = held(rng.normal(size=n) + rng.choice([0, 3]) * white[:, 0] + rng.choice([0, 100]))
        data = data._replace(rewards=rewards, radius=held(least + rng.choice([0.003, 0.03, 0.15])))
    elif verb in ("maximize", "grouped"):
        data = data._replace(goal=as_goal(10 ** rng.uniform(-5, 0)))
    elif verb == "temper":
        data = data._replace(goal=as_goal(rng.choice([0.999, 0.9, 0.7, 0.5])))
    elif verb in ("tilt", "tilt_one", "log_partition"):
        goal = np.zeros(program.k)
        goal[used] = np.linalg.lstsq(centred / centred.std(0), scores)[0] / centred.std(0)
        data = data._replace(goal=as_goal(goal * rng.choice([1, 10])))
    if program.k == 1:
        shape = (5, -1) if verb == "grouped" else (-1,)
        if verb == "grouped":
            raw = (raw.reshape(shape) + spread * rng.choice([0, 1e3]) * rng.normal(size=(5, 1))).astype(dtype)
        raw = raw.reshape(shape)
        goal = data.goal.reshape(())
        data = data._replace(values=(raw * factor).astype(float), goal=goal, base=base.reshape(shape))
        data = data._replace(caps=jax.tree.map(lambda x: x.reshape(shape), caps))
        kept = kept.reshape(shape)
    return Problem(data, used, kept, (raw, factor), kinds)


def answer(program, problem):
    """The reference's weights or value."""
    verb, data, used = program.verb, problem.data, problem.used
    values, goal, base = data.values, data.goal, data.base * problem.kept
    base, divergence = base / base.sum(-1, keepdims=True), generators(program.divergence, data.caps)[1]
    if verb in ("maximize", "grouped", "temper", "subject_to"):
        rewards = data.rewards if verb == "subject_to" else values
        gaps = np.where(base > 0, rewards - np.where(base > 0, rewards, -np.inf).max(-1, keepdims=True), 0)

        def weights_at(multiplier):
            if verb == "subject_to":
                return exact.meet(divergence, base, values[:, used], goal[used], None, multiplier * gaps)[0]
            return exact.tilt(divergence, base, multiplier * gaps)

        def excess(weights):
            if verb == "temper":
                return goal - 1 / np.nansum(weights**2 / base)
            return exact.divergence_of(divergence, base, weights) - (
                goal if data.radius is None else data.radius
            )

        return exact.along_ray(weights_at, excess, gaps.std())
    values, goal = values.reshape(len(base), -1), np.atleast_1d(goal)
    if verb in ("tilt", "tilt_one", "log_partition"):
        anchor = np.median(values, axis=0)
        scores = ((values.astype(np.longdouble) - anchor) @ goal).astype(float)
        if verb == "log_partition":
            return special.logsumexp(scores, b=base) + float(anchor.astype(np.longdouble) @ goal)
        return exact.tilt(divergence, base, scores)
    if verb == "between":
        goal, used = np.where(used < 0, data.upper, goal), used != 0
    weights = exact.meet(
        divergence, base, values[:, used], goal[used], data.softness if verb == "soft" else None
    )[0]
    return exact.divergence_of(divergence, base, weights) if verb == "rate_function" else weights


def distance(found, wanted):
    """Total variation for weights, and the relative or absolute error for a value."""
    gap = np.abs(np.asarray(found, float) - wanted)
    return gap.sum(-1).mean() / 2 if np.ndim(wanted) else gap / (1 + abs(wanted))


def is_resolvable(program, problem, wanted, bound, rng):
    """Whether one rounding of the values and the goal moves the answer by less than a tenth of `bound`."""

    def blur(x):
        spacing = np.finfo(program.resolution).eps / 2
        return None if x is None else x * (1 + spacing * rng.choice([-1, 1], np.shape(x)))

    for _ in range(4):
        data = problem.data
        moved = data._replace(values=blur(data.values), goal=blur(data.goal), upper=blur(data.upper))
        try:
            if distance(answer(program, problem._replace(data=moved)), wanted) > bound / 10:
                return False
        except exact.Unsolved:
            return False
    return True


def tangent_fault(program, problem, wanted, tangent, change):
    """What is wrong with the derivative along `change`, by differences of the reference, or None."""
    if not np.isfinite(tangent).all():
        return "the derivative is not finite"
    # The short step is for many samples under a steep divergence, where the long one crosses many kinks.
    for step in (1e-3, 1e-6):
        moved = (problem.data._replace(goal=problem.data.goal + h * change) for h in (step, -step))
        try:
            ahead, behind = (answer(program, problem._replace(data=data)) for data in moved)
        except exact.Unsolved:
            return None
        slope, bend = (ahead - behind) / (2 * step), np.abs(ahead + behind - 2 * wanted).sum() / step
        miss = np.abs(tangent - slope).sum()
        # A kink between the three points shows as a bend.
        allowed = 0.03 * np.abs(slope).sum() + 2 * bend + 1e-3
        if miss > allowed and program.verb == "tilt":
            allowed += rounding_of_slope(program, problem, wanted, change)
        if miss <= allowed:
            return None
        if program.divergence != "steep":
            break
    return f"the derivative is off by {miss:.2g}"


def rounding_of_slope(program, problem, wanted, change):
    """How far one rounding of each entry of `change` moves the slope, which shows if the entries cancel."""
    moves = np.diag(change * np.finfo(program.resolution).eps / 2)
    goals = (problem.data._replace(goal=problem.data.goal + 1e-3 * move) for move in moves)
    return sum(np.abs(answer(program, problem._replace(data=data)) - wanted).sum() for data in goals) / 1e-3


def change_of_goal(program, problem, rng):
    """A direction for the goal that keeps redundant targets consistent, or zeros where none is compared."""
    data = problem.data
    if program.verb in ("between", "soft", "edge", "infeasible"):
        return np.zeros_like(data.goal)
    if program.verb not in ("solve", "solve_one", "rate_function", "subject_to"):
        return data.goal
    first, second = rng.choice(np.flatnonzero(problem.kept), 2)
    return 0.1 * (data.values[first] - data.values[second])


def trial(seed):
    """A verdict, and a description of the problem."""
    program, rng = program_for(seed // 100), np.random.default_rng(seed)
    bound = 1e-6 if program.held == "double" else 1e-3
    with np.errstate(all="ignore"):
        try:
            problem = draw(program, rng)
            wanted = None if program.verb == "infeasible" else answer(program, problem)
        except exact.Unsolved:
            return "skipped", str(program)
        change = change_of_goal(program, problem, rng)
        given = jax.tree.map(lambda x: np.asarray(x, program.dtype), (problem.data, change))
        with jax.enable_x64(program.held == "double"):
            raw, factor = problem.factors
            found, status, tangent = transformed(program)(given[0]._replace(values=raw), factor, given[1])
        status = relent.Status(int(status))
        described = f"{' '.join(map(str, program))} on {problem.kinds}: {status.name}"
        if wanted is None:
            if status == relent.Status.NOT_CONVERGED:
                clear = tables.varies_clearly(problem.data.values[problem.kept][:, problem.used], np.float32)
                return "refused" if clear else "unresolvable", described
            return "right" if status == relent.Status.INFEASIBLE else "wrong", described
        if status == relent.Status.NOT_CONVERGED:
            return "refused" if is_resolvable(
                program, problem, wanted, bound, rng
            ) else "unresolvable", described
        error = distance(found, wanted)
        if not error <= bound:
            return "wrong", f"{described}, off by {error:.2g}"
        fault = (
            None if tangent is None else tangent_fault(program, problem, wanted, np.asarray(tangent), change)
        )
    return ("wrong", f"{described}, {fault}") if fault else ("right", described)
