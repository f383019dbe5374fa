"""Balance Gymnasium's cart-pole through `ask` and `tell`, as one would drive a robot.

The simulator is plain Python, and knows nothing of JAX. Needs gymnasium and matplotlib.
Writes gymnasium_cartpole.png.
"""

import sys

import gymnasium
import jax
import matplotlib.pyplot as plt
import numpy as np

from relent import search

GENERATIONS = 30


def episode_return(env, weights, seed):
    observation, _ = env.reset(seed=seed)
    total, over = 0.0, False
    while not over:
        observation, reward, fell, timed_out, _ = env.step(int(weights @ observation > 0))
        total, over = total + reward, fell or timed_out
    return total


def main():
    env = gymnasium.make("CartPole-v1")
    strategy = search.default_strategy(4, population=16)
    state = strategy.init(np.zeros(4), std=1.0)
    history = []
    for generation, key in enumerate(jax.random.split(jax.random.key(0), GENERATIONS)):
        samples = strategy.ask(key, state)
        # Candidates that share a start differ by their merit rather than their luck.
        rewards = [episode_return(env, weights, seed=generation) for weights in np.asarray(samples)]
        state, info = strategy.tell(state, samples, rewards)
        history.append((info.episodes, info.mean_reward, info.best_reward))

    score = np.mean([episode_return(env, np.asarray(state.mean), seed) for seed in range(1000, 1020)])
    print(f"After {info.episodes} episodes the mean return on 20 new starts is {score:.0f} of 500.")

    history = np.array(history)
    figure, axes = plt.subplots(figsize=(5, 3), layout="constrained")
    axes.plot(history[:, 0], history[:, 1:], label=["mean candidate", "best candidate"])
    axes.set(xlabel="episodes", ylabel="return")
    axes.legend()
    figure.savefig("gymnasium_cartpole.png", dpi=100)
    print("Saved gymnasium_cartpole.png")
    if not score >= 475:
        sys.exit("The pole was not balanced.")


if __name__ == "__main__":
    main()
