"""Check a table, its weights and its labels once, at the door."""

__lazy_modules__ = ["gmm_jax.data.reading.cells", "pandas"]

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from gmm_jax.data import blocks, cluster, limits
from gmm_jax.data.names import Choice, quoted, several
from gmm_jax.data.output import plural, printable
from gmm_jax.data.reading.cells import MISSING
from gmm_jax.data.tables import Table, read_table

# Beyond it, weighted sums would leave the range of float32.
WEIGHT_RANGE = 1e25


@dataclass(frozen=True, eq=False)
class Dataset:
    """A checked table. ``rows`` counts those with a cell and a weight, and ``total`` weighs them.

    A weight of 1 is one row's worth of evidence. Weights that are not all whole numbers are
    ``shares`` and not counts, and `counted` divides them by ``unit`` to make it so.
    ``observed`` and ``absent`` are each column's weight of filled cells and count of empty ones.
    """

    table: Table
    weights: Float[np.ndarray, " rows"] | None
    labels: Int[np.ndarray, " rows"] | None
    rows: int
    total: float
    observed: Float[np.ndarray, " dims"]
    absent: Int[np.ndarray, " dims"]
    notes: tuple[str, ...]
    shares: bool
    unit: float = 1.0

    @property
    def values(self) -> np.ndarray:
        return self.table.values

    @property
    def count(self) -> float:
        """How many rows there are, with repeats. Unequal shares are worth fewer: see ``total``."""
        return max(self.total, self.rows)

    @property
    def used(self) -> Bool[np.ndarray, " rows"]:
        """The rows that have a cell and a weight."""
        if self.rows == len(self.values):
            return np.ones(self.rows, bool)
        return ~np.isnan(self.values).all(1) & (True if self.weights is None else self.weights > 0)


def refuse_infinite(table: Table, span: slice, block: np.ndarray) -> None:
    if (infinite := np.isinf(block)).any():
        row, column = np.argwhere(infinite)[0]
        raise ValueError(
            f"{printable(table.source) + ', ' if table.source else ''}row {span.start + row + 1}, "
            f"column {table.listed(column)} is infinite. Correct it, or mark it missing with NaN."
        )


def load(
    x: Any, columns: Any = None, drop: Any = None, weights: Any = None, labels: Any = None,
    keep: Choice = None,
) -> Dataset:  # fmt: skip
    """Read and check. ``weights`` and ``labels`` are one value a row, or a column's name."""
    if isinstance(x, jax.core.Tracer):
        raise ValueError(
            "fitting runs on the host, outside jit and vmap: there, use e_step and m_step"
        )
    named = weights if isinstance(weights, str) else None
    keep = several(keep) + [labels] * isinstance(labels, str)
    table = read_table(x, columns=columns, drop=drop, keep=keep, weights=named)
    notes: tuple[str, ...] = ()
    if labels is not None:
        labels, notes = _labels(one_a_row("labels", labels, table, x))
    if weights is not None:
        weights = checked_weights(one_a_row("weights", weights, table, x))
    data = counted(check(replace(table, notes=table.notes + notes), weights, labels))
    if abs(data.total - data.rows) < 0.5:
        return data
    reading, other = f"counts, of {plural(data.total, 'row')}", "shares, divide them by their sum"
    if data.shares:
        reading, other = f"shares, worth {plural(data.total, 'row')}", "counts, round them"
    note = f"The weights were read as {reading}. If they are {other}."
    return replace(data, notes=(*data.notes, note))


def counted(data: Dataset) -> Dataset:
    """Whole-number weights count repeated rows. Any others are shares, as in a survey, and are
    scaled to add up to Kish's effective number of rows, (Σw)² ÷ Σw²."""
    if data.weights is None or not data.shares:
        return data
    # Only weighted rows with no cells make it worth scanning the table again.
    used = data.weights if np.isclose(data.weights.sum(), data.total) else data.weights * data.used
    unit = float(used @ used / data.total)
    weights, total, observed = data.weights / unit, data.total / unit, data.observed / unit
    return replace(data, weights=weights, total=total, observed=observed, unit=unit)


def refuse_reordered(name: str, values: Any, x: Any) -> None:
    indexed = hasattr(x, "iloc") and hasattr(values, "iloc")
    if indexed and not x.index.equals(values.index) and set(x.index) == set(values.index):
        raise ValueError(
            f"{name} has the data's index in another order. Pass {name}.loc[x.index] to match "
            f"rows by index, or {name}.to_numpy() to match them by position."
        )


def one_a_row(name: str, values: Any, table: Table, x: Any) -> Any:
    """The column of that name, or the values given, with NaN for any that are masked."""
    if isinstance(values, str):
        return table.extras[values]
    refuse_reordered(name, values, x)
    if np.ma.is_masked(values):
        values = values.astype(object).filled(np.nan)
    # A pandas array stays as it is: NumPy would turn integers with gaps into floats.
    values, rows = values if hasattr(values, "isin") else np.asarray(values), len(table.values)
    if values.shape != (rows,):
        raise ValueError(
            f"{name} must hold one value for each of {rows:,} rows, not {values.shape}"
        )
    return values


def checked_weights(weights: ArrayLike) -> np.ndarray:
    weights = np.asarray(weights, float)
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        row = bad.argmax()
        raise ValueError(
            f"weights must be finite and not negative, but row {row + 1} has {weights[row]}"
        )
    if not weights.any():
        raise ValueError("weights are all zero, which leaves no rows")
    if not 1 / WEIGHT_RANGE <= weights.max() <= WEIGHT_RANGE:
        raise ValueError(f"the largest weight is {weights.max():.3g}. Divide all of them by it.")
    # Counts that were worked out from shares or densities are whole only to rounding.
    whole = weights.round()
    return whole if np.allclose(weights, whole, rtol=1e-9, atol=0) else weights


def _labels(labels: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Whole numbers name components, with −1 or NaN unknown. Names are numbered in sorted order."""
    series, has_none = pd.Series(labels), False
    if not pd.api.types.is_numeric_dtype(series):
        words = series.astype("string").str.strip().str.lower()
        series, has_none = series.mask(words.isin({*MISSING, "-1"})), (words == "none").any()
    try:
        numbers = pd.to_numeric(series).astype(float).fillna(-1).to_numpy()
    except (ValueError, TypeError) as error:
        if has_none:
            raise ValueError(
                'the label "none" could be a class or mean unknown. Rename it, or empty its cells.'
            ) from error
        codes, names = pd.factorize(series.astype("string").str.strip(), sort=True)
        listed = ", ".join(f"{i} is {quoted(name)}" for i, name in enumerate(names))
        return codes.astype(np.int32), (f"Components follow the labels: {listed}.",)
    if (bad := ~((numbers % 1 == 0) & (numbers >= -1) & (numbers < 2**31))).any():
        raise ValueError(
            f"labels must be component numbers, names, or −1 for unknown, but row "
            f"{bad.argmax() + 1} has {numbers[bad][0]}"
        )
    return numbers.astype(np.int32), ()


def check(
    table: Table, weights: np.ndarray | None = None, labels: np.ndarray | None = None
) -> Dataset:
    """Scan every cell. Each process of a distributed job scans its own rows."""
    length, dims = table.values.shape
    limits.count("the number of rows", length, "rows")
    limits.count("the number of columns", dims, "columns")
    cluster.agree_on(table.values, weights, labels)
    sums, failure = np.zeros(4 + 2 * dims), None
    try:
        for span, block in blocks.walk(table.values, cluster.own_rows(length)):
            sums[1:] += _tally(table, span, block, None if weights is None else weights[span])
    except ValueError as error:
        sums[0], failure = 1, error
    (failed, rows, total, empty), observed, absent = np.split(cluster.total(sums), [4, 4 + dims])
    if failed:
        raise failure or ValueError("another process found an infinite cell among its rows")
    if not rows:
        raise ValueError("the data has no rows with a number in them")
    if not observed.all():
        names = table.listed(np.flatnonzero(observed == 0))
        raise ValueError(f"column {names} has no values. Leave it out with --drop (drop=).")

    notes = list(table.notes)
    if empty:
        notes.append(f"Left out {plural(empty, 'row')} with no numbers.")
    if weightless := length - rows - empty:
        notes.append(f"Left out {plural(weightless, 'row')} of weight 0.")
    if cells := absent.sum():
        notes.append(f"Marginalised {plural(cells, 'missing cell')}.")
    shares = weights is not None and bool((weights != weights.round()).any())
    counts = int(rows), total, observed, absent.astype(int)
    return Dataset(table, weights, labels, *counts, tuple(notes), shares)


def part_of(table: Table, rows: np.ndarray, weights: Any, labels: Any = None) -> Dataset:
    """Some ``rows``, for a fit that the others will score. That needs every column to vary."""
    part = replace(table, values=table.values[rows], extras={})
    varied, varies = (np.fmin.reduce(t.values) < np.fmax.reduce(t.values) for t in (table, part))
    if (lost := varied & ~varies).any():
        raise ValueError(f"column {table.listed(lost.argmax())} is left with under two values")
    return check(part, weights, labels)


def _tally(table: Table, span: slice, block: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Rows used, their weight, empty rows, then each column's observed weight and absent cells."""
    dims = block.shape[1]
    if np.isfinite(block).all():
        rows, total = (len(block),) * 2 if weights is None else ((weights > 0).sum(), weights.sum())
        return np.array([rows, total, 0] + [total] * dims + [0] * dims)
    refuse_infinite(table, span, block)
    absent = np.isnan(block)
    empty = absent.all(1)
    mass = ~empty * (1.0 if weights is None else weights)
    used = mass > 0
    return np.r_[used.sum(), mass.sum(), empty.sum(), mass @ ~absent, absent[used].sum(0)]
