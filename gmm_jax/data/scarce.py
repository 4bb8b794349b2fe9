"""Rows that a sample would nearly miss, though a fit turns on them.

They are those with a rare label, with a cell in a mostly empty column, or far from all the rest.
"""

import numpy as np
from jaxtyping import Float, Int

from gmm_jax.data import blocks, cluster
from gmm_jax.data.checks import Dataset

type Numbers = Int[np.ndarray, " rows"]
type Fence = Float[np.ndarray, " dims"]
# How many rows of a kind a sample should have.
ENOUGH = 64
# Rows laid side by side, since NumPy is slow to reduce a narrow array down its columns.
ABREAST = 256


def scarce_kinds(data: Dataset, drawn: Numbers) -> list[Numbers]:
    """The rows of each kind that is scarce among those ``drawn``.

    A row of several kinds is given to the rarest.
    """
    rows, keys = _unusual_cells(data.values, *_fences(blocks.take(data.values, drawn)))
    if data.labels is not None:
        counts = np.bincount(data.labels[drawn] + 1, minlength=data.labels.max() + 2)
        labelled = np.flatnonzero((data.labels >= 0) & (counts < ENOUGH)[data.labels + 1])
        rows, keys = np.r_[rows, labelled], np.r_[keys, -1 - data.labels[labelled]]
    if data.weights is not None:
        rows, keys = (a[data.weights[rows] > 0] for a in (rows, keys))
    _, kinds, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    rarest_first = np.lexsort((kinds, sizes[kinds]))
    rows, first = np.unique(rows[rarest_first], return_index=True)
    kinds = kinds[rarest_first][first]
    return [rows[kinds == kind] for kind in np.unique(kinds)]


def _fences(x: np.ndarray) -> tuple[Fence, Fence]:
    """As far outside the bulk of each column as the bulk is wide. If the column is mostly empty,
    no cell is inside them."""
    ordered = np.array(x.T, float, order="C")
    ordered.sort()
    filled, columns = np.count_nonzero(~np.isnan(ordered), 1), np.arange(len(ordered))
    low, high = (ordered[columns, at] for at in (filled // 1000, filled - 1 - filled // 1000))
    with np.errstate(over="ignore"):
        return tuple(np.where(filled < ENOUGH, np.inf, [low - (high - low), high + (high - low)]))


def _unusual_cells(values: np.ndarray, low: Fence, high: Fence) -> tuple[Numbers, Numbers]:
    """The row of each cell outside the fences, and a key for its column, side and rough size."""
    found = [np.zeros((0, 2), int)]
    for span, block in blocks.walk(values, cluster.own_rows(len(values))):
        outside = (_extreme(np.fmin, block) < low) | (_extreme(np.fmax, block) > high)
        for j in np.flatnonzero(outside):
            cells = block[:, j].astype(float)
            at = np.flatnonzero((cells < low[j]) | (cells > high[j]))
            above = cells[at] > high[j]
            with np.errstate(all="ignore"):
                widths = np.where(above, cells[at] - high[j], low[j] - cells[at]) / (high - low)[j]
            size = np.log2(1 + np.nan_to_num(np.abs(widths), posinf=0)).astype(int) // 2
            found.append(np.c_[span.start + at, (2 * j + above) * 1024 + size])
    return tuple(cluster.joined(np.concatenate(found)).T)


def _extreme(op: np.ufunc, block: np.ndarray) -> Fence:
    whole = len(block) // ABREAST * ABREAST * block.flags.c_contiguous
    if not whole:
        return op.reduce(block)
    bands = op.reduce(block[:whole].reshape(whole // ABREAST, -1)).reshape(ABREAST, -1)
    return op.reduce(np.concatenate([bands, block[whole:]]))
