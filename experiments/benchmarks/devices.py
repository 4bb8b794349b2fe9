"""Whole calls as gmm-jax places them, beside the same calls held to the machine's CPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import gmm_jax as gj
from experiments.benchmarks.harness import Options, Work, clock, clusters, interleave, show


def cases(options: Options) -> Iterator[tuple[str, Work]]:
    yield "fit, Old Faithful", partial(gj.fit, gj.read_table(gj.dataset("faithful")), 2)
    if options.quick:
        return
    steps = partial(gj.fit, solver="em", max_passes=100, tol=0)
    x, start = clusters(1_000_000, 16, 32, apart=0.7)
    yield "fit, 1,000,000 × 16, K = 32", partial(gj.fit, x, 32)
    yield "100 EM steps, the same", partial(steps, x, init=start)
    yield "score_samples, the same", partial(steps(x[:500], init=start).score_samples, x)
    x, start = clusters(100_000, 7, 5, apart=1.5)
    yield "fit, 100,000 × 7, K = 5", partial(gj.fit, x, 5)
    gaps = np.where(np.random.default_rng(0).random(x.shape) < 0.05, np.nan, x)
    yield "100 EM steps, the same with 5% missing", partial(steps, gaps, init=start)
    x = clusters(10_000, 5, 10, apart=1)[0]
    many = partial(steps, x, 10, init="random-rows", seeds=256)
    yield "100 EM steps from 256 starts, 10,000 × 5, K = 10", many


def _measure(name: str, work: Work) -> dict[str, Any]:
    ways = {"placed": work, "CPU": jax.default_device("cpu")(work)}
    first = {f"first call s, {way}": clock(run) for way, run in ways.items()}
    later = interleave({way: partial(clock, run) for way, run in ways.items()}, 3)
    times = {f"later ms, {way}": 1e3 * seconds for way, seconds in later.items()}
    return {"work": name} | first | times | {"×": later["CPU"] / later["placed"]}


def devices(options: Options) -> None:
    if jax.default_backend() == "cpu":
        print("\nJAX sees no accelerator, so `devices` is left out.")
        return
    show("With an accelerator, and without", (_measure(*case) for case in cases(options)))
