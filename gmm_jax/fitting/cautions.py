"""Notes on columns and components that can mislead in a fit which is otherwise sound."""

import numpy as np
from jaxtyping import Float

from gmm_jax.core.params import Params
from gmm_jax.data.output import plural
from gmm_jax.data.sampling import Sample
from gmm_jax.data.scaling import Scaling
from gmm_jax.data.tables import Table
from gmm_jax.fitting.whitening import widths_apart

FEW_VALUES = 6
# In standard deviations.
FAR = 4.5
MOST_NOTES = 5
# Beyond it, a mixture is a density, and nobody reads its components as clusters.
MOST_CLUSTERS = 16


def only_values(count: int, whole: bool) -> str:
    return f"only {plural(count, 'distinct value')}{'' if whole else ' in a sample'}"


def _leave_out(name: str) -> str:
    return f"If it is not a measurement, leave it out with --drop {name} (drop=)."


def counter_notes(table: Table) -> list[str]:
    """For a column that goes up by one from row to row, beside others."""
    head, rows = table.values[:256], len(table.values)
    if rows < 20 or len(table.columns) == 1:
        return []
    counts = (np.diff(head, axis=0) == 1).all(0) & (table.values[-1] - head[0] == rows - 1)
    names = map(table.listed, np.flatnonzero(counts)[:MOST_NOTES])
    return [
        f"Column {name} counts the rows, yet guides the fit. {_leave_out(name)}" for name in names
    ]


def coarse_notes(table: Table, x: Float[np.ndarray, "rows dims"], whole: bool) -> list[str]:
    """For each column with so few values among the rows ``x`` that it acts as a label."""
    some, notes = np.sort(x[:: len(x) // 64 + 1], 0), []
    for j in np.flatnonzero((np.diff(some, axis=0) > 0).sum(0) < FEW_VALUES):
        count, name = len(np.unique(x[~np.isnan(x[:, j]), j])), table.listed(j)
        if 1 < count <= min(FEW_VALUES, len(x) / 5):
            notes.append(
                f"Column {name} has {only_values(count, whole)}, so components may follow it. "
                + _leave_out(name)
            )
    return notes[:MOST_NOTES]


def far_value_notes(table: Table, sample: Sample, scaling: Scaling) -> list[str]:
    squares, weights, notes = scaling.z.T**2, sample.weights, []
    far = squares.max(1) > FAR**2 * (squares @ weights) / weights.sum()
    for j in scaling.columns[far]:
        filled = ~np.isnan(sample.x[:, j])
        if (value := _far_value(sample.x[filled, j], weights[filled])) is not None:
            notes.append(
                f"Column {table.listed(j)} has a few values far from the rest, such as "
                f"{value:.6g}, which take a component or stretch one. If they are mistakes or "
                "stand for missing cells, empty them."
            )
    return notes[:MOST_NOTES]


def _far_value(
    cells: Float[np.ndarray, " rows"], weights: Float[np.ndarray, " rows"]
) -> float | None:
    """The farthest, if a few at either end lie farther from the rest than the rest is wide."""
    values, places = np.unique(cells, return_inverse=True)
    running = np.cumsum(np.bincount(places, weights))
    few = max(running[-1] / 100, 3.5 * weights.min())
    low, high = np.searchsorted(running, [few, running[-1] - few])
    if not low <= high < len(values):
        return None
    gaps, at = np.diff(values), np.arange(len(values) - 1)
    above = (at >= max(high, low + FEW_VALUES)) & (gaps > values[:-1] - values[low])
    below = (at < min(low, high - FEW_VALUES)) & (gaps > values[high] - values[1:])
    ends = values[[-1, 0]][[above.any(), below.any()]]
    return max(ends, key=lambda end: abs(end - values[low]), default=None)


def component_notes(params: Params, rows: float, needed: int) -> list[str]:
    """For components that are no clusters. Each ``needed`` so many rows to be estimated at all."""
    if not 1 < len(counts := params.weights * rows) <= MOST_CLUSTERS:
        return []
    if counts.min() < 2 * needed + 1:
        return [
            f"Component {counts.argmin()} has only {plural(counts.min(), 'row')}, which it may fit "
            "by chance. Look for outliers, or use fewer components, a simpler family or a prior."
        ]
    sizes = np.broadcast_to(np.log(params.widths).mean(1), counts.shape)
    wider = sizes - sizes[:, None] > np.log(1.5)
    if not (wider.any() and (around := wider & (widths_apart(params, params.means) < 1)).any()):
        return []
    core, halo = np.argwhere(around)[0]
    return [
        f"Component {halo} surrounds component {core}, so they describe heavy tails and not two "
        "clusters. For clusters, try more components or the tied family."
    ]
