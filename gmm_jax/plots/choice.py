"""Model choice: a criterion against the number of components."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gmm_jax.data import limits
from gmm_jax.plots import style
from gmm_jax.selection import Selection


def criteria(ax: Axes, selection: Selection, criterion: str | None = None) -> Axes:
    """A line for each family of a `Selection`, with a ring on the model chosen.

    A degenerate fit's score means nothing, so it breaks the line and is marked along the top.
    Families that are far worse than the chosen one run off the top.
    """
    limits.instance("selection", selection, Selection)
    table, best, entries = selection.table, selection.best, {}
    criterion = criterion or selection.criterion
    style.one_of("criterion", criterion, *(c for c in ("bic", "aic", "icl", "cv") if c in table))
    unsound, marked = table["status"].isin(["degenerate", "non_finite"]), 0
    scores = table[criterion].mask(unsound | np.isinf(table[criterion]))
    least, own = scores.min(), scores[table["family"] == best.family]
    top = own.max() + (own.max() - least) / 2 if own.nunique() > 2 else np.inf
    for i, (family, rows) in enumerate(table.sort_values("k").groupby("family", sort=False)):
        out, marker = unsound[rows.index], style.MARKERS[i % len(style.MARKERS)]
        look: dict[str, Any] = style.line(i) | {"marker": marker, "markersize": 4, "linewidth": 1.3}
        label = f"{family} (above)" if scores[rows.index].min() > top else family
        (entries[label],) = ax.plot(rows["k"], scores[rows.index], **look)
        if out.any():
            heights, marked = [0.98 - 0.025 * marked] * out.sum(), marked + 1
            where = ax.get_xaxis_transform()
            ax.plot(rows["k"][out], heights, "x", color=style.colour(i), ms=5, transform=where)
    if top < scores.max():
        ax.set_ylim(least - (top - least) / 20, top)
    if marked:
        low, high = ax.get_ylim()
        ax.set_ylim(low, low + (high - low) / (0.97 - 0.025 * marked))
        ax.set_xlim(table["k"].min() - 0.3, table["k"].max() + 0.3)
        (entries["degenerate: no candidate"],) = ax.plot([], [], "x", color=style.GREY)
    chosen = table[(table["family"] == best.family) & (table["k"] == best.k) & ~unsound]
    if len(chosen):
        ring = ax.plot(
            chosen["k"], chosen[criterion], "o", ms=12, mfc="none", color=style.INK, clip_on=False
        )
        how = f" by {selection.criterion.upper()}" * (criterion != selection.criterion)
        entries[f"chosen{how}: {best.family}, K = {best.k}"] = ring[0]
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    style.legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1))
    return style.dress(ax, "components", f"{criterion.upper()} (lower is better)")
