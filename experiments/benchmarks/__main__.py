"""Run benchmarks by name, or all of them."""

import argparse
import importlib
import os
import platform
import warnings
from importlib import metadata
from pathlib import Path

import jax

from experiments.benchmarks.harness import Options

# Each benchmark is the function of its name, in this module.
BENCHMARKS = {
    "iteration": "iteration",
    "shapes": "iteration",
    "gpu": "iteration",
    "devices": "devices",
    "skipping": "iteration",
    "gradient": "iteration",
    "seeds": "batches",
    "groups": "batches",
    "deadlock": "batches",
    "optima": "quality",
    "small": "quality",
    "convergence": "quality",
    "selection": "quality",
    "startup": "processes",
    "survey": "survey",
    "scale": "scale",
    "agreement": "agreement",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--data", type=Path, help="a folder of CSV files such as ccpp.csv")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"unknown benchmark: {', '.join(sorted(unknown))}")
    if args.data is not None and not args.data.is_dir():
        parser.error(f"{args.data} is not a folder")
    # The peers warn that a fixed number of iterations has not converged.
    warnings.simplefilter("ignore")
    installed = {d.name.lower(): d.version for d in metadata.distributions()}
    names = "gmm-jax", "jax", "scikit-learn", "gmmx", "pomegranate", "torch"
    machine = f"{platform.machine()}, {os.cpu_count()} cores, {jax.devices()[0].device_kind}"
    print(f"{machine}, Python {platform.python_version()}")
    print(", ".join(f"{name} {installed.get(name, 'absent')}" for name in names))
    for name in args.names or BENCHMARKS:
        module = importlib.import_module(f"experiments.benchmarks.{BENCHMARKS[name]}")
        getattr(module, name)(Options(args.quick, args.data))


if __name__ == "__main__":
    main()
