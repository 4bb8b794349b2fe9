"""Show progress on standard error, once work has gone on long enough to need it."""

__lazy_modules__ = ["rich", "rich.console"]

import sys
import threading
import time
from typing import Any

from rich import progress
from rich.console import Console

from gmm_jax.data.output import printable

QUIET_SECONDS = 2.0
LINE_SECONDS = 8.0


class Progress:
    """``show=None`` draws a bar on a terminal or in a notebook. True also logs lines elsewhere."""

    def __init__(self, show: bool | None = False) -> None:
        self._live = show is not False and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        quiet = QUIET_SECONDS if self._live else LINE_SECONDS if show else float("inf")
        self._due = time.monotonic() + quiet
        self._bar: Any = None
        self._owner, self.stage = threading.get_ident(), "fitting"

    def update(self, finished: int, runs: int, passes: float) -> None:
        if time.monotonic() < self._due or threading.get_ident() != self._owner:
            return
        text = f"{printable(self.stage)}: {finished} of {runs} runs done, pass {passes:,.0f}"
        if not self._live:
            print(text, file=sys.stderr, flush=True)
            self._due = time.monotonic() + LINE_SECONDS
            return
        if self._bar is None:
            label = progress.TextColumn("{task.description}", markup=False)
            columns = label, progress.BarColumn(), progress.TimeElapsedColumn()
            self._bar = progress.Progress(*columns, console=Console(stderr=True), transient=True)
            self._bar.add_task(text)
            self._bar.start()
        self._bar.update(
            self._bar.task_ids[0], description=text, completed=finished, total=runs + 1e-9
        )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()
