"""Totals, means and other statistics that people put under a table."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gmm_jax.data.reading.cells import TOTAL, Notation
from gmm_jax.data.reading.layout import Row, is_number

FOOT_LINES = 12
_is_summary = re.compile(rf"{TOTAL}|sum|(grand )?mean").fullmatch
# These are categories too, so the numbers must bear them out.
_may_be_summary = re.compile(r"average|avg\.?|all|overall").fullmatch
_is_statistic = re.compile(
    r"median|mode|m(in|ax)(imum)?|range|count|n|var(iance)?|s\.?[de]\.?m?\.?|cv|iqr|q[13]|\d\d%"
    r"|(st|std|standard)\.? ?(dev|deviation|err|error)?\.?[ps]?"
).fullmatch


def find_summary(table: pa.Table, before: list[pa.Table]) -> tuple[int, str, bool] | None:
    """The row where a summary begins, its label, and whether all under it is summary or footnote.

    ``table`` is the last rows of a file, and ``before`` any of the others that are at hand.
    """
    texts = [j for j, kind in enumerate(table.schema.types) if kind == pa.string()]
    tail = (column[-FOOT_LINES:].to_pylist() for column in table.columns if texts)
    rows = [["" if c is None else str(c) for c in row] for row in zip(*tail, strict=True)]
    found, at_foot = None, True
    for at, row in zip(range(len(table) - 1, -1, -1), rows[::-1], strict=False):
        word, label = _label(table, row, texts)
        sure, possible = _is_summary(word) and at_foot, _is_summary(word) or _may_be_summary(word)
        if sure or (possible and _adds_up([*before, table[:at]], row)):
            found = at, label, at_foot
        elif found and _is_statistic(word) and word != "max":
            # A count may stand above the mean, but Max alone is more likely a name.
            found = at, label, at_foot
        elif not _is_statistic(word) and any(map(is_number, row)):
            if found:
                break
            at_foot = False
    return found


def _label(table: pa.Table, row: Row, texts: list[int]) -> tuple[str, str]:
    """A cell that names a statistic and is the only one so in its column: tidied, and as it is."""
    for j in texts:
        word = row[j].strip().lower().rstrip(":")
        named = _is_summary(word) or _may_be_summary(word) or _is_statistic(word)
        if named and pc.sum(pc.equal(table[j], row[j])).as_py() == 1:
            return word, row[j]
    return "", ""


def _adds_up(above: list[pa.Table], row: Row) -> bool:
    """Whether most of the row's numbers are the means or sums of those above, as rounded."""
    agree = []
    for j, cell in enumerate(map(str.strip, row)):
        if not is_number(cell):
            continue
        chunks = [chunk.cast(pa.string()) for table in above for chunk in table[j].chunks]
        notation, cells = Notation(), pa.concat_arrays([*chunks, pa.array([cell])])
        values = notation.parse(cells).values
        stated, values = values[-1], values[:-1][np.isfinite(values[:-1])]
        if len(values) > 1:
            digits = len(cell.partition(notation.decimal or ".")[2])
            slack = 0.5 * 10.0**-digits + 0.02 * values.std()
            agree.append(min(abs(stated - values.mean()), abs(stated - values.sum())) <= slack)
    return 2 * sum(agree) > len(agree)
