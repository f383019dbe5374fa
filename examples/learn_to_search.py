"""Learn where a short policy search should start, by gradients through that search.

Each pendulum has its own gravity and motor, and a search has 48 episodes to find a controller for it. Adam
learns the search's start, deviation and radius. The simulator's own derivative is chaotic, so the gradient
is `gradient="smoothed"`, which needs only the rewards. Needs matplotlib. Writes learn_to_search.png.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

from relent import search

GENERATIONS, POPULATION, TASKS, STEPS = 6, 8, 32, 100
# The controller's five first weights, and the logarithms of the deviation and the radius.
UNTRAINED = np.array([0, 0, 0, 0, 0, 0, np.log(0.5)], np.float32)


def pendulum(task, key, weights):
    """The mean height of the tip, from −1 to 1, over five seconds from near the bottom.

    `task` has two numbers within ±1, for gravity and the motor, and the cosine and sine of the angle at
    which the sensor is mounted. The motor is too weak to lift the pendulum without swinging it.
    """
    gravity, motor = 11 + 3 * task[0], 6 + task[1]

    def step(state, _):
        angle, speed = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        sensed = jnp.stack([sin * task[2] + cos * task[3], cos * task[2] - sin * task[3]])
        torque = jnp.tanh(jnp.sum(sensed * (weights[:2] + speed / 4 * weights[2:4])) + speed / 4 * weights[4])
        speed = jnp.clip(speed + 0.1 * (gravity * sin + motor * torque), -8, 8)
        return (angle + 0.1 * speed, speed), cos

    angle = jnp.pi + jax.random.uniform(key, minval=-1, maxval=1)
    return jax.lax.scan(step, (angle, jnp.zeros_like(angle)), length=50)[1].mean()


def draw_tasks(key, count, turn=0.0):
    """Tasks whose sensors are mounted up to `turn` radians askew."""
    first, second, third = jax.random.uniform(key, (3, count), minval=-1, maxval=1)
    return jnp.column_stack([first, second, jnp.cos(turn * third), jnp.sin(turn * third)])


def short_search(settings, task, key, simulator=pendulum, strategy=search.Reps, gradient="smoothed"):
    """One search on one task, from these seven settings."""
    start, std, radius = settings[:5], jnp.exp(settings[5]), jnp.exp(settings[6])
    reward_fn = functools.partial(simulator, task)
    return search.run(
        key, reward_fn, start, std, GENERATIONS, strategy(POPULATION, radius), gradient=gradient
    )


@jax.jit
@functools.partial(jax.value_and_grad, has_aux=True)
def loss(settings, key):
    """Minus the mean reward of searches on new tasks, and that of each generation."""
    task_key, search_key = jax.random.split(key)
    tasks, keys = draw_tasks(task_key, TASKS), jax.random.split(search_key, TASKS)
    curve = jax.vmap(short_search, (None, 0, 0))(settings, tasks, keys).history.mean_reward.mean(axis=0)
    return -curve.mean(), curve


def train(key):
    optimizer = optax.adam(optax.linear_schedule(0.4, 0, STEPS), b1=0.8, b2=0.95)
    settings, state, rewards = UNTRAINED, optimizer.init(UNTRAINED), []
    for step_key in jax.random.split(key, STEPS):
        (value, _), gradient = loss(settings, step_key)
        updates, state = optimizer.update(gradient, state)
        settings = optax.apply_updates(settings, updates)
        rewards.append(-value)
    return settings, rewards


def plot(rewards, before, after):
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), sharey=True, layout="constrained")
    left.plot(rewards, color="C2")
    left.set(title="Learning to search", xlabel="gradient step", ylabel="mean height of the tip")
    right.plot(POPULATION * np.arange(1, GENERATIONS + 1), np.c_[before, after], "o-")
    right.legend(["at first", "learned"])
    right.set(title="A search on new pendulums", xlabel="episodes")
    figure.savefig("learn_to_search.png", dpi=100)


def main():
    learned, rewards = train(jax.random.key(0))
    before, after = (
        np.mean([loss(settings, key)[0][1] for key in jax.random.split(jax.random.key(1), 16)], axis=0)
        for settings in (UNTRAINED, learned)
    )
    std, radius = np.exp(learned[5:])
    print(f"Learned start {np.asarray(learned[:5]).round(1)}, deviation {std:.2f} and radius {radius:.2f}")
    print(f"Height in the last generation, on new pendulums: {before[-1]:.2f} at first, {after[-1]:.2f} now")
    plot(rewards, before, after)
    print("Saved learn_to_search.png")
    if not after[-1] > before[-1] + 0.2:
        sys.exit("The search was not improved.")


if __name__ == "__main__":
    main()
