"""Notes on columns that can mislead a fit which is otherwise sound."""

import numpy as np
from jaxtyping import Float

from gmm_jax.data.output import plural
from gmm_jax.data.sampling import Sample
from gmm_jax.data.scaling import Scaling
from gmm_jax.data.tables import Table

FEW_VALUES = 6
# In standard deviations.
FAR = 10
MOST_NOTES = 5


def only_values(count: int, whole: bool) -> str:
    return f"only {plural(count, 'distinct value')}{'' if whole else ' in a sample'}"


def coarse_notes(table: Table, x: Float[np.ndarray, "rows dims"], whole: bool) -> list[str]:
    """For each column with so few values among the rows ``x`` that it acts as a label."""
    some, notes = np.sort(x[:: len(x) // 64 + 1], 0), []
    for j in np.flatnonzero((np.diff(some, axis=0) > 0).sum(0) < FEW_VALUES):
        count, name = len(np.unique(x[~np.isnan(x[:, j]), j])), table.listed(j)
        if 1 < count <= min(FEW_VALUES, len(x) / 5):
            notes.append(
                f"Column {name} has {only_values(count, whole)}, so components may follow it. If "
                f"it is not a measurement, leave it out with --drop {name} (drop=)."
            )
    return notes[:MOST_NOTES]


def far_value_notes(table: Table, sample: Sample, scaling: Scaling) -> list[str]:
    """For each column whose variance comes nearly all from a few far values."""
    squares, weights, notes = scaling.z.T**2, sample.weights, []
    sums, columns = squares @ weights, scaling.columns
    far = FAR**2 * sums / weights.sum()
    for j in np.flatnonzero(squares.max(1) > far):
        cells = sample.x[:, columns[j]]
        share = squares[j] * (squares[j] > far[j]) @ weights / sums[j]
        if share > 0.9 and len(np.unique(cells)) > FEW_VALUES:
            notes.append(
                f"Column {table.listed(columns[j])} has a few values far from the rest, such as "
                f"{cells[squares[j].argmax()]:.6g}, which take a component or stretch one. If they "
                "are mistakes or stand for missing cells, empty them."
            )
    return notes[:MOST_NOTES]
