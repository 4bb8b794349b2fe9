"""Fit many small data sets as one batch of runs, each on its own stretch of one table."""

import threading
from collections import deque
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from gmm_jax.core.families import family_named
from gmm_jax.core.model import Model
from gmm_jax.core.params import Params
from gmm_jax.core.planning import Shape
from gmm_jax.data.scaling import Scaling
from gmm_jax.data.stack import Numbers, Stack
from gmm_jax.engine.driver import Outcome, Watch, drive
from gmm_jax.engine.monitor import Task
from gmm_jax.engine.progress import Progress
from gmm_jax.engine.runtime import cores, pick, spread
from gmm_jax.engine.schedule import Precision, Schedule, Work
from gmm_jax.engine.tasks import SHORT_MEMORY, Budget, build_tasks, fewest_rows, lightest_row
from gmm_jax.fitting import options
from gmm_jax.fitting.endings import ENDINGS, in_stable_order
from gmm_jax.fitting.groups.starts import KINDS, Starter
from gmm_jax.fitting.result import Fit, Trace
from gmm_jax.fitting.search.rounds import REAL_GAIN

CELLS_AT_ONCE = 2**21
# What any group costs, as a number of rows.
ROWS_A_GROUP = 200
# Starts for a group that its first ones left without a sound run.
MORE_STARTS = 12
# A slow run that wins in the end seldom wins more than noise on so few rows.
PATIENCE = 10
# Longer runs may be crossing a plateau, where one calm step proves nothing.
BRISK = 8.0


class GroupBatch:
    """Keeps each group's best sound fit so far in ``fits``, where it survives Ctrl-C."""

    def __init__(
        self, rows: Stack, k: int, family: str, *, seeds: int | None, seed: int, budget: Budget,
        progress: Progress,
    ) -> None:  # fmt: skip
        self.rows, self.k, self.family, self.seeds, self.seed = rows, k, family, seeds, seed
        self.budget, self.progress = replace(budget, patience=PATIENCE, brisk=BRISK), progress
        self.shape = Shape.within(family_named(family), k, len(rows.table.columns))
        exact = Precision(rows.dtype, rows.dtype)
        self.schedule = Schedule.choose(self.shape, 128, exact, 1024, Work.groups, rows.gaps)
        self.fits: dict[int, Fit] = {}
        self._starts = len(KINDS) if seeds is None else seeds
        self._to_beat = np.full(len(rows.sizes), -np.inf)
        self._wins: deque[tuple[Numbers, Scaling, Outcome]] = deque()
        self._handing_over = threading.Lock()

    def fit(self, groups: Numbers) -> None:
        sizes, k = self.rows.sizes, self.k
        try:
            # A few rows may lack a direction that the whole group has.
            for most in [k * max(48, 8 * self.shape.dims)] * (k > 1) + [sizes.max(initial=1)]:
                pieces = _pieces(self.rows, groups, most, k, self._starts)
                spread(partial(self._fit_piece, most), pieces, cores())
                groups = groups[np.isinf(self._to_beat[groups]) & (sizes[groups] > most)]
        finally:
            self._hand_over()

    def _fit_piece(self, most: int, piece: Numbers) -> None:
        starter = Starter(self.rows, piece, most, self.k, family_named(self.family), self.seed)
        if not len(places := np.arange(len(starter.groups))):
            return
        solve, count = partial(self._solve, starter), self._starts
        fitted, params = solve(places, first := starter.first())
        if self.k == 1:
            return
        if self.seeds is None:
            places = np.delete(places, fitted[starter.trusted(fitted, params)])
        if len(places) and count > 1:
            solve(*starter.further(places, first, range(1, count)))
        if len(places := self._unsound(starter)) and count < len(KINDS):
            solve(*starter.further(places, first, range(count, len(KINDS))))
        if len(places := self._unsound(starter)):
            solve(*starter.cored(places, first, MORE_STARTS))
        self._hand_over()

    def _unsound(self, starter: Starter) -> Numbers:
        return np.flatnonzero(np.isinf(self._to_beat[starter.groups]))

    def _solve(self, starter: Starter, places: Numbers, points: Params) -> tuple[Numbers, Params]:
        """Returns the places that gained a better fit, and those fits."""
        if not len(places):
            return places, points
        owners, to_beat = starter.groups[places], self._to_beat
        tasks = self._tasks(owners, starter.scaling(places), points)
        self.progress.stage = f"{np.isfinite(to_beat).sum():,} of {len(to_beat):,} groups fitted"
        outcome = drive(self.rows.source, tasks, self.schedule, Watch(self.progress))
        best = outcome.ranking()
        best = best[np.unique(owners[best], return_index=True)[1]]
        best = best[outcome.sound[best] & (outcome.objective[best] > to_beat[owners[best]])]
        owners, won = owners[best], pick(outcome, best)
        to_beat[owners] = won.objective + REAL_GAIN
        self._wins.append((owners, starter.scaling(places[best]), won))
        if outcome.interrupted:
            raise KeyboardInterrupt
        return places[best], won.params

    def _tasks(self, owners: Numbers, scaling: Scaling, points: Params) -> Task:
        rows, family = self.rows, family_named(self.family)
        begins, sizes, totals = rows.begins[owners], rows.sizes[owners], rows.totals[owners]
        unit = np.minimum(totals / sizes, 1)
        model = Model(points, family, options.guard(scaling, np.ones(self.k), unit), totals)
        lightest = lightest_row(rows.least_weights[owners], unit)
        rules = self.budget.rules(scaling.floor, fewest_rows(family, self.shape.dims), lightest)
        model, rules = jax.tree.map(
            lambda a: a if np.ndim(a) else np.full(len(owners), a),
            (model, replace(rules, rival=self._to_beat[owners])),
        )
        shift = scaling.shift - rows.origins[owners]
        own = {"start": begins, "stop": begins + sizes, "shift": shift, "scale": scaling.scale}
        return build_tasks(model, SHORT_MEMORY, rules, points, 0, own=own, stacked=True)

    def _hand_over(self) -> None:
        """Making a `Fit` holds the GIL, so it is left to the thread that finishes first."""
        with self._handing_over:
            while self._wins:
                self.fits.update(_fits(self.rows, *self._wins[0], self.family))
                self._wins.popleft()


def _pieces(rows: Stack, groups: Numbers, most: int, k: int, tries: int) -> list[Numbers]:
    """Even shares for the threads, each within a factor of 8 in size to bound the padding."""
    groups, dims = groups[np.argsort(-rows.sizes[groups], kind="stable")], len(rows.table.columns)
    sizes, pieces = np.minimum(rows.sizes[groups], most), []
    for like in np.unique(classes := np.log2(sizes[:1] / sizes) // 3):
        members = groups[classes == like]
        each = (sizes[classes == like][0] + ROWS_A_GROUP) * (dims + k)
        cells = len(members) * (each + tries * k * dims * max(dims, k))
        rounds = -(-cells // (CELLS_AT_ONCE * cores()))
        count = rounds * cores() if 16 * cells > CELLS_AT_ONCE else 1
        pieces += [members[i::count] for i in range(min(count, len(members)))]
    return pieces


def _fits(
    rows: Stack, groups: Numbers, scaling: Scaling, outcome: Outcome, family: str
) -> dict[int, Fit]:
    params, table = in_stable_order(scaling.restore(outcome.params)), rows.table
    count = options.parameter_count(family_named(family), *params.means.shape[1:])
    taken, totals = np.isfinite(outcome.trace[..., 0]), rows.totals[groups]
    lines, lengths = outcome.trace[taken].T.copy(), taken.sum(1)
    lines[1:] += (scaling.offset / totals).repeat(lengths)
    (passes, objectives, bounds), ends = lines, np.cumsum(lengths)
    likelihoods, units = outcome.log_likelihood + scaling.offset, rows.units[groups]
    numbers = (
        groups, likelihoods * units, outcome.status, outcome.passes.astype(int),
        rows.sizes[groups], totals, units, ends - lengths, ends,
    )  # fmt: skip
    each = zip(*(a.tolist() for a in numbers), *jax.tree.leaves(params), strict=True)
    return {
        group: Fit(
            params=Params(logits, means, scales, family),
            log_likelihood=likelihood,
            status=status,
            passes=spent,
            family=family,
            solver=SHORT_MEMORY.name,
            parameters=count,
            columns=table.columns,
            named=table.named,
            rows=size,
            weight=total * unit,
            effective_rows=total,
            notes=(ENDINGS[status],) if status in ENDINGS else (),
            trace=Trace(passes[a:b], objectives[a:b], bounds[a:b]),
        )
        for group, likelihood, status, spent, size, total, unit, a, b, logits, means, scales in each
    }
