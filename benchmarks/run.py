"""Time relent beside its peers and write Markdown tables.

python -m benchmarks.run                        every suite
python -m benchmarks.run scalar many.float64    a suite, and one table of another
python -m benchmarks.run --device gpu --out gpu.md
"""

import argparse
import importlib
import pkgutil
import platform
import re
from pathlib import Path

import jax

from benchmarks import suites


def hardware():
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        models = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
        name = f"{len(models)} cores of {models[0]}" if models else platform.processor()
    return f"{name}, JAX {jax.__version__}, Python {platform.python_version()}"


def table_lines(table):
    yield f"\n### {table.__doc__.strip().splitlines()[0].rstrip('.')}\n"
    columns = None
    for row in table():
        if columns is None:
            columns = list(row)
            yield "| " + " | ".join(columns) + " |"
            yield "|" + "---|" * len(columns)
        yield "| " + " | ".join(str(row.get(column, "")) for column in columns) + " |"


def main():
    known = [module.name for module in pkgutil.iter_modules(suites.__path__) if module.name[0] != "_"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=known, help=f"suite or suite.table, from {known}")
    parser.add_argument("--device", choices=["cpu", "gpu", "tpu"], help="default: the best that JAX has")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/latest.md"))
    options = parser.parse_args()
    if options.device:
        jax.config.update("jax_platforms", "cuda,cpu" if options.device == "gpu" else options.device)
    jax.config.update("jax_enable_x64", True)

    tables = []
    for name in options.suites:
        suite, _, only = name.partition(".")
        if suite not in known:
            parser.error(f"no suite {suite!r}; choose from {known}")
        offered = {t.__name__: t for t in importlib.import_module(f"benchmarks.suites.{suite}").TABLES}
        if only and only not in offered:
            parser.error(f"no table {only!r} in {suite}; choose from {list(offered)}")
        tables += [offered[only]] if only else offered.values()

    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("w") as file:
        for lines in ([f"Hardware: {hardware()}"], *map(table_lines, tables)):
            for line in lines:
                print(line, flush=True)
                print(line, file=file, flush=True)


if __name__ == "__main__":
    main()
