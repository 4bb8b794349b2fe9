"""Measure a solver's seconds, with compilation apart. No decision depends on what is measured."""

import time
from collections import Counter
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax.monitoring
import numpy as np

from gmm_jax.comparison.arena import Arena
from gmm_jax.core.params import Params
from gmm_jax.engine.driver import Watch
from gmm_jax.engine.runtime import pick
from gmm_jax.engine.tasks import Budget

# In estimated seconds.
PROBE = 0.15


class Stopwatch:
    """``seconds`` adds up each stage's time, and under "compile" that spent on compiling."""

    def __init__(self) -> None:
        self.seconds: dict[Any, float] = Counter()  # type: ignore[assignment]

    @contextmanager
    def timing(self, stage: Any) -> Generator[None]:
        spans: list[tuple[float, float]] = []

        def listen(event: str, start_time: float, end_time: float, **_: Any) -> None:
            if event.startswith("/jax/core/compile/"):
                spans.append((start_time, end_time))

        jax.monitoring.register_event_time_span_listener(listen)
        began = time.perf_counter()
        try:
            yield
        finally:
            elapsed, compiling, covered = time.perf_counter() - began, 0.0, 0.0
            jax.monitoring.unregister_event_time_span_listener(listen)
            # Spans nest, and overlap between threads.
            for start, end in sorted(spans):
                compiling += max(end - max(start, covered), 0)
                covered = max(covered, end)
            self.seconds["compile"] += compiling
            self.seconds[stage] += max(elapsed - compiling, 0)


def seconds_a_pass(arena: Arena, entrants: dict[str, tuple[Any, Params]]) -> dict[str, float]:
    """The cost of one run's pass while every lane and core is busy, for each (solver, starts).

    Solvers take turns and keep their best, so that a busy spell on the machine favours none.
    """
    schedule = arena.schedule
    step, lanes = schedule.step * schedule.width, np.arange(schedule.width * schedule.workers)
    passes = int(np.clip(PROBE / step, 2, min(max(arena.budget.max_passes, 2), 250)))
    probe = replace(arena, budget=Budget(passes, tol=0), watch=Watch())
    costs = dict.fromkeys(entrants, np.inf)
    for _ in range(3 if step < PROBE else 1):
        for name, (solver, points) in entrants.items():
            with (clock := Stopwatch()).timing("probe"):
                outcome = probe.solve(solver, pick(points, lanes % len(points.logits)))
            if outcome.interrupted:
                raise KeyboardInterrupt
            # Scoring the last point is a pass too.
            cost = float(clock.seconds["probe"] / (outcome.passes + 1).sum())
            costs[name] = min(costs[name], cost)
    return costs
