"""An MPO agent with a neural policy learns to swing up a pendulum.

Each update weighs sampled actions by a critic, with one exact temperature for all states
(`relent.maximize`); fits a Gaussian to them in each state, within two bounds (`gaussian.project`); and
trains the network toward those Gaussians. Needs gymnax and matplotlib. Writes mpo_pendulum.png.
"""

import itertools
import sys
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import relent
from relent import gaussian

# Each round plays new episodes, and then makes updates on states drawn from all rounds so far.
SEEDS, ROUNDS, EPISODES, UPDATES, TRIALS, BAR = 8, 30, 4, 20, 32, -200
HIDDEN, STATES, ACTIONS, DISCOUNT, REWARD_SCALE = 32, 64, 12, 0.96, 0.1
ENV, ENV_PARAMS = gymnax.make("Pendulum-v1")
STEPS, TRIAL_KEYS = ENV_PARAMS.max_steps_in_episode, jax.random.split(jax.random.key(10**6), TRIALS)
ADAM = optax.scale_by_adam()


class Settings(NamedTuple):
    radius: float = 0.3
    mean_radius: float = 0.5
    covariance_radius: float = 3e-3
    learning_rate: float = 0.02
    tracking_rate: float = 0.2


class Agent(NamedTuple):
    networks: Any  # The actor and the critic.
    anchors: Any  # Their moving averages.
    adam: Any
    memory: Any  # What `weigh` keeps between updates.


def network(draws, inputs, outputs):
    """Three layers from `(3, HIDDEN, HIDDEN)` normal draws. The last starts near zero."""
    sizes = itertools.pairwise([inputs, HIDDEN, HIDDEN, outputs])
    return [
        (square[:rows, :columns] * gain / rows**0.5, jnp.zeros(columns))
        for square, (rows, columns), gain in zip(draws, sizes, (1.4, 1.4, 0.01), strict=True)
    ]


def forward(layers, x):
    for index, (matrix, bias) in enumerate(layers):
        x = (jax.nn.relu(x) if index else x) @ matrix + bias
    return x


def features(observation):
    return observation * jnp.array([1, 1, 0.25])


def policy(actor, observation):
    """A Gaussian over the torque, as a share of the largest."""
    mean, spread = forward(actor, features(observation))
    return gaussian.Gaussian(jnp.tanh(mean)[None], (0.05 + jax.nn.sigmoid(spread))[None] ** 2)


def value(critic, observation, action):
    return forward(critic, jnp.append(features(observation), jnp.clip(action, -1, 1)))[0]


def exact_temperature(memory, q_values, radius):
    """MPO's first step: the best weights whose divergence, averaged over states, is at most `radius`."""
    return memory, relent.maximize(q_values, radius, grouped=True, on_failure="base").weights


def bounded_fit(anchor, actions, weights, settings):
    """MPO's second step in one state. The scatter is about the old mean, so that a move widens the policy."""
    fit = gaussian.Gaussian(weights @ actions, weights @ (actions - anchor.mean) ** 2)
    radii = settings.mean_radius, settings.covariance_radius
    return gaussian.project(fit, anchor, *radii, on_failure="base").policy


def update(agent, key, transitions, settings, weigh):
    """One step of Adam for both networks. The critic's values of the next actions serve both."""
    observations, taken, rewards, following = transitions
    anchors = jax.vmap(policy, (None, 0))(agent.anchors[0], following)
    actions = jax.vmap(lambda anchor, key: anchor.sample(key, ACTIONS))(
        anchors, jax.random.split(key, STATES)
    )
    q_values = jax.vmap(jax.vmap(value, (None, None, 0)), (None, 0, 0))(agent.anchors[1], following, actions)
    memory, weights = weigh(agent.memory, q_values, settings.radius)
    fits = jax.vmap(bounded_fit, (0, 0, 0, None))(anchors, actions, weights, settings)
    returns = REWARD_SCALE * rewards + DISCOUNT * q_values.mean(axis=1)

    def loss(networks):
        misfit = jax.vmap(lambda fit, x: fit.kl(policy(networks[0], x)))(fits, following)
        errors = jax.vmap(value, (None, 0, 0))(networks[1], observations, taken) - returns
        return jnp.mean(misfit + errors**2)

    steps, adam = ADAM.update(jax.grad(loss)(agent.networks), agent.adam)
    networks = jax.tree.map(lambda x, step: x - settings.learning_rate * step, agent.networks, steps)
    return Agent(
        networks, optax.incremental_update(networks, agent.anchors, settings.tracking_rate), adam, memory
    )


def play(actor, key, noise):
    """One episode's observations, actions, rewards and next observations. `noise` explores in each step."""

    def step(carry, noise):
        observation, state = carry
        choice = policy(actor, observation)
        action = choice.mean + jnp.sqrt(choice.covariance) * noise
        following, state, reward, *_ = ENV.step_env(key, state, ENV_PARAMS.max_torque * action[0], ENV_PARAMS)
        return (following, state), (observation, action, reward, following)

    return jax.lax.scan(step, ENV.reset_env(key, ENV_PARAMS), noise)[1]


def collect(actor, key):
    """`EPISODES` that explore, and `TRIALS` that do not and whose starts are always the same."""
    keys = jax.random.split(key, 1 + EPISODES)
    noise = jnp.pad(jax.random.normal(keys[0], (EPISODES, STEPS)), ((0, TRIALS), (0, 0)))
    played = jax.vmap(play, (None, 0, 0))(actor, jnp.concatenate([keys[1:], TRIAL_KEYS]), noise)
    return [x[:EPISODES].reshape(-1, *x.shape[2:]) for x in played], [x[EPISODES:] for x in played]


def learn(key, settings, weigh=exact_temperature, memory=None):
    """The trials' mean return before each round of updates, and the observations of the last trials."""
    keys = jax.random.split(key, (1 + ROUNDS, 2 + UPDATES))
    draws = jax.random.normal(keys[0, 0], (2, 3, HIDDEN, HIDDEN))
    networks = network(draws[0], 3, 2), network(draws[1], 4, 1)

    def one_round(carry, index):
        (agent, replay, _), own = carry, keys[1 + index]
        transitions, trials = collect(agent.networks[0], own[0])
        replay = [x.at[index].set(new) for x, new in zip(replay, transitions, strict=True)]
        rows = jax.random.randint(own[1], (UPDATES, STATES), 0, (index + 1) * EPISODES * STEPS)
        batches = [x.reshape(-1, *x.shape[2:])[rows] for x in replay]
        agent, _ = jax.lax.scan(
            lambda agent, x: (update(agent, *x, settings, weigh), None), agent, (own[2:], batches)
        )
        return (agent, replay, trials[0]), trials[2].sum(axis=1).mean()

    transitions, trials = jax.eval_shape(collect, networks[0], key)
    replay = [jnp.zeros((ROUNDS, *x.shape)) for x in transitions]
    first = Agent(networks, networks, ADAM.init(networks), memory), replay, jnp.zeros(trials[0].shape)
    (*_, observations), returns = jax.lax.scan(one_round, first, jnp.arange(ROUNDS))
    return returns, observations


def updates_needed(returns):
    """The updates after which each seed's trials first pass the `BAR`, or all of them if they never do."""
    passed = np.asarray(returns) > BAR
    return UPDATES * np.where(passed.any(axis=1), passed.argmax(axis=1), ROUNDS)


def plot(returns, observations):
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 2.8), layout="constrained")
    left.plot(UPDATES * np.arange(ROUNDS), returns.T, color="C0", alpha=0.25, linewidth=0.8)
    left.plot(UPDATES * np.arange(ROUNDS), returns.mean(axis=0), color="C0", linewidth=2)
    left.set(title=f"Learning, {SEEDS} seeds", xlabel="updates", ylabel="mean return")
    angles = np.degrees(np.abs(np.arctan2(observations[..., 1], observations[..., 0])))[:12, :100]
    right.plot(ENV_PARAMS.dt * np.arange(100), angles.T, color="C1", alpha=0.7, linewidth=1)
    right.set(title="One learned policy, 12 starts", xlabel="seconds", ylabel="degrees from upright")
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig("mpo_pendulum.png", dpi=100)


def main():
    keys = jax.random.split(jax.random.key(0), SEEDS)
    returns, observations = map(np.asarray, jax.jit(jax.vmap(lambda key: learn(key, Settings())))(keys))
    print(f"Updates until each seed's return is above {BAR}, a swing-up:", updates_needed(returns))
    print("Return of each seed's last policy:", returns[:, -1].round())
    plot(returns, observations[0])
    print("Saved mpo_pendulum.png")
    if not returns[:, -1].mean() > BAR:
        sys.exit("The pendulum was not learned.")


if __name__ == "__main__":
    main()
