"""A mixture and its rows, seen in one or two dimensions."""

__lazy_modules__ = ["scipy.stats"]

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy.stats import multivariate_normal

from gmm_jax.core import density
from gmm_jax.core.params import Params
from gmm_jax.data import limits, sampling
from gmm_jax.data.checks import checked_weights, one_a_row
from gmm_jax.data.names import choose
from gmm_jax.data.tables import Table, read_table
from gmm_jax.fitting.result import Fit
from gmm_jax.fitting.scoring import score

MOST_POINTS, OUTLIERS = 20_000, 50


class View(NamedTuple):
    """``points`` are the rows of ``table`` as seen, NaN where a cell that is shown is missing.
    ``axes`` turn a move in the data's columns into one on the page."""

    weights: Float[np.ndarray, " components"]
    means: Float[np.ndarray, "components shown"]
    covariances: Float[np.ndarray, "components shown shown"]
    points: Float[np.ndarray, "rows shown"]
    labels: list[str]
    params: Params
    table: Table
    axes: Float[np.ndarray, "shown dims"]

    def densities(self, at: Float[np.ndarray, "*grid shown"]) -> np.ndarray:
        """Each component's weighted density, along a new first axis."""
        # In each component's own widths, columns in very different units do not look singular.
        widths = np.sqrt(self.covariances.diagonal(0, 1, 2))
        shapes = self.covariances / widths[:, None] / widths[..., None] + 1e-9 * np.eye(
            at.shape[-1]
        )
        parts = zip(self.weights, self.means, widths, shapes, strict=True)
        return np.array(
            [w * multivariate_normal.pdf((at - m) / s, cov=c) / s.prod() for w, m, s, c in parts]
        )

    def ticks(self, axis: int, count: int) -> Float[np.ndarray, " ticks"]:
        """Where to evaluate the density: evenly over the bulk of the mixture, and across each
        component unless there are very many, since a narrow one would fall between."""
        means, held = self.means[:, axis], self.weights >= self.weights.max() / 1000
        widths = np.maximum(np.sqrt(self.covariances[:, axis, axis]), np.spacing(abs(means)))
        each = min(2 * count // len(means), 61)
        near = means + widths * np.linspace(-4, 4, max(each, 2))[:, None]
        even = np.linspace(near[0, held].min(), near[-1, held].max(), count)
        return np.union1d(even, near) if each > 4 else even


def params_of(model: Fit | Params) -> Params:
    limits.instance("model", model, Fit, Params)
    params = model.params if isinstance(model, Fit) else model
    return jax.tree.map(lambda a: np.asarray(a, float), params)


def rows_of(model: Fit | Params, x: Any, weights: Any = None) -> tuple[Table, np.ndarray | None]:
    """The model's columns of ``x``, and the rows' weights: as given, or from a named column."""
    if isinstance(weights, str):
        columns = model.columns if isinstance(model, Fit) and model.named else None
        x = read_table(x, columns=columns, weights=weights)
        weights = x.extras[weights]
    table = model.table(x) if isinstance(model, Fit) else read_table(x)
    if table.values.shape[1] != (dims := params_of(model).means.shape[1]):
        raise ValueError(f"the model has {dims} columns, but the data has {table.values.shape[1]}")
    if weights is not None:
        weights = checked_weights(one_a_row("weights", weights, table, x))
    return table, weights


def view(model: Fit | Params, x: Any = None, columns: Any = None, weights: Any = None) -> View:
    """Along ``columns``, given by name or position. Without them, more than two dimensions are
    projected on to the mixture's first two principal components, after standardising.

    With ``weights``, rows are drawn in proportion to them.
    """
    params = params_of(model)
    dims, table = params.means.shape[1], Table(np.empty((0, params.means.shape[1])), ())
    if x is not None:
        table, weights = rows_of(model, x, weights)
    named = model if isinstance(model, Fit) else table
    names = list(named.columns) if named.named else [f"column {j}" for j in range(dims)]
    if (rows := len(table.values)) > MOST_POINTS or (rows and weights is not None):
        drawn = sampling.in_proportion(table.values, weights, min(10 * rows, MOST_POINTS))
        if rows > MOST_POINTS:
            drawn = np.concatenate([drawn, _least_likely(params, table, weights)])
        table = Table(drawn, table.columns)

    if columns is None and dims > 2:
        (centre, axes), labels = _principal(params), [f"principal component {i}" for i in (1, 2)]
        filled = score(density.expected_cells, params, table) if rows else table.values
        means, points = (params.means - centre) @ axes.T, (filled - centre) @ axes.T
        points[np.isnan(table.values).all(1)] = np.nan
    else:
        shown = list(range(dims)) if columns is None else _positions(columns, names)
        axes, labels = 1.0 * (np.array(shown)[:, None] == range(dims)), [names[j] for j in shown]
        means, points = params.means[:, shown], np.asarray(table.values[:, shown], float)
    scales = params.scales
    roots = axes * scales[:, None] if scales.ndim == 2 else axes @ np.tril(scales)
    covariances = np.broadcast_to(roots @ roots.mT, (*means.shape, len(axes)))
    return View(np.asarray(params.weights), means, covariances, points, labels, params, table, axes)


def _least_likely(params: Params, table: Table, weights: np.ndarray | None) -> np.ndarray:
    """The rows that a sample would miss, and a reader looks for."""
    heights = score(density.log_density, params, table)
    heights = heights if weights is None else np.where(weights > 0, heights, np.inf)
    lowest = np.argpartition(heights, OUTLIERS)[:OUTLIERS]
    return table.values[np.sort(lowest[heights[lowest] < np.inf])]


def _positions(columns: Any, names: list[str]) -> list[int]:
    if len(found := choose(names, columns, None, None)[0]) > 2:
        raise ValueError(f"columns must name one column or two, not {columns!r}")
    return found


def _principal(params: Params) -> tuple[np.ndarray, np.ndarray]:
    weights, scales = np.asarray(params.weights), np.asarray(params.scales)
    centre = weights @ params.means
    between = (params.means - centre) * np.sqrt(weights)[:, None]
    if scales.ndim == 2:
        within = np.diag(weights @ scales**2)
    else:
        within = np.tensordot(weights, params.covariances, 1)
    total = between.T @ between + within
    widths = np.sqrt(total.diagonal())
    # A constant column, once standardised, would look as wide as any other.
    telling = (np.abs(total / np.outer(widths, widths)) > 1e-9).sum(0) > 1
    telling |= (between**2).sum(0) > 1e-18 * widths**2
    widths = np.where(telling, widths, 1e3 * widths)
    axes = np.linalg.eigh(total / np.outer(widths, widths))[1].T[:-3:-1]
    return centre, axes * np.sign(axes[[0, 1], np.abs(axes).argmax(1)])[:, None] / widths
