"""Take out directions with no variance, and put them back afterwards."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from gmm_jax.core.params import Params
from gmm_jax.data import blocks, cluster
from gmm_jax.data.checks import Dataset
from gmm_jax.data.sampling import Sample
from gmm_jax.data.survey import Survey, survey

CONSTANT_WIDTH = 1e-3
# Complete rows beyond the number of columns, so that rounded values lie on no plane by chance.
SPARE_ROWS = 20
# A smaller slope, in standard deviations, is rounding.
NO_SLOPE = 1e-6


@dataclass(frozen=True, eq=False)
class Flat:
    """Each of ``columns`` is a fixed linear function of the earlier columns that are ``kept``:
    mean + slopes (kept − their mean). It is restored with independent noise of ``widths``.

    ``log_likelihood`` is that of the noise. Unless it is ``whole``, it lacks some cells: those in
    rows with a gap among the columns that they follow from.
    """

    kept: Int[np.ndarray, " kept"]
    columns: Int[np.ndarray, " flat"]
    mean: Float[np.ndarray, " dims"]
    slopes: Float[np.ndarray, "flat kept"]
    widths: Float[np.ndarray, " flat"]
    log_likelihood: float
    whole: bool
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
        return replace(params, means=means, scales=scales)


def find_flat(data: Dataset, sample: Sample, seen: Survey, collinear: bool) -> Flat | None:
    """Constant columns, and with ``collinear`` those that earlier ones determine.

    The sample proposes them, and every row must then agree.
    """
    rounding = 2 * np.finfo(data.values.dtype).eps * (np.abs(seen.mean) + seen.std)
    level = np.isinf(seen.grain)
    constant = level | (seen.std <= rounding / 4)
    rounding[level] = 2 * np.finfo(data.values.dtype).eps * np.abs(seen.mean[level])
    dims = len(constant)
    slopes, allowed, flat = np.zeros((dims, dims * collinear)), rounding.copy(), constant.copy()
    mean = seen.mean.copy()
    full, eligible = _without_gaps(data, sample, seen, ~constant & collinear)
    if 0 < len(eligible) < len(full.z) - 1:
        for j, basis, fitted, miss in _nearly_determined(full, eligible, flat):
            slope = fitted * full.std[j] / full.std[basis]
            allowed[j] += np.abs(slope) @ rounding[basis] + 1e-6 * seen.spread[j]
            if miss * full.std[j] <= allowed[j]:
                flat[j] = True
                slopes[j, basis] = slope * ((abs(fitted) > NO_SLOPE) | (data.absent[basis] == 0))
                mean[j] = full.mean[j] + slopes[j] @ (mean - full.mean)
    if not flat.any():
        return None

    columns = np.flatnonzero(flat)
    observed, squares, worst = _misfit(data, mean, columns, slopes[columns])
    holds = worst <= 8 * allowed[columns]
    columns, observed, squares = columns[holds], observed[holds], squares[holds]
    kept = np.setdiff1d(np.arange(dims), columns)
    if not len(kept):
        raise ValueError("all rows are equal: a mixture needs two or more distinct rows")
    if not len(columns):
        return None
    fixed, whole = constant[columns], np.allclose(observed, data.observed[columns], 1e-12, 0)
    widths = np.where(fixed, CONSTANT_WIDTH, 1e-5 * seen.std[columns])
    widths = np.maximum(widths, np.sqrt(squares / observed))
    fit = -(observed * np.log(2 * np.pi * widths**2) + squares / widths**2).sum() / 2
    kinds = {"is constant": columns[fixed], "follows from earlier columns": columns[~fixed]}
    notes = tuple(
        f"Column {data.table.listed(j)} {kind}, so it does not guide the fit."
        for kind, which in kinds.items()
        for j in which
    )
    slopes = slopes[np.ix_(columns, kept)] if collinear else np.zeros((len(columns), len(kept)))
    return Flat(kept, columns, mean, slopes, widths, float(fit), whole, notes)


def _without_gaps(
    data: Dataset, sample: Sample, seen: Survey, varied: np.ndarray
) -> tuple[Survey, Int[np.ndarray, " columns"]]:
    """Rows, and columns that they all fill: the complete rows if they are enough, or else the
    complete columns."""
    if data.absent[varied].any():
        rows = ~np.isnan(sample.x[:, varied]).any(1)
        if rows.sum() >= varied.sum() + SPARE_ROWS:
            full = survey(sample.x[rows], sample.weights[rows])
            if (np.isfinite(full.grain) & full.in_range)[varied].all():
                return full, np.flatnonzero(varied)
    return seen, np.flatnonzero(varied & (data.absent == 0))


def _nearly_determined(
    seen: Survey, eligible: np.ndarray, flat: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray, Any]]:
    """Yield a column, its earlier columns that are not ``flat``, its slopes and its misfit."""
    correlation = seen.correlation()[np.ix_(eligible, eligible)]
    pivots = np.linalg.cholesky(correlation + 1e-10 * np.eye(len(eligible))).diagonal()
    if (pivots > 1e-3).all():
        return
    # The correlations have lost half of the digits, and R has not.
    r: Any = np.linalg.qr(seen.z[:, eligible] * np.sqrt(seen.share)[:, None], mode="r")
    for at in np.flatnonzero(pivots <= 1e-3):
        basis = np.flatnonzero(~flat[eligible[:at]])
        fitted = np.linalg.lstsq(r[:, basis], r[:, at])[0]
        yield eligible[at], eligible[basis], fitted, np.linalg.norm(r[:, at] - r[:, basis] @ fitted)


def _misfit(
    data: Dataset, mean: np.ndarray, columns: np.ndarray, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Over all rows that give a column a residual: their weight, the weighted sum of squared
    residuals, and the largest."""
    observed, squares, worst = np.zeros((3, len(columns)))
    needed = (slopes != 0) & (data.absent[: slopes.shape[1]] > 0)
    for span, block in blocks.walk(data.values, cluster.own_rows(len(data.values))):
        weights = np.ones(len(block)) if data.weights is None else data.weights[span]
        miss = block[:, columns] - mean[columns]
        if slopes.any():
            miss -= np.nan_to_num(block - mean) @ slopes.T
        if needed.any():
            miss[np.isnan(block) @ needed.T] = np.nan
        observed += weights @ ~np.isnan(miss)
        miss = np.abs(np.nan_to_num(miss)) * (weights > 0)[:, None]
        squares, worst = squares + weights @ miss**2, np.maximum(worst, miss.max(0))
    return cluster.total(observed), cluster.total(squares), cluster.gather(worst).max(0)
