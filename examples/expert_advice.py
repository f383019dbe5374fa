"""Prediction with expert advice: regret beside its bound, for two geometries and two kinds of descent.

Each of 200 experts errs with its own probability. One is best in the first third and then fails, and
another takes over. Needs matplotlib. Writes expert_advice.png.
"""

import matplotlib.pyplot as plt
import numpy as np

from relent import bregman, online

ROUNDS, EXPERTS = 6000, 200


def mistakes():
    random = np.random.default_rng(0)
    chance = np.tile(random.uniform(0.45, 0.55, EXPERTS), (ROUNDS, 1))
    chance[: ROUNDS // 3, :2], chance[ROUNDS // 3 :, :2] = [0.2, 0.5], [0.6, 0.3]
    return random.random(chance.shape) < chance


def main():
    losses = mistakes()
    # Each step minimizes the worst case of its own bound, for losses of 0 or 1.
    geometries = {
        "entropy": (np.sqrt(2 * np.log(EXPERTS) / ROUNDS), bregman.NegativeEntropy()),
        "Euclidean": (np.sqrt(1 / (EXPERTS * ROUNDS)), bregman.Euclidean()),
    }
    learners = {
        f"{name}, {kind}": online.mirror_descent(*geometry, bregman.Simplex(), lazy=kind == "lazy")
        for name, geometry in geometries.items()
        for kind in ("agile", "lazy")
    }
    learners["entropy, self-tuning"] = online.ftrl(None, bregman.NegativeEntropy(), bregman.Simplex())

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    for name, learner in learners.items():
        trace = online.play(learner, losses)
        best = trace.best_in_hindsight
        print(f"{name:21} regret {trace.regret(best):7.1f}   bound {trace.bound(best):6.1f}")
        if name == "entropy, lazy":
            continue  # For entropy on the simplex the two kinds play the same points.
        (line,) = left.plot(
            trace.regret(best, cumulative=True), label=name.replace("entropy, agile", "entropy, either")
        )
        left.plot(trace.bound(best, cumulative=True), ":", color=line.get_color())
        right.plot(trace.iterates @ best, color=line.get_color())
    left.set(xlabel="round", title="Regret against the best expert (dotted: its bound)")
    right.set(xlabel="round", title="Weight on that expert")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig("expert_advice.png", dpi=130)


if __name__ == "__main__":
    main()
