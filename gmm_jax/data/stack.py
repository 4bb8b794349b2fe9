"""One table's rows, sorted by group."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from gmm_jax.data import limits
from gmm_jax.data.checks import Dataset, check
from gmm_jax.data.sources import Source
from gmm_jax.data.tables import Table

Numbers = Int[np.ndarray, " groups"]


@dataclass(frozen=True, eq=False)
class Stack:
    """The rows that count, sorted by group. ``totals`` is each group's weight."""

    table: Table
    weights: Float[np.ndarray, " rows"] | None
    begins: Numbers
    sizes: Numbers
    totals: Float[np.ndarray, " groups"]
    dtype: str

    @classmethod
    def of(cls, data: Dataset, codes: np.ndarray, count: int, dtype: str) -> "Stack":
        limits.need_memory(24 * data.values.size, "sorting the rows", "Fit fewer groups at a time.")
        used = (codes >= 0) & (True if data.weights is None else data.weights > 0)
        if data.rows < len(codes):
            used &= ~np.isnan(data.values).all(1)
        order = np.flatnonzero(used)[np.argsort(codes[used], kind="stable")]
        weights = None if data.weights is None else data.weights[order]
        sizes, totals = (np.bincount(codes[order], w, count) for w in (None, weights))
        table = replace(data.table, values=data.values.take(order, 0), notes=(), extras={})
        return cls(table, weights, np.cumsum(sizes) - sizes, sizes, totals.astype(float), dtype)

    def alone(self, group: int) -> Dataset:
        span = slice(self.begins[group], self.begins[group] + self.sizes[group])
        weights = None if self.weights is None else self.weights[span]
        return check(replace(self.table, values=self.table.values[span]), weights)

    def padded(self, groups: Numbers) -> tuple[np.ndarray, np.ndarray]:
        """The groups' rows and weights, made one length by repeating the last with weight 0."""
        sizes = self.sizes[groups, None]
        rows = np.arange(sizes.max())
        at = self.begins[groups, None] + np.minimum(rows, sizes - 1)
        weights = (rows < sizes) * (1.0 if self.weights is None else self.weights[at])
        return self.table.values.take(at, 0).astype(float, copy=False), weights

    @cached_property
    def source(self) -> Source:
        # Each run brings its own group's shift and scale.
        x, dims = self.table.values, len(self.table.columns)
        return Source(
            x, self.weights, None, kept=slice(None), shift=np.zeros(dims), scale=np.ones(dims),
            dtype=x.dtype, gaps=bool(np.isnan(x).any()), shared=False,
        )  # fmt: skip
