"""Parameters that no row speaks of, because a component's rows all lack some cell."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from gmm_jax.core import density
from gmm_jax.data import sampling
from gmm_jax.data.checks import Dataset
from gmm_jax.data.tables import Table
from gmm_jax.fitting.cautions import MOST_NOTES
from gmm_jax.fitting.ground import sample_size
from gmm_jax.fitting.result import Fit
from gmm_jax.fitting.scoring import score

type Pairs = Bool[np.ndarray, "components dims dims"]


def never_seen(fit: Fit, data: Dataset) -> Pairs:
    """Whether a component has rows, but not one with both of two columns filled."""
    rows, dims = fit.params.weights * data.count, len(fit.columns)
    most_empty = np.sort(1 - data.observed / data.total)[-2:].sum() * data.count
    if not (doubtful := (rows >= 2) & (rows - 1 < most_empty)).any():
        return np.broadcast_to(False, (fit.k, dims, dims))
    sample = sampling.draw(data, sample_size(data, fit.k))
    shares = score(density.probabilities, fit.params, Table(sample.x, fit.columns))
    if (labels := sample.labels) is not None:
        shares[labels >= 0] = np.eye(fit.k)[labels[labels >= 0]]
    # However light, a row is a row.
    shares *= np.maximum(sample.counts(data), 1)[:, None]
    filled = 1.0 * ~np.isnan(sample.x)
    together = np.stack([filled.T * share @ filled for share in shares.T])
    return (together < 0.5) & doubtful[:, None, None]


def unseen_notes(table: Table, unseen: Pairs) -> list[str]:
    return [
        f"No row of component {k} has a value in column {table.listed(np.flatnonzero(columns))}, "
        "so the data says nothing of its mean there."
        for k, columns in enumerate(unseen.diagonal(0, 1, 2))
        if columns.any()
    ][:MOST_NOTES]


def with_unseen_noted(fit: Fit, data: Dataset) -> Fit:
    if not (data.absent.any() and fit.status in ("converged", "budget")):
        return fit
    return replace(fit, notes=(*fit.notes, *unseen_notes(data.table, never_seen(fit, data))))
