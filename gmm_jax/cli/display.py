"""Results as plain text or JSON. Nothing here reads markup, so names appear as typed."""

__lazy_modules__ = ["pandas"]

import json
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

import gmm_jax as gj
from gmm_jax.files import plural, printable

MOST_COLUMNS = 12


def say(*lines: str) -> None:
    if gj.is_leader():
        print(*map(printable, lines), sep="\n")


def used(rows: int, columns: Iterable[str]) -> str:
    names = [f'"{name}"' for name in columns]
    return f"Used {plural(rows, 'row')} and {plural(len(names), 'column')}: {', '.join(names)}."


def table(frame: pd.DataFrame) -> list[str]:
    def cell(value: Any) -> str:
        if not isinstance(value, float):
            return printable(value)
        return "-" if math.isnan(value) else f"{value:.3f}" if abs(value) >= 100 else f"{value:.4g}"

    text = frame.map(cell).rename(columns=printable)
    return text.to_string(index=False).split("\n")


def components(fit: gj.Fit) -> list[str]:
    """Each mean is given to a hundredth of its component's width, whatever the units."""

    def cell(mean: float, width: float) -> str:
        digits = np.log10(max(abs(mean), width)) // 1 - np.log10(width) // 1 + 3
        return f"{mean:.{int(np.clip(np.nan_to_num(digits), 4, 16))}g} ± {width:.3g}"

    params, shown = fit.params, fit.columns[:MOST_COLUMNS]
    pairs = params.means[:, : len(shown)], np.sqrt(params.variances[:, : len(shown)])
    frame = pd.DataFrame(np.vectorize(cell)(*pairs), columns=shown)
    frame.insert(0, "weight", np.asarray(params.weights), allow_duplicates=True)
    frame.insert(0, "component", range(fit.k), allow_duplicates=True)
    rest = len(fit.columns) - len(shown)
    more = f" --json has {plural(rest, 'more column')}." if rest else ""
    return [*table(frame), f"Cells are mean ± standard deviation.{more}"]


def describe(fit: gj.Fit) -> list[str]:
    ending = {
        "converged": "Converged",
        "budget": "Not converged",
        "degenerate": "DEGENERATE, so not to be trusted,",
        "non_finite": "FAILED",
        "interrupted": "Interrupted",
    }[fit.status]
    return [
        used(fit.rows, fit.columns),
        *fit.notes,
        "",
        f"{plural(fit.k, 'component')}, family {fit.family}. {ending} after {fit.passes:g} "
        f"pass{'es' * (fit.passes != 1)} of {fit.solver} in the last run.",
        f"Log-likelihood {fit.log_likelihood:.3f}, BIC {fit.bic:.3f} (lower is better).",
        "",
        *components(fit),
    ]


def record(fit: gj.Fit) -> dict[str, Any]:
    names = "columns rows k family solver status passes log_likelihood parameters bic aic notes"
    moments = {name: getattr(fit.params, name) for name in ("weights", "means", "covariances")}
    return {name: getattr(fit, name) for name in names.split()} | moments


def _plain(value: Any) -> Any:
    """A group's key may be of any type, such as a date."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def say_json(value: Any) -> None:
    """JSON has no NaN or infinity, so they become null."""
    if gj.is_leader():
        loose = json.dumps(value, default=_plain)
        print(json.dumps(json.loads(loose, parse_constant=lambda _: None)))
