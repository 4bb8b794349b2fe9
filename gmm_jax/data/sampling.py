"""The bounded sample that scaling, starts and the search are made from."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from gmm_jax.data import blocks
from gmm_jax.data.checks import Dataset

Numbers = Int[np.ndarray, " rows"]
# The rows that a sample should have of each label, and with a cell of each column.
ENOUGH = 64


class Sample(NamedTuple):
    """Distinct rows with weights, in an order that depends on their values alone.

    So shuffling rows, or writing repeated rows as weights, gives the same starts.
    """

    x: Float[np.ndarray, "rows dims"]
    weights: Float[np.ndarray, " rows"]
    labels: Int[np.ndarray, " rows"] | None
    whole: bool


def strata(size: int) -> Float[np.ndarray, " size"]:
    """A number from each of ``size`` equal stretches of 0 to 1, the same every time."""
    return (np.arange(size) + np.random.default_rng(0).random(size)) / size


def spaced(weights: np.ndarray | int, size: int) -> np.ndarray:
    """``size`` ascending row numbers, one from each equal stretch of weight (or of a row count)."""
    at = strata(size)
    if isinstance(weights, int):
        return (at * weights).astype(int)
    running = np.cumsum(weights)
    return np.searchsorted(running, at * running[-1], side="right")


def thinned(
    z: Float[np.ndarray, "rows dims"], weights: Float[np.ndarray, " rows"], size: int, far: bool
) -> tuple[Float[np.ndarray, "kept dims"], Float[np.ndarray, " kept"]]:
    """At most ``size`` distinct standardised rows, with weights that stand for all.

    With ``far``, half of the draws go by squared distance from the mean, so that no outlier is
    missed: the lightweight coreset of Bachem, Lucic and Krause (2018).
    """
    if len(z) <= size:
        return z, weights
    favour = np.ones(len(z))
    if far:
        squares = np.einsum("nd,nd->n", z, z) + 1e-300
        favour = (1 + squares / np.average(squares, weights=weights)) / 2
    at, counts = np.unique(spaced(weights * favour, size), return_counts=True)
    return z.take(at, 0), counts / favour[at]


def _scarce_kinds(data: Dataset, index: Numbers, x: np.ndarray) -> list[Numbers]:
    """The rows of each kind that the choice ``index``, whose cells are ``x``, nearly misses: those
    with a label, with a cell in a mostly empty column, or with another value in a level one."""
    kinds, unusual = [], {}
    if data.labels is not None:
        drawn = np.bincount(data.labels[index] + 1, minlength=data.labels.max() + 2)[1:]
        kinds += [np.flatnonzero(data.labels == label) for label in np.flatnonzero(drawn < ENOUGH)]
    some = x[:: len(x) // (2 * ENOUGH) + 1]
    for j in np.flatnonzero((data.absent > 0) | (some == some[0]).all(0)).tolist():
        cells = x[~np.isnan(x[:, j]), j]
        if len(cells) < min(ENOUGH, len(x) / 2):
            unusual[j] = np.nan
        elif (cells == cells[0]).all():
            unusual[j] = cells[0]
    found: dict[int, list[Numbers]] = {j: [] for j in unusual}
    for span, block in blocks.walk(data.values, range(len(data.values) if unusual else 0)):
        for j, usual in unusual.items():
            cells = block[:, j]
            found[j].append(span.start + np.flatnonzero((cells != usual) & ~np.isnan(cells)))
    kinds += map(np.concatenate, found.values())
    if data.weights is not None:
        kinds = [rows[data.weights[rows] > 0] for rows in kinds]
    return [rows for rows in kinds if len(rows)]


def _with_scarce(
    data: Dataset, index: Numbers, kinds: list[Numbers]
) -> tuple[Numbers, Float[np.ndarray, " rows"]]:
    """Rows and weights, with each kind drawn apart and weighing its true share of the sample."""
    common, quota = index[~np.isin(index, np.concatenate(kinds))], len(index) // len(kinds) + 2
    rows, weights = [common], [np.ones(len(common))]
    for kind in kinds:
        own = np.ones(len(kind)) if data.weights is None else data.weights[kind]
        count = min(ENOUGH, quota)
        at = np.arange(len(kind)) if len(kind) <= count else spaced(own, count)
        shares = own if len(kind) <= count else np.full(count, own.sum() / count)
        new = ~np.isin(kind[at], np.concatenate(rows))
        rows.append(kind[at][new])
        weights.append(shares[new] * len(index) / data.total)
    order = np.argsort(index := np.concatenate(rows))
    return index[order], np.concatenate(weights)[order]


def draw(data: Dataset, size: int) -> Sample:
    """All rows if there are at most ``size``, else a choice by row number across the table."""
    length = len(data.values)
    if whole := length <= size:
        index = np.arange(length)
        weights = np.ones(length) if data.weights is None else data.weights
    else:
        index = spaced(length if data.weights is None else data.weights, size)
        weights = np.ones(size)
    x = blocks.take(data.values, index)
    if not whole and (kinds := _scarce_kinds(data, index, x)):
        index, weights = _with_scarce(data, index, kinds)
        x = blocks.take(data.values, index)
    x = x.astype(float, copy=False)
    labels = np.zeros(len(x), np.int32) if data.labels is None else data.labels[index]
    if len(x) > data.rows or (not whole and data.rows < length):
        used = (weights > 0) & ~np.isnan(x).all(1)
        x, weights, labels = x[used], weights[used], labels[used]
        if not len(x):
            raise ValueError("nearly all rows are empty. Remove them first.")

    # Sorting on one arbitrary combination of the columns brings equal rows together.
    cells = np.ascontiguousarray(x.T)
    low, high = np.fmin.reduce(cells, 1), np.fmax.reduce(cells, 1)
    with np.errstate(all="ignore"):
        unit = (cells - low[:, None]) / (high - low)[:, None]
    unit[np.isnan(unit)] = -1
    mix = 1 + np.random.default_rng(0).random(len(cells))
    order = np.argsort((unit * mix[:, None]).sum(0) + labels * np.pi)
    x, weights, labels = x.take(order, 0), weights[order], labels[order]
    cells = x.view(np.int64)
    new = np.r_[True, (cells[1:] != cells[:-1]).any(1) | (labels[1:] != labels[:-1])]
    if not new.all():
        x, weights, labels = x[new], np.add.reduceat(weights, np.flatnonzero(new)), labels[new]
    return Sample(x, weights, None if data.labels is None else labels, whole)
