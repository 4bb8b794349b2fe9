"""Output paths, files written whole or not at all, and text that is safe to print."""

import os
import re
import secrets
import shutil
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from pathlib import Path
from typing import Any

OTHER_FORMATS = (
    *(".xls", ".ods", ".json", ".jsonl", ".npz", ".pkl", ".feather", ".arrow"),
    *(".zip", ".bz2", ".xz", ".zst"),
)
# Controls, line separators, direction overrides, and the surrogates of undecodable file names.
_HIDDEN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object, hidden: re.Pattern[str] = _HIDDEN) -> str:
    """`text` with control characters spelled out, so that a terminal shows and never obeys it."""
    return hidden.sub(lambda match: ascii(match[0])[1:-1], str(text))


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
def atomic(path: str | os.PathLike, *, inputs: Iterable[Any] = ()) -> Generator[Path]:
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


def is_workbook(path: str | os.PathLike | None) -> bool:
    return str(path).lower().endswith(".xlsx")


def is_parquet(path: str | os.PathLike | None) -> bool:
    return str(path).lower().endswith((".parquet", ".pq"))
