"""Totals, means and other statistics that people put under a table."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gmm_jax.data.reading.cells import TOTAL, Notation
from gmm_jax.data.reading.looks import Row, is_number

FOOT_LINES = 12
_is_summary = re.compile(rf"({TOTAL}|sum|(grand )?mean)( ?\(.*\))?").fullmatch
# These are categories too, so the numbers must bear them out.
_may_be_summary = re.compile(r"average|avg\.?|all|overall").fullmatch
_is_statistic = re.compile(
    r"median|mode|m(in|ax)(imum)?|range|count|n|var(iance)?|s\.?[de]\.?m?\.?|cv|iqr|q[13]|\d\d%"
    r"|(st|std|standard)\.? ?(dev|deviation|err|error)?\.?[ps]?"
).fullmatch
type Statistics = tuple[Callable[[np.ndarray], Any], ...]
CENTRAL: Statistics = np.mean, np.sum
SPREADS: Statistics = np.min, np.max, np.median, lambda a: a.std(ddof=1)


class Summary(NamedTuple):
    """The row where it begins. Unless it is ``last``, some numbers under it could be data. Unless
    it is ``real``, it only has the label of one."""

    at: int
    label: str
    last: bool = True
    real: bool = True


def find_summary(table: pa.Table, before: list[pa.Table], unseen: int) -> Summary | None:
    """``table`` ends a file. The rows above it are those ``before``, and ``unseen`` more."""
    texts = [j for j, kind in enumerate(table.schema.types) if kind == pa.string()]
    tail = (column[-FOOT_LINES:].to_pylist() for column in table.columns if texts)
    cells = [["" if c is None else str(c) for c in row] for row in zip(*tail, strict=True)]
    rows = dict(enumerate(cells, len(table) - len(cells)))

    def states(statistics: Statistics, at: int) -> bool:
        return _states(statistics, rows[at], [*before, table[:at]])

    # From the bottom up: the highest sum or mean so far, other statistics that stand above it,
    # and a row that has only the label of one. `last` holds until a row of data is passed.
    central, above, namesake, last = None, list[Summary](), None, True
    for at, row in reversed(rows.items()):
        word, label = _label(table, row, texts)
        named, possible = bool(_is_summary(word)), bool(_may_be_summary(word)) and last
        if (named and last) or ((named or possible) and states(CENTRAL, at)):
            central, above = Summary(at, label, last), []
        elif _is_statistic(word) or (central and possible):
            above.insert(0, Summary(at, label, last))
        elif any(map(is_number, row)):
            if central:
                break
            if possible:
                namesake = Summary(at, label, real=False)
            last = False
    if central is None:
        return namesake
    # N or Min may stand above a mean, but SE there could be Sweden.
    usual = *CENTRAL, *SPREADS, lambda values: unseen + len(values)
    return next((one for one in above if states(usual, one.at)), central)


def _label(table: pa.Table, row: Row, texts: list[int]) -> tuple[str, str]:
    """A cell that names a statistic and is the only one so in its column: tidied, and as it is."""
    for j in texts:
        word = row[j].strip().lower().rstrip(":")
        named = _is_summary(word) or _may_be_summary(word) or _is_statistic(word)
        if named and pc.sum(pc.equal(table[j], row[j])).as_py() == 1:
            return word, row[j]
    return "", ""


def _states(statistics: Statistics, row: Row, above: list[pa.Table]) -> bool:
    """Whether most of the row's numbers are one of the statistics of those above, as rounded."""
    numbered, agree = [j for j, cell in enumerate(row) if is_number(cell.strip())], []
    # The first column may number the rows.
    for j in [j for j in numbered if j] or numbered:
        chunks = [chunk.cast(pa.string()) for table in above for chunk in table[j].chunks]
        notation, cell = Notation(), row[j].strip()
        values = notation.parse(pa.concat_arrays([*chunks, pa.array([cell])])).values
        stated, values = values[-1], values[:-1][np.isfinite(values[:-1])]
        if len(values) > 1:
            digits = len(cell.partition(notation.decimal or ".")[2])
            slack = 0.5 * 10.0**-digits + 0.02 * values.std()
            agree.append([abs(stated - statistic(values)) <= slack for statistic in statistics])
    return bool(agree) and np.mean(agree, 0).max() > 0.5
