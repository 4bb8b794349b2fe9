"""Fit many small data sets as one batch of runs, each on its own stretch of one table."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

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
from gmm_jax.fitting.monitor import Rules, Task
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


def fit_together(
    rows: Stack, groups: Numbers, k: int, family: str, seeds: int | None, seed: int,
    budget: Budget, progress: Progress, fits: dict[int, Fit],
) -> None:  # fmt: skip
    """Put each group's best sound fit so far in ``fits``, where it survives Ctrl-C."""
    row, dims = family_named(family), len(rows.table.columns)
    exact, complete = Precision(rows.dtype, rows.dtype), not rows.source.gaps
    schedule = Schedule.choose(Shape.within(row, k, dims), 128, exact, 1024, Work.groups, complete)
    reached, count = np.full(len(rows.sizes), -np.inf), len(KINDS) if seeds is None else seeds

    def solve(starter: Starter, places: Numbers, points: Params) -> tuple[Numbers, Params]:
        """Returns the places that gained a better fit, and those fits."""
        owners, scaling = starter.groups[places], starter.scaling(places)
        tasks = _tasks(rows, owners, scaling, points, row, budget, reached[owners])
        progress.stage = f"{len(fits):,} of {len(rows.sizes):,} groups fitted"
        outcome = drive(rows.source, tasks, schedule, Watch(progress))
        best = outcome.ranking()
        best = best[np.unique(owners[best], return_index=True)[1]]
        best = best[outcome.sound[best] & (outcome.objective[best] > reached[owners[best]])]
        owners, won = owners[best], pick(outcome, best)
        reached[owners] = won.objective + REAL_GAIN
        fits.update(_fits(rows, owners, starter.scaling(places[best]), won, family))
        if outcome.interrupted:
            raise KeyboardInterrupt
        return places[best], won.params

    def fit_piece(most: int, further: range, piece: Numbers) -> None:
        starter = Starter(rows, piece, most, k, row, seed)
        if not len(places := np.arange(len(starter.groups))):
            return
        fitted, params = solve(starter, places, first := starter.first())
        if seeds is None and further:
            places = np.delete(places, fitted[starter.trusted(fitted, params)])
        if len(places) and further:
            places, points = starter.further(places, first, further)
            if len(places):
                solve(starter, places, points)

    def attempt(left: Numbers, most: int, further: range) -> None:
        pieces = _pieces(rows, left, most, k, 1 + len(further))
        spread(partial(fit_piece, most, further), pieces, cores())

    if k == 1:
        return attempt(groups, rows.sizes.max(), range(0))
    attempt(groups, k * max(48, 8 * dims), range(1, count))
    attempt(groups[np.isinf(reached[groups])], rows.sizes.max(), range(count, count + MORE_STARTS))


def _pieces(rows: Stack, groups: Numbers, most: int, k: int, tries: int) -> list[Numbers]:
    """Groups of like size, which need little padding. While one thread makes a piece's starts in
    NumPy, another runs its own in XLA."""
    if not len(groups):
        return []
    sizes, dims = np.minimum(rows.sizes[groups], most), len(rows.table.columns)
    order = np.argsort(-sizes, kind="stable")
    groups, sizes = groups[order], sizes[order]
    cells = np.cumsum((sizes + ROWS_A_GROUP) * (dims + k) + tries * k * dims * max(dims, k))
    room = CELLS_AT_ONCE * (1 if jax.default_backend() == "cpu" else 32)
    count = -(-cells[-1] // (room * cores())) * cores() if 16 * cells[-1] > room else 1
    cuts = np.diff((cells - 1) * count // cells[-1]) + np.diff(np.log2(sizes[0] / sizes) // 3)
    return np.split(groups, np.flatnonzero(cuts) + 1)


def _tasks(
    rows: Stack, owners: Numbers, scaling: Scaling, points: Params, family: Family, budget: Budget,
    rivals: Float[np.ndarray, " runs"],
) -> Task:  # fmt: skip
    each, (k, dims) = np.ones(len(owners)), points.means.shape[1:]
    begins, sizes, totals = rows.begins[owners], rows.sizes[owners], rows.totals[owners]
    unit = np.minimum(totals / sizes, 1)
    penalty = options.guard(scaling, np.ones(k), unit)
    model = Model(points, jax.tree.map(lambda a: np.full(len(each), a), family), penalty, totals)
    tol, fewest = budget.tol * each, fewest_rows(family, dims) * each
    ends: Any = budget.max_passes * each, tol, scaling.floor, fewest, unit, tol > 0, rivals
    own = {"start": begins, "stop": begins + sizes, "shift": scaling.shift, "scale": scaling.scale}
    return build_tasks(model, SHORT_MEMORY, Rules(*ends), points, 0, own=own, stacked=True)


def _fits(
    rows: Stack, groups: Numbers, scaling: Scaling, outcome: Outcome, family: str
) -> dict[int, Fit]:
    params, table, totals = (
        in_stable_order(scaling.restore(outcome.params)),
        rows.table,
        rows.totals,
    )
    count = options.parameter_count(
        family_named(family), params.logits.shape[1], len(table.columns)
    )
    outcome.trace[..., 1:] += (scaling.offset / totals[groups])[:, None, None]
    lengths = np.isfinite(outcome.trace[..., 0]).sum(1).tolist()
    likelihoods = (outcome.log_likelihood + scaling.offset).tolist()
    each = enumerate(zip(groups.tolist(), outcome.status.tolist(), strict=True))
    return {
        group: Fit(
            params=Params(params.logits[i], params.means[i], params.scales[i], family),
            log_likelihood=likelihoods[i],
            status=status,
            passes=int(outcome.passes[i]),
            family=family,
            solver=SHORT_MEMORY.name,
            parameters=count,
            columns=table.columns,
            named=table.named,
            rows=int(rows.sizes[group]),
            weight=float(totals[group]),
            notes=(ENDINGS[status],) if status in ENDINGS else (),
            trace=Trace._make(outcome.trace[i, : lengths[i]].T.copy()),
        )
        for i, (group, status) in each
    }
