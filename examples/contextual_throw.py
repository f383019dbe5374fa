"""Learn to throw a ball to any distance that is asked for, with the least effort.

The context is the distance, and the parameters are the throw's speed and angle. Far targets cost
more effort whatever the throw, and `ContextualReps` keeps that out of its judgement.
Needs matplotlib. Writes contextual_throw.png.
"""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np

from relent import search

GRAVITY, NEAREST, FARTHEST = 9.81, 5.0, 20.0
GENERATIONS, THROWS = 40, 32


def landing(throw):
    return throw["speed"] ** 2 * np.sin(2 * throw["angle"]) / GRAVITY


def features(distances):
    return np.sqrt(distances)[:, None]


def main():
    random, strategy = np.random.default_rng(0), search.ContextualReps()
    state = strategy.init({"speed": 8.0, "angle": 0.4}, std={"speed": 2.0, "angle": 0.2})
    misses = []
    for key in jax.random.split(jax.random.key(0), GENERATIONS):
        distances = random.uniform(NEAREST, FARTHEST, THROWS)
        throws = jax.device_get(strategy.ask(key, state, features(distances)))
        miss = landing(throws) - distances
        state, _ = strategy.tell(state, throws, -(miss**2) - 0.01 * throws["speed"] ** 2, features(distances))
        misses.append(np.abs(miss).mean())

    distances = np.linspace(NEAREST, FARTHEST, 6)
    throws = jax.device_get(state.mean_at(features(distances)))
    worst = np.abs(landing(throws) - distances).max()
    print("Targets (m):     ", distances)
    print("Landings (m):    ", landing(throws).round(2))
    print("Angles (degrees):", np.degrees(throws["angle"]).round(1), "where 45 takes the least effort")

    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    left.semilogy(THROWS * np.arange(1, GENERATIONS + 1), misses)
    left.set(xlabel="throws", ylabel="mean miss (m)")
    along = np.linspace(0, 1, 50)[:, None]
    right.plot(along * landing(throws), along * (1 - along) * landing(throws) * np.tan(throws["angle"]), "C0")
    right.plot(distances, np.zeros_like(distances), "C1^", label="targets")
    right.set(xlabel="distance (m)", ylabel="height (m)")
    right.legend()
    figure.savefig("contextual_throw.png", dpi=100)
    print("Saved contextual_throw.png")
    if not worst < 0.2:
        sys.exit("The throws were not learned.")


if __name__ == "__main__":
    main()
