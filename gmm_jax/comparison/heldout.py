"""Separate fits to part of the rows, scored on the rest beside a single Gaussian."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Int

from gmm_jax.comparison.arena import Arena
from gmm_jax.core import density
from gmm_jax.data import blocks, checks, sampling
from gmm_jax.engine.runtime import pick
from gmm_jax.engine.tasks import Budget
from gmm_jax.fitting.ground import sample_size
from gmm_jax.fitting.problem import Problem
from gmm_jax.fitting.scoring import score
from gmm_jax.solvers import EM

type Counts = Int[np.ndarray, " rows"]
RUNS = 8
COLUMNS = ["solver", "seed", "status", "trained", "held_out"]


def _held_out(copies: Counts, share: float, rng: np.random.Generator) -> Counts:
    """How many of each row's copies. Holding out whole bins would leave holes in a histogram."""
    if copies.max() > 1:
        return rng.binomial(copies, share)
    order = rng.permutation(np.flatnonzero(copies))
    return np.bincount(order[: round(share * len(order))], minlength=len(copies))


class Split:
    """A seeded split of the rows, or of a bounded sample of them if there are many."""

    def __init__(self, arena: Arena, share: float, options: dict[str, Any]) -> None:
        problem, data = arena.problem, arena.problem.ground.data
        size, length = sample_size(data, problem.k), len(data.values)
        index, weights = sampling.chosen_rows(data, size)
        x = blocks.take(data.values, index)
        weights = weights * ~np.isnan(x).all(1)
        counts = data.weights is not None and not data.shares and weights.max() > 1
        copies = np.ceil(weights).clip(0, 2**53).astype(int) if counts else 1 * (weights > 0)
        out = _held_out(copies, share, np.random.default_rng([arena.seed, 0, 1]))
        test, train = np.flatnonzero(out), np.flatnonzero(copies - out)
        if not len(test) or not len(train):
            raise ValueError(f"{copies.sum()} rows are too few to split")
        self.rows = {"trained": sum((copies - out).tolist()), "held_out": sum(out.tolist())}
        self.table = replace(data.table, values=x[test], extras={})
        self.weights = weights[test] * out[test] / copies[test]

        plain = data.weights is None and (weights[train] == 1).all()
        weights = weights * (copies - out) / np.maximum(copies, 1)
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
