"""Where runs ended, and who won."""

__lazy_modules__ = ["pandas"]

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from gmm_jax.comparison.profiles import performance_profile
from gmm_jax.comparison.study import Study
from gmm_jax.comparison.tables import STATUSES
from gmm_jax.data import limits
from gmm_jax.plots import style


def finals(ax: Axes, study: Study) -> Axes:
    """Each sound run's final log-likelihood, hollow if it had not converged, and the median."""
    limits.instance("study", study, Study)
    names = []
    entries: dict[str, Any] = {}
    for i, name in enumerate(study.solvers):
        every = study.runs[study.runs["solver"] == name]
        runs = every[every["sound"]]
        names.append(name + f" ({len(runs)} sound)" * (len(runs) < len(every)))
        x, done = runs["log_likelihood"].to_numpy(), (runs["status"] == "converged").to_numpy()
        y = i + 0.56 * ((runs["seed"].to_numpy() * 0.618 + 0.5) % 1 - 0.5)
        faces = np.where(done, style.colour(i), "white")
        ax.scatter(x, y, 20, facecolors=faces, edgecolors=style.colour(i), alpha=0.75)
        if len(x):
            entries["median"] = ax.plot(np.median(x), i, "|", color=style.INK, ms=20, mew=1.6)[0]
        if not done.all():
            entries["not converged"] = ax.scatter([], [], 20, "none", edgecolors=style.GREY)
    # Differences under the margin are ties, and should not fill the axis.
    (low, high), least = ax.get_xlim(), 5 * study.settings["margin"] * study.best.weight
    heights = study.runs.loc[study.runs["sound"], "log_likelihood"]
    if len(heights) and heights.max() - heights.min() < least:
        low, high = heights.max() - 1.2 * least, heights.max() + 1.2 * least
    ax.set_xlim(low, high)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    style.name_rows(ax, names)
    style.legend(ax, entries, above=True, markerscale=0.7)
    return style.dress(ax, "final log-likelihood", grid="x")


def _stacked(ax: Axes, names: list[str], parts: dict[str, tuple[Any, str]]) -> Axes:
    left, entries = np.zeros(len(names)), {}
    total = max(np.max(sum(np.asarray(counts) for counts, _ in parts.values()), initial=0), 1)
    for label, (counts, colour) in parts.items():
        if not (counts := np.asarray(counts)).any():
            continue
        bars = ax.barh(range(len(names)), counts, 0.62, left=left, color=colour, edgecolor="white")
        dark = colour in (style.BLUE, style.RED, style.GREEN, style.INK)
        texts = [f"{count}" if count > total / 40 else "" for count in counts]
        ink = "white" if dark else style.INK
        ax.bar_label(bars, texts, label_type="center", color=ink, fontsize="small")
        left, entries[label] = left + counts, bars
    ax.set_xlim(0, total)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 4, 5, 10]))
    style.name_rows(ax, names)
    style.legend(ax, entries, above=True)
    return style.dress(ax, "starts", grid=None)


def paired(ax: Axes, study: Study) -> Axes:
    """For each pair, start by start: whether the first ended higher, or level and sooner."""
    limits.instance("study", study, Study)
    pairs = study.pairs
    parts = {
        "higher": (pairs["higher"], style.BLUE),
        "level, fewer passes": (pairs["faster"], "#a6d3ee"),
        "tied": (pairs["as_fast"], style.PALE),
        "both failed": (pairs["both_failed"], style.INK),
        "level, more passes": (pairs["slower"], "#f5c4a0"),
        "lower": (pairs["lower"], style.RED),
    }
    return _stacked(ax, [f"{pair.a} against {pair.b}" for pair in pairs.itertuples()], parts)


def endings(ax: Axes, study: Study) -> Axes:
    """How each solver's runs ended."""
    limits.instance("study", study, Study)
    colours = style.GREEN, style.ORANGE, style.PINK, style.INK, style.PALE
    parts = {s: (study.summary[s], colour) for s, colour in zip(STATUSES, colours, strict=True)}
    return _stacked(ax, study.solvers, parts)


def profile(ax: Axes, table: pd.DataFrame | Study) -> Axes:
    """A `performance_profile`. Higher is better: the left edge shows speed, the right success."""
    table = performance_profile(table) if isinstance(table, Study) else table
    ratios, entries = np.r_[table.index, max(table.index[-1] * 1.3, 2)], {}
    for i, (name, shares) in enumerate(table.items()):
        y = np.r_[shares, shares.iloc[-1]]
        (entries[str(name)],) = ax.step(ratios, y, where="post", **style.line(i))
    style.logarithmic(ax, "x", base=2)
    ax.set(xlim=(1, ratios[-1]), ylim=(-0.02, 1.02))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    style.legend(ax, entries, loc="best")
    return style.dress(ax, "cost, as a multiple of the least", "starts that reached the target")
