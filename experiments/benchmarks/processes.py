"""Whole commands, from launch to exit."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import gmm_jax as gj
from experiments.benchmarks.harness import Options, clock, interleave, show

SCRIPT = """
import sys, pandas, sklearn.mixture
x = pandas.read_csv(sys.argv[1])
print(sklearn.mixture.GaussianMixture(2).fit(x).score(x))
"""


def _launch(*arguments: str, cache: str | None = None) -> float:
    """Seconds for one Python process, with the compilation cache ``cache`` or an empty one."""
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache or folder}
        run = partial(subprocess.run, cwd=folder, env=env, check=True, capture_output=True)
        return clock(lambda: run([sys.executable, *arguments]))


def startup(options: Options) -> None:
    faithful, iris = str(gj.dataset("faithful")), str(gj.dataset("iris"))
    commands = {"fit faithful.csv -k 2": ["fit", faithful, "-k", "2"]}
    if not options.quick:
        commands |= {"select iris.csv": ["select", iris], "compare": ["compare"]}
    if ccpp := options.file("ccpp"):
        sizes = "-k 10 --seeds 32"
        commands[f"compare ccpp.csv {sizes}"] = ["compare", str(ccpp), *sizes.split()]

    def rows() -> Iterator[dict[str, Any]]:
        for name, arguments in commands.items():
            with tempfile.TemporaryDirectory() as cache:
                ours = partial(_launch, "-m", "gmm_jax", *arguments)
                first = ours(cache=cache)
                if arguments[0] != "fit":
                    times = {"first ever s": first, "later s": ours(cache=cache), "script s": "–"}
                else:
                    script = partial(_launch, "-c", SCRIPT, faithful)
                    turns = {
                        "first ever s": ours,
                        "later s": partial(ours, cache=cache),
                        "script s": script,
                    }
                    times = dict(interleave(turns, 1 if options.quick else 5))
            yield {"gmm-jax": name} | times

    show("Whole commands, beside a script with pandas and scikit-learn", rows())
