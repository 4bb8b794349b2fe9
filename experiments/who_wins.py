"""A map of who wins, over separation, dimension, eccentricity and K."""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

import gmm_jax as gj
from experiments.command import Options, canvas, main
from experiments.generated import TINY, separated

RIVALS = ["adam", "lbfgs", "qn2"]
AXES = ["K", "D", "eccentricity", "separation"]


def against_em(study: gj.Study, rival: str) -> dict[str, Any]:
    """The study's decision between EM, its first solver, and ``rival``."""
    pair = study.pairs.set_index(["a", "b"]).loc["em", rival]
    if pd.isna(pair.winner):
        outcome = "split" if pair.decided_by == "split" else "tie"
    elif pair.decided_by == "height":
        outcome = "higher" if pair.winner == rival else "lower"
    else:
        outcome = "sooner" if pair.winner == rival else "later"
    return {"outcome": outcome, "speedup": 1 / pair.speedup if pair.speedup else np.inf}


def who_wins(options: Options) -> None:
    rows, grid = 3000, [(3, 8), (2, 10), (1, 4), (1, 2.5, 5)]
    if options.quick:
        rows, grid = TINY[0], [TINY[1:2], TINY[2:], (4,), (2.5, 5)]
    cells = {}
    for k, dims, eccentricity, separation in product(*grid):
        x = separated(rows, k, dims, separation, eccentricity, options.seed)
        study = options.compare(x, k, seeds=12, max_passes=1000, solvers=["em", *RIVALS])
        cell = {"em passes": study.summary["passes"][0], "starts": study.runs["start"].nunique()}
        for rival in RIVALS:
            cell |= {f"{rival} {key}": value for key, value in against_em(study, rival).items()}
        cells[k, dims, eccentricity, separation] = cell | {"winner": study.verdict.winner}
        if (k, dims, eccentricity, separation) == (grid[0][-1], 2, 4, 2.5):
            headline(options, study)
    table = pd.DataFrame.from_dict(cells, orient="index").rename_axis(AXES)
    options.table("who_wins", "Each solver against EM, with the distinct starts", table.round(2))

    figure, axes = canvas(12, 4.6, 1, 4, sharey=True)
    passes = table["em passes"]
    shade = np.log10(passes) / 6
    texts = passes.map("{:.0f}\n".format) + table["starts"].map("({} distinct)".format)
    _grid(axes[0], "EM's passes to stop (and starts)", shade, texts, "Greys")
    for ax, rival in zip(axes[1:], RIVALS, strict=True):
        outcome, speedup = table[f"{rival} outcome"], table[f"{rival} speedup"]
        timed = outcome.isin(["sooner", "later"])
        times = np.maximum(speedup, 1 / speedup).map("{:.1f}×\n".format)
        shade = outcome.map({"higher": 0.25, "lower": -0.25}).fillna(0)
        shade = shade.mask(timed, (np.log2(speedup) / 12).clip(-0.27, 0.27))
        _grid(ax, f"{rival} against EM", 0.5 + shade, outcome.mask(timed, times + outcome), "RdBu")
    figure.suptitle("Blue: it beats EM. Red: EM beats it.", fontsize="medium")
    options.figure("who_wins", figure)


def _grid(ax: Axes, title: str, shades: pd.Series, texts: pd.Series, colours: str) -> None:
    cells = texts.unstack()
    ax.imshow(shades.unstack(), colours, vmin=0, vmax=1, aspect="auto")
    for (row, column), text in np.ndenumerate(cells):
        ax.text(column, row, text, ha="center", va="center", fontsize="small")
    names = [f"K = {k}, D = {dims}, eccentricity {e}" for k, dims, e in cells.index]
    ax.set_yticks(range(len(cells)), names)
    ax.set_xticks(range(cells.shape[1]), [f"{separation:g}" for separation in cells.columns])
    ax.set(title=title, xlabel="separation")


def headline(options: Options, study: gj.Study) -> None:
    figure, (left, right) = canvas(11, 3.8, 1, 2, width_ratios=[1, 1.5])
    gj.plots.responsibilities(left, study.best, study.sample)
    left.set(title=f"{study.best.k} overlapping clusters", xlabel="", ylabel="")
    gj.plots.objective(right, study, gap=True)
    right.set(xlabel="passes over the data", ylabel="log-likelihood a row, below the best")
    right.set_title(f"Four solvers from the same {study.settings['seeds']} starts")
    options.figure("headline", figure)


if __name__ == "__main__":
    main(__doc__, who_wins)
