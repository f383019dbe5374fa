"""Learn to swing up a pendulum, for several seeds at once, and save the learning curves.

Needs gymnax and matplotlib. Writes pendulum.png.
"""

import sys
import time

import gymnax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

from relent import search

SEEDS, GENERATIONS, EPISODES = 8, 60, 8
ENV, ENV_PARAMS = gymnax.make("Pendulum-v1")


def torque(weights, observation):
    cos, sin, speed = observation[0], observation[1], observation[2] / 4
    return 2 * jnp.tanh(weights @ jnp.stack([sin, speed, sin * cos, speed * cos, speed**3]))


def rollout(key, weights):
    """The observations and rewards of one episode, from a random start."""

    def step(carry, _):
        observation, state = carry
        observation, state, reward, *_ = ENV.step_env(key, state, torque(weights, observation), ENV_PARAMS)
        return (observation, state), (observation, reward)

    return jax.lax.scan(step, ENV.reset_env(key, ENV_PARAMS), length=ENV_PARAMS.max_steps_in_episode)[1]


def episode_return(key, weights):
    return rollout(key, weights)[1].sum()


def learn(key):
    strategy = search.Reps(population=32)
    return search.run(key, episode_return, jnp.zeros(5), 5.0, GENERATIONS, strategy, EPISODES, progress=True)


def plot(history, observations):
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 2.8), layout="constrained")
    left.plot(history.episodes[0], history.mean_reward.T, color="C0", alpha=0.25, linewidth=0.8)
    left.plot(history.episodes[0], history.mean_reward.mean(axis=0), color="C0", linewidth=2)
    left.set(title=f"Learning, {SEEDS} seeds", xlabel="episodes", ylabel="mean return")
    angles = np.degrees(np.abs(np.arctan2(observations[..., 1], observations[..., 0])))[:, :100]
    right.plot(ENV_PARAMS.dt * np.arange(100), angles.T, color="C1", alpha=0.7, linewidth=1)
    right.set(title="One learned policy, 12 starts", xlabel="seconds", ylabel="degrees from upright")
    for axes in (left, right):
        axes.locator_params(axis="x", nbins=5)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig("pendulum.png", dpi=100)


def main():
    start = time.perf_counter()
    results = jax.block_until_ready(jax.vmap(learn)(jax.random.split(jax.random.key(0), SEEDS)))
    print(f"Learned in {time.perf_counter() - start:.1f} s, compilation included.")

    fresh = jax.random.split(jax.random.key(1), 256)
    play = jax.jit(jax.vmap(jax.vmap(rollout, (0, None)), (None, 0)))
    observations, rewards = play(fresh, results.mean)
    returns = np.asarray(rewards).sum(axis=2).mean(axis=1)
    print("Return of each seed's policy on 256 new episodes:", returns.round())
    print(f"Mean return: {returns.mean():.1f} (above -200 is a swing-up)")
    plot(results.history, np.asarray(observations[0, :12]))
    print("Saved pendulum.png")
    if not returns.mean() > -200:
        sys.exit("The pendulum was not learned.")


if __name__ == "__main__":
    main()
