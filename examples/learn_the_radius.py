"""Learn a schedule of radii by differentiating through a whole search.

Each of ten updates may move the weights by its own KL radius. Too small a radius is slow, and too
large a one follows the noise of a few samples. Needs matplotlib. Writes learn_the_radius.png.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

from relent import gaussian, search

DIMENSION, SAMPLES, UPDATES, TASKS, STEPS = 5, 32, 10, 64, 150
FIRST_RADIUS = 0.05


def log_final_cost(log_radii, key):
    """Search for a random goal, and give the logarithm of the last policy's expected cost."""
    goal_key, search_key = jax.random.split(key)
    goal = 2 * jax.random.normal(goal_key, (DIMENSION,))

    def improve(policy, inputs):
        radius, key = inputs
        samples = policy.sample(key, SAMPLES)
        rewards = -jnp.sum((samples - goal[None]) ** 2, axis=1)
        return search.update(policy, samples, rewards, radius)[0], None

    start = gaussian.Gaussian(jnp.zeros(DIMENSION), jnp.eye(DIMENSION))
    policy, _ = jax.lax.scan(improve, start, (jnp.exp(log_radii), jax.random.split(search_key, UPDATES)))
    return jnp.log(jnp.sum((policy.mean - goal) ** 2) + jnp.trace(policy.covariance))


@jax.jit
def loss(log_radii, key):
    return jax.vmap(log_final_cost, (None, 0))(log_radii, jax.random.split(key, TASKS)).mean()


def train(log_radii, key):
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(0.15, STEPS))
    )

    def step(carry, key):
        log_radii, optimizer_state = carry
        value, gradient = jax.value_and_grad(loss)(log_radii, key)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (optax.apply_updates(log_radii, updates), optimizer_state), value

    (log_radii, _), losses = jax.lax.scan(
        step, (log_radii, optimizer.init(log_radii)), jax.random.split(key, STEPS)
    )
    return log_radii, losses


def main():
    first = jnp.log(np.full(UPDATES, FIRST_RADIUS))
    learned, losses = train(first, jax.random.key(0))
    before, after = (float(jnp.exp(loss(log_radii, jax.random.key(1)))) for log_radii in (first, learned))
    print("Learned radii:", np.exp(learned).round(2))
    print(
        f"Final cost on new tasks: {before:.3f} at radius {FIRST_RADIUS}, {after:.3f} with the learned radii"
    )

    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    left.semilogy(np.exp(losses))
    left.set(xlabel="gradient step", ylabel="final cost of a search")
    right.plot(np.arange(1, UPDATES + 1), np.exp(np.c_[first, learned]), "o-", label=["at first", "learned"])
    right.set(xlabel="update", ylabel="radius")
    right.legend()
    figure.savefig("learn_the_radius.png", dpi=100)
    print("Saved learn_the_radius.png")
    if not after < before / 5:
        sys.exit("The radii were not learned.")


if __name__ == "__main__":
    main()
