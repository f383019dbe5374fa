"""Run seeded random problems, and fail if any is wrong or too many are refused.

python -m fuzz reweighting --count 20000
python -m fuzz gaussians projections --first 500 --count 100

Each module's `trial(seed)` gives a verdict and a description. Every hundred seeds share one program.
"""

import argparse
import collections
import gc
import importlib
import sys

import jax

MODULES = "reweighting", "gaussians", "projections"
MOST_REFUSED = 0.002


def run(name, seeds):
    """The count of each verdict. Problems that are wrong or refused are printed."""
    trial, counts = importlib.import_module(f"fuzz.{name}").trial, collections.Counter()
    for seed in seeds:
        verdict, description = trial(seed)
        counts[verdict] += 1
        if verdict in ("wrong", "refused"):
            print(f"{name} {seed} {verdict}: {description}", flush=True)
        if seed % 1000 == 999:
            # Each compiled program keeps hundreds of memory mappings, and Linux allows only so many.
            jax.clear_caches()
            gc.collect()
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("modules", nargs="*", default=MODULES, help=f"from {MODULES}")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2000, help="problems for each module")
    options = parser.parse_args()
    failed = False
    for name in options.modules:
        counts = run(name, range(options.first, options.first + options.count))
        print(f"{name}, JAX {jax.__version__}: {dict(counts)}", flush=True)
        resolvable = counts["right"] + counts["refused"]
        failed |= counts["wrong"] > 0 or counts["refused"] > MOST_REFUSED * resolvable or not counts["right"]
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
