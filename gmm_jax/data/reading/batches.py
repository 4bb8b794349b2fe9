"""Every input that is not a plain array, as a stream of batches of Arrow columns."""

__lazy_modules__ = ["gmm_jax.data.reading.parquet"]

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa

from gmm_jax.data import tables
from gmm_jax.data.names import distinct, index_columns, quoted
from gmm_jax.data.output import OTHER_FORMATS, is_parquet, printable
from gmm_jax.data.reading.cells import Notation
from gmm_jax.data.reading.parquet import read_parquet
from gmm_jax.data.reading.sheets import Sheet

ROW_LENGTHS = range(2, 256)
# What Arrow raises for a column of mixed types, which is then judged as text.
_MIXED_TYPES = pa.ArrowException, OverflowError


@dataclass
class Batch:
    header: list[str]  # Blank where a column has no name.
    columns: list[pa.Array]
    frame: Callable[[slice], pd.DataFrame]  # Those columns as the user gave them.
    lines: np.ndarray | None = None
    index: Sequence[str] = ()  # Columns that the format marks as row labels.

    def cells(self, position: int) -> np.ndarray:
        """One column as it was given, as objects where NumPy has no exact type for it."""
        column = self.columns[position]
        if self.lines is not None:
            return column.fill_null("").to_numpy(zero_copy_only=False)
        given = self.frame(slice(position, position + 1)).iloc[:, 0]
        whole = given.dtype.kind in "iub" and not column.null_count
        if whole or (given.dtype.kind in "fmM" and not getattr(column.type, "tz", None)):
            return given.to_numpy()
        return given.astype(object).to_numpy(na_value=None)


class Batches:
    """Iterates over a path, a frame or a batch function, and notes what it skips.

    ``parsed`` is as for `Sheet`.
    """

    def __init__(self, source: Any, parsed: Callable[[list[str]], Collection[int]]) -> None:
        self.source, self._parsed = source, parsed
        self.label = printable(source.name or source) if isinstance(source, Path) else "The data"
        self.notation, self._skipped = Notation(), 0
        self._notes: list[str] = []

    @property
    def notes(self) -> tuple[str, ...]:
        """On the batches so far."""
        blank = f"Skipped {self._skipped} line(s) that start no row, such as blank ones."
        return (*self._notes, *[blank] * bool(self._skipped))

    def __iter__(self) -> Iterator[Batch]:
        if isinstance(self.source, Path):
            return self._file(self.source)
        parts = self.source() if callable(self.source) else [self.source]
        if tables.is_frame(parts) or isinstance(parts, np.ndarray) or parts is None:
            raise ValueError("The function must yield batches: arrays or frames, one at a time.")
        return (batch for part in _not_single_rows(parts) for batch in _in_memory(part))

    def _file(self, path: Path) -> Iterator[Batch]:
        suffix = path.suffix.lower()
        if suffix in OTHER_FORMATS:
            raise ValueError(f"{self.label}: save it as CSV, Parquet, .xlsx or .npy to read it.")
        try:
            parquet = path.is_dir() or is_parquet(path)
            yield from self._parquet(path) if parquet else self._sheet(path)
        except UnicodeDecodeError as error:
            raise ValueError(f"{self.label} is not UTF-8 text. Save it as CSV UTF-8.") from error
        except PermissionError as error:
            raise ValueError(f"{self.label} cannot be read. Check its permissions.") from error
        except (
            *(pa.ArrowException, OSError, EOFError, KeyError, SyntaxError),
            *(zlib.error, BadZipFile),
        ) as error:
            kind = "a folder of Parquet files" if path.is_dir() else f"a whole {suffix} file"
            raise ValueError(
                f"{self.label} is not {kind} ({printable(error)[:200]}). Export it again."
            ) from error

    def _parquet(self, path: Path) -> Iterator[Batch]:
        return (replace(_arrow(table), index=index) for table, index in read_parquet(path))

    def _sheet(self, path: Path) -> Iterator[Batch]:
        sheet = Sheet(path, self.label, self._notes, self._parsed)
        previous = None
        for table, lines in sheet:
            if not len(lines):
                continue
            if previous is None:
                previous = lines[0] - 1
                self.notation.doubt_points = sheet.separator == ";"
                self.notation.decimal = None if sheet.separator and not sheet.points else "."
            self._skipped += int(lines[-1] - previous) - len(lines)
            previous = lines[-1]
            batch = _arrow(table.rename_columns(sheet.header), text=True)
            batch.lines = lines
            yield batch


def _not_single_rows(parts: Iterable[Any]) -> Iterator[Any]:
    """A vector is one column, but many short ones of one length are more likely rows."""
    lengths = set()
    for count, part in enumerate(parts):
        plain = isinstance(part, list | tuple) and all(map(np.isscalar, part[:1]))
        lengths.add(length := len(part) if plain or getattr(part, "ndim", 2) == 1 else 1)
        if len(lengths) == 1 and length in ROW_LENGTHS and count > max(length, 16):
            raise ValueError(
                "The function yields vectors, which could be rows or pieces of one column. "
                "Yield batches with two axes: rows by columns."
            )
        yield part


def _in_memory(part: Any) -> Iterator[Batch]:
    if not tables.is_frame(part):
        if getattr(part, "shape", ())[:1] == (0,):
            return
        part = part if isinstance(part, tables.Table) else tables.from_array(part)
    if isinstance(part, tables.Table):
        part = pd.DataFrame(part.values, columns=part.columns if part.named else None, copy=False)
    elif isinstance(part, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        part = pd.DataFrame(part)
    elif isinstance(part, pa.Array | pa.ChunkedArray):
        part = pa.table([part], names=[""])
    elif not isinstance(part, pd.DataFrame):
        part = part.collect() if hasattr(type(part), "collect") else part
        part = pa.table(part.to_frame() if hasattr(type(part), "to_frame") else part)
    step = tables.BATCH_CELLS // max(1, part.shape[1]) + 1
    for start in range(0, len(part), step):
        if isinstance(part, pd.DataFrame):
            yield _pandas(part.iloc[start : start + step])
        else:
            yield _arrow(part.slice(start, step))


def _arrow(table: pa.Table, text: bool = False) -> Batch:
    def frame(some: slice) -> pd.DataFrame:
        names = distinct(table.column_names)[some]
        plain = pa.table(list(map(_common_type, table.columns[some])), names)
        # NumPy would turn integers with gaps into floats, and leave dates and decimals untyped.
        exact = {t: pd.ArrowDtype(t) for t in plain.schema.types if not _suits_pandas(t)}
        result = plain.to_pandas(types_mapper=exact.get)
        return result.fillna("") if text else result

    index = index_columns(table.schema)
    return Batch(
        table.column_names, [c.combine_chunks() for c in table.columns], frame, None, index
    )


def _suits_pandas(kind: pa.DataType) -> bool:
    text = kind in (pa.string(), pa.large_string())
    return text or pa.types.is_floating(kind) or isinstance(kind, pa.ExtensionType)


def _common_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Plain text, and categories with one type of code, since a later batch may have more."""
    if column.type == pa.string_view():
        return column.cast(pa.large_string())
    if not pa.types.is_dictionary(kind := column.type):
        return column
    return column.cast(pa.dictionary(pa.int32(), kind.value_type, kind.ordered))


def _pandas(frame: pd.DataFrame) -> Batch:
    numbered = all(isinstance(name, Integral) for name in frame.columns)
    numbered = numbered and list(frame.columns) == list(range(frame.shape[1]))
    header = ["" if numbered else str(name) for name in frame.columns]
    columns = [_column(column) for _, column in frame.items()]
    if views := [i for i, column in enumerate(columns) if column.type == pa.string_view()]:
        # pandas can hold these, and do little else with them.
        frame = frame.copy(deep=False)
        for i in views:
            frame.isetitem(i, pd.array(_common_type(columns[i]), "str"))
    return Batch(
        header, columns, lambda some: frame.set_axis(distinct(header), axis=1).iloc[:, some]
    )


def _column(column: pd.Series) -> pa.Array:
    if column.dtype.kind == "c":
        raise ValueError(f"Complex data not supported, in column {quoted(column.name)}.")
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    try:
        array = pa.array(column, from_pandas=True)
    except _MIXED_TYPES:
        array = pa.array(column.astype("str"), from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
