"""The conditions that every solver of a comparison meets alike."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gmm_jax.comparison.duel import Record
from gmm_jax.core.params import Params
from gmm_jax.engine.driver import Outcome, Watch
from gmm_jax.engine.schedule import Schedule
from gmm_jax.engine.tasks import Budget
from gmm_jax.fitting.endings import in_data_units
from gmm_jax.fitting.problem import Problem
from gmm_jax.fitting.result import Trace


@dataclass(frozen=True, eq=False)
class Arena:
    """Tuning, timing and held-out fits keep to one ``schedule``, so a solver compiles once."""

    problem: Problem
    schedule: Schedule
    budget: Budget
    init: Any
    seed: int
    margin: float
    watch: Watch

    def afresh(self) -> "Arena":
        """With k-means++ starts in place of any that were given."""
        return self if isinstance(self.init, str) else replace(self, init="kmeans++")

    def starts(self, runs: range) -> Params:
        if isinstance(self.init, str):
            return self.problem.starts(self.init, self.seed, runs)
        return self.problem.given(self.init[runs.start : runs.stop])

    def solve(self, solver: Any, points: Params) -> Outcome:
        return self.problem.solve(
            solver, points, self.budget, self.seed, watch=self.watch, schedule=self.schedule
        )


def record_of(problem: Problem, outcome: Outcome) -> Record:
    """An outcome in standardised units, as a record in the data's."""
    outcome = in_data_units(problem, outcome)
    height = np.where(outcome.sound, outcome.objective, -np.inf)
    return Record(height, Trace(*np.moveaxis(outcome.trace, -1, 0)))
