"""Reweight samples that are spread over devices. Only a few sums cross between them.

Without accelerators this uses four virtual CPU devices. On several hosts, call
`jax.distributed.initialize()` first and change nothing else.
"""

import re

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import relent

jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.make_mesh((jax.device_count(),), ("samples",))
rows = NamedSharding(mesh, P("samples"))
values = jax.device_put(jax.random.normal(jax.random.key(0), (jax.device_count() * 250_000, 3)), rows)
target = jnp.array([0.5, 0.0, -0.25])

solve = jax.jit(relent.solve).lower(values, target).compile()
solution = solve(values, target)
print(solution)
print("The weights are sharded as", solution.weights.sharding.spec)
print(
    "Collectives in the program:", sorted(set(re.findall(r" (all-[a-z-]+?)(?:-start)?\(", solve.as_text())))
)


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=P("samples"), out_specs=P("samples"))
def mass_per_device(local_values):
    return relent.solve(local_values, target, axis_name="samples").weights.sum(keepdims=True)


print("With shard_map, each device holds this much of the mass:", mass_per_device(values))

figure, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
first = np.asarray(values)[:, 0]
ax.hist(first, 80, density=True, color="0.8", label="samples")
ax.hist(
    first,
    80,
    density=True,
    weights=np.asarray(solution.weights),
    histtype="step",
    label="reweighted to mean 0.5",
)
ax.set(xlabel="first column", ylabel="density")
ax.legend()
figure.savefig("sharded_samples.png", dpi=120)
print("Saved sharded_samples.png")
