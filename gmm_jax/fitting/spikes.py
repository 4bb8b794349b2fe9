"""A value that too many rows share for rounding to explain, such as 0 for "none".

A component for those rows collapses. Where the search avoids that, they spoil another instead.
"""

from typing import NamedTuple

import numpy as np

from gmm_jax.core.params import Params
from gmm_jax.data.sampling import Sample
from gmm_jax.data.scaling import Scaling
from gmm_jax.data.tables import Table
from gmm_jax.fitting import starts
from gmm_jax.fitting.cautions import FEW_VALUES
from gmm_jax.fitting.whitening import lengths, log_density, responsibilities, whitened

# The least share of the rows, and how many times the rows of the values next to it.
SHARE, HEIGHT = 0.1, 6
PROBES = 256


class Spike(NamedTuple):
    column: int
    value: float
    sample: Sample

    @property
    def rows(self) -> np.ndarray:
        return self.sample.x[:, self.column] == self.value

    @property
    def share(self) -> float:
        return np.average(self.rows, weights=self.sample.weights)

    def note(self, table: Table) -> str:
        return (
            f"Column {table.listed(self.column)} is exactly {self.value:.6g} in {self.share:.0%} "
            "of rows. A component for them may collapse, unless it has a prior (--prior, prior=). "
            "If the value stands for a missing cell, empty it."
        )

    def start(self, others: Params, scaling: Scaling, layout: str) -> Params:
        """A component for its rows, beside ``others`` for the rest."""
        shares = responsibilities(others, lengths(whitened(others, scaling.z.T[None])))[0]
        members = np.vstack([shares * ~self.rows, self.rows]) * self.sample.weights
        return starts.moments(scaling.z[None], members[None], layout, scaling.floor)

    def height_elsewhere(self, params: Params, scaling: Scaling) -> float:
        """The log-likelihood of the other rows, less a constant."""
        return log_density(params, scaling.z[~self.rows]) @ self.sample.weights[~self.rows]


def find_spike(sample: Sample) -> Spike | None:
    """The largest, in a column of many values."""
    running, spikes = np.cumsum(sample.weights), []
    probed = np.searchsorted(running, np.arange(0.5, PROBES) * running[-1] / PROBES)
    some, run = np.sort(sample.x[probed], 0), int(PROBES * SHARE / 2)
    for j in np.flatnonzero((some[run:] == some[:-run]).any(0)):
        filled = ~np.isnan(sample.x[:, j])
        values, places = np.unique(sample.x[filled, j], return_inverse=True)
        weights, copies = (
            np.bincount(places + 1, a[filled], len(values) + 2)
            for a in (sample.weights, sample.copies)
        )
        top = weights.argmax()
        high = weights[top] > max(SHARE * running[-1], HEIGHT * weights[[top - 1, top + 1]].max())
        # Several tall values are clusters on a coarse scale.
        high &= weights[top] > 2 * np.partition(weights, -2)[-2]
        if high and len(values) > FEW_VALUES and copies[top] > 2 * HEIGHT:
            spikes.append(Spike(int(j), values[top - 1], sample))
    return max(spikes, key=lambda spike: spike.share) if spikes else None
