"""The cost of one EM iteration, beside every peer."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

from experiments.benchmarks import peers
from experiments.benchmarks.harness import (
    Options,
    clusters,
    geometric_mean,
    interleave,
    product_rate,
    show,
)

HEADLINE = [(131072, 2, 8), (131072, 8, 16), (65536, 16, 32), (32768, 32, 16)]
SHAPES = [
    (10_000, 1, 1, "full"), (10_000, 3, 2, "full"), (20_000, 2, 512, "full"),
    (20_000, 24, 3, "full"), (10_000, 64, 8, "full"), (10_000, 128, 4, "full"),
    (10_000, 100, 30, "full"), (10_000, 256, 6, "full"),
    (10_000, 5, 4, "tied"), (10_000, 20, 200, "tied"), (10_000, 256, 2, "tied"),
    (10_000, 2, 2, "diag"), (20_000, 256, 2, "diag"), (10_000, 64, 512, "diag"),
    (10_000, 256, 5, "spherical"),
    (30_000, 7, 100, "spherical"), (10_000, 256, 16, "spherical"),
    (10_000, 100, 2, "spherical"), (10_000, 256, 300, "spherical"), (10_000, 200, 2, "full"),
]  # fmt: skip
LARGE = [
    (1_000_000, 8, 16, "full"), (200_000, 64, 32, "full"), (200_000, 2, 256, "full"),
    (50_000, 64, 128, "diag"),
]  # fmt: skip
FEW = 2
# Who runs on a GPU, and for how many iterations. There a call's set-up is worth hundreds of them.
ON_A_GPU = {"gmm-jax": 1000, "gmmx": 200, "pomegranate/gpu": 10}


def _per_iteration(run: peers.Runner, many: int) -> float:
    """The slope between a short run and a long one, which leaves out each library's set-up.

    Some peers stop by themselves at an exact optimum. The long run is kept short for that reason,
    and if one does stop, it only looks faster.
    """
    for _ in range(10):
        if (extra := run(FEW + many)[0] - run(FEW)[0]) > 0:
            return extra / many
    raise RuntimeError("the long run was never the slower, so the machine is too noisy to time")


def measure(
    rows: int, dims: int, k: int, family: str, dtype: str, options: Options,
    lengths: dict[str, int],
) -> dict[str, Any]:  # fmt: skip
    """Beside the peers in ``lengths``, for so many iterations each, or else beside all."""
    rivals = {name: make for name, make in peers.PEERS.items() if name in lengths} or peers.PEERS
    # Overlap stays the same in any dimension, so EM has work to do.
    x, start = clusters(
        rows, dims, k, dtype, family, apart=min(3, 3 * k ** (1 / dims) / dims**0.5 / 1.5)
    )
    us = peers.ours(x, start, family)
    first, (again, score) = us(FEW)[0], us(FEW)
    row: dict[str, Any] = {"rows": rows, "D": dims, "K": k, "family": family, "dtype": dtype}
    row |= dict.fromkeys((name.split("/")[0] for name in rivals), "–")

    runners, probes = {"gmm-jax": us}, {"gmm-jax": again / (FEW + 1)}
    for name, make in rivals.items():
        try:
            if (run := make(x, start, family)) is None:
                continue
            seconds, theirs = run(FEW)
        except (ImportError, RuntimeError, ValueError) as error:
            row[name.split("/")[0]] = "absent" if isinstance(error, ImportError) else "fails"
            continue
        if not abs(theirs() - score()) < (1e-6 if dtype == "float64" else 1e-3) * max(
            abs(score()), 1
        ):
            row[name.split("/")[0]] = f"differs by {theirs() - score():.1e}"
            continue
        runners[name], probes[name] = run, (run(FEW)[0] if name == "gmmx" else seconds) / FEW

    timers = {}
    for name, run in runners.items():
        many = int(min(max(0.4 / max(probes[name], 1e-4), 3), 200 if run is us else 20))
        many = 2 if options.quick else lengths.get(name, many)
        if name == "gmmx":
            run(FEW + many)
        timers[name] = partial(_per_iteration, run, many)
    # One measurement will do for a peer that is far from being the fastest, or else the probe.
    fastest = min((probes[name] for name in runners if name != "gmm-jax"), default=0)
    slow = {name for name in runners if name != "gmm-jax" and probes[name] > 4 * fastest}
    times = {name: probes[name] if probes[name] > 1 else timers[name]() for name in slow}
    close = {name: timer for name, timer in timers.items() if name not in slow}
    times |= interleave(close, 1 if options.quick else 3)
    ours = times.pop("gmm-jax")
    for name in sorted(times, key=times.__getitem__, reverse=True):
        row[name.split("/")[0]] = 1e3 * times[name]
    # Scoring and summing are each one product with the distinct terms of [1, x, xxᵀ].
    terms = {
        "full": k * (dims + 1) * (dims + 2) / 2,
        "tied": k * (dims + 1) + dims * (dims + 1) / 2,
        "diag": k * (2 * dims + 1),
        "spherical": k * (dims + 2),
    }
    flops = 4 * rows * terms[family]
    return row | {
        "gmm-jax": 1e3 * ours,
        "× fastest": min(times.values(), default=float("nan")) / ours,
        "of limit": f"{flops / ours / product_rate(dtype):.0%}",
        "compile s": max(first - again, 0.0),
    }


def _table(title: str, shapes: list[Any], options: Options, lengths: Any = None) -> None:
    def rows() -> Iterator[dict[str, Any]]:
        for shape in [(4096, *shapes[0][1:])] if options.quick else shapes:
            for dtype in ("float64", "float32"):
                yield measure(*shape, dtype, options, lengths or {})

    ratios = [row["× fastest"] for row in show(title, rows())]
    print(f"\nGeometric mean {geometric_mean(ratios):.1f}×, least {min(ratios):.1f}×.")


def iteration(options: Options) -> None:
    _table("One EM iteration, in ms", [(*shape, "full") for shape in HEADLINE], options)


def shapes(options: Options) -> None:
    _table("One EM iteration on other shapes, in ms", SHAPES, options)


def gpu(options: Options) -> None:
    if jax.default_backend() != "gpu":
        print("\nJAX sees no GPU, so `gpu` is left out.")
        return
    cases = [(*shape, "full") for shape in HEADLINE] + LARGE
    _table("One EM iteration on the GPU, in ms", cases, options, ON_A_GPU)


def skipping(options: Options) -> None:
    """One shape with its clusters heaped up, where nothing can be skipped, and spread out."""

    def rows() -> Iterator[dict[str, Any]]:
        shapes = [(200_000, 2, 512), (200_000, 3, 256), (200_000, 4, 128)]
        for size, dims, k in [(4096, 2, 8)] if options.quick else shapes:
            spreads = {"heaped ms": 1, "spread ms": 3 * k ** (1 / dims)}
            runners = {
                name: peers.ours(*clusters(size, dims, k, apart=apart), "full")
                for name, apart in spreads.items()
            }
            for run in runners.values():
                run(FEW)
            times = interleave({n: partial(_per_iteration, r, 10) for n, r in runners.items()}, 3)
            yield {"rows": size, "D": dims, "K": k} | {n: 1e3 * t for n, t in times.items()}

    show("One EM iteration with many components", rows())


def gradient(options: Options) -> None:
    def rows() -> Iterator[dict[str, Any]]:
        for size, dims, k in [(4096, 2, 8)] if options.quick else HEADLINE:
            x, start = clusters(size, dims, k)
            runners = {
                solver: peers.ours(x, start, "full", solver) for solver in ("em", "adam", "qn2")
            }
            for run in runners.values():
                run(FEW)
            times = interleave(
                {s: partial(_per_iteration, run, 50) for s, run in runners.items()}, 5
            )
            ratios = {f"{solver} ÷ em": times[solver] / times["em"] for solver in ("adam", "qn2")}
            yield {"rows": size, "D": dims, "K": k, "em ms": 1e3 * times["em"]} | ratios

    show("A step of another solver", rows())
