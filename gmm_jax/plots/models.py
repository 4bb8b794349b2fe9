"""A mixture over its data. ``model`` is a `Fit` or `Params`, and ``columns`` chooses the view."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array

from gmm_jax.core import density
from gmm_jax.core.params import Params
from gmm_jax.data import limits
from gmm_jax.fitting.result import Fit
from gmm_jax.fitting.scoring import score
from gmm_jax.plots import style
from gmm_jax.plots.view import View, params_of, view

TWO_COLOURS = ["#d7301f", "#1f5fd7"]
MASS_OUTSIDE = 0.01, 0.1, 0.35, 0.7
MOST_NUMBERED = 30
OUTLINE: Any = [patheffects.withStroke(linewidth=2, foreground="white")]


def _colours(seen: View) -> list[str]:
    count = len(seen.weights)
    return TWO_COLOURS if count == 2 else [style.colour(i) for i in range(count)]


def mixture(
    ax: Axes, model: Fit | Params, x: Any = None, columns: Any = None, weights: Any = None
) -> Axes:
    """In one dimension, the density and its components over a histogram. Otherwise, ellipses at
    one and two standard deviations over the points."""
    seen = view(model, x, columns, weights)
    if len(seen.labels) == 1:
        return _curves(ax, seen)
    _scatter(ax, seen.points, style.GREY)
    return _ellipses(ax, seen)


def responsibilities(
    ax: Axes, model: Fit | Params, x: Any, columns: Any = None, weights: Any = None
) -> Axes:
    """Points in a blend of their components' colours: red to blue if there are two.

    Responsibilities come from all the columns, whichever are shown.
    """
    seen = view(model, x, columns, weights)
    shares = score(density.probabilities, seen.params, seen.table)
    return _shaded(ax, seen, shares)


def assignments(
    ax: Axes, model: Fit | Params, x: Any, columns: Any = None, weights: Any = None
) -> Axes:
    """Points in the colour of their likeliest component alone. With equal weights and equal round
    covariances, that is the assignment of k-means."""
    seen = view(model, x, columns, weights)
    likeliest = score(density.probabilities, seen.params, seen.table).argmax(1)
    return _shaded(ax, seen, np.eye(len(seen.weights))[likeliest])


def paths(ax: Axes, models: Sequence[Fit | Params], x: Any = None, columns: Any = None) -> Axes:
    """The last of ``models`` over the points, and the path that each mean took from the first.
    In one dimension, the means against the step."""
    limits.instance("models", models, Sequence, np.ndarray)
    steps = [params_of(model).means for model in models]
    if len({means.shape for means in steps}) != 1:
        raise ValueError("paths needs one or more models, all with the same components and columns")
    seen = view(models[-1], x, columns)
    tracks = seen.means + (np.array(steps) - steps[-1]) @ seen.axes.T
    flat = len(seen.labels) == 1
    for track, colour in zip(tracks.swapaxes(0, 1), _colours(seen), strict=True):
        across, up = (np.arange(len(track)), track[:, 0]) if flat else track.T
        ax.plot(across, up, ".-", color=colour, linewidth=1, markersize=4)
        ax.plot(across[0], up[0], "s", color=colour, markerfacecolor="white", markersize=5)
    if flat:
        return style.dress(ax, "step", seen.labels[0])
    _scatter(ax, seen.points, "#bbbbbb")
    return _ellipses(ax, seen)


def _shaded(ax: Axes, seen: View, shares: np.ndarray) -> Axes:
    shades = np.clip(shares @ to_rgba_array(_colours(seen)), 0, 1)
    if len(seen.labels) == 2:
        _scatter(ax, seen.points, shades)
        _number(ax, seen)
        return _ellipses(ax, seen)
    _curves(ax, seen)
    top = ax.get_ylim()[1]
    ax.scatter(seen.points[:, 0], np.full(len(shades), -0.03 * top), 60, shades, marker="|")
    ax.set_ylim(-0.06 * top, top)
    return ax


def _number(ax: Axes, seen: View) -> None:
    """Each component's label, as `predict` gives it."""
    for label, mean in enumerate(seen.means if len(seen.means) <= MOST_NUMBERED else ()):
        look: dict[str, Any] = {"fontsize": "small", "color": style.INK, "path_effects": OUTLINE}
        ax.annotate(str(label), mean, (4, 4), textcoords="offset points", **look)


def contours(
    ax: Axes, model: Fit | Params, x: Any = None, columns: Any = None, weights: Any = None
) -> Axes:
    """Contours of the density, labelled with its value. They enclose about 99, 90, 65 and 30% of
    the mass. In one dimension this is `mixture`."""
    seen = view(model, x, columns, weights)
    if len(seen.labels) == 1:
        return _curves(ax, seen)
    _scatter(ax, seen.points, "#bbbbbb")
    across, up = (seen.ticks(axis, 120) for axis in (0, 1))
    grid = np.meshgrid(across, up)
    heights = seen.densities(np.stack(grid, -1)).sum(0)
    order = np.argsort(heights, axis=None)
    mass = np.cumsum((heights * np.outer(np.gradient(up), np.gradient(across))).ravel()[order])
    levels = heights.ravel()[order[np.searchsorted(mass, mass[-1] * np.array(MASS_OUTSIDE))]]
    levels = np.unique([float(f"{level:.2g}") for level in levels])
    lines = ax.contour(*grid, heights, levels, colors=style.BLUE, linewidths=1.1)
    for text in ax.clabel(lines, fmt="%g", fontsize="x-small", colors=style.INK):
        text.set_path_effects(OUTLINE)
    return style.dress(ax, *seen.labels, grid=None)  # type: ignore[misc]


def _scatter(ax: Axes, points: np.ndarray, colours: Any) -> None:
    size = np.clip(9000 / max(len(points), 1), 3, 14)
    x, y = points.T
    ax.scatter(x, y, size, colours, alpha=0.6, linewidths=0, rasterized=len(points) > 1000)


def _ellipses(ax: Axes, seen: View) -> Axes:
    angles = np.linspace(0, 2 * np.pi, 91)
    circle = np.stack([np.cos(angles), np.sin(angles)])
    # A component with next to no weight, such as one that variational Bayes switched off, is faint.
    alphas = np.where(seen.weights < 1e-3, 0.15, 1)
    each = zip(seen.means, seen.covariances, _colours(seen), alphas, strict=True)
    for mean, covariance, colour, alpha in each:
        widths = np.sqrt(covariance.diagonal())
        r = np.clip(covariance[0, 1] / widths.prod(), -1, 1)
        ring = widths[:, None] * (np.array([[1, 0], [r, np.sqrt(1 - r**2)]]) @ circle)
        halo = [patheffects.withStroke(linewidth=3, foreground="white", alpha=0.8 * alpha)]
        ax.plot(
            *(mean[:, None] + ring), color=colour, linewidth=1.6, alpha=alpha, path_effects=halo
        )
        ax.plot(*(mean[:, None] + 2 * ring), color=colour, linewidth=0.8, alpha=0.6 * alpha)
        ax.plot(*mean, "o", color=colour, markersize=5, mec="white", alpha=alpha, zorder=3)
    return style.dress(ax, *seen.labels, grid=None)  # type: ignore[misc]


def _bins(values: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " edges"]:
    """As wide as suits the bulk, and in whole steps of any rounding, which would otherwise show
    as a comb. A stretch with no values is one bin."""
    low, middle, high = np.quantile(values, [0.01, 0.5, 0.99], method="nearest")
    width = (high - low or np.ptp(values) or 1) / np.clip(1.6 * np.sqrt(len(values)), 10, 64)
    distinct, counts = np.unique(values, return_counts=True)
    if (usual := counts > 1 + counts.max() / 20).sum() > 1:
        step = np.quantile(np.diff(distinct[usual]), 0.25, method="lower")
        # A few heaps among other values are no sign of rounding.
        if step < 2 * width or counts @ usual > 0.95 * len(values):
            width, middle = step * max(round(width / step), 1), distinct[counts.argmax()] - step / 2
    filled = np.floor((distinct - middle) / width)
    return np.unique(middle + width * np.r_[filled, filled + 1])


def _curves(ax: Axes, seen: View) -> Axes:
    values, grid = seen.points[np.isfinite(seen.points)], seen.ticks(0, 1000)
    if len(values):
        ax.hist(values, _bins(values).tolist(), density=True, color=style.PALE, ec="white", lw=0.4)
        grid = np.union1d(grid, [values.min(), values.max()])
    parts = seen.densities(grid[:, None])
    entries = {"mixture": ax.plot(grid, parts.sum(0), color=style.INK, linewidth=1.8)[0]}
    for part, colour in zip(parts, _colours(seen), strict=True):
        (drawn,) = ax.plot(grid, part, "--", color=colour, linewidth=1.2)
        entries.setdefault("components", drawn)
    ax.set_ylim(bottom=0)
    style.legend(ax, entries if len(parts) > 1 else {}, loc="best")
    return style.dress(ax, seen.labels[0], "density", grid=None)
