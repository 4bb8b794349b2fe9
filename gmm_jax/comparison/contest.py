"""The stages of a comparison, kept so that Ctrl-C at any of them still leaves a study."""

__lazy_modules__ = ["pandas"]

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gmm_jax.comparison import heldout, tables, tuning
from gmm_jax.comparison.arena import Arena, record_of
from gmm_jax.comparison.study import Study
from gmm_jax.comparison.timing import Stopwatch, seconds_a_pass
from gmm_jax.core.params import Params
from gmm_jax.data import sampling
from gmm_jax.data.checks import Dataset
from gmm_jax.engine.driver import Outcome, Watch
from gmm_jax.engine.runtime import cores, pick, precision, spread
from gmm_jax.engine.tasks import Budget
from gmm_jax.fitting.endings import ENDINGS, in_data_units, in_stable_order, to_fit

PLOTTED_ROWS = 4000
PLOTTED_CELLS = 2**20
STAGES = ("compile", "tuning", "runs", "held_out")


class Contest:
    def __init__(self, arena: Arena, solvers: dict[str, Any], seeds: int, notes: list[str]) -> None:
        self.arena, self.solvers, self.seeds, self.notes = arena, dict(solvers), seeds, list(notes)
        self.points = arena.starts(range(seeds))
        self.clocks = {name: Stopwatch() for name in solvers}
        self.outcomes: dict[str, Outcome] = {}
        self.costs: dict[str, float] = {}
        self.trials: list[dict[str, Any]] = []
        self.scores: list[dict[str, Any]] = []
        self.split: dict[str, Any] | None = None
        self.interrupted = False

    def hold(self, held_out: float, model: dict[str, Any]) -> None:
        try:
            self._rehearse()
            for name in self.solvers:
                if tuning.is_tunable(self.solvers[name]):
                    self._tune(name)
                self._run(name)
            self._time()
            if held_out:
                self._hold_out(held_out, model)
        except KeyboardInterrupt:
            if not self.outcomes or self.arena.problem.ground.source.distributed:
                raise
            self.interrupted = True
            stage = self.arena.watch.progress.stage
            self.notes.append(f"Interrupted while {stage}. These are the results up to then.")

    @contextmanager
    def _stage(self, name: str, stage: str, doing: str) -> Generator[None]:
        self.arena.watch.progress.stage = f"{doing} {name}"
        with self.clocks[name].timing(stage):
            yield

    def _rehearse(self) -> None:
        """One pass of each solver, so that one that cannot run here fails before long work.
        Compiling leaves cores idle, so they go side by side."""
        arena = replace(self.arena, budget=Budget(0), watch=Watch(self.arena.watch.progress))

        def rehearse(name: str) -> None:
            solver = self.solvers[name]
            solver = tuning.with_rate(solver, 0.1) if tuning.is_tunable(solver) else solver
            with self._stage(name, "compile", "compiling"):
                if arena.solve(solver, pick(self.points, [0])).interrupted:
                    raise KeyboardInterrupt

        with precision():
            threads = cores() if arena.problem.ground.source.is_local else 1
            spread(rehearse, list(self.solvers), threads)

    def _tune(self, name: str) -> None:
        arena = self.arena
        with self._stage(name, "tuning", "tuning"):
            if arena.problem.fixed is None:
                points = arena.afresh().starts(tuning.RUNS)
            else:
                points = pick(self.points, slice(len(tuning.RUNS)))
                self.notes.append(f"{name} was tuned on the given starts, as fixed= needs them.")
            rows = tuning.tune(arena, name, self.solvers[name], points)
        self.trials += rows
        best = next(row for row in rows if row["chosen"])
        self.solvers[name] = tuning.with_rate(self.solvers[name], best["rate"])
        if best["rate"] in (tuning.RATES[0], tuning.RATES[-1]) and best["score"]:
            self.notes.append(
                f"The best learning rate for {name}, {best['rate']:g}, is at an end of those "
                "tried. One beyond it may do better."
            )

    def _run(self, name: str) -> None:
        with self._stage(name, "runs", "running"):
            self.outcomes[name] = outcome = self.arena.solve(self.solvers[name], self.points)
        if outcome.interrupted:
            raise KeyboardInterrupt

    def _time(self) -> None:
        self.arena.watch.progress.stage = "timing the solvers"
        entrants = {
            name: (self.solvers[name], pick(self.points, run.sound | ~run.sound.any()))
            for name, run in self.outcomes.items()
        }
        self.costs = seconds_a_pass(self.arena, entrants)

    def _hold_out(self, share: float, model: dict[str, Any]) -> None:
        self.arena.watch.progress.stage = "holding rows out from a single Gaussian"
        fixed = self.arena.problem.fixed is not None
        try:
            # Given starts may have been fitted to the rows that are held out.
            split = heldout.Split(self.arena if fixed else self.arena.afresh(), share, model)
        except ValueError as error:
            cause = str(error).rstrip(".")
            self.notes.append(f"There is no held-out likelihood: after the split, {cause}.")
            return
        if fixed:
            self.notes.append(
                "The held-out fits use the given starts, as fixed= needs them. If those were "
                "fitted to these rows, the held-out figures are too high."
            )
        self.split = split.rows | {"single_gaussian": split.baseline()}
        for name, solver in self.solvers.items():
            with self._stage(name, "held_out", "holding rows out from"):
                self.scores += split.scored(name, solver, self.seeds)

    def study(self, settings: dict[str, Any], ordered: bool) -> Study:
        problem = self.arena.problem
        costs: list[dict[str, Any]] = []
        for name, outcome in self.outcomes.items():
            seconds = self.clocks[name].seconds
            cost = self.costs.get(name, seconds["runs"] / (outcome.passes + 1).sum())
            stages = {f"{stage}_seconds": float(seconds[stage]) for stage in STAGES}
            costs.append({"solver": name, "seconds_a_pass": cost, **stages})
        records = {name: record_of(problem, outcome) for name, outcome in self.outcomes.items()}
        runs = tables.run_table(
            {name: in_data_units(problem, outcome) for name, outcome in self.outcomes.items()},
            records,
            {row["solver"]: row["seconds_a_pass"] for row in costs},
            number_starts(self.points),
            self.arena.margin,
        )
        top = runs.sort_values(["sound", "objective"], ascending=False, kind="stable").iloc[0]
        best = to_fit(problem, self.outcomes[top.solver], int(top.seed), top.solver, ordered)
        notes = [note for note in best.notes if note not in ENDINGS.values()]
        from_k_means = settings["init"] == "kmeans++" and problem.ground.data.labels is None
        return Study(
            runs=runs,
            traces={name: record.trace for name, record in records.items()},
            costs=pd.DataFrame(costs),
            tuning=pd.DataFrame(self.trials, columns=tuning.COLUMNS),
            held_out=pd.DataFrame(self.scores, columns=heldout.COLUMNS),
            best=best,
            sample=plotted_rows(problem.ground.data),
            settings=settings | {"split": self.split, "interrupted": self.interrupted},
            notes=(*self.notes, *notes, *tables.cautions(runs, from_k_means)),
        )


def number_starts(points: Params) -> list[int]:
    """For each start, the first run that has the same one, in any order of components."""
    first: dict[bytes, int] = {}
    ordered = in_stable_order(points)
    starts = (pick(ordered, run) for run in range(len(points.logits)))
    cells = (np.r_[p.weights, p.means.ravel(), p.scales.ravel()].round(6) + 0.0 for p in starts)
    return [first.setdefault(start.tobytes(), run) for run, start in enumerate(cells)]


def plotted_rows(data: Dataset) -> np.ndarray:
    """A bounded sample, drawn in proportion to any weights."""
    length, dims = data.values.shape
    size = min(PLOTTED_ROWS, PLOTTED_CELLS // dims)
    if data.weights is None and length <= size:
        return np.array(data.values, float)
    return np.asarray(sampling.in_proportion(data.values, data.weights, size), float)
