"""Fit a Gaussian mixture whose weights live on the simplex, beside ordinary parameters.

`optax.partition` gives the weights to mirror descent and the rest to Adam. There is no softmax: the
weights are the parameters. Needs matplotlib. Writes mixture_weights.png.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

from relent import bregman, online

WEIGHTS, MEANS, SCALES = np.array([0.6, 0.3, 0.1]), np.array([-2.0, 1.0, 4.0]), np.array([0.7, 0.5, 0.4])


def density(params, x):
    parts = jax.scipy.stats.norm.pdf(x[:, None], params["means"][None], jnp.exp(params["log_scales"])[None])
    return parts @ params["weights"]


def main():
    random = np.random.default_rng(0)
    component = random.choice(3, 4000, p=WEIGHTS)
    samples = random.normal(MEANS[component], SCALES[component])

    optimizer = optax.partition(
        {
            "simplex": online.mirror_descent(0.05, bregman.NegativeEntropy(), bregman.Simplex()),
            "free": optax.adam(0.03),
        },
        {"weights": "simplex", "means": "free", "log_scales": "free"},
    )

    def step(carry, _):
        params, state = carry
        gradient = jax.grad(lambda params: -jnp.mean(jnp.log(density(params, samples))))(params)
        updates, state = optimizer.update(gradient, state, params)
        return (optax.apply_updates(params, updates), state), params["weights"]

    params = {"weights": jnp.full(3, 1 / 3), "means": jnp.array([-1.0, 0.5, 2.5]), "log_scales": jnp.zeros(3)}
    (params, _), path = jax.lax.scan(step, (params, optimizer.init(params)), length=300)
    with np.printoptions(precision=3):
        print("weights", np.asarray(params["weights"]), "true", WEIGHTS)
        print("means  ", np.asarray(params["means"]), "true", MEANS)
    print(f"the weights never left the simplex by more than {np.abs(path.sum(1) - 1).max():.0e}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    grid = np.linspace(-5, 6, 400)
    left.hist(samples, 80, density=True, color="lightgray")
    left.plot(grid, density(params, grid))
    left.set(title="Samples and the fitted density")
    right.plot(path)
    right.hlines(WEIGHTS, 0, len(path), "gray", ":")
    right.set(xlabel="step", title="Mixture weights (dotted: true)")
    figure.savefig("mixture_weights.png", dpi=130)


if __name__ == "__main__":
    main()
