"""Did job training raise earnings? Balance a survey sample to the trainees, then bootstrap the effect.

The data are LaLonde's NSW experiment and the CPS, as prepared by Dehejia and Wahba.
"""

import jax
import jax.numpy as jnp
import numpy as np
from causaldata import cps_mixtape, nsw_mixtape

import relent

RESAMPLES = 200


def covariates(people):
    table = people[["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]].astype(float)
    return table.assign(u74=table.re74 == 0, u75=table.re75 == 0, age2=table.age**2, educ2=table.educ**2)


experiment = nsw_mixtape.load_pandas().data
treated, survey = experiment[experiment.treat == 1], cps_mixtape.load_pandas().data
values, treated_values = covariates(survey), covariates(treated)

target = treated_values.mean()
solution = relent.solve(values, target)
report = relent.report(values, solution, target)
print(report)
effect = treated.re78.mean() - np.dot(solution.weights, survey.re78)


def draw_counts(key, size):
    return jnp.bincount(jax.random.randint(key, (size,), 0, size), length=size)


@jax.jit
@jax.vmap
def resampled_effect(key):
    """A resample is a set of counts, which serve as base weights."""
    keys = jax.random.split(key)
    shares, counts = draw_counts(keys[0], len(treated)) / len(treated), draw_counts(keys[1], len(survey))
    again = relent.solve(values, shares @ treated_values.to_numpy(float), base_weights=counts, init=solution)
    return shares @ treated.re78.to_numpy() - again.weights @ survey.re78.to_numpy(), again.ok


effects, ok = resampled_effect(jax.random.split(jax.random.key(0), RESAMPLES))
low, high = np.quantile(effects[ok], [0.025, 0.975])
benchmark = treated.re78.mean() - experiment[experiment.treat == 0].re78.mean()
print(f"\nUnadjusted difference in 1978 earnings: {treated.re78.mean() - survey.re78.mean():,.0f} dollars")
print(f"After balancing: {effect:,.0f}, 95% interval {low:,.0f} to {high:,.0f} from {ok.sum()} resamples")
print(f"The randomized experiment: {benchmark:,.0f}")

report.plot().figure.savefig("entropy_balancing.png", dpi=120)
print("Saved entropy_balancing.png")
