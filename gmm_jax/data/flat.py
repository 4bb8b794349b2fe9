"""Take out directions with no variance, and put them back afterwards."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from gmm_jax.core.params import Params
from gmm_jax.data import blocks, cluster
from gmm_jax.data.checks import Dataset
from gmm_jax.data.sampling import Sample
from gmm_jax.data.survey import Survey, survey

CONSTANT_WIDTH = 1e-3
# Complete rows beyond the number of columns, so that rounded values lie on no plane by chance.
SPARE_ROWS = 6
# A smaller slope, in standard deviations, is rounding.
NO_SLOPE = 1e-6


def triangular(a: Float[np.ndarray, "*stack dims more"]) -> Float[np.ndarray, "*stack dims dims"]:
    """The Cholesky factor of a aᵀ, without forming it."""
    lower = np.asarray(np.linalg.qr(a.mT, mode="r")).mT
    return lower * np.sign(lower.diagonal(0, -2, -1))[..., None, :]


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


def find_flat(data: Dataset, sample: Sample, seen: Survey, collinear: bool) -> Flat | None:
    """Constant columns, and with ``collinear`` those that others determine: of each such set, the
    one with the most gaps, or else the last.

    The sample proposes them, and every row must then agree.
    """
    constant, flat, mean, slopes, allowed = _propose(data, sample, seen, collinear)
    if not flat.any():
        return None

    columns = np.flatnonzero(flat)
    squares, worst, telling = _misfit(data, mean, columns, slopes[columns])
    holds = worst <= 8 * allowed[columns]
    for j in columns[holds & telling]:
        name, inputs = data.table.listed(j), abs(slopes[j]) * seen.std > NO_SLOPE * seen.std[j]
        raise ValueError(
            f"column {name} follows from {data.table.listed(np.flatnonzero(inputs))}, so a fit "
            "would collapse, but it has values where they have gaps. Fill those gaps from it, or "
            f"leave it out with --drop {name} (drop=)."
        )
    columns, squares = columns[holds], squares[holds]
    kept = np.setdiff1d(np.arange(len(flat)), columns)
    if not len(kept):
        raise ValueError("all rows are equal: a mixture needs two or more distinct rows")
    if not len(columns):
        return None
    observed, fixed = data.observed[columns], constant[columns]
    widths = np.where(fixed, CONSTANT_WIDTH, 1e-5 * seen.std[columns])
    widths = np.maximum(widths, np.sqrt(squares / observed))
    fit = -(observed * np.log(2 * np.pi * widths**2) + squares / widths**2).sum() / 2
    kinds = {"is constant": columns[fixed], "follows from other columns": columns[~fixed]}
    notes = tuple(
        f"Column {data.table.listed(j)} {kind}, so it does not guide the fit."
        for kind, which in kinds.items()
        for j in which
    )
    slopes = slopes[np.ix_(columns, kept)] if collinear else np.zeros((len(columns), len(kept)))
    return Flat(kept, columns, mean, slopes, widths, float(fit), notes)


class _Proposal(NamedTuple):
    """For each column, as in `Flat`. ``allowed`` is the residual that rounding could explain."""

    constant: Bool[np.ndarray, " dims"]
    flat: Bool[np.ndarray, " dims"]
    mean: Float[np.ndarray, " dims"]
    slopes: Float[np.ndarray, "dims #dims"]
    allowed: Float[np.ndarray, " dims"]


def _propose(data: Dataset, sample: Sample, seen: Survey, collinear: bool) -> _Proposal:
    rounding = 2 * np.finfo(data.values.dtype).eps * (np.abs(seen.mean) + seen.std)
    level = np.isinf(seen.grain)
    constant = level | (seen.std <= rounding / 4)
    rounding[level] = 2 * np.finfo(data.values.dtype).eps * np.abs(seen.mean[level])
    flat, mean, allowed = constant.copy(), seen.mean.copy(), rounding.copy()
    slopes = np.zeros((len(flat), len(flat) * collinear))
    for full, eligible, first in _without_gaps(data, sample, seen, ~constant & collinear):
        for j, basis, fitted, miss in _nearly_determined(full, eligible, first, flat):
            slope = fitted * full.std[j] / full.std[basis]
            allowed[j] += np.abs(slope) @ rounding[basis] + 1e-6 * seen.spread[j]
            if miss * full.std[j] <= allowed[j]:
                flat[j] = True
                slopes[j, basis] = slope * ((abs(fitted) > NO_SLOPE) | (data.absent[basis] == 0))
                mean[j] = full.mean[j] + slopes[j] @ (mean - full.mean)
    return _Proposal(constant, flat, mean, slopes, allowed)


def _without_gaps(
    data: Dataset, sample: Sample, seen: Survey, varied: np.ndarray
) -> Iterator[tuple[Survey, Int[np.ndarray, " columns"], int]]:
    """Rows, columns that they all fill, and how many of those were looked at before.

    First come the complete columns, and then as many more as leave enough complete rows.
    """
    whole = np.flatnonzero(varied & (data.absent == 0))
    if 0 < len(whole) < len(seen.z) - 1:
        yield seen, whole, 0
    if len(whole) == varied.sum():
        return
    order = np.flatnonzero(varied)[np.argsort(data.absent[varied], kind="stable")]
    filled = np.logical_and.accumulate(~np.isnan(sample.x.T[order]))
    count = np.count_nonzero(filled.sum(1) > np.arange(len(order)) + SPARE_ROWS)
    if count > len(whole):
        full = survey(sample.x[filled[count - 1]], sample.weights[filled[count - 1]])
        usable = (np.isfinite(full.grain) & full.in_range)[order[:count]]
        if usable.any():
            yield full, order[:count][usable], int(usable[: len(whole)].sum())


def _nearly_determined(
    seen: Survey, eligible: np.ndarray, first: int, flat: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray, Any]]:
    """From the ``first`` of ``eligible`` on, yield a column, those before it that are not
    ``flat``, its slopes and its misfit."""
    correlation = seen.correlation()[np.ix_(eligible, eligible)]
    pivots = np.linalg.cholesky(correlation + 1e-10 * np.eye(len(eligible))).diagonal()
    if (pivots[first:] > 1e-3).all():
        return
    # The correlations have lost half of the digits, and R has not.
    r: Any = np.linalg.qr(seen.z[:, eligible] * np.sqrt(seen.share)[:, None], mode="r")
    for at in first + np.flatnonzero(pivots[first:] <= 1e-3):
        basis = np.flatnonzero(~flat[eligible[:at]])
        fitted = np.linalg.lstsq(r[:, basis], r[:, at])[0]
        yield eligible[at], eligible[basis], fitted, np.linalg.norm(r[:, at] - r[:, basis] @ fitted)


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
