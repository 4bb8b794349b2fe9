"""From options to the library's arguments, and where its results may be written."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gmm_jax as gj
from gmm_jax.cli.arguments import given, words


def column_names(file: Any, items: list[str] | None) -> list[str] | None:
    """A comma separates two names, unless the file has a column called exactly that."""

    def is_column(item: str) -> bool:
        try:
            next(gj.files.read_batches(file, columns=[item]))
        except ValueError as error:
            return not str(error).startswith("There is no column")
        return True

    return items and [
        name
        for item in items
        for name in ([item] if "," not in item or is_column(item) else words([item]) or [])
    ]


def settings(options: Namespace, *names: str) -> dict[str, Any]:
    """The keyword arguments that all fitting commands share, and those of ``names``."""
    chosen = given(options, "seed", "weights", "dtype", *names)
    if "prior" in chosen:
        chosen["prior"] = gj.Prior(variational=chosen["prior"] == "variational")
    for name, items in given(options, "columns", "drop").items():
        chosen[name] = column_names(options.file, items)
    return chosen | {"progress": gj.is_leader()}


def sparing(path: str | Path, interrupted: bool, names: Iterable[str] = ()) -> Path:
    """Where to write a file, or the folder of ``names``. A result that was cut short must not
    replace an earlier one."""
    path, inside = Path(path), [Path(path, name) for name in names]
    if not (interrupted and any(target.expanduser().exists() for target in inside or [path])):
        return path
    return path / "interrupted" if inside else path.with_stem(f"{path.stem}-interrupted")


def check_targets(targets: Iterable[Any], *inputs: Any) -> None:
    if gj.is_leader():
        for target in targets:
            if target is not None:
                gj.files.check_target(target, inputs)
