"""`fit` and `select`."""

__lazy_modules__ = ["matplotlib.figure"]

from argparse import Namespace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import gmm_jax as gj
from gmm_jax.cli import display
from gmm_jax.cli.arguments import given, words
from gmm_jax.cli.inputs import check_targets, settings, sparing
from gmm_jax.cli.process import Exit
from gmm_jax.files import plural

BEST_MODELS = 5


def fit(options: Namespace) -> Exit:
    if options.by is not None:
        return _fit_groups(options)
    check_targets([options.save], options.file)
    names = "family solver init seeds max_passes tol labels prior checkpoint"
    chosen = settings(options, *names.split())
    if "seeds" in chosen:
        chosen.setdefault("init", "kmeans++")
    return _present(gj.fit(options.file, options.k, **chosen), options, [], {})


def select(options: Namespace) -> Exit:
    out: Any = options.out
    names = [] if out is None else ["selection.csv", "selection.png"]
    check_targets([options.save, *(Path(out, name) for name in names)], options.file)
    chosen = settings(options, "k", "criterion", "max_passes", "tol", "prior", "checkpoint")
    selection = gj.select(options.file, families=words(options.families), **chosen)
    table, criterion = selection.table, selection.criterion
    sound = table[table["status"].isin(["converged", "budget"])]
    lines = [""]
    if len(sound):
        lines += [
            f"Chosen by {criterion.upper()} from {plural(len(table), 'model')}, "
            f"{len(sound):,} of them sound. The best:",
            *display.table(sound.sort_values(criterion, kind="stable").head(BEST_MODELS)),
        ]
    if names and gj.is_leader():
        folder = sparing(out, selection.best.status == "interrupted", names)
        targets = [folder / name for name in names]
        gj.files.write_table(table, targets[0])
        _plot(selection, targets[1])
        lines.append(f"Wrote {targets[0]} and {targets[1]}.")
    extra = {"criterion": criterion, "table": table.to_dict("records")}
    return _present(selection.best, options, lines, extra)


def _plot(selection: "gj.Selection", path: Path) -> None:
    figure = Figure(figsize=(8, 5), dpi=150, layout="constrained")
    gj.plots.criteria(figure.subplots(), selection)
    with gj.files.atomic(path) as temporary:
        figure.savefig(temporary)


def _present(fit: gj.Fit, options: Namespace, lines: list[str], extra: dict[str, Any]) -> Exit:
    # Saved first, so that a reader who closes the pipe does not lose the model.
    if options.save is not None and gj.is_leader():
        fit.save(path := sparing(options.save, fit.status == "interrupted"))
        lines = [*lines, f"Saved the model to {path}."]
    if options.json:
        display.say_json(display.record(fit) | extra)
    else:
        display.say(*display.describe(fit), *lines)
    return Exit.after(fit.status)


def _fit_groups(options: Namespace) -> Exit:
    if refused := given(options, "save", "solver", "init", "labels", "prior", "checkpoint"):
        raise ValueError(f"--by cannot be combined with --{next(iter(refused))}. Leave one out.")
    if options.k is None:
        raise ValueError("--by needs -k, the number of components in every group.")
    chosen = settings(options, "family", "seeds", "max_passes", "tol")
    groups = gj.fit_groups(options.file, options.k, by=options.by, **chosen)
    fits = list(groups.values())
    rows = sum(fit.rows for fit in fits)
    if options.json:
        records = [{"group": name} | display.record(fit) for name, fit in groups.items()]
        failed = [{"group": name, "reason": why} for name, why in groups.failed.items()]
        whole = {"by": options.by, "columns": fits[0].columns, "rows": rows, "notes": groups.notes}
        display.say_json(whole | {"groups": records, "failed": failed})
    else:
        own = [f'Group "{name}": {note}' for name, fit in groups.items() for note in fit.notes]
        head = display.used(rows, fits[0].columns), *groups.notes, *own
        display.say(*head, "", *display.table(groups.table))
        display.say("--json has every group's weights, means and covariances.")
    return Exit.after(*(fit.status for fit in fits), *groups.failed.values())
