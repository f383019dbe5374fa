"""Small tanh networks on gymnax's control tasks, trained on equal numbers of episodes."""

import dataclasses
import functools
import statistics
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from relent import search

HIDDEN, DEVIATION, PEER_POPULATION = 8, 0.5, 64


class Problem(NamedTuple):
    name: str
    bar: float
    episodes: int
    episodes_each: int
    seeds: int


PROBLEMS = [
    Problem("Pendulum-v1", -200, 102_400, 8, 48),
    Problem("CartPole-v1", 475, 5120, 2, 16),
    Problem("Acrobot-v1", -100, 5120, 2, 16),
    Problem("MountainCarContinuous-v0", 90, 5120, 2, 16),
]
NOISY_PROBLEMS = [
    Problem("Pendulum-v1", -200, 102_400, 1, 16),
    Problem("CartPole-v1", 475, 2560, 1, 16),
]


def by_default(key, reward_fn, mean, problem):
    return _by_strategy(search.default_strategy(len(mean)), key, reward_fn, mean, problem)


def by_reps(key, reward_fn, mean, problem):
    return _by_strategy(search.Reps(PEER_POPULATION), key, reward_fn, mean, problem)


def by_evosax(key, reward_fn, mean, problem, shared=True):
    generations = problem.episodes // (PEER_POPULATION * problem.episodes_each)
    return run_evosax(
        key, reward_fn, mean, DEVIATION, generations, PEER_POPULATION, problem.episodes_each, shared
    )


def _by_strategy(strategy, key, reward_fn, mean, problem):
    generations = problem.episodes // (strategy.population_size(len(mean)) * problem.episodes_each)
    return search.run(key, reward_fn, mean, DEVIATION, generations, strategy, problem.episodes_each).mean


def _independently(key, reward_fn, mean, problem, averages=True):
    strategy = search.default_strategy(len(mean))
    first = strategy.init(mean, DEVIATION)

    def generation(state, key):
        samples = strategy.ask(key, state)
        return strategy.tell(state, samples, _own_episodes(reward_fn, key, samples, problem.episodes_each))[
            0
        ], None

    keys = jax.random.split(key, problem.episodes // (first.population * problem.episodes_each))
    return jax.lax.scan(generation, first if averages else dataclasses.replace(first, noise=None), keys)[
        0
    ].mean


def _own_episodes(reward_fn, key, samples, episodes):
    keys = jax.random.split(jax.random.fold_in(key, 1), (len(samples), episodes))
    return jax.vmap(jax.vmap(reward_fn, (0, None)))(keys, samples).mean(axis=1)


INDEPENDENT = {
    "default": _independently,
    "the same, never averaging": functools.partial(_independently, averages=False),
    "evosax CMA-ES(64)": functools.partial(by_evosax, shared=False),
}


def run_evosax(key, reward_fn, mean, std, generations, population, episodes, shared=True):
    """evosax's CMA-ES with its defaults, on the episode keys of `search.run` if they are `shared`."""
    from evosax.algorithms import CMA_ES

    method = CMA_ES(population, mean)
    options = method.default_params.replace(std_init=jnp.asarray(std))

    def generation(state, keys):
        samples, state = method.ask(keys[0], state, options)
        if not shared:
            rewards = _own_episodes(reward_fn, keys[1], samples, episodes)
        else:
            rewards = jax.vmap(jax.vmap(reward_fn, (0, None)), (None, 0))(keys[1:], samples).mean(axis=1)
        return method.tell(keys[0], samples, -rewards, state, options)[0], None

    keys = jax.vmap(lambda g: jax.random.split(jax.random.fold_in(key, g), 1 + episodes))(
        jnp.arange(generations)
    )
    return jax.lax.scan(generation, method.init(key, mean, options), keys)[0].mean


def summary(method, problem):
    """The seeds whose policy ends above the bar on 256 new episodes, and the median return."""
    with jax.enable_x64(False):
        returns = [
            float(_train_and_test(method, problem, jax.random.key(seed))) for seed in range(problem.seeds)
        ]
    above = sum(value > problem.bar for value in returns)
    return f"{above} of {problem.seeds} ({round(statistics.median(returns))})"


@functools.partial(jax.jit, static_argnums=(0, 1))
def _train_and_test(method, problem, key):
    reward_fn, start = _task(problem.name)
    learned = method(key, reward_fn, start, problem)
    return jax.vmap(reward_fn, (0, None))(jax.random.split(jax.random.key(10**6), 256), learned).mean()


def _task(name):
    """The return of one episode as a function of flat weights, and zero weights."""
    import gymnax

    env, params = gymnax.make(name)
    space = env.action_space(params)
    choices = getattr(space, "n", None)
    sizes = env.observation_space(params).shape[0], HIDDEN, choices or 1
    start, unravel = ravel_pytree([(jnp.zeros(sizes[i : i + 2]), jnp.zeros(sizes[i + 1])) for i in range(2)])

    def episode_return(key, weights):
        (inner, inner_bias), (outer, outer_bias) = unravel(weights)

        def step(carry, _):
            observation, state, alive = carry
            output = jnp.tanh(observation.ravel() @ inner + inner_bias) @ outer + outer_bias
            action = jnp.argmax(output) if choices else space.high * jnp.tanh(output[0])
            observation, state, reward, done, _ = env.step_env(key, state, action, params)
            return (observation, state, alive & ~done), jnp.where(alive, reward, 0)

        first = *env.reset_env(key, params), True
        return jax.lax.scan(step, first, length=params.max_steps_in_episode)[1].sum()

    return episode_return, start
