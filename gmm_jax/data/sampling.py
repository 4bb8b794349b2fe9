"""The bounded sample that scaling, starts and the search are made from."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from gmm_jax.data import blocks
from gmm_jax.data.checks import Dataset
from gmm_jax.data.scarce import ENOUGH, Numbers, scarce_kinds


class Sample(NamedTuple):
    """Distinct rows with weights, in an order that depends on their values alone.

    So shuffling rows, or writing repeated rows as weights, gives the same starts. ``copies`` is
    how many of the table's rows each is, as against how many it stands for.
    """

    x: Float[np.ndarray, "rows dims"]
    weights: Float[np.ndarray, " rows"]
    labels: Int[np.ndarray, " rows"] | None
    whole: bool
    copies: Float[np.ndarray, " rows"]

    def counts(self, data: Dataset) -> Float[np.ndarray, " rows"]:
        """How many rows of ``data`` each stands for."""
        return self.weights * data.total / self.weights.sum()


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


def in_proportion(values: np.ndarray, weights: np.ndarray | None, size: int) -> np.ndarray:
    """``size`` rows that count equally. A heavy one may come several times."""
    return blocks.take(values, spaced(len(values) if weights is None else weights, size))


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


def chosen_rows(data: Dataset, size: int) -> tuple[Numbers, Float[np.ndarray, " rows"]]:
    """The numbers and weights of all rows if there are at most ``size``, else of a choice by row
    number across the table. Each comes once."""
    length = len(data.values)
    if length <= size:
        return np.arange(length), np.ones(length) if data.weights is None else data.weights
    index, weights = spaced(length if data.weights is None else data.weights, size), np.ones(size)
    if kinds := scarce_kinds(data, index):
        index, weights = _with_kinds_apart(data, index, kinds)
    index, places = np.unique(index, return_inverse=True)
    return index, np.bincount(places, weights)


def _with_kinds_apart(
    data: Dataset, drawn: Numbers, kinds: list[Numbers]
) -> tuple[Numbers, Float[np.ndarray, " rows"]]:
    """The weights are counts of rows, so that a few scarce ones can make up a component."""
    total = len(data.values) if data.weights is None else data.weights.sum()
    common = drawn[~np.isin(drawn, np.concatenate(kinds))]
    parts = [(common, np.full(len(common), total / len(drawn)))]
    most = min(len(drawn) // len(kinds) + 2, ENOUGH)
    for kind in kinds:
        own = np.ones(len(kind)) if data.weights is None else data.weights[kind]
        if len(kind) > most:
            kind, own = kind[spaced(own, most)], np.full(most, own.sum() / most)
        parts.append((kind, own))
    index, weights = map(np.concatenate, zip(*parts, strict=True))
    return index, weights


def draw(data: Dataset, size: int) -> Sample:
    """`chosen_rows`, with equal ones merged."""
    (index, weights), length = chosen_rows(data, size), len(data.values)
    x, whole = blocks.take(data.values, index).astype(float, copy=False), length <= size
    labels = np.zeros(len(x), np.int32) if data.labels is None else data.labels[index]
    copies = np.ones(len(x)) if data.weights is None or data.shares else data.weights[index]
    amounts = np.c_[weights, copies]
    if len(x) > data.rows or (not whole and data.rows < length):
        used = (weights > 0) & ~np.isnan(x).all(1)
        x, amounts, labels = x[used], amounts[used], labels[used]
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
    # Adding 0 turns −0, which rounding makes, into the same bits as 0.
    x, amounts, labels = x.take(order, 0) + 0.0, amounts.take(order, 0), labels[order]
    cells = x.view(np.int64)
    new = np.r_[True, (cells[1:] != cells[:-1]).any(1) | (labels[1:] != labels[:-1])]
    if not new.all():
        x, amounts, labels = x[new], np.add.reduceat(amounts, np.flatnonzero(new)), labels[new]
    weights, copies = amounts.T.copy()
    return Sample(x, weights, None if data.labels is None else labels, whole, copies)
