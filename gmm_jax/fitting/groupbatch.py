"""Fit many small data sets as one batch of runs, each on its own stretch of one table."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from gmm_jax import solvers
from gmm_jax.core.families import Family, family_named
from gmm_jax.core.model import Model
from gmm_jax.core.params import Params
from gmm_jax.core.planning import Shape
from gmm_jax.data import limits
from gmm_jax.data.checks import Dataset, check
from gmm_jax.data.scaling import Scaling
from gmm_jax.data.sources import Source
from gmm_jax.data.survey import survey
from gmm_jax.data.tables import Table
from gmm_jax.fitting import options, starts
from gmm_jax.fitting.driver import Outcome, Watch, drive
from gmm_jax.fitting.endings import ENDINGS, in_stable_order
from gmm_jax.fitting.monitor import Rules, Task
from gmm_jax.fitting.progress import Progress
from gmm_jax.fitting.result import Fit, Trace
from gmm_jax.fitting.runtime import cores, pick, spread, stack
from gmm_jax.fitting.schedule import Precision, Schedule, Work
from gmm_jax.fitting.search import REAL_GAIN
from gmm_jax.fitting.tasks import Budget, build_tasks, fewest_rows

Numbers = Int[np.ndarray, " groups"]
Means = Float[np.ndarray, "groups components dims"]
# Each run's group, the fields of its `Scaling`, and its start.
Runs = tuple[Numbers, tuple[Any, ...], Params]
KINDS = ("kmeans++", "rescaled", "sphered", "random-rows")
CELLS_AT_ONCE = 2**18
# Starts for a group that its first ones left without a sound run.
MORE_STARTS = 12
# In widths. The two halves of a cluster lie under 3.5 apart.
APART = 4
SAME_PLACE = 0.5
# A small group has few parameters, and a longer history would cost more than its pass.
SOLVER = solvers.QN2(memory=4)


@dataclass(frozen=True, eq=False)
class Stack:
    """The rows that count, sorted by group. ``totals`` is each group's weight."""

    table: Table
    weights: Float[np.ndarray, " rows"] | None
    begins: Numbers
    sizes: Numbers
    totals: Float[np.ndarray, " groups"]
    dtype: str

    @classmethod
    def of(cls, data: Dataset, codes: np.ndarray, count: int, dtype: str) -> "Stack":
        limits.need_memory(24 * data.values.size, "sorting the rows", "Fit fewer groups at a time.")
        used = (codes >= 0) & (True if data.weights is None else data.weights > 0)
        if data.rows < len(codes):
            used &= ~np.isnan(data.values).all(1)
        order = np.flatnonzero(used)[np.argsort(codes[used], kind="stable")]
        weights = None if data.weights is None else data.weights[order]
        sizes, totals = (np.bincount(codes[order], w, count) for w in (None, weights))
        table = replace(data.table, values=data.values.take(order, 0), notes=(), extras={})
        return cls(table, weights, np.cumsum(sizes) - sizes, sizes, totals.astype(float), dtype)

    def alone(self, group: int) -> Dataset:
        span = slice(self.begins[group], self.begins[group] + self.sizes[group])
        weights = None if self.weights is None else self.weights[span]
        return check(replace(self.table, values=self.table.values[span]), weights)

    def padded(self, groups: Numbers) -> tuple[np.ndarray, np.ndarray]:
        """The groups' rows and weights, made one length by repeating the last with weight 0."""
        sizes = self.sizes[groups, None]
        rows = np.arange(sizes.max())
        at = self.begins[groups, None] + np.minimum(rows, sizes - 1)
        weights = (rows < sizes) * (1.0 if self.weights is None else self.weights[at])
        return self.table.values.take(at, 0).astype(float, copy=False), weights

    @cached_property
    def source(self) -> Source:
        # Each run brings its own group's shift and scale.
        x, dims = self.table.values, len(self.table.columns)
        return Source(
            x, self.weights, None, kept=slice(None), shift=np.zeros(dims), scale=np.ones(dims),
            dtype=x.dtype, gaps=bool(np.isnan(x).any()), shared=False,
        )  # fmt: skip


def fit_together(
    rows: Stack, groups: Numbers, k: int, family: str, seeds: int | None, seed: int,
    budget: Budget, progress: Progress, fits: dict[int, Fit],
) -> None:  # fmt: skip
    """Put each group's best sound fit so far in ``fits``, which so survive Ctrl-C."""
    row, dims = family_named(family), len(rows.table.columns)
    shape = Shape(k, dims, "full" if row.layout == "shared" and k == 1 else row.layout)
    exact, complete = Precision(rows.dtype, rows.dtype), not rows.source.gaps
    schedule = Schedule.choose(shape, 128, exact, 1024, Work.groups, complete)
    reached, plain = np.full(len(rows.sizes), -np.inf), np.zeros(len(rows.sizes), bool)
    first_means = np.full((len(rows.sizes), k, dims), np.nan)

    def solve(tries: range, piece: Numbers) -> None:
        if not (begun := _starts(rows, piece, row, seed, tries, first_means)):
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


def _same_place(start: Params, means: Means) -> Bool[np.ndarray, " groups"]:
    gaps = (start.means[:, :, None] - means[:, None]) / start.widths[:, :, None]
    return ((gaps**2).sum(-1).min(2) < SAME_PLACE**2).all(1)


def _pieces(rows: Stack, groups: Numbers, k: int, tries: int) -> list[Numbers]:
    """Groups of like size, which need little padding. While one thread makes a piece's starts in
    NumPy, another runs its own in XLA."""
    if not len(groups):
        return []
    groups, dims = groups[np.argsort(-rows.sizes[groups], kind="stable")], len(rows.table.columns)
    sizes = rows.sizes[groups]
    cells = np.cumsum(sizes * (dims + k) + 2 * tries * k * dims * max(dims, k))
    most = CELLS_AT_ONCE * (1 if jax.default_backend() == "cpu" else 32)
    count = -(-cells[-1] // (most * cores())) * cores()
    cuts = np.diff((cells - 1) * count // cells[-1]) + np.diff(np.log2(sizes[0] / sizes) // 3)
    return np.split(groups, np.flatnonzero(cuts) + 1)


def _starts(
    rows: Stack, groups: Numbers, family: Family, seed: int, tries: range, first_means: Means
) -> Runs | None:
    """Leaves out repeated starts, and groups with a direction that has no variance.

    Each group's very first start is noted in ``first_means``.
    """
    k = first_means.shape[1]
    x, weights = rows.padded(groups)
    with np.errstate(all="ignore"):
        seen = survey(x, weights)
        usable = (np.isfinite(seen.grain) & (seen.std > 1e-140) & (seen.std < 1e140)).all(-1)
        seen.z[~usable] = 0
        free = seen.unexplained(family.layout != "diagonal")
        usable &= (free > 1e-6).all(-1)
    if not usable.any():
        return None
    observed = (
        (weights[:, None] @ ~np.isnan(x))[:, 0] if rows.source.gaps else rows.totals[groups, None]
    )
    if not usable.all():
        seen, free, observed, weights, groups = pick(
            (seen, free, observed, weights, groups), usable
        )
    s = Scaling.of(seen, family, observed, free)

    made: list[Params] = []
    fresh, earlier = np.ones((len(tries), len(groups)), bool), [first_means[groups]]
    for i, run in enumerate(tries):
        # All groups draw the same numbers, so that none depends on which others there are.
        stream = starts.streams(seed, range(run, run + 1))
        random: Any = lambda *shape, one=stream: one(*shape).repeat(len(groups), 0)  # noqa: E731
        kind = KINDS[run % len(KINDS)]
        start = starts.make(kind, s.z, weights, k, family.layout, s.floor, random, rounds=2)
        made.append(start)
        if not run:
            first_means[groups] = start.means
        elif kind != "random-rows":
            fresh[i] = ~np.any([_same_place(start, means) for means in earlier], 0)
        earlier.append(start.means)
    if not len(which := np.nonzero(fresh)[1]):
        return None
    scaling = s.shift, s.scale, s.guard, s.floor, s.z[:, :0], s.offset
    return groups[which], pick(scaling, which), pick(stack(made), fresh.ravel())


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
    return build_tasks(model, SOLVER, Rules(*ends), points, 0, own=own, stacked=True)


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
    lengths = np.isfinite(outcome.trace[..., 0]).sum(1)
    numbers = outcome.log_likelihood + scaling.offset, outcome.status, outcome.passes.astype(int)
    numbers += groups, rows.sizes[groups], totals[groups], lengths
    each = zip(*jax.tree.leaves(params), outcome.trace, *(a.tolist() for a in numbers), strict=True)
    return {
        group: Fit(
            params=Params(logits, means, scales, family),
            log_likelihood=likelihood,
            status=status,
            passes=passes,
            family=family,
            solver=SOLVER.name,
            parameters=count,
            columns=table.columns,
            named=table.named,
            rows=size,
            weight=weight,
            notes=(ENDINGS[status],) if status in ENDINGS else (),
            trace=Trace(trace[:length, 0], trace[:length, 1], trace[:length, 2]),
        )
        for logits, means, scales, trace, likelihood, status, passes, group, size, weight, length in each
    }
