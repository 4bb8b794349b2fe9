"""Fit many small data sets as one batch of runs, each on its own stretch of one table."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from gmm_jax.core.families import Family, family_named
from gmm_jax.core.model import Model
from gmm_jax.core.params import Params
from gmm_jax.core.planning import Shape
from gmm_jax.data.scaling import Scaling
from gmm_jax.data.stack import Numbers, Stack
from gmm_jax.fitting import options
from gmm_jax.fitting.driver import Outcome, Watch, drive
from gmm_jax.fitting.endings import ENDINGS, in_stable_order
from gmm_jax.fitting.groupstarts import KINDS, make_runs
from gmm_jax.fitting.monitor import Rules, Task
from gmm_jax.fitting.progress import Progress
from gmm_jax.fitting.result import Fit, Trace
from gmm_jax.fitting.runtime import cores, pick, spread
from gmm_jax.fitting.schedule import Precision, Schedule, Work
from gmm_jax.fitting.search import REAL_GAIN
from gmm_jax.fitting.tasks import SHORT_MEMORY, Budget, build_tasks, fewest_rows

CELLS_AT_ONCE = 2**19
# What any group costs, as a number of rows.
ROWS_A_GROUP = 200
# Starts for a group that its first ones left without a sound run.
MORE_STARTS = 12
# In widths. The two halves of a cluster lie under 3.5 apart.
APART = 4


def fit_together(
    rows: Stack, groups: Numbers, k: int, family: str, seeds: int | None, seed: int,
    budget: Budget, progress: Progress, fits: dict[int, Fit],
) -> None:  # fmt: skip
    """Put each group's best sound fit so far in ``fits``, where it survives Ctrl-C."""
    row, dims = family_named(family), len(rows.table.columns)
    shape = Shape(k, dims, "full" if row.layout == "shared" and k == 1 else row.layout)
    exact, complete = Precision(rows.dtype, rows.dtype), not rows.source.gaps
    schedule = Schedule.choose(shape, 128, exact, 1024, Work.groups, complete)
    reached, plain = np.full(len(rows.sizes), -np.inf), np.zeros(len(rows.sizes), bool)
    first_means = np.full((len(rows.sizes), k, dims), np.nan)

    def solve(tries: range, piece: Numbers) -> None:
        if not (begun := make_runs(rows, piece, row, seed, tries, first_means)):
            return
        owners, scaling, points = begun
        tasks = _tasks(rows, owners, Scaling(*scaling), points, row, budget, reached[owners])
        progress.stage = f"{len(fits):,} of {len(rows.sizes):,} groups fitted"
        outcome = drive(rows.source, tasks, schedule, Watch(progress))
        best = outcome.ranking()
        best = best[np.unique(owners[best], return_index=True)[1]]
        best = best[outcome.sound[best] & (outcome.objective[best] > reached[owners[best]])]
        interrupted = outcome.interrupted
        owners, scaling, outcome = pick((owners, scaling, outcome), best)
        reached[owners] = outcome.objective + REAL_GAIN
        if tries == range(1):
            plain[owners] = _plainly_apart(outcome.params, rows.sizes[owners])
        fits.update(_fits(rows, owners, Scaling(*scaling), outcome, family))
        if interrupted:
            raise KeyboardInterrupt

    def attempt(left: Numbers, tries: range) -> None:
        spread(partial(solve, tries), _pieces(rows, left, k, len(tries)), cores())

    if seeds is None or k == 1:
        seeds = len(KINDS)
        attempt(groups, range(1))
        if k == 1:
            return
        attempt(groups[~plain[groups]], range(1, seeds))
    else:
        attempt(groups, range(seeds))
    attempt(groups[np.isinf(reached[groups])], range(seeds, seeds + MORE_STARTS))


def _plainly_apart(params: Params, rows: Numbers) -> Bool[np.ndarray, " groups"]:
    """A poor optimum shows as two components that share a cluster, or one with very few rows."""
    k, dims = params.means.shape[1:]
    apart = (params.means[:, None] - params.means[:, :, None]).mT
    diagonal = params.scales.ndim == 3
    white = apart / params.scales[..., None] if diagonal else np.linalg.solve(params.scales, apart)
    squares = np.einsum("gkdj,gkdj->gkj", white, white)
    distinct = (squares + APART**2 * np.eye(k) >= APART**2).all((1, 2))
    return distinct & (params.weights.min(1) * rows > 2 * dims + 2)


def _pieces(rows: Stack, groups: Numbers, k: int, tries: int) -> list[Numbers]:
    """Groups of like size, which need little padding. While one thread makes a piece's starts in
    NumPy, another runs its own in XLA."""
    if not len(groups):
        return []
    groups, dims = groups[np.argsort(-rows.sizes[groups], kind="stable")], len(rows.table.columns)
    sizes = rows.sizes[groups]
    cells = np.cumsum((sizes + ROWS_A_GROUP) * (dims + k) + tries * k * dims * max(dims, k))
    most = CELLS_AT_ONCE * (1 if jax.default_backend() == "cpu" else 32)
    count = -(-cells[-1] // (most * cores())) * cores()
    cuts = np.diff((cells - 1) * count // cells[-1]) + np.diff(np.log2(sizes[0] / sizes) // 3)
    return np.split(groups, np.flatnonzero(cuts) + 1)


def _tasks(
    rows: Stack, owners: Numbers, scaling: Scaling, points: Params, family: Family, budget: Budget,
    rivals: Float[np.ndarray, " runs"],
) -> Task:  # fmt: skip
    each, (k, dims) = np.ones(len(owners)), points.means.shape[1:]
    begins, sizes, totals = rows.begins[owners], rows.sizes[owners], rows.totals[owners]
    unit = np.minimum(totals / sizes, 1)
    penalty = options.guard(scaling, family.layout, np.ones(k), unit)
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
