"""Choose a solver's learning rate, on starts other than those reported."""

import copy
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from gmm_jax import solvers
from gmm_jax.comparison.arena import Arena, record_of
from gmm_jax.comparison.duel import duel
from gmm_jax.core.params import Params
from gmm_jax.data.limits import LIMITS
from gmm_jax.engine.driver import Outcome, drive
from gmm_jax.engine.runtime import pick, stack
from gmm_jax.engine.tasks import Budget

RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
# Run numbers that no comparison reports.
RUNS = range(10 * LIMITS["seeds"], 10 * LIMITS["seeds"] + 4)
# In estimated seconds. Past this, trials are cut short, down to a quarter of the budget.
ALLOWANCE = 4.0
COLUMNS = ["solver", "rate", "chosen", "score", "objective", "sound", "runs", "budget", "passes"]


def is_tunable(solver: Any) -> bool:
    return bool(getattr(solver, "tunable", False))


def with_rate(solver: Any, rate: float) -> Any:
    changed = copy.copy(solver.held.solver if hasattr(solver, "held") else solver)
    object.__setattr__(changed, "learning_rate", rate)
    return solvers.resolve(changed)


def tune(arena: Arena, name: str, solver: Any, points: Params) -> list[dict[str, Any]]:
    """A row for each rate tried. Every two rates meet from each start, under the verdict's own
    rule, and the one with the most wins less losses is chosen."""
    count, most = len(points.logits), arena.budget.max_passes
    affordable = ALLOWANCE / (arena.schedule.step * len(RATES) * count)
    passes = int(min(max(affordable, most / 4, 100), most))
    arena, trials = replace(arena, budget=Budget(passes, arena.budget.tol)), []
    # The boldest rates often diverge, which needs the slow kernel, so they wait until called for.
    for rates in (RATES[:-2], RATES[-2:]):
        trials += _try(arena, [with_rate(solver, rate) for rate in rates], points)
        records = [record_of(arena.problem, trial) for trial in trials]
        duels = [[duel(record, other, arena.margin) for other in records] for record in records]
        scores = [sum(int((d.higher + d.faster).sum()) for d in row) for row in duels]
        if scores[-1] < max(scores):
            break
    rows = []
    for i, trial in enumerate(trials):
        objective = np.median(records[i].height[trial.sound]) if trial.sound.any() else np.nan
        result = i == scores.index(max(scores)), scores[i], objective, trial.sound.sum()
        values = name, RATES[i], *result, count, passes, trial.passes.sum()
        rows.append(dict(zip(COLUMNS, values, strict=True)))
    return rows


def _try(arena: Arena, candidates: list[Any], points: Params) -> list[Outcome]:
    problem, count = arena.problem, len(points.logits)
    tasks = [problem.tasks(c, points, arena.budget, arena.seed, RUNS[0]) for c in candidates]
    # Where the rate is a leaf, all the trials share batches and the comparison's own program.
    if len({jax.tree.structure(task) for task in tasks}) == 1:
        tasks = [stack(tasks)]
    trials = []
    for task in tasks:
        outcome = drive(problem.ground.source, task, arena.schedule, arena.watch)
        if outcome.interrupted:
            raise KeyboardInterrupt
        trials += [pick(outcome, slice(i, i + count)) for i in range(0, len(task.seed), count)]
    return trials
