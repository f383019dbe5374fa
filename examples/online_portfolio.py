"""Rebalance five stocks every month by mirror descent, freely and under limits.

The prices are the monthly closes from Yahoo Finance that matplotlib ships. Trading costs are ignored.
Needs matplotlib and pandas. Writes online_portfolio.png.
"""

import jax.numpy as jnp
import matplotlib.cbook
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from relent import bregman, online

STOCKS = ["IBM", "XRX", "AAPL", "MSFT", "ADBE"]


def negative_log_growth(portfolio, relatives):
    return -jnp.log(portfolio @ relatives)


def main():
    path = matplotlib.cbook.get_sample_data("Stocks.csv", asfileobj=False)
    prices = pd.read_csv(path, comment="#", index_col="Date", parse_dates=True)[STOCKS].dropna()
    relatives = (prices / prices.shift()).dropna()
    even = np.full(len(STOCKS), 1 / len(STOCKS))

    # Fully invested, at least 30% in the two hardware makers, and at most 30% in any one stock.
    mandate = bregman.Polytope([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]], [1, 0.3], [1, np.inf], box=(0, 0.3))
    learners = {
        "mirror descent": online.mirror_descent(0.2, bregman.NegativeEntropy(), bregman.Simplex()),
        "mirror descent under limits": online.mirror_descent(0.2, bregman.NegativeEntropy(), mandate),
    }
    traces = {
        name: online.play(learner, relatives, loss_fn=negative_log_growth, start=even)
        for name, learner in learners.items()
    }
    wealth = {name: np.exp(-np.cumsum(trace.values)) for name, trace in traces.items()}
    wealth["buy and hold"] = relatives.cumprod().to_numpy() @ even

    figure, axes = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
    for name, path in wealth.items():
        print(f"{name:28} turns 1 into {path[-1]:6.1f} over {len(path)} months")
        axes[0].semilogy(relatives.index, path, label=name)
    axes[0].set(title="Wealth")
    axes[0].legend(frameon=False)
    for axis, (name, trace) in zip(axes[1:], traces.items(), strict=True):
        axis.stackplot(
            relatives.index, np.asarray(trace.iterates).T, labels=STOCKS, colors=plt.cm.Set2.colors
        )
        axis.set(title=f"Holdings: {name}", ylim=(0, 1), xmargin=0)
    axes[2].legend(loc="center left", bbox_to_anchor=(1, 0.5), reverse=True, frameon=False)
    figure.savefig("online_portfolio.png", dpi=130)


if __name__ == "__main__":
    main()
