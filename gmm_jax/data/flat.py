"""Take out directions with no variance, and put them back afterwards."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from gmm_jax.core.families import Family
from gmm_jax.core.params import Params
from gmm_jax.data import blocks, cluster
from gmm_jax.data.checks import Dataset
from gmm_jax.data.relations import NO_SLOPE, Proposal, propose
from gmm_jax.data.sampling import Sample
from gmm_jax.data.shear import Shear, triangular
from gmm_jax.data.survey import Survey

CONSTANT_WIDTH = 1e-3
# What a shear leaves of a thin column, as a share of its standard deviation. Any more, and k-means
# would take what may be noise for a column like the others.
SHEARED = 3e-2


@dataclass(frozen=True, eq=False)
class Flat:
    """Each of ``columns`` is a fixed linear function of the columns that are ``kept``:
    mean + slopes (kept − their mean). It is restored with independent noise of ``widths``."""

    kept: Int[np.ndarray, " kept"]
    columns: Int[np.ndarray, " flat"]
    mean: Float[np.ndarray, " dims"]
    slopes: Float[np.ndarray, "flat kept"]
    widths: Float[np.ndarray, " flat"]
    log_likelihood: float
    notes: tuple[str, ...]

    def restore(self, params: Params) -> Params:
        """From the kept columns to all. Leading axes are runs."""
        lift = np.zeros((len(self.mean), len(self.kept)))
        lift[self.kept], lift[self.columns] = np.eye(len(self.kept)), self.slopes
        means = np.empty((*params.means.shape[:-1], len(lift)))
        means[..., self.kept] = params.means
        moved = params.means - self.mean[self.kept]
        means[..., self.columns] = self.mean[self.columns] + moved @ self.slopes.T
        if params.scales.ndim == params.means.ndim:
            scales = np.empty_like(means)
            scales[..., self.kept], scales[..., self.columns] = params.scales, self.widths
        else:
            scales = np.zeros((*params.scales.shape[:-2], len(lift), len(lift)))
            scales[..., self.kept] = lift @ params.scales
            scales[..., self.columns, self.columns] = self.widths
            scales = triangular(scales) if np.triu(scales, 1).any() else scales
        return replace(params, means=means, scales=scales)


def find_flat(
    data: Dataset, sample: Sample, seen: Survey, family: Family
) -> tuple[Flat | None, Shear | None]:
    """Constant columns, and in a family with correlations those that others determine: of each such
    set, the one with the most gaps, or else the last. Also a shear, if the rest need one.

    The sample proposes them, and every row must then agree.
    """
    found = propose(data, sample, seen, family)
    if not len(columns := np.flatnonzero(found.flat | (found.thin > 0))):
        return None, None
    squares, worst, telling = _misfit(data, found.mean, columns, found.slopes[columns])
    holds = found.flat[columns] & (worst <= 8 * found.allowed[columns])
    if (holds & telling).any():
        j = columns[holds & telling][0]
        name = data.table.listed(j)
        inputs = np.flatnonzero(abs(found.slopes[j]) * seen.std > 100 * NO_SLOPE * seen.std[j])
        raise ValueError(
            f"column {name} follows from {data.table.listed(inputs)}, which spoils a fit, but it "
            "has values where they have gaps. Fill those gaps from it, or leave it out with "
            f"--drop {name} (drop=)."
        )
    if not len(kept := np.delete(np.arange(len(found.flat)), columns[holds])):
        raise ValueError("all rows are equal: a mixture needs two or more distinct rows")
    flat = _flat(data, seen, found, kept, columns[holds], squares[holds]) if holds.any() else None
    if not len(thin := columns[(found.thin[columns] > 0) & ~telling]):
        return flat, None
    taken = np.isin(kept, thin) * (1 - found.thin[kept] / SHEARED)
    return flat, Shear(found.mean[kept], found.slopes[np.ix_(kept, kept)] * taken[:, None])


def _flat(
    data: Dataset, seen: Survey, found: Proposal, kept: np.ndarray, columns: np.ndarray,
    squares: np.ndarray,
) -> Flat:  # fmt: skip
    observed, fixed = data.observed[columns], found.constant[columns]
    residuals = np.sqrt(squares / observed)
    widths = np.maximum(np.where(fixed, CONSTANT_WIDTH, 1e-5 * seen.std[columns]), residuals)
    fit = -(observed * np.log(2 * np.pi * widths**2) + squares / widths**2).sum() / 2

    def note(j: int, residual: float) -> str:
        kind = "is constant" if found.constant[j] else "follows from other columns"
        said = f"Column {data.table.listed(j)} {kind}, so it does not guide the fit."
        if residual <= found.rounding[j]:
            return said
        return f"{said} It strays by about {residual:.2g}: if that matters, use the difference."

    slopes = np.zeros((len(columns), len(kept)))
    slopes = slopes if fixed.all() else found.slopes[np.ix_(columns, kept)]
    notes = tuple(note(*pair) for pair in zip(columns, residuals, strict=True))
    return Flat(kept, columns, found.mean, slopes, widths, float(fit), notes)


def _misfit(
    data: Dataset, mean: np.ndarray, columns: np.ndarray, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Over all rows: each column's weighted sum of squared residuals, its largest, and whether
    it has a value where a column that it follows from has none."""
    squares, worst, telling = np.zeros((3, len(columns)))
    needed = (slopes != 0) & (data.absent[: slopes.shape[1]] > 0)
    for span, block in blocks.walk(data.values, cluster.own_rows(len(data.values))):
        weights = np.ones(len(block)) if data.weights is None else data.weights[span]
        miss = block[:, columns] - mean[columns]
        if slopes.any():
            miss -= np.nan_to_num(block - mean) @ slopes.T
        if needed.any():
            unknown = np.isnan(block) @ needed.T
            telling += weights @ (unknown & ~np.isnan(miss))
            miss[unknown] = 0
        miss = np.abs(np.nan_to_num(miss)) * (weights > 0)[:, None]
        squares, worst = squares + weights @ miss**2, np.maximum(worst, miss.max(0))
    return cluster.total(squares), cluster.gather(worst).max(0), cluster.total(telling) > 0
