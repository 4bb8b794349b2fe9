"""Writing files whole or not at all, and keeping users' text as text."""

from __future__ import annotations

import gzip
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

OTHER_FORMATS = (
    *(".xls", ".ods", ".json", ".jsonl", ".npz", ".pkl", ".feather", ".arrow"),
    *(".zip", ".bz2", ".xz", ".zst"),
)
# Controls, line separators, direction overrides, and the surrogates of undecodable file names.
_HIDDEN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA = r"\s*[-+=@＝＋－＠]|[\t\r]"
_SIGNED_NUMBER = r" *[-+][0-9.,]*([eE][-+]?[0-9]+)? *"


def printable(text: object) -> str:
    """`text` with control characters spelled out, so that a terminal shows and never obeys it."""
    return _HIDDEN.sub(lambda match: ascii(match[0])[1:-1], str(text))


def plural(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * int(round(count) != 1)}"


def check_target(path: str | os.PathLike, inputs: Iterable[Any] = ()) -> None:
    """Refuse a path that cannot be written or is an input. Inputs may be of any type."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    for source in (Path(s).expanduser() for s in inputs if isinstance(s, str | os.PathLike)):
        if target.exists() and source.exists() and target.samefile(source):
            raise ValueError(f"{path} is an input, and would be replaced. Choose another path.")
        if source.is_dir() and target.is_relative_to(source.resolve()):
            raise ValueError(f"{path} is inside the input folder {source}. Choose another path.")
    if target.exists() and not target.is_file():
        what = "a folder" if target.is_dir() else "not a regular file"
        raise ValueError(f"{path} is {what}. Give the name of a file to write.")
    parent = next(folder for folder in target.parents if folder.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise ValueError(f"Cannot write {path}: {parent} is not a writable folder. Choose another.")


@contextmanager
def atomic(path: str | os.PathLike, *, inputs: Iterable[Any] = ()) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    check_target(path, inputs)
    target = Path(os.path.realpath(os.path.expanduser(path)))
    target.parent.mkdir(parents=True, exist_ok=True)
    # The suffix stays last, for writers that choose a format by it.
    temporary = target.with_name(f".partial-{secrets.token_hex(6)}{target.suffix}")
    temporary.touch(0o600 if target.exists() else 0o666, exist_ok=False)
    try:
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def is_parquet(path: str | os.PathLike | None) -> bool:
    return str(path).lower().endswith((".parquet", ".pq"))


def write_table(
    frames: pd.DataFrame | Iterable[pd.DataFrame],
    path: str | os.PathLike | None,
    *,
    inputs: Iterable[Any] = (),
) -> None:
    """Write frames as one table: Parquet, TSV or CSV by suffix, or CSV on standard output."""
    import pandas as pd

    parts = [frames] if isinstance(frames, pd.DataFrame) else frames
    if path is None:
        return _write_text(parts, sys.stdout, ",")
    name = Path(path).name.lower()
    if name.endswith((".xlsx", ".xlsm", ".npy", *OTHER_FORMATS)):
        raise ValueError(f"Cannot write {path} in that format. Use .csv, .tsv or .parquet.")
    with atomic(path, inputs=inputs) as temporary:
        if is_parquet(path):
            return _write_parquet(parts, temporary)
        opener: Any = gzip.open if name.endswith(".gz") else open
        with opener(temporary, "wt", encoding="utf-8", newline="") as file:
            _write_text(parts, file, "\t" if name.endswith((".tsv", ".tsv.gz")) else ",")


def _write_text(frames: Iterable[pd.DataFrame], file: IO[str], separator: str) -> None:
    import pandas as pd

    for number, frame in enumerate(frames):
        safe = pd.DataFrame(
            {i: _as_text(column) for i, (_, column) in enumerate(frame.items())}, copy=False
        )
        header = number == 0 and list(_defused(pd.Series(frame.columns.map(str))))
        if file.isatty():
            safe = safe.astype(object).map(printable, na_action="ignore")
            header = header and list(map(printable, header))
        safe.to_csv(file, sep=separator, header=header, index=False, lineterminator="\n")


def _as_text(column: pd.Series) -> pd.Series:
    """Arrow writes a float's shortest exact digits several times as fast as pandas does."""
    import pandas as pd
    import pyarrow as pa

    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind in "OS":
        # NumPy would round a list's numbers, and leave out the middle of a long one.
        column = pd.Series(pa.array(column).to_pylist(), column.index, object)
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
    import pyarrow as pa
    import pyarrow.parquet as pq

    # pandas cannot read back its own note of some Arrow types.
    tables = (
        pa.Table.from_pandas(f, preserve_index=False).replace_schema_metadata() for f in frames
    )
    first = next(tables, pa.table({}))
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table.cast(first.schema))
