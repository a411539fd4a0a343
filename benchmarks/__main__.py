"""Run the benchmarks and print a Markdown table. Exit with status 1 if one fails its threshold."""

import argparse
import sys
import warnings
from importlib import import_module

from benchmarks import harness
from formulareg.runtime import compilation

BENCHMARK_MODULES = [
    "ols",
    "panels",
    "clusters",
    "levels",
    "glm",
    "categories",
    "smooths",
    "mixed",
    "selection",
    "shrinkage",
    "local",
    "lattice",
    "other",
    "shell",
    "everyday",
    "large",
    "sweep",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time formulareg beside its peers.")
    parser.add_argument(
        "groups", nargs="*", metavar="GROUP", help=f"of {', '.join(BENCHMARK_MODULES)}; default all"
    )
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    arguments = parser.parse_args()
    harness.NAME_FILTER = arguments.only
    # Use compiled code from the start, as a long-running process does. Cold starts have
    # separate benchmarks in shrinkage.py.
    compilation.JIT_THRESHOLD_STEPS = 0
    warnings.showwarning = lambda *_, **__: None  # the peers emit many warnings
    print("| workload | formulareg | peer | peer's time | speedup |\n|---|--:|---|--:|--:|")
    for module_name in arguments.groups or BENCHMARK_MODULES:
        import_module(f"benchmarks.{module_name}").run()
    if harness.FAILED_BENCHMARKS:
        sys.exit(f"Slower or larger than the threshold: {'; '.join(harness.FAILED_BENCHMARKS)}")
