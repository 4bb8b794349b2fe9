"""Separate fits to part of the rows, scored on the rest beside a single Gaussian."""

from dataclasses import replace
from typing import Any

import numpy as np

from gmm_jax.comparison.arena import Arena
from gmm_jax.core import density
from gmm_jax.data import blocks, checks, sampling
from gmm_jax.engine.runtime import pick
from gmm_jax.engine.tasks import Budget
from gmm_jax.fitting.ground import sample_size
from gmm_jax.fitting.problem import Problem
from gmm_jax.fitting.scoring import score
from gmm_jax.solvers import EM

RUNS = 8
COLUMNS = ["solver", "seed", "status", "trained", "held_out"]


class Split:
    """A seeded split of the rows, or of a bounded sample of them if there are many."""

    def __init__(self, arena: Arena, share: float, options: dict[str, Any]) -> None:
        problem, data = arena.problem, arena.problem.ground.data
        size, length = sample_size(data, problem.k), len(data.values)
        index, weights = sampling.chosen_rows(data, size)
        x = blocks.take(data.values, index)
        used = np.flatnonzero((weights > 0) & ~np.isnan(x).all(1))
        order = np.random.default_rng([arena.seed, 0, 1]).permutation(used)
        test, train = map(np.sort, np.split(order, [round(share * len(order))]))
        if not len(test) or not len(train):
            raise ValueError(f"{len(used)} rows are too few to split")
        self.rows = {"trained": len(train), "held_out": len(test)}
        self.table, self.weights = replace(data.table, values=x[test], extras={}), weights[test]

        plain = data.weights is None and (weights == 1).all()
        labels = None if data.labels is None else data.labels[index[train]]
        table = replace(data.table, values=x)
        part = checks.part_of(table, train, None if plain else weights[train], labels)
        smaller = Problem.of(part, problem.k, **options)
        alike = length <= size and smaller.shape == problem.shape
        schedule = arena.schedule if alike else smaller.schedule(RUNS)
        self.arena = replace(arena, problem=smaller, schedule=schedule)
        # Spare slots let one component run in the program that EM has already.
        free = {name: value for name, value in options.items() if name != "fixed"}
        single = Problem.of(replace(part, labels=None), 1, **free)
        single = replace(single, slots=problem.k)
        schedule = schedule if single.shape == smaller.shape else single.schedule(1)
        self.single = replace(
            arena, problem=single, schedule=schedule, budget=Budget(), init="kmeans++"
        )

    def baseline(self) -> float:
        """A single Gaussian's log-likelihood a held-out row."""
        return self._scored(self.single, "", EM(), 1)[0]["held_out"]

    def scored(self, name: str, solver: Any, runs: int) -> list[dict[str, Any]]:
        return self._scored(self.arena, name, solver, min(runs, RUNS))

    def _scored(self, arena: Arena, name: str, solver: Any, runs: int) -> list[dict[str, Any]]:
        outcome, ground = arena.solve(solver, arena.starts(range(runs))), arena.problem.ground
        if outcome.interrupted:
            raise KeyboardInterrupt
        params, rows = ground.scaling.restore(outcome.params), []
        trained = (outcome.log_likelihood + ground.scaling.offset) / ground.data.total
        for run, status in enumerate(outcome.status):
            scores = np.nan, np.nan
            if outcome.sound[run]:
                each = score(density.log_density, pick(params, run), self.table)
                scores = trained[run], float(np.average(each, weights=self.weights))
            rows.append(dict(zip(COLUMNS, (name, run, str(status), *scores), strict=True)))
        return rows
