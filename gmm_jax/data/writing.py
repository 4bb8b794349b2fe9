"""Tables written as text, Parquet or a workbook, with users' text kept as text."""

__lazy_modules__ = ["openpyxl", "openpyxl.cell.cell", "pandas", "pyarrow", "pyarrow.parquet"]

import datetime
import gzip
import math
import os
import re
import sys
from collections.abc import Iterable
from decimal import Decimal
from numbers import Integral, Real
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from openpyxl import Workbook
from openpyxl.cell.cell import WriteOnlyCell

from gmm_jax.data.output import OTHER_FORMATS, atomic, is_parquet, is_workbook, printable

_FORMULA = r"\s*[-+=@＝＋－＠]|[\t\r]"
_SIGNED_NUMBER = r" *[-+][0-9.,]*([eE][-+]?[0-9]+)? *"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# Excel's limits.
SHEET_ROWS, SHEET_COLUMNS, CELL_CHARS, CELL_DIGITS = 2**20, 2**14, 2**15 - 1, 15
_ANY_SIZE = "Write a .csv or .parquet file."


def write_table(
    frames: pd.DataFrame | Iterable[pd.DataFrame],
    path: str | os.PathLike | None,
    *,
    inputs: Iterable[Any] = (),
) -> None:
    """Write frames as one table: in the format of the suffix, or as CSV on standard output."""
    parts = [frames] if isinstance(frames, pd.DataFrame) else frames
    if path is None:
        return _write_text(parts, sys.stdout, ",")
    name = Path(path).name.lower()
    if name.endswith((".xlsm", ".npy", ".xlsx.gz", ".parquet.gz", *OTHER_FORMATS)):
        raise ValueError(f"Cannot write {path} in that format. Use .csv, .tsv, .xlsx or .parquet.")
    with atomic(path, inputs=inputs) as temporary:
        if is_parquet(path):
            return _write_parquet(parts, temporary)
        if is_workbook(path):
            return _write_workbook(parts, temporary)
        opener: Any = gzip.open if name.endswith(".gz") else open
        with opener(temporary, "wt", encoding="utf-8", newline="") as file:
            _write_text(parts, file, "\t" if name.endswith((".tsv", ".tsv.gz")) else ",")


def _write_text(frames: Iterable[pd.DataFrame], file: IO[str], separator: str) -> None:
    for number, frame in enumerate(frames):
        safe = pd.DataFrame(
            {i: _as_text(column) for i, (_, column) in enumerate(frame.items())}, copy=False
        )
        header = number == 0 and list(_defused(pd.Series(frame.columns.map(str))))
        if file.isatty():
            safe = safe.astype(object).map(printable, na_action="ignore")
            header = header and list(map(printable, header))
        safe.to_csv(file, sep=separator, header=header, index=False, lineterminator="\n")


def _plain(column: pd.Series) -> pd.Series:
    """NumPy would round a list's numbers, and leave out the middle of a long one."""
    nested = isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind in "OS"
    return pd.Series(pa.array(column).to_pylist(), column.index, object) if nested else column


def _as_text(column: pd.Series) -> pd.Series:
    """Arrow writes a float's shortest exact digits several times as fast as pandas does."""
    column = _plain(column)
    if column.dtype == object:
        column = column.map(str, na_action="ignore").astype("str")
    if column.dtype not in ("float32", "float64"):
        return _defused(column)
    digits = pa.array(column, from_pandas=True).cast(pa.string())
    return digits.to_pandas().set_axis(column.index)


def _defused(column: pd.Series) -> pd.Series:
    """Put an apostrophe before text that a spreadsheet would evaluate."""
    if column.dtype.kind not in "OSU":
        return column
    # A bare carriage return is not quoted by every Python, and would start a new row.
    text = column.astype("str").str.replace(r"\r\n?", "\n", regex=True)
    risky = text.str.match(f"(?:{_FORMULA})") & ~text.str.fullmatch(_SIGNED_NUMBER)
    return text.mask(risky, "'" + text)


def _write_parquet(frames: Iterable[pd.DataFrame], path: Path) -> None:
    # pandas cannot read back its own note of some Arrow types.
    tables = (
        pa.Table.from_pandas(f, preserve_index=False).replace_schema_metadata() for f in frames
    )
    first = next(tables, pa.table({}))
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table.cast(first.schema))


def _write_workbook(frames: Iterable[pd.DataFrame], path: Path) -> None:
    book, rows = Workbook(write_only=True), 1
    sheet = book.create_sheet("table")

    def cell(value: Any) -> Any:
        if value is None or _suits_a_cell(value):
            return value
        text = printable(value, _NOT_XML)
        if len(text) > CELL_CHARS:
            raise ValueError(f"A cell is too long for a workbook. {_ANY_SIZE}")
        made = WriteOnlyCell(sheet, text or None)
        made.data_type = "s"  # Or else text that begins with = would be a formula.
        return made

    try:
        for number, frame in enumerate(frames):
            if (rows := rows + len(frame)) > SHEET_ROWS or frame.shape[1] > SHEET_COLUMNS:
                raise ValueError(f"The table is too large for a workbook. {_ANY_SIZE}")
            if not number:
                sheet.append([cell(str(name)) for name in frame.columns])
            for row in zip(*(_as_objects(column) for _, column in frame.items()), strict=True):
                sheet.append(list(map(cell, row)))
    finally:
        book.save(path)  # Only this removes openpyxl's own temporary file.


def _as_objects(column: pd.Series) -> Iterable[Any]:
    """A float32 of 3.6 would otherwise show as 3.5999999."""
    column = _as_text(column).astype(float) if column.dtype == "float32" else _plain(column)
    return column.astype(object).to_numpy(na_value=None)


def _suits_a_cell(value: Any) -> bool:
    """Excel would round a long identifier, and has no infinity, time zones or remote dates."""
    if isinstance(value, Integral):
        return abs(int(value)) < 10**CELL_DIGITS
    if isinstance(value, Decimal):
        return len(value.as_tuple().digits) <= CELL_DIGITS
    if isinstance(value, datetime.date):
        return 1900 < value.year < 9999 and getattr(value, "tzinfo", None) is None
    return isinstance(value, Real) and math.isfinite(value)
