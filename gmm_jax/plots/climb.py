"""How the objective rises: over many runs, over one run of EM, and within one step."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gmm_jax.comparison.study import Study
from gmm_jax.core import functions
from gmm_jax.core.mstep import TRACE_OF_A_ROW
from gmm_jax.core.params import Params
from gmm_jax.data import limits
from gmm_jax.fitting.result import Fit, Trace
from gmm_jax.plots import style
from gmm_jax.plots.view import params_of, rows_of


def objective(ax: Axes, study: Study, against: str = "passes", gap: bool = False) -> Axes:
    """Each solver's best objective so far: the median and middle half of its sound runs.

    ``against`` is "passes" or "seconds". With ``gap``, how far that is below the best that any
    solver reached from the same start, on a logarithmic scale.
    """
    limits.instance("study", study, Study)
    style.one_of("against", against, "passes", "seconds")
    margin, entries = study.settings["margin"], {}
    top = np.max([record.height for record in study.records.values()], 0)
    at = np.geomspace(1, max(study.runs["passes"].max(), 10), 200)
    for i, (name, (height, trace)) in enumerate(study.records.items()):
        if not (sound := np.flatnonzero(np.isfinite(height))).size:
            continue
        curves = np.array([_best_so_far(trace.passes[r], trace.objective[r], at) for r in sound])
        curves = np.maximum(top[sound, None] - curves, margin / 100) if gap else curves
        low, middle, high = np.quantile(curves, [0.25, 0.5, 0.75], axis=0)
        x = at * (study.costs["seconds_a_pass"][i] if against == "seconds" else 1)
        ax.fill_between(x, low, high, color=style.colour(i), alpha=0.16, linewidth=0)
        (entries[name],) = ax.plot(x, middle, **style.line(i))
    if entries:
        style.logarithmic(ax, "x")
        ax.margins(x=0)
    if entries and gap:
        style.logarithmic(ax, "y")
        if ax.get_ylim()[0] < (floor := margin / 100):
            entries[f"{floor:g} or less"] = ax.axhline(floor, color=style.GREY, lw=0.8, ls=":")
        entries["margin"] = ax.axhline(margin, color=style.GREY, linewidth=0.8)
    else:
        style.span_at_least(ax, margin)
    style.legend(ax, entries, above=gap, loc="lower right")
    return style.dress(ax, against, "gap to the best, a row" if gap else "objective a row")


def _best_so_far(passes: np.ndarray, values: np.ndarray, at: np.ndarray) -> np.ndarray:
    taken = np.isfinite(passes)
    return np.interp(at, passes[taken], np.fmax.accumulate(values[taken]))


def bound(ax: Axes, run: Fit | Study | Trace, steps: int | None = None) -> Axes:
    """EM's bound under its likelihood: each M step lifts the bound, and each E step closes the gap.

    From a study it takes EM's best run. By default it shows the steps that make most of the climb.
    """
    limits.instance("run", run, Fit, Study, Trace)
    trace = em_trace(run) if isinstance(run, Study) else run.trace if isinstance(run, Fit) else run
    if trace is None or not np.isfinite(trace.bound).any():
        raise ValueError("only EM records a bound: give a run of solver em, of at least one step")
    passes, values, bounds = (np.asarray(a)[np.isfinite(trace.passes)] for a in trace)
    if steps is None:
        # A long tail is cut, but not a climb that follows a plateau.
        left = (values[-1] - values) / max(np.ptp(values), 1e-300)
        most, nearly_all = (int(np.argmax(left <= share)) + 1 for share in (0.1, 0.005))
        steps = max(min(nearly_all, 20 + most), 5)
    passes, values, bounds = (a[: steps + 1] for a in (passes, values, bounds))
    path = np.repeat(passes, 2)[1:], np.stack([bounds, values], 1).ravel()[1:]
    entries = {
        "likelihood, after the E step": ax.plot(passes, values, "o-", color=style.BLUE, ms=4.5)[0],
        "bound, after the M step": ax.plot(passes, bounds, "^--", color=style.RED, ms=4.5)[0],
    }
    ax.plot(*path, color=style.GREY, linewidth=0.8, zorder=1)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    style.span_at_least(ax, 1e-4)
    style.legend(ax, entries, loc="lower right")
    return style.dress(ax, "EM step", "objective a row")


def em_trace(study: Study) -> Trace | None:
    """The best run of the first solver that recorded a bound."""
    for height, trace in study.records.values():
        if (stepped := np.flatnonzero(np.isfinite(trace.bound).any(1))).size:
            return Trace(*(a[stepped[height[stepped].argmax()]] for a in trace))
    return None


def em_step(ax: Axes, model: Fit | Params, x: Any, steps: int = 1, weights: Any = None) -> Axes:
    """The likelihood and EM's bound along the path of ``steps`` EM steps from ``model``.

    Each bound touches the likelihood where its E step was taken, and peaks where the M step goes.
    """
    path, (table, weights) = [params_of(model)], rows_of(model, x, weights)
    rows = table.values
    if np.isnan(rows).any() or steps < 1:
        raise ValueError("em_step needs rows with no missing cells, and at least one step")
    centred = rows - rows[0]
    if np.linalg.matrix_rank(centred / (centred.std(0) + 1e-300), rtol=1e-6) < rows.shape[1]:
        raise ValueError("em_step needs rows with no constant or collinear columns")
    stats = []
    for _ in range(steps):
        stats.append(functions.e_step(path[-1], rows, weights))
        path.append(jax.device_get(functions.m_step(stats[-1])))
    times, entries = np.arange(-10, 25 * steps + 16) / 25, {}
    points = [_along(path, t) for t in times]
    heights = np.array([functions.e_step(p, rows, weights).log_likelihood for p in points])
    (entries["log-likelihood"],) = ax.plot(times, heights, color=style.BLUE, linewidth=2.2)
    for i, here in enumerate(stats):
        near = np.arange(25 * i, 25 * i + 51)
        bounds = np.array([float(functions.lower_bound(points[j], here)) for j in near])
        (entries["lower bound"],) = ax.plot(times[near], bounds, "--", color=style.RED)
        ax.plot([i + 1, i + 1], [bounds[35], heights[near[35]]], color=style.GREY, linewidth=0.8)
        (entries["E step: it touches"],) = ax.plot(i, bounds[10], "o", color=style.INK)
        (entries["M step: its top"],) = ax.plot(i + 1, bounds[35], "^", color=style.RED)
    style.span_at_least(ax, 0.01)
    ax.set_xticks(range(steps + 1), [f"$\\theta_{{{i}}}$" for i in range(steps + 1)])
    style.legend(ax, entries, loc="lower right")
    return style.dress(ax, "parameters, along EM's path", "log-likelihood")


def _along(path: list[Params], time: float) -> Params:
    i = int(np.clip(np.floor(time), 0, len(path) - 2))
    (a, b), t = path[i : i + 2], time - i
    # Widths move by ratios, so that they stay positive beyond the ends.
    widths = True if a.scales.ndim == 2 else np.eye(a.means.shape[1], dtype=bool)
    old, new = (np.where(widths, np.abs(np.asarray(p.scales)), 1) for p in (a, b))
    scales = np.where(widths, old ** (1 - t) * new**t, (1 - t) * a.scales + t * b.scales)
    old, new = (np.log(p.weights + TRACE_OF_A_ROW) for p in (a, b))
    return Params((1 - t) * old + t * new, (1 - t) * a.means + t * b.means, scales, a.family)
