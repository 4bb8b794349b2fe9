"""What problems on one table share: its sample, units, precision and sources of rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gmm_jax.core.families import Family
from gmm_jax.data import limits
from gmm_jax.data.checks import Dataset
from gmm_jax.data.output import plural
from gmm_jax.data.sampling import Sample
from gmm_jax.data.scaling import Scaling
from gmm_jax.data.sources import Source
from gmm_jax.engine.runtime import widest
from gmm_jax.engine.schedule import Precision
from gmm_jax.fitting.cautions import coarse_notes, counter_notes, far_value_notes
from gmm_jax.fitting.spikes import Spike, find_spike

SAMPLE_ROWS = 2**15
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
            shear=s.shear,
        )

    @cached_property
    def spike(self) -> Spike | None:
        return find_spike(self.sample)

    @cached_property
    def notes(self) -> list[str]:
        table, sample = self.data.table, self.sample
        coarse = coarse_notes(table, sample.x, sample.whole)
        return counter_notes(table) + coarse + far_value_notes(table, sample, self.scaling)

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
