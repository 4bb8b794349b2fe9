"""Fit many small data sets as one batch of runs, each on its own stretch of one table."""

import threading
from collections import deque
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jaxtyping import Float

from gmm_jax.core.device import on_cpu
from gmm_jax.core.families import Family, family_named
from gmm_jax.core.model import Model
from gmm_jax.core.params import Params
from gmm_jax.core.planning import Shape
from gmm_jax.data.scaling import Scaling
from gmm_jax.data.stack import Numbers, Stack
from gmm_jax.fitting import options
from gmm_jax.fitting.driver import Outcome, Watch, drive
from gmm_jax.fitting.endings import ENDINGS, in_stable_order
from gmm_jax.fitting.groupstarts import KINDS, Starter
from gmm_jax.fitting.monitor import Task
from gmm_jax.fitting.progress import Progress
from gmm_jax.fitting.result import Fit, Trace
from gmm_jax.fitting.runtime import cores, pick, spread
from gmm_jax.fitting.schedule import Precision, Schedule, Work
from gmm_jax.fitting.search import REAL_GAIN
from gmm_jax.fitting.tasks import SHORT_MEMORY, Budget, build_tasks, fewest_rows

CELLS_AT_ONCE = 2**21
# What any group costs, as a number of rows.
ROWS_A_GROUP = 200
# Starts for a group that its first ones left without a sound run.
MORE_STARTS = 12
# A slow run that wins in the end seldom wins more than noise on so few rows.
PATIENCE = 10
# Longer runs may be crossing a plateau, where one calm step proves nothing.
BRISK = 8.0


def fit_together(
    rows: Stack, groups: Numbers, k: int, family: str, seeds: int | None, seed: int,
    budget: Budget, progress: Progress, fits: dict[int, Fit],
) -> None:  # fmt: skip
    """Put each group's best sound fit so far in ``fits``, where it survives Ctrl-C."""
    row, dims = family_named(family), len(rows.table.columns)
    budget = replace(budget, patience=PATIENCE, brisk=BRISK)
    exact, complete = Precision(rows.dtype, rows.dtype), not rows.gaps
    schedule = Schedule.choose(Shape.within(row, k, dims), 128, exact, 1024, Work.groups, complete)
    reached, count = np.full(len(rows.sizes), -np.inf), len(KINDS) if seeds is None else seeds
    wins: deque[tuple[Numbers, Scaling, Outcome]] = deque()
    lock = threading.Lock()

    def hand_over() -> None:
        """Making a `Fit` holds the GIL, so it is left to the thread that finishes first."""
        with lock:
            while wins:
                fits.update(_fits(rows, *wins[0], family))
                wins.popleft()

    def solve(starter: Starter, places: Numbers, points: Params) -> tuple[Numbers, Params]:
        """Returns the places that gained a better fit, and those fits."""
        if not len(places):
            return places, points
        owners, scaling = starter.groups[places], starter.scaling(places)
        tasks = _tasks(rows, owners, scaling, points, row, budget, reached[owners])
        progress.stage = f"{np.isfinite(reached).sum():,} of {len(rows.sizes):,} groups fitted"
        outcome = drive(rows.source, tasks, schedule, Watch(progress))
        best = outcome.ranking()
        best = best[np.unique(owners[best], return_index=True)[1]]
        best = best[outcome.sound[best] & (outcome.objective[best] > reached[owners[best]])]
        owners, won = owners[best], pick(outcome, best)
        reached[owners] = won.objective + REAL_GAIN
        wins.append((owners, starter.scaling(places[best]), won))
        if outcome.interrupted:
            raise KeyboardInterrupt
        return places[best], won.params

    def unsound(starter: Starter) -> Numbers:
        return np.flatnonzero(np.isinf(reached[starter.groups]))

    def fit_piece(most: int, piece: Numbers) -> None:
        starter = Starter(rows, piece, most, k, row, seed)
        if not len(places := np.arange(len(starter.groups))):
            return
        fitted, params = solve(starter, places, first := starter.first())
        if k == 1:
            return
        if seeds is None:
            places = np.delete(places, fitted[starter.trusted(fitted, params)])
        if len(places) and count > 1:
            solve(starter, *starter.further(places, first, range(1, count)))
        if len(places := unsound(starter)) and count < len(KINDS):
            solve(starter, *starter.further(places, first, range(count, len(KINDS))))
        if len(places := unsound(starter)):
            solve(starter, *starter.cored(places, first, MORE_STARTS))
        hand_over()

    try:
        # A few rows may lack a direction that the whole group has.
        for most in [k * max(48, 8 * dims)] * (k > 1) + [rows.sizes.max(initial=1)]:
            spread(partial(fit_piece, most), _pieces(rows, groups, most, k, count), cores())
            groups = groups[np.isinf(reached[groups]) & (rows.sizes[groups] > most)]
    finally:
        hand_over()


def _pieces(rows: Stack, groups: Numbers, most: int, k: int, tries: int) -> list[Numbers]:
    """Even shares for the threads, each within a factor of 8 in size to bound the padding."""
    groups, dims = groups[np.argsort(-rows.sizes[groups], kind="stable")], len(rows.table.columns)
    sizes, pieces = np.minimum(rows.sizes[groups], most), []
    room = CELLS_AT_ONCE * (1 if on_cpu() else 32)
    for like in np.unique(classes := np.log2(sizes[:1] / sizes) // 3):
        members = groups[classes == like]
        each = (sizes[classes == like][0] + ROWS_A_GROUP) * (dims + k)
        cells = len(members) * (each + tries * k * dims * max(dims, k))
        count = -(-cells // (room * cores())) * cores() if 16 * cells > room else 1
        pieces += [members[i::count] for i in range(min(count, len(members)))]
    return pieces


def _tasks(
    rows: Stack, owners: Numbers, scaling: Scaling, points: Params, family: Family, budget: Budget,
    rivals: Float[np.ndarray, " runs"],
) -> Task:  # fmt: skip
    k, dims = points.means.shape[1:]
    begins, sizes, totals = rows.begins[owners], rows.sizes[owners], rows.totals[owners]
    unit = np.minimum(totals / sizes, 1)
    penalty = options.guard(scaling, np.ones(k), unit)
    model = Model(points, family, penalty, totals)
    rules = replace(budget.rules(scaling.floor, fewest_rows(family, dims), unit), rival=rivals)
    model, rules = jax.tree.map(
        lambda a: a if np.ndim(a) else np.full(len(owners), a), (model, rules)
    )
    shift = scaling.shift - rows.origins[owners]
    own = {"start": begins, "stop": begins + sizes, "shift": shift, "scale": scaling.scale}
    return build_tasks(model, SHORT_MEMORY, rules, points, 0, own=own, stacked=True)


def _fits(
    rows: Stack, groups: Numbers, scaling: Scaling, outcome: Outcome, family: str
) -> dict[int, Fit]:
    params, table = in_stable_order(scaling.restore(outcome.params)), rows.table
    count = options.parameter_count(family_named(family), *params.means.shape[1:])
    taken, totals = np.isfinite(outcome.trace[..., 0]), rows.totals[groups]
    lines, lengths = outcome.trace[taken].T.copy(), taken.sum(1)
    lines[1:] += (scaling.offset / totals).repeat(lengths)
    (passes, objectives, bounds), ends = lines, np.cumsum(lengths)
    numbers = (
        groups, outcome.log_likelihood + scaling.offset, outcome.status, outcome.passes.astype(int),
        rows.sizes[groups], totals, ends - lengths, ends,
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
            weight=total,
            notes=(ENDINGS[status],) if status in ENDINGS else (),
            trace=Trace(passes[a:b], objectives[a:b], bounds[a:b]),
        )
        for group, likelihood, status, spent, size, total, a, b, logits, means, scales in each
    }
