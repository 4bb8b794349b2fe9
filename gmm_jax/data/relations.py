"""Which columns are constant or follow from others, to judge by a sample."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from gmm_jax.core.families import Family
from gmm_jax.data.checks import Dataset
from gmm_jax.data.sampling import Sample
from gmm_jax.data.survey import Survey, clock_step, survey

# Complete rows beyond the number of columns, so that rounded values lie on no plane by chance.
SPARE_ROWS = 6
# A smaller slope, in standard deviations, is rounding.
NO_SLOPE = 1e-6
# A column is thin if the others leave less of its standard deviation.
THIN = 1e-3


class Proposal(NamedTuple):
    """A ``flat`` column is mean + slopes (the others − their mean), and a thin one nearly so.

    ``thin`` is the share that is left of such a one, and otherwise 0.
    ``rounding`` is the residual that the dtype could explain, and ``allowed`` adds what saving
    it with fewer digits could."""

    constant: Bool[np.ndarray, " dims"]
    flat: Bool[np.ndarray, " dims"]
    thin: Float[np.ndarray, " dims"]
    mean: Float[np.ndarray, " dims"]
    slopes: Float[np.ndarray, "dims #dims"]
    rounding: Float[np.ndarray, " dims"]
    allowed: Float[np.ndarray, " dims"]


def propose(data: Dataset, sample: Sample, seen: Survey, family: Family) -> Proposal:
    collinear = family.layout != "diagonal"
    # To the other families, a shear would make another model.
    shears = family.scales_columns and data.values.dtype == np.float64
    ulps = 2 * np.finfo(data.values.dtype).eps * (np.abs(seen.mean) + seen.std)
    level = np.isinf(seen.grain)
    constant = level | (seen.std <= ulps / 4)
    ulps[level] = 2 * np.finfo(data.values.dtype).eps * np.abs(seen.mean[level])
    flat, thin, mean = constant.copy(), np.zeros(len(constant)), seen.mean.copy()
    rounding, allowed = ulps.copy(), ulps.copy()
    slopes = np.zeros((len(flat), len(flat) * collinear))
    for full, eligible, first in _without_gaps(data, sample, seen, ~constant & collinear):
        for j, basis, fitted, miss in _nearly_determined(full, eligible, first, flat):
            slope = fitted * full.std[j] / full.std[basis]
            matters = abs(fitted) > max(NO_SLOPE, 30 * miss)
            rounding[j] += np.abs(slope) @ ulps[basis] + 1e-12 * seen.std[j]
            residual, digits = miss * full.std[j], 1e-6 * seen.spread[j]
            if shears and rounding[j] < residual <= rounding[j] + digits:
                steps = [*map(clock_step, sample.x.T[[j, *basis[matters]]])]
                digits = min(digits, 10 * np.dot(steps, [1, *abs(slope[matters])]))
            allowed[j] = rounding[j] + digits
            flat[j] = residual <= allowed[j]
            # One far row or cluster makes any columns look thin beside their variance.
            narrow = not flat[j] and residual < THIN * seen.spread[j]
            thin[j] = miss if shears and narrow and miss < THIN else 0
            slopes[j, basis] = slope * (matters | (data.absent[basis] == 0))
            mean[j] = full.mean[j] + slopes[j] @ (mean - full.mean) if flat[j] else mean[j]
    return Proposal(constant, flat, thin, mean, slopes, rounding, allowed)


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
    with suppress(np.linalg.LinAlgError):
        # This succeeds if no combination of the columns has so little variance.
        np.linalg.cholesky(correlation - THIN**2 * np.eye(len(eligible)))
        return
    # The correlations have lost half of the digits, and R has not.
    r: Any = np.linalg.qr(seen.z[:, eligible] * np.sqrt(seen.share)[:, None], mode="r")
    for at in first + np.flatnonzero(abs(r.diagonal()[first:]) <= THIN):
        basis = np.flatnonzero(~flat[eligible[:at]])
        fitted = np.linalg.lstsq(r[:, basis], r[:, at])[0]
        yield eligible[at], eligible[basis], fitted, np.linalg.norm(r[:, at] - r[:, basis] @ fitted)
