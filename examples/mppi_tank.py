"""MPPI holds the level of a leaking tank, and learns the leak by differentiating through the controller.

The model's outflow is `leak·√level`, so a rollout that pumps the tank below empty ends in NaN.
`drop_nan=True` gives it no weight. Needs matplotlib. Writes mppi_tank.png.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import relent

ROLLOUTS, HORIZON, NOISE, TEMPERATURE, DT = 256, 6, 0.3, 0.02, 0.25
TRUE_LEAK, FIRST_LEAK, GRADIENT_STEPS = 0.8, 0.2, 60
SETPOINTS = np.repeat([0.5, 0.1, 0.8], 20)


def advance(leak, level, pump):
    return level + DT * (pump - leak * jnp.sqrt(level))


def cost(leak, level, pumps, setpoint):
    """The squared miss of one rollout."""
    levels = jax.lax.scan(lambda level, pump: (advance(leak, level, pump),) * 2, level, pumps)[1]
    return jnp.sum((levels - setpoint) ** 2)


def guarded_cost(*inputs):
    """`cost`, with no derivative if it is NaN. Zero times the simulator's own NaN would still be NaN."""
    held = jax.lax.stop_gradient(inputs)
    diverged = jnp.isnan(cost(*held))
    return cost(*(jnp.where(diverged, a, b) for a, b in zip(held, inputs, strict=True)))


def control(leak, key):
    """The real tank's levels under MPPI with this model, and the share of rollouts dropped in each step."""

    def step(carry, inputs):
        (level, plan), (setpoint, noise) = carry, inputs
        pumps = plan + NOISE * noise
        costs = jax.vmap(guarded_cost, (None, None, 0, None))(leak, level, pumps, setpoint)
        plan = relent.tilt(-costs, 1 / TEMPERATURE, drop_nan=True).weights @ pumps
        level = jnp.maximum(advance(TRUE_LEAK, level, plan[0]), 1e-3)
        return (level, jnp.append(plan[1:], plan[-1])), (level, jnp.isnan(costs).mean())

    noise = jax.random.normal(key, (len(SETPOINTS), ROLLOUTS, HORIZON))
    return jax.lax.scan(step, (0.5, jnp.full(HORIZON, 0.5)), (SETPOINTS, noise))[1]


@jax.jit
def miss_and_slope(leak, key):
    def miss(leak):
        levels, dropped = control(leak, key)
        return jnp.sqrt(jnp.mean((levels - SETPOINTS) ** 2)), (levels, dropped)

    return jax.value_and_grad(miss, has_aux=True)(leak)


def train(leak):
    optimizer = optax.chain(optax.clip(0.3), optax.adam(optax.cosine_decay_schedule(0.04, GRADIENT_STEPS)))
    leaks, state = [leak], optimizer.init(leak)
    for key in jax.random.split(jax.random.key(0), GRADIENT_STEPS):
        update, state = optimizer.update(miss_and_slope(leaks[-1], key)[1], state)
        leaks.append(leaks[-1] + update)
    return leaks


def main():
    leaks = train(jnp.float32(FIRST_LEAK))
    (before, (first, _)), (after, (last, dropped)) = (
        miss_and_slope(leak, jax.random.key(1))[0] for leak in (leaks[0], leaks[-1])
    )
    print(f"The model's leak went from {FIRST_LEAK} to {leaks[-1]:.2f}. The tank's is {TRUE_LEAK}.")
    print(f"Root mean square miss of the level: {before:.3f} before, {after:.3f} after")
    print(f"Rollouts dropped: {dropped.mean():.0%} on average, and {dropped.max():.0%} in the worst step")

    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    left.plot(leaks, label="model")
    left.axhline(TRUE_LEAK, color="gray", linestyle="--", label="tank")
    left.set(xlabel="gradient step", ylabel="leak")
    seconds = DT * np.arange(len(SETPOINTS))
    right.plot(seconds, SETPOINTS, color="gray", linestyle="--", drawstyle="steps-pre", label="setpoint")
    right.plot(seconds, first, color="C1", label="at first")
    right.plot(seconds, last, color="C0", label="learned")
    right.set(xlabel="seconds", ylabel="level")
    left.legend()
    right.legend()
    figure.savefig("mppi_tank.png", dpi=100)
    print("Saved mppi_tank.png")
    if not (after < before and abs(leaks[-1] - TRUE_LEAK) < 0.1):
        sys.exit("The leak was not learned.")


if __name__ == "__main__":
    main()
