"""Data, clocks and tables that the benchmarks share."""

import functools
import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

import gmm_jax as gj

Matrix = Float[np.ndarray, "rows dims"]
Work = Callable[[], Any]


@dataclass(frozen=True)
class Options:
    """``quick`` shrinks everything to a check that the benchmark runs."""

    quick: bool = False
    data: Path | None = None

    def file(self, name: str) -> Path | None:
        """A data set of the folder, if there is one. A folder that lacks it is reported."""
        if self.data is None or self.quick:
            return None
        if not (path := self.data.resolve() / f"{name}.csv").is_file():
            print(f"{self.data} lacks {path.name}.", file=sys.stderr)
            return None
        return path

    def table(
        self, name: str, rows: int, dims: int, k: int, apart: float = 1.0
    ) -> tuple[str, Matrix]:
        """A data set from the folder, or generated rows of about its shape."""
        if path := self.file(name):
            return name, gj.read_table(path).values
        return f"generated like {name}", clusters(rows, dims, k, apart=apart)[0]


def clusters(
    rows: int,
    dims: int,
    k: int,
    dtype: str = "float64",
    family: str = "full",
    apart: float = 3.0,
    seed: int = 0,
) -> tuple[Matrix, gj.Params]:
    """Rows from unit-width clusters, and a start near the truth, so no fitter's component dies."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(k, dims)) * apart
    x = centres[np.arange(rows) % k] + rng.normal(size=(rows, dims))
    covariances = {
        "full": lambda: np.tile(np.eye(dims), (k, 1, 1)),
        "tied": lambda: np.eye(dims)[None],
        "diag": lambda: np.ones((k, dims)),
        "spherical": lambda: np.ones(k),
    }[family]()
    means = centres + rng.normal(size=centres.shape) / 2
    start = gj.Params.from_moments(np.full(k, 1 / k), means, 2 * covariances)
    return rng.permutation(x).astype(dtype), start


def clock(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleave(contestants: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """Each one's median of the seconds that it reports, taking turns."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(repeats):
        for name, run in contestants.items():
            # Let the last library's worker threads stop spinning.
            time.sleep(0.12 * (repeats > 1))
            seconds[name].append(run())
    return {name: float(np.median(times)) for name, times in seconds.items()}


def race(ours: Work, theirs: Work, options: Options) -> dict[str, float]:
    """Seconds for our first call, our later calls, and the peer on its best number of threads."""
    from threadpoolctl import threadpool_limits

    def limited(threads: int | None) -> float:
        with threadpool_limits(threads):
            return clock(theirs)

    first, one = clock(ours), limited(1)
    every = one if options.quick else limited(None)
    if options.quick or one > 2:
        times = interleave({"ours": lambda: clock(ours)}, 1 if options.quick else 3)
        times["theirs"] = min(one, every)
    else:
        threads = 1 if one < every else None
        times = interleave({"ours": lambda: clock(ours), "theirs": lambda: limited(threads)}, 3)
    ratio = times["theirs"] / times["ours"]
    return {
        "first call s": first,
        "gmm-jax s": times["ours"],
        "peer s": times["theirs"],
        "×": ratio,
    }


@functools.cache
def product_rate(dtype: str) -> float:
    """The machine's limit in flops a second: the better of NumPy and JAX on a large product."""
    a = np.ones((2000, 2000), dtype)
    with jax.enable_x64():
        b, square = (
            jax.device_put(a),
            jax.jit(lambda m: jax.numpy.matmul(m, m, precision="highest")),
        )
        products = [lambda: square(b).block_until_ready(), lambda: a @ a]
        return 2 * len(a) ** 3 / min(clock(product) for product in products for _ in range(4))


def geometric_mean(values: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(values)))))


def cell(value: Any) -> str:
    if isinstance(value, float) and math.isfinite(value) and value:
        return f"{value:,.{max(2 - math.floor(math.log10(abs(value))), 0)}f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def show(title: str, rows: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Print a Markdown table, each row as it arrives."""
    print(f"\n### {title}\n")
    seen: list[Mapping[str, Any]] = []
    for row in rows:
        if not seen:
            print(f"| {' | '.join(row)} |\n|{'---|' * len(row)}")
        print(f"| {' | '.join(map(cell, row.values()))} |", flush=True)
        seen.append(row)
    return seen
