"""One table's rows, sorted by group."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from gmm_jax.data import limits
from gmm_jax.data.checks import Dataset, check
from gmm_jax.data.sampling import strata
from gmm_jax.data.sources import Source
from gmm_jax.data.tables import Table

type Numbers = Int[np.ndarray, " groups"]


@dataclass(frozen=True, eq=False)
class Stack:
    """The rows that count, sorted by group. ``totals`` is each group's weight.

    Weights that are shares are scaled as in `checks.counted`, by each group's one of ``units``.
    """

    table: Table
    weights: Float[np.ndarray, " rows"] | None
    begins: Numbers
    sizes: Numbers
    totals: Float[np.ndarray, " groups"]
    units: Float[np.ndarray, " groups"]
    gaps: bool
    dtype: str

    @classmethod
    def of(cls, data: Dataset, codes: np.ndarray, count: int, dtype: str) -> "Stack":
        limits.need_memory(24 * data.values.size, "sorting the rows", "Fit fewer groups at a time.")
        used = (codes >= 0) & data.used
        values, weights = data.values, data.weights
        if not (used.all() and (codes[1:] >= codes[:-1]).all()):
            # NumPy sorts narrow integers by radix.
            keys = codes[used].astype(np.min_scalar_type(count))
            order = np.flatnonzero(used)[np.argsort(keys, kind="stable")]
            values, codes = values.take(order, 0), codes[order]
            weights = None if weights is None else weights[order]
        sizes = np.bincount(codes, minlength=count)
        totals = sizes.astype(float) if weights is None else np.bincount(codes, weights, count)
        units = np.ones(count)
        if weights is not None and data.shares:
            np.divide(np.bincount(codes, weights**2, count), totals, units, where=sizes > 0)
            weights, totals, units = weights / units[codes], totals / units, units * data.unit
        table = replace(data.table, values=np.ascontiguousarray(values), notes=(), extras={})
        begins, gaps = np.cumsum(sizes) - sizes, bool(data.absent.any())
        return cls(table, weights, begins, sizes, totals, units, gaps, dtype)

    def alone(self, group: int) -> Dataset:
        span = slice(self.begins[group], self.begins[group] + self.sizes[group])
        weights = None if self.weights is None else self.weights[span]
        data = check(replace(self.table, values=self.table.values[span]), weights)
        return replace(data, unit=float(self.units[group]))

    def padded(self, groups: Numbers, most: int) -> tuple[np.ndarray, np.ndarray]:
        """The groups' rows and weights, made one length by repeating the last with weight 0.

        A group of more than ``most`` rows gives that many, drawn by weight.
        """
        sizes, begins = self.sizes[groups, None], self.begins[groups, None]
        rows = np.arange(min(sizes.max(), most))
        at = begins + np.minimum(rows, sizes - 1)
        weights = (rows < sizes) * (1.0 if self.weights is None else self.weights[at])
        if (large := sizes[:, 0] > most).any():
            if self.weights is None:
                at[large] = begins[large] + strata(most) * sizes[large]
            else:
                drawn = np.searchsorted(self._shares, groups[large, None] + strata(most))
                at[large] = np.clip(drawn, begins[large], (begins + sizes - 1)[large])
            weights[large] = 1
        return self.table.values.take(at, 0).astype(float, copy=False), weights

    @cached_property
    def observed(self) -> Float[np.ndarray, "groups #dims"]:
        """Each group's weight of filled cells in each column."""
        if not self.gaps:
            return self.totals[:, None]
        return self._sums(~np.isnan(self.table.values))

    @cached_property
    def least_weights(self) -> Float[np.ndarray, " groups"]:
        """Or 1, if that is less."""
        least = np.ones(len(self.sizes))
        if self.weights is not None:
            np.minimum.at(least, self._owners, self.weights)
        return least

    @cached_property
    def origins(self) -> Float[np.ndarray, "groups dims"]:
        """What `source` takes from each group's rows. Float32 would lose them to a large mean."""
        if self.dtype == "float64":
            return np.zeros((len(self.sizes), len(self.table.columns)))
        return self._sums(np.nan_to_num(self.table.values)) / np.maximum(self.observed, 1e-300)

    def _sums(self, cells: np.ndarray) -> Float[np.ndarray, "groups dims"]:
        weighted = cells.T * (1.0 if self.weights is None else self.weights)
        return np.stack([np.bincount(self._owners, a, len(self.sizes)) for a in weighted], 1)

    @cached_property
    def _owners(self) -> Int[np.ndarray, " rows"]:
        return np.arange(len(self.sizes)).repeat(self.sizes)

    @cached_property
    def _shares(self) -> Float[np.ndarray, " rows"]:
        """Each row's group number, plus the share of that group's weight up to and with it."""
        empty = np.cumsum(self.sizes == 0)
        return np.cumsum(self.weights / self.totals[self._owners]) + empty[self._owners]

    @cached_property
    def source(self) -> Source:
        # Each run brings its own group's shift and scale.
        x, dims = self.table.values, len(self.table.columns)
        if self.dtype != "float64":
            x = (x - self.origins[self._owners]).astype(self.dtype)
        return Source(
            x, self.weights, None, kept=slice(None), shift=np.zeros(dims), scale=np.ones(dims),
            dtype=x.dtype, gaps=self.gaps, shared=False,
        )  # fmt: skip
