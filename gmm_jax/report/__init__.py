"""One page that a researcher can send to a colleague, and the results behind it."""

__lazy_modules__ = ["gmm_jax.report.page"]

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gmm_jax.comparison.study import Study
from gmm_jax.data import limits
from gmm_jax.data.output import atomic, check_target
from gmm_jax.data.writing import write_table
from gmm_jax.report.page import render

FILES = ("report.html", "runs.csv", "study.gmm")


def write_report(
    study: Study, folder: str | os.PathLike[str], *, inputs: Iterable[Any] = ()
) -> Path:
    """Write `FILES` in ``folder``, each whole or not at all, and return the page's path.

    Nothing is written if one of them is among ``inputs``, or is the study's own data file. If this
    is cut short once the study is saved, the page says so.
    """
    limits.instance("study", study, Study)
    page, runs, saved = (Path(folder).expanduser() / name for name in FILES)
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    for path in (page, runs, saved):
        check_target(path, [*inputs, study.settings["path"]])
    # The results go first: they took the time, and the page can be made from them again.
    # Until it is, an older page must not pass for theirs.
    study.save(saved)
    if page.exists():
        _write(page, "This report was cut short. To make it, run gmm-jax report on its folder.")
    write_table(study.runs, runs)
    _write(page, render(study))
    return page


def _write(page: Path, text: str) -> None:
    with atomic(page) as temporary:
        temporary.write_text(text, encoding="utf-8")
