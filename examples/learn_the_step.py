"""Learn a learner's step size by gradient descent through whole runs.

In these tasks the best expert changes every 100 rounds, so the step that theory gives for the worst
case is not the best one. Needs matplotlib. Writes learn_the_step.png.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

from relent import bregman, online

TASKS, ROUNDS, EXPERTS, SPELL = 32, 500, 10, 100


def tasks(seed):
    random = np.random.default_rng(seed)
    best = random.integers(EXPERTS, size=(TASKS, ROUNDS // SPELL)).repeat(SPELL, axis=1)
    chance = 0.5 - 0.3 * np.eye(EXPERTS)[best]
    return jnp.asarray(random.random(chance.shape) < chance, jnp.float32)


@jax.jit
def mean_loss(log_step, losses):
    # The floor under the weights is what lets a forgotten expert return quickly.
    learner = online.mirror_descent(
        jnp.exp(log_step), bregman.NegativeEntropy(), bregman.Simplex(lower=0.002)
    )
    return jax.vmap(lambda losses: online.play(learner, losses).values.mean())(losses).mean()


def main():
    training, unseen = tasks(0), tasks(1)
    optimizer, slope = optax.adam(0.1, b1=0.5), jax.jit(jax.grad(mean_loss))
    path = [jnp.log(jnp.sqrt(2 * np.log(EXPERTS) / ROUNDS))]
    state = optimizer.init(path[0])
    for _ in range(50):
        update, state = optimizer.update(slope(path[-1], training), state)
        path.append(path[-1] + update)
    for name, log_step in (("worst-case", path[0]), ("learned", path[-1])):
        print(f"{name:10} step {jnp.exp(log_step):.3f}: unseen loss {mean_loss(log_step, unseen):.3f}")

    figure, axis = plt.subplots(figsize=(6.5, 4), layout="constrained")
    grid = jnp.linspace(-3.5, 2, 30)
    axis.semilogx(jnp.exp(grid), [mean_loss(x, unseen) for x in grid], label="unseen tasks")
    axis.plot(
        np.exp(path), [mean_loss(x, training) for x in path], ".", label="descent on the training tasks"
    )
    axis.set(xlabel="step size", ylabel="loss per round", title="The step size, learned through play")
    axis.legend(frameon=False)
    figure.savefig("learn_the_step.png", dpi=130)


if __name__ == "__main__":
    main()
