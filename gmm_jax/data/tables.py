"""One door for every kind of input: arrays, data frames, files and functions that yield batches."""

__lazy_modules__ = ["gmm_jax.data.reading.columns", "pandas"]

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from gmm_jax.data.names import Choice, choose, distinct, listed, several
from gmm_jax.data.output import printable
from gmm_jax.data.reading.columns import Reader
from gmm_jax.data.reading.spool import Spool

BATCH_CELLS = 2**20


@dataclass(frozen=True, eq=False)
class Table:
    """The numbers of an input, with NaN for missing cells, and an account of what was left out."""

    values: Float[np.ndarray, "rows dims"]
    columns: tuple[str, ...]
    named: bool = False
    notes: tuple[str, ...] = ()
    source: str | None = None
    extras: dict[str, np.ndarray] = field(default_factory=dict)

    def listed(self, positions: Any) -> str:
        """The names of these columns, made fit for a message."""
        return listed([self.columns[j] for j in np.atleast_1d(positions)])


def read_table(
    source: Any,
    *,
    columns: Choice = None,
    drop: Choice = None,
    keep: Choice = (),
    weights: str | None = None,
) -> Table:
    """Read the numeric columns of `source`.

    `columns` picks and orders them, `drop` leaves some out, and `keep` moves some to `extras`
    unparsed. Each takes names or positions. The column named `weights` moves there as numbers.
    Large inputs come back as a memory map.
    """
    if not isinstance(weights, str | None):
        raise ValueError(f"weights must be the name of a column, not {type(weights).__name__}.")
    source = _resolve(source)
    keep = keep if weights is None else [*several(keep), weights]
    if isinstance(source, Table):
        return _select(source, columns, drop, keep)
    reader = Reader(source, columns, drop, keep, weights)
    with closing(Spool(spill=isinstance(source, Path) or callable(source))) as spool:
        for _, block, held in reader:
            spool.add(block, held)
        used, notes = reader.verdict()
        values = spool.finish(used, reader.dtype(used))
    names = tuple(reader.names[i] for i in used)
    return Table(values, names, reader.named, notes, reader.source, reader.extras())


def read_batches(source: Any, *, columns: Choice) -> Iterator[tuple[pd.DataFrame, Table]]:
    """Yield every row and column of `source` in batches, beside the numbers of `columns`.

    With `columns=None` the input is read twice, first to learn which columns are numeric.
    Where a text file has decimal commas, those columns come as numbers in the frame too.
    """
    source = _resolve(source)
    if isinstance(source, Table):
        for rows in _slices(source.values):
            frame = pd.DataFrame(_native(rows), columns=list(source.columns))
            yield frame, _select(replace(source, values=rows, extras={}), columns, None, ())
        return
    columns = read_table(source).columns if columns is None else columns
    reader = Reader(source, columns, None, (), verbatim=True)
    for batch, block, held in reader:
        names = tuple(reader.names[i] for i in held)
        frame = batch.frame(slice(None))
        if batch.lines is not None and reader.batches.notation.decimal == ",":
            frame[list(names)] = block
        yield frame, Table(block, names, reader.named, reader.batches.notes, reader.source)


def by_name_or_place(read: Callable[[Choice], Table], names: Sequence[str]) -> Table:
    """``read(names)``, or all its columns if the input turns out to have no names."""
    try:
        return read(list(names))
    except ValueError:
        with suppress(ValueError):
            if not (table := read(None)).named:
                return table
        raise


def may_have_names(source: Any) -> bool:
    if isinstance(source, Table):
        return source.named
    records = isinstance(source, np.ndarray) and source.dtype.names is not None
    return records or is_frame(source) or isinstance(source, str | os.PathLike) or callable(source)


def _resolve(source: Any) -> Any:
    """A Table, of any dtype, for numeric arrays. Otherwise a local path, a frame or a function."""
    if isinstance(source, str | os.PathLike):
        path, shown = Path(source).expanduser(), printable(source)
        if not path.exists():
            hint = "Download it first." if "://" in shown else "Check the path."
            raise FileNotFoundError(f"{shown}: no such file. {hint}")
        if not (path.is_file() or path.is_dir()):
            raise ValueError(f"{shown} can be read only once. Save it to a file first.")
        if path.suffix.lower() != ".npy":
            return path
        try:
            mapped = np.lib.format.open_memmap(path, mode="r")
        except (ValueError, OSError) as error:
            raise ValueError(
                f"{shown} is not a whole .npy file of numbers. Write it again with numpy.save."
            ) from error
        found = from_array(mapped)
        return replace(found, source=path.name) if isinstance(found, Table) else found
    chunked = isinstance(source, Iterator) and not hasattr(source, "schema")
    if isinstance(source, Table) or callable(source) or (is_frame(source) and not chunked):
        return source
    return from_array(source)


def is_frame(source: Any) -> bool:
    libraries = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    return not libraries.isdisjoint({"pandas", "polars", "pyarrow"})


def from_array(source: Any) -> Table | pd.DataFrame:
    """An array-like as a Table of its own dtype, or as a frame if its cells need parsing."""
    if hasattr(source, "nnz"):
        raise ValueError("Sparse input is not supported. Pass a dense array, from .toarray().")
    if isinstance(source, Iterator):
        raise ValueError("An iterator can be read only once. Pass the function that makes it.")
    try:
        array = source if isinstance(source, np.memmap) else np.asarray(source)
    except ValueError as error:
        raise ValueError("The rows differ in length. Use NaN for missing cells.") from error
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported. Pass real and imaginary parts as columns.")
    if array.ndim not in (1, 2):
        got = f"an array of shape {array.shape}" if array.ndim else type(source).__name__
        raise ValueError(f"Expected rows by columns (an array, a frame or a path), but got {got}.")
    if array.size == 0:
        lacking = "columns" if len(array) else "rows"
        raise ValueError(f"The data has no {lacking}: its shape is {array.shape}.")
    if np.ma.isMaskedArray(source) and array.dtype.kind in "biuf":
        array = np.ma.filled(source.astype(_float_type(array)), np.nan)
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        return pd.DataFrame(source if np.ma.isMaskedArray(source) else array)
    array = array[:, None] if array.ndim == 1 else array
    return Table(array, distinct([""] * array.shape[1]))


def _select(table: Table, columns: Choice, drop: Choice, keep: Choice) -> Table:
    """The chosen columns as floats, with no copy when that is what the table holds already."""
    values, dtype = table.values, _float_type(table.values)
    used, kept = choose(table.columns, columns, drop, keep)
    extras = table.extras | {name: np.array(values[:, i]) for name, i in kept.items()}
    if values.dtype == dtype and used == list(range(values.shape[1])):
        return table
    spool = Spool(spill=isinstance(values, np.memmap))
    for rows in _slices(values):
        spool.add(np.asarray(rows).take(used, axis=1).astype(dtype, copy=False), used)
    names = tuple(table.columns[i] for i in used)
    return replace(table, values=spool.finish(used, dtype), columns=names, extras=extras)


def _float_type(array: np.ndarray) -> np.dtype:
    return np.dtype("f4" if array.dtype.kind == "f" and array.itemsize <= 4 else "f8")


def _native(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, array.dtype.newbyteorder("="))


def _slices(values: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, BATCH_CELLS // values.shape[1])
    return (values[start : start + step] for start in range(0, len(values), step))
