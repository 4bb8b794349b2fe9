"""`fit_groups`: one mixture for each group of a table's rows."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from gmm_jax.core.families import family_named
from gmm_jax.data import limits
from gmm_jax.data.checks import Dataset, load, one_a_row
from gmm_jax.data.names import listed, quoted
from gmm_jax.data.output import plural
from gmm_jax.data.stack import Stack
from gmm_jax.engine.progress import Progress
from gmm_jax.engine.runtime import precision
from gmm_jax.engine.tasks import Budget, fewest_rows
from gmm_jax.fitting.cautions import coarse_notes, counter_notes
from gmm_jax.fitting.fit import fit
from gmm_jax.fitting.ground import SAMPLE_ROWS, check_size, choose_precision
from gmm_jax.fitting.groups.batch import GroupBatch
from gmm_jax.fitting.result import Fit
from gmm_jax.fitting.unseen import with_unseen_noted

# A larger group gains little from a batch, and is given the full search.
MOST_ROWS = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Groups(Mapping[Hashable, Fit]):
    """Each group's `Fit`, in order of first appearance. ``failed`` says why a group has none."""

    fits: dict[Hashable, Fit]
    failed: dict[Hashable, str]
    notes: tuple[str, ...]

    def __getitem__(self, group: Hashable) -> Fit:
        if group in self.failed:
            raise KeyError(f"group {quoted(group)} has no fit: {self.failed[group]}")
        return self.fits[group]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.fits)

    def __len__(self) -> int:
        return len(self.fits)

    def __repr__(self) -> str:
        return "\n".join([f"Groups({len(self)} fitted, {len(self.failed)} failed)", *self.notes])

    @property
    def table(self) -> pd.DataFrame:
        """One row for each fitted group."""
        names = "rows", "log_likelihood", "bic", "status"
        columns = {name: [getattr(fit, name) for fit in self.values()] for name in names}
        return pd.DataFrame({"group": list(self)} | columns)


def fit_groups(
    x: Any,
    k: int,
    by: Any,
    *,
    family: str = "full",
    seeds: int | None = None,
    seed: int = 0,
    max_passes: int = 2000,
    tol: float = 1e-6,
    weights: Any = None,
    columns: Any = None,
    drop: Any = None,
    dtype: Any = None,
    progress: bool | None = None,
    **refused: Any,
) -> Groups:
    """Fit ``k`` Gaussians to each group. ``by`` is a column's name, or one key a row.

    Small groups are fitted together, each as the best sound run of ``seeds`` starts. By default
    that is one start, and up to four if its fit looks wrong. A group that is large, has a constant
    or collinear column, or gets no sound run goes through `fit` alone.
    """
    if refused:
        raise ValueError(
            f"fit_groups does not take {next(iter(refused))}=. Call fit on each group."
        )
    k = limits.count("k", k, "components")
    seeds = None if seeds is None else limits.count("seeds", seeds, "seeds")
    seed, budget = limits.count("seed", seed, least=0), Budget(max_passes, tol)
    data, codes, names = _read(x, by, weights, columns, drop)
    check_size(data, k, family_named(family), seeds or 1, max_passes)
    stack = Stack.of(data, codes, len(names), choose_precision(data, dtype).last)
    needed = k * fewest_rows(family_named(family), data.values.shape[1])
    rows = np.maximum(stack.sizes, stack.totals)
    failed = {
        int(i): f"it needs {needed} rows and has {rows[i]:g}" for i in np.flatnonzero(rows < needed)
    }

    shown = Progress(progress)
    batch = GroupBatch(stack, k, family, seeds=seeds, seed=seed, budget=budget, progress=shown)
    fits = batch.fits
    settings: Any = {"family": family, "seed": seed, "max_passes": max_passes, "tol": tol}
    try:
        with shown, precision():
            batch.fit(np.flatnonzero((rows >= needed) & (stack.sizes <= MOST_ROWS)))
            if stack.gaps:
                _note_unseen(fits, stack)
            for i in sorted(set(range(len(names))) - fits.keys() - failed.keys()):
                shown.update(len(fits), len(names), 0)
                try:
                    fits[i] = fit(stack.alone(i), k, dtype=dtype, progress=False, **settings)
                except ValueError as error:
                    failed[i] = str(error).rstrip(".")
                if i in fits and fits[i].status == "interrupted":
                    raise KeyboardInterrupt
    except KeyboardInterrupt:
        if not fits:
            raise
        failed = {i: "interrupted" for i in range(len(names)) if i not in fits} | failed

    reasons: dict[str, list[str]] = {}
    for i, reason in sorted(failed.items()):
        reasons.setdefault(reason, []).append(names[i])
    notes = [f"No fit for group {listed(some)}: {why}." for why, some in reasons.items()]
    if not fits:
        raise ValueError(f"no group could be fitted. {' '.join(notes[:3] or data.notes)}")
    step = len(data.values) // SAMPLE_ROWS + 1
    notes += counter_notes(data.table) + coarse_notes(
        data.table, data.values[::step], whole=step == 1
    )
    return Groups(
        {names[i]: fits[i] for i in sorted(fits)},
        {names[i]: failed[i] for i in sorted(failed)},
        (*data.notes, *notes),
    )


def _note_unseen(fits: dict[int, Fit], stack: Stack) -> None:
    """Only in groups where a column's gaps could cover most of a component."""
    emptiest = stack.totals - stack.observed.min(1)
    for i, one in list(fits.items()):
        if one.params.weights.min() * stack.totals[i] < 2 * emptiest[i]:
            fits[i] = with_unseen_noted(one, stack.alone(i))


def _read(
    x: Any, by: Any, weights: Any, columns: Any, drop: Any
) -> tuple[Dataset, np.ndarray, list[Any]]:
    """The checked table, each row's group number or −1, and the groups' keys."""
    data = load(x, columns, drop, weights, keep=by if isinstance(by, str) else None)
    if (
        isinstance(by, list | tuple)
        and len(by) < len(data.values)
        and isinstance(next(iter(by), 0), str)
    ):
        raise ValueError(
            f"by takes one column's name, or a key for each of {len(data.values):,} rows. To "
            "group by two columns, pass list(zip(first, second))."
        )
    if isinstance(by, list | tuple | pd.MultiIndex):
        by = np.fromiter(by, object)
    keys = pd.Series(one_a_row("by", by, data.table, x))
    codes, names = pd.factorize(keys.mask(keys == "") if keys.dtype.kind == "O" else keys)
    if count := int(((codes < 0) & data.used).sum()):
        note = f"Left out {plural(count, 'row')} with no group."
        data = replace(data, notes=(*data.notes, note))
    return data, codes, names.tolist()
