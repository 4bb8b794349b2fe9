"""Location, scale and grain of each column. Leading axes are separate data sets."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

type Columns = Float[np.ndarray, "*sets dims"]
# The guard's scatter, and the least variance, as a share of the variance within components.
GUARD = 1e-10


class Survey(NamedTuple):
    """``spread`` estimates the width within components, and ``grain`` is the least gap between
    two values. ``z`` is the rows standardised, with 0 for missing cells."""

    mean: Columns
    std: Columns
    spread: Columns
    grain: Columns
    z: Float[np.ndarray, "*sets rows dims"]
    share: Float[np.ndarray, "*sets rows"]

    @property
    def in_range(self) -> Bool[np.ndarray, "*sets dims"]:
        """Whether float64 can hold a column's variance, with room to spare."""
        return (self.std > 1e-140) & (self.std < 1e140)

    def correlation(self) -> Float[np.ndarray, "*sets dims dims"]:
        return (self.z * self.share[..., None]).mT @ self.z

    def unexplained(self, correlated: bool) -> Columns:
        """The share of each column's variance that is left, given the others."""
        if not correlated:
            return np.ones_like(self.std)
        steady = self.correlation() + 1e-13 * np.eye(self.z.shape[-1])
        return 1 / np.abs(np.linalg.inv(steady).diagonal(axis1=-2, axis2=-1))

    def collapse_scales(self, unexplained: Columns) -> tuple[Columns, Columns]:
        """The guard's scatter, and the variance given the other columns below which a component
        has collapsed: there the likelihood rewards fitting the grid that values are rounded to."""
        free = self.std**2 * unexplained
        within = np.minimum(self.spread**2, free)
        return GUARD * within, np.maximum(GUARD * within, np.minimum(self.grain**2 / 6, free / 4))


def clock_step(cells: Float[np.ndarray, " rows"]) -> float:
    """What values such as times since 1970 are rounded to, though no two may be so close.

    Any others give ∞: they may have been rescaled, and have more digits than precision.
    """
    cells = cells[~np.isnan(cells)]
    if not (len(cells) and cells.min() > max(1e8, np.ptp(cells))):
        return np.inf
    cells = cells[:: len(cells) // 32 + 1]
    for decimals in range(7):
        if np.allclose(cells.round(decimals), cells, 1e-15, 0):
            units = ((cells - cells[0]) * 10**decimals).round().tolist()
            return math.gcd(*map(int, units)) / 10**decimals or np.inf
    return np.inf


def survey(
    x: Float[np.ndarray, "*sets rows dims"], weights: Float[np.ndarray, "*sets rows"]
) -> Survey:
    """A column without two different values gets scale 1 and an infinite grain."""
    d = np.array(x.mT, order="C")
    ordered, share = np.sort(d, -1), weights / weights.sum(-1, keepdims=True)
    absent = np.isnan(d) if np.isnan(ordered[..., -1]).any() else None

    def average(a: np.ndarray) -> np.ndarray:
        return (a @ share[..., None])[..., 0]

    def move(by: Columns) -> None:
        np.subtract(d, by[..., None], out=d)
        if absent is not None:
            d[absent] = 0

    filled = 1 if absent is None else average(~absent) + 1e-300
    move(low := np.nan_to_num(ordered[..., 0]))
    move(offset := average(d) / filled)
    std = np.sqrt(average(d * d) / filled)

    # At the typical gap between neighbours, the values would span this. Unlike the standard
    # deviation, it ignores the empty space between far components.
    gaps = np.empty(d.shape)
    np.subtract(ordered.ravel()[1:], ordered.ravel()[:-1], out=gaps.ravel()[:-1])
    gaps[..., -1] = np.inf
    gaps.sort(-1)
    ties = (gaps > 0).argmax(-1)
    count = (gaps == np.inf).argmax(-1) - ties
    at = np.stack([ties, ties + np.maximum(count - 1, 0) // 2], -1)
    grain, typical = np.moveaxis(np.take_along_axis(gaps, at, -1), -1, 0)
    std = np.where(count > 0, std, 1)
    spread = np.minimum(typical * (count + 1), std)
    d /= std[..., None]
    return Survey(low + offset, std, spread, grain, d.mT, share)
