"""`predict` and `sample`. The table goes to standard output, so remarks go to standard error."""

import itertools
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import gmm_jax as gj
from gmm_jax.cli import display
from gmm_jax.cli.arguments import given
from gmm_jax.cli.inputs import check_targets, column_names
from gmm_jax.cli.process import Exit
from gmm_jax.files import (
    Table,
    is_parquet,
    is_workbook,
    plural,
    printable,
    read_batches,
    write_table,
)

type Batches = Iterator[tuple[pd.DataFrame, Table]]
# Bounds the probabilities that are held at once.
MOST_CELLS = 2**22


def predict(options: Namespace) -> Exit:
    check_targets([options.out], options.model, options.file)
    model = gj.load(options.model)
    batches = _matched(model, options.file, column_names(options.file, options.columns))
    rows, gaps, empty, remarks = 0, 0, 0, []

    def frames() -> Iterator[pd.DataFrame]:
        nonlocal rows, gaps, empty, remarks
        step = max(MOST_CELLS // model.k, 1)
        for frame, table in batches:
            absent = np.isnan(table.values)
            blank = absent.all(1)
            rows, empty = rows + int((~blank).sum()), empty + int(blank.sum())
            gaps += int((absent if options.impute else absent[~blank]).sum())
            remarks = [display.used(rows, table.columns), *table.notes]
            if is_parquet(options.out) or is_workbook(options.out):
                for name, numbers in zip(table.columns, table.values.T, strict=True):
                    if frame[name].dtype == "str":
                        frame[name] = numbers
            taken_as = model.columns if options.columns else table.columns
            for at in range(0, len(frame), step):
                part = Table(table.values[at : at + step], taken_as)
                filled = table.columns if options.impute else ()
                yield _annotated(model, frame.iloc[at : at + step], part, filled)

    write_table(frames(), options.out)
    if gaps > 0:
        verb = "Filled" if options.impute else "Marginalised"
        remarks.append(f"{verb} {plural(gaps, 'missing cell')}.")
    if empty > 0:
        remarks.append(f"Left {plural(empty, 'row')} with no numbers unlabelled.")
    return _finish(model, remarks, options.out)


def sample(options: Namespace) -> Exit:
    check_targets([options.out], options.model)
    model = gj.load(options.model)
    points, labels = model.sample(options.n, **given(options, "seed"))
    frame = pd.DataFrame(points, columns=model.columns, copy=False)
    write_table(frame.assign(**_beside(frame, {"label": labels})), options.out)
    return _finish(model, [], options.out)


def _matched(model: gj.Fit, file: str, columns: list[str] | None) -> Batches:
    """The model's columns: by name if both the model and the file have names, else by position."""

    begun: list[Batches] = []

    def begin(names: Any) -> Table:
        first = next(batches := read_batches(file, columns=names))
        begun.append(itertools.chain([first], batches))
        return first[1]

    if columns is None and model.named:
        gj.files.by_name_or_place(begin, model.columns)
    else:
        begin(columns)
    return begun[-1]


def _annotated(
    model: gj.Fit, frame: pd.DataFrame, table: Table, filled: tuple[str, ...]
) -> pd.DataFrame:
    """``filled`` is the frame's names for the model's columns, if their gaps are to be filled."""
    shares = model.predict_proba(table)
    if filled:
        frame = frame.copy()
        frame[list(filled)] = model.impute(table).astype(table.values.dtype)
    added = {f"probability_{j}": share for j, share in enumerate(shares.T)}
    added = {"label": shares.argmax(1), **added, "log_density": model.score_samples(table)}
    scored = pd.DataFrame(added, index=frame.index).astype({"label": "Int64"})
    # A row with no numbers would get the likeliest component, and the highest density of all.
    scored.loc[np.isnan(table.values).all(1)] = None
    return pd.concat([frame, pd.DataFrame(_beside(frame, dict(scored.items())))], axis=1)


def _beside(frame: pd.DataFrame, columns: dict[str, Any]) -> dict[str, Any]:
    """The new columns, all with a prefix if the frame has one of their names."""
    while not columns.keys().isdisjoint(frame.columns):
        columns = {f"gmm_{name}": column for name, column in columns.items()}
    return columns


def _finish(model: gj.Fit, remarks: list[str], out: str | None) -> Exit:
    if model.status != "converged":
        remarks = [*remarks, f"The model's fit ended as {model.status}, not as converged."]
    for line in remarks + [f"Wrote {out}."] * (out is not None):
        print(printable(line), file=sys.stderr)
    return Exit.done
