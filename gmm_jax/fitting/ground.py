"""What problems on one table share: its sample, units, precision and sources of rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from gmm_jax.core.families import Family
from gmm_jax.data import limits
from gmm_jax.data.checks import Dataset
from gmm_jax.data.output import plural
from gmm_jax.data.sampling import Sample
from gmm_jax.data.scaling import Scaling
from gmm_jax.data.sources import Source
from gmm_jax.data.tables import Table
from gmm_jax.engine.runtime import widest
from gmm_jax.engine.schedule import Precision

SAMPLE_ROWS = 2**15
FEW_VALUES = 6
# In standard deviations.
FAR = 10
SURVEY_ROWS = 2**11


@dataclass(frozen=True, eq=False)
class Ground:
    """The data in the units of one kind of family. Problems that differ in K share it."""

    data: Dataset
    sample: Sample
    scaling: Scaling
    precision: Precision
    tiled: bool

    def _source(self, values: np.ndarray, weights: Any, labels: Any, shared: bool) -> Source:
        s, dtype = self.scaling, np.dtype(self.precision.last)
        gaps = bool(self.data.absent.any() or self.data.rows < len(self.data.values))
        return Source(
            values,
            weights,
            labels,
            kept=s.kept,
            shift=s.shift,
            scale=s.scale,
            dtype=dtype,
            gaps=gaps,
            shared=shared,
            tiled=self.tiled,
        )

    @cached_property
    def notes(self) -> list[str]:
        coarse = coarse_notes(self.data.table, self.sample.x, self.sample.whole)
        return coarse + self._far_value_notes()

    def _far_value_notes(self) -> list[str]:
        """A warning for each column whose variance comes nearly all from a few far values."""
        squares, weights, notes = self.scaling.z.T**2, self.sample.weights, []
        sums, columns = squares @ weights, np.arange(self.sample.x.shape[1])[self.scaling.kept]
        far = FAR**2 * sums / weights.sum()
        for j in np.flatnonzero(squares.max(1) > far):
            cells, share = (
                self.sample.x[:, columns[j]],
                squares[j] * (squares[j] > far[j]) @ weights,
            )
            if share > 0.9 * sums[j] and len(np.unique(cells)) > FEW_VALUES:
                value = cells[squares[j].argmax()]
                notes.append(
                    f"Column {self.data.table.listed(columns[j])} has a few values far from the "
                    f"rest, such as {value:.6g}, which take a component or stretch one. If they "
                    "are mistakes or stand for missing cells, empty them."
                )
        return notes[:5]

    @cached_property
    def source(self) -> Source:
        return self._source(self.data.values, self.data.weights, self.data.labels, shared=True)

    @cached_property
    def sample_source(self) -> Source:
        """What a search runs on: the table itself if the sample is all of it."""
        if self.sample.whole and not self.source.distributed:
            return self.source
        x, weights, labels, *_ = self.sample
        return self._source(x.astype(self.data.values.dtype), weights, labels, shared=False)


def only(count: int, whole: bool) -> str:
    return f"only {plural(count, 'distinct value')}{'' if whole else ' in a sample'}"


def coarse_notes(table: Table, x: Float[np.ndarray, "rows dims"], whole: bool) -> list[str]:
    """A warning for each column with so few values among the rows ``x`` that it acts as a label."""
    some, notes = np.sort(x[:: len(x) // 64 + 1], 0), []
    for j in np.flatnonzero((np.diff(some, axis=0) > 0).sum(0) < FEW_VALUES):
        count, name = len(np.unique(x[~np.isnan(x[:, j]), j])), table.listed(j)
        if 1 < count <= min(FEW_VALUES, len(x) / 5):
            notes.append(
                f"Column {name} has {only(count, whole)}, so components may follow it. If it is "
                f"not a measurement, leave it out with --drop {name} (drop=)."
            )
    return notes[:5]


def choose_precision(data: Dataset, dtype: Any) -> Precision:
    """Float32 input runs in float32 wherever that is accurate. An explicit dtype is obeyed."""
    if dtype is None:
        return Precision(min(data.values.dtype, widest()).name, widest().name)
    if (name := getattr(dtype, "__name__", str(dtype))) not in ("float32", widest().name, "float"):
        raise ValueError(f"dtype must be float32 or {widest().name}, not {name}")
    return Precision(np.dtype(name).name, np.dtype(name).name)


def check_size(data: Dataset, k: int, family: Family, runs: int, passes: int = 0) -> None:
    dims = data.values.shape[1]
    size = k * dims + {"full": k * dims**2, "shared": dims**2, "diagonal": 0}[family.layout]
    limits.need_memory(
        8 * (size * (20 + 40 * runs) + 6 * runs * min(passes, 2000)),
        f"{plural(runs, 'run')} of {k:,} components in {dims:,} columns",
        "Use fewer seeds, components or columns, or the diag family.",
    )


def sample_size(data: Dataset, k: int) -> int:
    dims = data.values.shape[1]
    return max(min(max(SAMPLE_ROWS, 8 * k * dims), 2**24 // dims), 4 * k)
