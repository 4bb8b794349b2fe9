"""See a run through to an honest end: idle components put to use, and full precision."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gmm_jax import solvers
from gmm_jax.core.params import Params
from gmm_jax.engine.driver import Outcome, Watch
from gmm_jax.engine.runtime import cores, if_slow, pick
from gmm_jax.engine.schedule import LONGEST_CALL, Schedule, Work
from gmm_jax.engine.tasks import Budget
from gmm_jax.fitting.endings import to_fit
from gmm_jax.fitting.problem import Problem
from gmm_jax.fitting.result import Fit
from gmm_jax.fitting.search.moves import Moves
from gmm_jax.fitting.search.rounds import REAL_GAIN, explore, run_searches

SEARCHES = 3
# A component with less of a row is empty.
NO_ROWS = 1e-3


def search_and_finish(
    problem: Problem, solver: Any, name: str, budget: Budget, seed: int, watch: Watch
) -> Fit:
    """Search on the sample, then converge on all the rows."""
    # Short trials say nothing with a solver that is slow to start, so those only do the last run.
    scout = solver if getattr(solver, "follows_em", False) else solvers.resolve(solvers.DEFAULT)
    schedule = problem.schedule(8, Work.search)
    last = schedule if problem.ground.sample.whole else problem.schedule(1)
    later = [s for s in (last, last.widest) if s is not schedule or solver is not scout]
    outcome: Any = None
    # A run that is sound when its trial ends may still collapse. The search then goes on from it.
    for attempt in range(SEARCHES):
        watch.progress.stage = "searching"
        search = explore(problem, seed + attempt, outcome)
        with _compiling_ahead(problem, solver, [] if attempt else later):
            (best,), interrupted = run_searches([(problem, search)], scout, seed, schedule, watch)
        if best is None:
            break
        watch.progress.stage = "converging"
        try:
            if not interrupted:
                outcome, _ = finish(problem, solver, best.params, budget, seed, watch, last)
        except KeyboardInterrupt:
            interrupted = True
        if interrupted:
            outcome = problem.solve(scout, best.params, Budget(0), schedule=last).cut_short()
        if not (best.sound[0] and outcome.status[0] == "degenerate"):
            break
    if outcome.status[0] == "converged":
        try:
            outcome = _Sequel(problem, solver, budget, seed, watch, last).face_spike(outcome)
        except KeyboardInterrupt:
            outcome = outcome.cut_short()
    return to_fit(problem, outcome, 0, name)


def finish(
    problem: Problem, solver: Any, points: Params, budget: Budget, seed: int, watch: Watch,
    schedule: Schedule | None = None,
) -> tuple[Outcome, bool]:  # fmt: skip
    """Run from ``points``, and see the best run through to an honest end.

    Returns that run alone, and whether an idle component had to be moved.
    """
    first = schedule or problem.schedule(len(points.logits))
    lone = first if schedule or first.step < 1e-4 else problem.schedule(1)
    settling = budget.tol > 0 and not schedule and lone.widest is not lone
    with _compiling_ahead(problem, solver, [lone.widest] * settling):
        outcome = problem.solve(solver, points, budget, seed, watch=watch, schedule=first)
    interrupted, outcome = outcome.interrupted, pick(outcome, outcome.ranking()[:1])
    if interrupted:
        return outcome.cut_short(), False
    if not budget.tol:
        return outcome, False

    sequel = _Sequel(problem, solver, budget, seed, watch, lone)
    outcome, repaired = sequel.repair(outcome)
    return sequel.settle(outcome), repaired


def _compiling_ahead(
    problem: Problem, solver: Any, later: list[Schedule]
) -> AbstractContextManager[None]:
    """Compile the ``later`` programs beside those of the block. That takes a pass for each."""

    def rehearse() -> None:
        start = problem.starts("random-rows", 0, range(1), rows=256)
        for schedule in dict.fromkeys(later):
            problem.solve(solver, start, Budget(0), schedule=schedule)

    brief = later and later[0].step < LONGEST_CALL and cores() > 1
    return if_slow(rehearse) if brief and problem.ground.source.is_local else nullcontext()


@dataclass(frozen=True)
class _Sequel:
    """What may follow one run, out of what is left of its budget."""

    problem: Problem
    solver: Any
    budget: Budget
    seed: int
    watch: Watch
    schedule: Schedule

    def carry_on(self, run: Outcome, start: Params, stop_on_collapse: bool = True) -> Outcome:
        left = max(int(self.budget.max_passes - run.passes[0]), 0)
        budget = Budget(left, self.budget.tol, stop_on_collapse)
        try:
            more = self.problem.solve(
                self.solver, start, budget, self.seed, watch=self.watch, schedule=self.schedule
            )
        except KeyboardInterrupt:
            return run.cut_short()
        before = run.trace[:, run.trace[0, :, 0] < run.passes[0]]
        trace = np.concatenate([before, more.trace + np.array([run.passes[0], 0, 0])], 1)
        return more._replace(passes=run.passes + more.passes, trace=trace)

    def repair(self, run: Outcome) -> tuple[Outcome, bool]:
        """Move idle components while that helps. Also says whether any was moved."""
        repaired = False
        for _ in range(self.problem.k):
            point, ended = pick(run.params, 0), run.status[0] in ("converged", "degenerate")
            if not ended or (idle := _idle_component(self.problem, point)) is None:
                break
            moves = Moves(self.problem, point, np.random.default_rng(self.seed))
            moved = self.carry_on(run, moves.propose(1, 0, idle)[0])
            if run.sound[0] and not (moved.sound[0] and moved.objective[0] > run.objective[0]):
                return run.cut_short() if moved.interrupted else run, repaired
            run, repaired = moved, True
        return run, repaired

    def face_spike(self, run: Outcome) -> Outcome:
        """Give a `Spike` a component that had far fewer rows, if the other rows gain too.

        It is the one case where a collapsed fit wins, since the sound one would mislead.
        """
        problem, point, ground = self.problem, pick(run.params, 0), self.problem.ground
        if (spike := ground.spike) is None or ground.data.labels is not None:
            return run
        if point.weights.min() > spike.share / 2:
            return run
        removals = Moves(problem, point, np.random.default_rng(self.seed)).removals
        others = removals.without(point, int(point.weights.argmin()))
        start = spike.start(others, ground.scaling, problem.family.layout)
        unspent = run._replace(passes=0 * run.passes)
        other = self.settle(self.carry_on(unspent, start))
        if other.interrupted:
            return run.cut_short()
        if not other.objective[0] > run.objective[0] + REAL_GAIN:
            return run
        old, new = (spike.height_elsewhere(pick(r.params, 0), ground.scaling) for r in (run, other))
        return other if other.sound[0] or new > old else run

    def settle(self, run: Outcome) -> Outcome:
        """The last passes, in the widest precision."""
        exact = replace(self, schedule=self.schedule.widest)
        if run.status[0] == "degenerate" and np.isfinite(run.objective[0]):
            # With nothing sound to offer, at least let the other components settle.
            settled = exact.carry_on(run, run.params, stop_on_collapse=False)
            return settled if np.isfinite(settled.objective[0]) else run
        if run.status[0] == "converged" and exact.schedule is not self.schedule:
            # Float32 cannot tell a slow climb from the top.
            return exact.carry_on(run, run.params)
        return run


def _idle_component(problem: Problem, params: Params) -> np.ndarray | None:
    """A component with no rows, or one that repeats another."""
    data = problem.ground.data
    if (
        problem.k == 1
        or problem.fixed is not None
        or problem.variational
        or data.labels is not None
    ):
        return None
    if params.weights.min() * data.total < NO_ROWS:
        return np.array([params.weights.argmin()])
    scales = np.broadcast_to(params.scales, (problem.k, *params.scales.shape[1:]))
    widths = np.broadcast_to(params.widths, params.means.shape)
    order = np.argsort(params.means @ np.sqrt(np.arange(2, problem.dims + 2)))
    apart = np.abs(np.diff(params.means[order], axis=0)) / widths[order[1:]]
    unlike = np.abs(np.diff(scales[order], axis=0)).reshape(problem.k - 1, problem.dims, -1).max(-1)
    twins = (np.maximum(apart, unlike / widths[order[1:]]) < 1e-2).all(1)
    return order[1:][twins][:1] if twins.any() else None
