"""Tilt N(1, 1) by the reward R(x) = −x², exactly and from samples.

Plots the log-partition function ψ, its conjugate ψ*, and the density of least divergence whose
expected reward is −0.5. Needs matplotlib. Writes quadratic_gaussian.png.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import relent
from relent import gaussian

BASE, REWARD, TARGET = gaussian.Gaussian([1.0], [[1.0]]), gaussian.Quadratic([[-1.0]]), -0.5


def main():
    samples = BASE.sample(jax.random.key(0), 50_000)
    rewards = REWARD(samples)
    exact, sampled = gaussian.solve(BASE, REWARD, TARGET), relent.solve(rewards, TARGET)
    print(f"multiplier: exact {exact.multiplier:.4f}, sampled {sampled.multiplier:.4f}")
    print(f"divergence: exact {exact.divergence:.4f}, sampled {sampled.divergence:.4f}")

    figure, panels = plt.subplots(1, 3, figsize=(10, 3), layout="constrained")
    curves = [
        (gaussian.log_partition, relent.log_partition, jnp.linspace(-0.2, 3, 121), "multiplier λ", "ψ(λ)"),
        (gaussian.rate_function, relent.rate_function, jnp.linspace(-5, -0.05, 121), "target c", "ψ*(c)"),
    ]
    for axes, (closed_form, estimate, grid, across, up) in zip(panels, curves, strict=False):
        axes.plot(grid, jax.vmap(closed_form, (None, None, 0))(BASE, REWARD, grid), label="exact")
        axes.plot(grid[::10], jax.vmap(estimate, (None, 0))(rewards, grid[::10]), "o", label="sampled")
        axes.set(xlabel=across, ylabel=up)
    x = jnp.linspace(-2.5, 4, 200)[:, None]
    panels[2].plot(x, jnp.exp(exact.policy.log_prob(x)), label="exact")
    heights, edges = np.histogram(samples[:, 0], 50, (-2.5, 4), weights=sampled.weights, density=True)
    panels[2].stairs(heights, edges, fill=True, alpha=0.6, label="sampled")
    panels[2].plot(x, jnp.exp(BASE.log_prob(x)), "k:", label="base")
    panels[2].set(xlabel="x", ylabel=f"density for c = {TARGET}")
    for axes in panels:
        axes.legend()
    figure.savefig("quadratic_gaussian.png", dpi=100)
    print("Saved quadratic_gaussian.png")
    if not np.allclose(
        [sampled.multiplier, sampled.divergence], [exact.multiplier, exact.divergence], rtol=0.03
    ):
        sys.exit("The sampled answer is not the exact one.")


if __name__ == "__main__":
    main()
