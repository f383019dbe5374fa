"""Fit a line against the worst reweighting of its losses, so that a small group is not sacrificed.

The worst case within a KL ball, and CVaR, are both `relent.maximize`; optax trains through it.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import relent

rng = np.random.default_rng(0)
minority = rng.random(2000) < 0.1
x = rng.uniform(-2, 2, 2000)
y = np.where(minority, -0.5, 1.5) * x + 0.25 * rng.normal(size=2000)

RISKS = {
    "average": jnp.mean,
    "worst case, KL ≤ 0.1": lambda losses: relent.maximize(losses, 0.1).mean,
    # No weight may grow more than tenfold, which leaves the worst tenth of the losses.
    "CVaR, worst 10%": lambda losses: (
        relent.maximize(losses, jnp.inf, divergence=relent.Bounded(relent.KL(), 0, 10)).mean
    ),
}


def losses(line):
    return (line[0] * x + line[1] - y) ** 2


def train(risk, steps=300):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, steps))

    def step(carry, _):
        line, state = carry
        updates, state = optimizer.update(jax.grad(lambda line: risk(losses(line)))(line), state)
        return (optax.apply_updates(line, updates), state), None

    return jax.lax.scan(step, (jnp.zeros(2), optimizer.init(jnp.zeros(2))), length=steps)[0][0]


figure, ax = plt.subplots(figsize=(6.5, 4.2), layout="constrained")
ax.scatter(x, y, s=4, c=np.where(minority, "0.35", "0.75"))
print(f"{'trained on':<22}{'slope':>7}{'mean loss':>11}{'minority':>10}{'worst 10%':>11}")
for name, risk in RISKS.items():
    line = train(risk)
    errors = np.asarray(losses(line))
    print(
        f"{name:<22}{line[0]:7.2f}{errors.mean():11.2f}{errors[minority].mean():10.2f}{np.sort(errors)[-200:].mean():11.2f}"
    )
    ax.plot([-2, 2], line[0] * np.array([-2, 2]) + line[1], label=name, linewidth=2)
ax.set(xlabel="x", ylabel="y", title="Robust fits lean toward the minority (dark)")
ax.legend()
figure.savefig("robust_risk.png", dpi=120)
print("Saved robust_risk.png")
