"""The search over a grid of models, which lend each other starts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gmm_jax import solvers
from gmm_jax.core.linalg import SMALL
from gmm_jax.core.params import Params
from gmm_jax.core.planning import FEW_ROWS
from gmm_jax.engine.driver import Outcome, Watch, drive
from gmm_jax.engine.monitor import Task
from gmm_jax.engine.runtime import cores, pick, spread, stack
from gmm_jax.engine.schedule import Schedule, Work
from gmm_jax.engine.tasks import SHORT_MEMORY, Budget
from gmm_jax.fitting.endings import to_fit
from gmm_jax.fitting.problem import Problem
from gmm_jax.fitting.result import Fit
from gmm_jax.fitting.search.moves import Moves
from gmm_jax.fitting.search.openings import BOLD, QUICK, fresh_starts
from gmm_jax.fitting.search.rounds import (
    TELLING_GAIN,
    Search,
    against,
    explore,
    run_searches,
    trial_of,
)

TRIAL = trial_of(15)
LENDERS = 3
CONTENDERS = 6
# In nats a row: how far a model might climb past itself, the best at its K, and the leader.
WITHIN_REACH = 1.0
LAST_CHANCE = trial_of(40)


class Group(NamedTuple):
    """Models that run in one batch."""

    members: list[int]
    schedule: Schedule


def _once(points: Params, budget: Budget = TRIAL) -> Search:
    yield points, budget


class Grid:
    def __init__(self, problems: list[Problem], seed: int, watch: Watch, lenient: bool) -> None:
        self.problems, self.seed, self.watch, self.lenient = problems, seed, watch, lenient
        few = len(problems[0].ground.sample.x) <= FEW_ROWS
        self.solver = SHORT_MEMORY if few else solvers.resolve(solvers.DEFAULT)
        self.best: list[Any] = [None] * len(problems)
        self.interrupted = False
        self._used: dict[tuple[int, int], float] = {}
        self._owed: set[int] = set()
        self._fresh: dict[Any, Params] = {}
        members: dict[Any, list[int]] = {}
        for i, p in enumerate(problems):
            members.setdefault((p.ground, p.family.estimator, p.family.layout), []).append(i)
        self.groups = [Group(m, problems[m[0]].schedule(32, Work.grid)) for m in members.values()]

    def compile(self) -> None:
        """Compile the programs side by side, which searching would do one after another."""

        def warm(group: Group) -> None:
            problem = self.problems[group.members[0]]
            tasks = problem.tasks(
                self.solver, pick(self.fresh(problem), [0]), Budget(0), on_sample=True, rough=True
            )
            drive(problem.ground.sample_source, tasks, group.schedule)

        if self.problems[0].ground.sample_source.is_local:
            spread(warm, self.groups[::-1], cores())

    def fresh(self, problem: Problem) -> Params:
        key = problem.ground, problem.k, problem.family.layout
        if key not in self._fresh:
            kinds = QUICK[:1] if problem.k == 1 else QUICK + BOLD
            self._fresh[key] = fresh_starts(problem, self.seed, kinds)
        return self._fresh[key]

    def improve(self, search_for: Callable[[int], Search | None]) -> None:
        """Run each model's search, if it has one."""
        for members, schedule in self.groups:
            searches = {i: search for i in members if (search := search_for(i)) is not None}
            if searches and not self.interrupted:
                pairs = [(self.problems[i], search) for i, search in searches.items()]
                found, self.interrupted = run_searches(
                    pairs, self.solver, self.seed, schedule, self.watch
                )
                for i, run in zip(searches, found, strict=True):
                    self.best[i] = self.best[i] if run is None else run

    def begin(self) -> None:
        """In many columns, rotating families cost the most, so their other starts wait."""
        self._owed = {i for i, p in enumerate(self.problems) if p.family.rotates and p.dims > SMALL}
        self.improve(
            lambda i: _once(
                pick(self.fresh(self.problems[i]), slice(1 if i in self._owed else None))
            )
        )

    def height(self, i: int) -> float:
        """The objective a row in the data's units, on the sample. −∞ without a sound run."""
        ground, run = self.problems[i].ground, self.best[i]
        if run is None or not run.sound[0]:
            return -np.inf
        return float(run.objective[0] + ground.scaling.offset / ground.data.total)

    def score(self, i: int, height: float | None = None) -> float:
        """BIC, or AIC if ``lenient``, as it stands or at another height."""
        problem, height = self.problems[i], self.height(i) if height is None else height
        rows = problem.ground.data.total
        return -2 * rows * height + problem.parameters * (2 if self.lenient else np.log(rows))

    def _claim(self, run: Outcome | None, source: int, user: int) -> bool:
        """Whether model ``source`` has moved on, to ``run``, since ``user`` last began from it.
        If so, ``user`` is taken to begin from it now."""
        if run is None or not run.sound[0]:
            return True
        if new := run.objective[0] > self._used.get((source, user), -np.inf) + TELLING_GAIN:
            self._used[source, user] = run.objective[0]
        return new

    def _lenders(self, ranked: list[int]) -> dict[int, list[tuple[int, Params]]]:
        """The best sound models at each K, with their parameters in the data's units."""
        lent: dict[int, list[tuple[int, Params]]] = {}
        for i in filter(lambda i: np.isfinite(self.score(i)), ranked):
            problem = self.problems[i]
            if len(lenders := lent.setdefault(problem.k, [])) < LENDERS:
                lenders.append((i, problem.ground.scaling.restore(pick(self.best[i].params, 0))))
        return lent

    def borrow(self) -> None:
        """Try each model from the best others at its K, and from its own K − 1 with a split."""
        before, heights = list(self.best), [self.height(i) for i in range(len(self.best))]
        ranked = sorted(range(len(self.problems)), key=self.score)
        lead, lent = self.score(ranked[0]), self._lenders(ranked)
        rng = np.random.default_rng(self.seed)
        converted: dict[Any, Params] = {}

        def search_for(i: int) -> Search | None:
            problem = self.problems[i]
            offers = lent.get(problem.k, [])
            hope = max(heights[j] for j in (i, ranked[0], *dict(offers[:1]))) + WITHIN_REACH
            if problem.k == 1 or (np.isfinite(heights[i]) and self.score(i, hope) > lead):
                return None
            points = [pick(self.fresh(problem), slice(1, None))] * (i in self._owed)
            self._owed.discard(i)
            for j, offer in offers:
                if j != i and self._claim(before[j], j, i):
                    if (key := (j, problem.ground, problem.family.layout)) not in converted:
                        converted[key] = problem.given(offer)
                    points.append(converted[key])
            return self._trial_from(i, [*points, *self._grown(i, rng)])

        if not self.interrupted:
            self.improve(search_for)

    def _grown(self, i: int, rng: np.random.Generator) -> list[Params]:
        """The model's own K − 1 with a split, if there is one that it has not begun from."""
        problem, smaller = self.problems[i], self.problems[i - 1]
        follows = smaller.family_name == problem.family_name and smaller.k == problem.k - 1
        if follows and np.isfinite(self.score(i - 1)) and self._claim(self.best[i - 1], i - 1, i):
            return [Moves(problem, pick(self.best[i - 1].params, 0), rng).grow()]
        return []

    def _trial_from(self, i: int, points: list[Params]) -> Search:
        return _once(stack([self.best[i].params, *points]), against(self.best[i], TRIAL))

    def outgrow(self) -> None:
        """Leave no leader untried with one more component. A search may just have lifted it."""
        rng, count = np.random.default_rng(self.seed), len(self.problems)
        while not self.interrupted:
            larger = min(range(count), key=self.score) + 1
            if larger == count or not (points := self._grown(larger, rng)):
                return
            self.improve({larger: self._trial_from(larger, points)}.get)
            if self.score(larger) < self.score(larger - 1):
                self.contend()

    def contend(self) -> None:
        """Give the full search to the models that could still win."""
        ranked = sorted(range(len(self.problems)), key=self.score)[:CONTENDERS]
        # A search that found nothing would find nothing again from the same place.
        ranked = [i for i in ranked if self._claim(self.best[i], i, i)]
        self.improve(
            lambda i: explore(self.problems[i], self.seed, self.best[i]) if i in ranked else None
        )

    def revive(self) -> None:
        """Give the collapsed models a longer trial. Some would never converge."""
        self.improve(
            lambda i: (
                None
                if (run := self.best[i]) is None or run.sound[0]
                else _once(run.params, LAST_CHANCE)
            )
        )

    def _last_task(self, i: int, budget: Budget) -> Task:
        problem, run = self.problems[i], self.best[i]
        most = 0 if self.interrupted else budget.max_passes
        most = min(most, 1) if problem.ground.sample.whole and not run.sound[0] else most
        return problem.tasks(
            self.solver, run.params, replace(budget, max_passes=most), rough=most > 0
        )

    def converge(self, budget: Budget) -> list[Fit]:
        fits: dict[int, Fit] = {}
        for members, schedule in self.groups:
            if not (members := [i for i in members if self.best[i] is not None]):
                continue
            problems = [self.problems[i] for i in members]
            tasks = stack([self._last_task(i, budget) for i in members])
            ground = problems[0].ground
            schedule = schedule if ground.sample.whole else problems[0].schedule(len(members))
            # Runs that Ctrl-C left without a budget must not be resumed as finished.
            watch = Watch(self.watch.progress) if self.interrupted else self.watch
            outcome: Outcome = drive(ground.source, tasks, schedule, watch)
            if self.interrupted:
                outcome = outcome.cut_short()
            self.interrupted = outcome.interrupted
            for run, (i, problem) in enumerate(zip(members, problems, strict=True)):
                own = outcome._replace(params=problem.unpadded(outcome.params))
                if np.isfinite(own.objective[run]) or not self.interrupted:
                    fits[i] = to_fit(problem, own, run, solvers.DEFAULT)
        return [fits[i] for i in sorted(fits)]
