"""Search past local optima: several starts, then rounds of moves from the best so far.

A search is a generator. It yields starts with a budget and is sent their outcome, so that the
searches of many models can share each batch of runs.
"""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gmm_jax.core.params import Params
from gmm_jax.data.sampling import thinned
from gmm_jax.engine.driver import Outcome, Watch, drive
from gmm_jax.engine.runtime import pick, stack
from gmm_jax.engine.schedule import Schedule
from gmm_jax.engine.tasks import Budget
from gmm_jax.fitting.problem import Problem
from gmm_jax.fitting.search.misfit import misfit, moment_count
from gmm_jax.fitting.search.moves import Moves
from gmm_jax.fitting.search.openings import BOLD, QUICK, best_start, careless_starts, fresh_starts
from gmm_jax.fitting.whitening import log_density

type Search = Generator[tuple[Params, Budget], Outcome]
# A smaller gain a row is the same optimum, a little further converged.
REAL_GAIN = 2e-4
# A smaller one is kept, but is no reason to search afresh. Spare components offer many such.
TELLING_GAIN = 1e-3
# A run that gains more in its second whole trial is far from its optimum.
SLOW_CLIMB = 3e-2
MOST_ROUNDS = 40
PATIENCE_WITH_A_SPARE = 6
# A `misfit` that one Gaussian component in 700 reaches by chance.
MISFIT = 3


def trial_of(passes: int) -> Budget:
    """Enough to rank runs. One that stops on a plateau can go on in the next round."""
    return Budget(passes, tol=1e-2, brisk=np.inf)


class Effort(NamedTuple):
    """``starts`` repeats each kind of start. A round tries ``moves`` moves for ``passes`` each,
    and the search ends after ``patience`` rounds without gain.

    A ``thrifty`` search begins from one start, and tests whether it needs to go on.
    """

    starts: int
    moves: int
    passes: int
    patience: int
    thrifty: bool

    @classmethod
    def of(cls, problem: Problem) -> "Effort":
        """Small problems have the most optima and cost the least, so they are searched hardest."""
        step = problem.shape.seconds(len(problem.ground.sample.x))
        if step < 3e-5:
            return cls(starts=4, moves=7, passes=36, patience=4, thrifty=False)
        if step < 1e-4:
            return cls(starts=2, moves=7, passes=24, patience=3, thrifty=True)
        return cls(starts=1, moves=3, passes=18, patience=2, thrifty=True)

    def for_slow_runs(self) -> "Effort":
        """Short trials cannot rank them, and data that makes them slow has many optima."""
        return self._replace(moves=7, passes=48)


def against(best: Outcome, budget: Budget) -> Budget:
    """The budget for runs that matter only if they beat the one run ``best``."""
    return replace(budget, rival=best.objective[0] - REAL_GAIN) if best.sound[0] else budget


def looks_right(problem: Problem, moves: Moves, needed: bool) -> bool:
    """Whether enough rows show that every component is Gaussian, so that a move could only fit
    noise. With ``needed``, each must also add more than one that fits noise would."""
    # In nats a row: what a component gains from noise, at the best of K places.
    chance = (1.5 * problem.parameters / problem.k + 2 * np.log(problem.k)) / _rows(problem)
    worth = chance if needed else -np.inf
    ground, point, removals = problem.ground, moves.params, moves.removals
    enough = problem.k * max(20 * moment_count(problem.dims), 1000)
    if len(ground.sample.x) < enough or removals.loss.min() < worth / 2:
        return False
    z, weights = thinned(ground.scaling.z, ground.sample.weights, max(enough, 2**13), far=False)
    if misfit(point, z, weights).max() > MISFIT:
        return False
    # The estimates of loss come from too few rows to settle a close case.
    doubts = [c for c in removals.candidates() if removals.loss[c] < 5 * worth]
    own = log_density(point, z) if doubts else 0
    smaller = (log_density(removals.without(point, c), z) for c in doubts)
    return all(np.average(own - other, weights=weights) > worth for other in smaller)


def _rows(problem: Problem) -> float:
    """How many rows' worth of evidence the sample holds."""
    ground = problem.ground
    return ground.data.total if ground.sample.whole else len(ground.sample.x)


def _has_spare(problem: Problem, moves: Moves) -> bool:
    """A component that BIC would not pay for is a sign that it is needed somewhere else."""
    rows = _rows(problem)
    return rows * moves.removals.loss.min() < problem.parameters / problem.k * np.log(rows) / 2


def explore(problem: Problem, seed: int, best: Outcome | None = None) -> Search:
    """The default search, from fresh starts or from the one run ``best``."""
    rng, effort = np.random.default_rng(seed), Effort.of(problem)
    labelled = problem.ground.sample.labels is not None
    # Where runs are dear, the bold starts wait to see whether one quick one leaves any doubt.
    waiting, unanimous = best is None and effort.thrifty and not labelled, False
    if best is None:
        kinds = QUICK[:1] if problem.k == 1 else effort.starts * (QUICK + BOLD)
        points = best_start(problem, seed) if waiting else fresh_starts(problem, seed, kinds)
        outcome = yield points, trial_of(effort.passes)
        best = pick(outcome, outcome.ranking()[:1])
        level = outcome.objective > best.objective[0] - REAL_GAIN
        unanimous = not waiting and level.mean() >= 0.75
    if problem.k == 1 or labelled:
        return

    def is_settled(best: Outcome, moves: Moves) -> bool:
        stuck = best.status[0] == "converged" and (unanimous or effort.thrifty) and moves.hopeless
        # Data that is not Gaussian has many optima, so there a lone start proves nothing.
        if stuck and (unanimous or (moves.misfit < MISFIT and not moves.twofold().any())):
            return True
        # A component that only fits noise gets one round to find a small cluster.
        early = effort.thrifty and tried <= effort.moves
        return early and looks_right(problem, moves, needed=gain > TELLING_GAIN)

    moves, tried, failures, gain = None, 0, 0, np.inf
    for round_ in range(MOST_ROUNDS + problem.k):
        if not np.isfinite(best.objective[0]):
            return
        point = pick(best.params, 0)
        moves = moves or Moves(problem, point, rng)
        if best.sound[0] and is_settled(best, moves):
            return
        doomed = None if best.sound[0] else suspects(problem, point)
        trials = [best.params, *moves.propose(effort.moves, tried, doomed)]
        if not best.sound[0]:
            trials.append(fresh_starts(problem, seed, QUICK + BOLD, first=100 + 4 * round_))
        elif waiting and not round_:
            trials.append(fresh_starts(problem, seed, effort.starts * BOLD, first=50))
        elif tried and moves.too_few:
            trials.append(careless_starts(problem, seed, round_))
        outcome = yield stack(trials), against(best, trial_of(effort.passes))

        winner, unmoved = outcome.ranking()[0], outcome.objective[0]
        unfinished = effort.thrifty and outcome.sound[0] and outcome.status[0] == "budget"
        if climbing := unfinished and unmoved > best.objective[0] + SLOW_CLIMB:
            effort = effort.for_slow_runs()
        best = pick(outcome, [winner])
        gain = best.objective[0] - unmoved if outcome.sound[0] else np.inf if best.sound[0] else 0
        moved_on = climbing or gain > REAL_GAIN
        failures = 0 if gain > TELLING_GAIN else failures + (not moved_on)
        hopeful = effort.thrifty and not problem.slots and _has_spare(problem, moves)
        if failures >= (PATIENCE_WITH_A_SPARE if hopeful else effort.patience):
            return
        moves, tried = (None, 0) if moved_on else (moves, tried + effort.moves)


def suspects(problem: Problem, point: Params) -> np.ndarray:
    """The component that is most likely the collapsed one: starved, or else the thinnest."""
    weights, widths = point.weights, point.widths
    if weights.min() * problem.ground.sample.weights.sum() < problem.dims + 1 or len(widths) == 1:
        return np.array([weights.argmin()])
    return np.array([(widths**2 / problem.ground.scaling.floor).min(1).argmin()])


def run_searches(
    searches: Sequence[tuple[Problem, Search]],
    solver: Any,
    seed: int,
    schedule: Schedule,
    watch: Watch,
) -> tuple[list[Outcome | None], bool]:
    """Advance searches together, on the sample. Their problems share a ground and a program.

    Returns the best run of each one's last round, and whether Ctrl-C cut them short.
    """
    best: list[Any] = [None] * len(searches)
    replies: dict[int, Any] = dict.fromkeys(range(len(searches)))
    try:
        while True:
            asked = {}
            for i, reply in replies.items():
                problem, search = searches[i]
                try:
                    points, budget = search.send(reply)
                except StopIteration:
                    continue
                asked[i] = problem.tasks(solver, points, budget, seed, on_sample=True, rough=True)
            if not asked:
                return best, False
            source = searches[0][0].ground.sample_source
            outcome = drive(source, stack(list(asked.values())), schedule, Watch(watch.progress))
            replies, end = {}, 0
            for i, tasks in asked.items():
                own = pick(outcome, slice(end, end := end + len(tasks.seed)))
                replies[i] = own = own._replace(params=searches[i][0].unpadded(own.params))
                if best[i] is None or not outcome.interrupted:
                    best[i] = pick(own, own.ranking()[:1])
            if outcome.interrupted:
                return best, True
    except KeyboardInterrupt:
        if all(run is None for run in best):
            raise
        return best, True
