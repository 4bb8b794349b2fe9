"""The results of a comparison: enough to rebuild its verdict and report without running again."""

__lazy_modules__ = ["pandas"]

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from gmm_jax.comparison import tables
from gmm_jax.comparison.duel import Record
from gmm_jax.comparison.pairs import pair_table
from gmm_jax.comparison.verdict import Verdict, decide, listed
from gmm_jax.data.archive import read_archive, write_archive
from gmm_jax.fitting.result import Fit, Trace

FORMAT_VERSION = 2
TABLES = ("runs", "costs", "tuning", "held_out")


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """``runs`` has a row for each solver and start, and ``traces`` each solver's runs step by step.

    ``tuning`` has a row for each learning rate tried, ``held_out`` one for each separate fit, and
    ``costs`` one for each solver. ``best`` is the best run, a sound one if any is, and ``sample``
    is a bounded sample of the rows to draw it over.
    """

    runs: pd.DataFrame
    traces: dict[str, Trace]
    costs: pd.DataFrame
    tuning: pd.DataFrame
    held_out: pd.DataFrame
    best: Fit
    sample: Float[np.ndarray, "rows dims"]
    settings: dict[str, Any]
    notes: tuple[str, ...]

    @property
    def solvers(self) -> list[str]:
        return list(self.traces)

    @property
    def interrupted(self) -> bool:
        return self.settings["interrupted"]

    @cached_property
    def records(self) -> dict[str, Record]:
        """Each solver's final objectives, with −∞ for a run that is not sound, and its traces."""
        heights = self.runs["objective"].where(self.runs["sound"], -np.inf)
        return {
            name: Record(heights[self.runs["solver"] == name].to_numpy(), trace)
            for name, trace in self.traces.items()
        }

    @property
    def _finished(self) -> list[str]:
        # The runs that finish before Ctrl-C are the quick ones, so they are no fair sample.
        cut = set(self.runs.loc[self.runs["status"] == "interrupted", "solver"])
        return [name for name in self.solvers if name not in cut]

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """Wins, ties and losses, tests and intervals: a row for every two solvers."""
        records = {name: self.records[name] for name in self._finished}
        return pair_table(records, self.settings["margin"])

    @cached_property
    def verdict(self) -> Verdict:
        names = self._finished
        missing = [name for name in self.settings["solvers"] if name not in names]
        if missing and len(names) < 2:
            return Verdict(f"Interrupted before {listed(missing)} finished: there is no verdict.")
        sound = any(np.isfinite(self.records[name].height).any() for name in names)
        verdict = decide(names, self.pairs, sound)
        if missing:
            cut = f"the comparison was interrupted before {listed(missing)} finished"
            return replace(verdict.qualified(cut), winner=None)
        caveats = self._caveats() if sound and len(names) > 1 else []
        return verdict.qualified(", and ".join(caveats)) if caveats else verdict

    def _caveats(self) -> list[str]:
        caveats = [few] if (few := tables.few_starts(self.runs)) else []
        spent = (self.runs["status"] == "budget").groupby(self.runs["solver"], sort=False).mean()
        apart = self.pairs["level"] < self.pairs["higher"] + self.pairs["lower"]
        if apart.any() and (cut_off := spent.index[spent > 0.5].tolist()):
            caveats.append(f"most runs of {listed(cut_off)} ran out of passes")
        return caveats

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each solver."""
        return tables.solver_table(self.runs, self.costs, self.tuning, self.held_out)

    @cached_property
    def optima(self) -> pd.DataFrame:
        """A row for each distinct optimum, highest first, with how often each solver found it."""
        return tables.optimum_table(self.runs)

    def __repr__(self) -> str:
        shown = self.summary[["solver", "best", "median", "passes", "seconds", "converged"]]
        return "\n".join([str(self.verdict), shown.to_string(index=False), *self.notes])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write arrays and JSON, whole or not at all."""
        best, arrays = self.best.to_arrays()
        arrays = {f"best/{name}": array for name, array in arrays.items()} | {"sample": self.sample}
        arrays |= {f"trace/{i}": np.stack(trace) for i, trace in enumerate(self.traces.values())}
        meta = {name: getattr(self, name).to_dict("list") for name in TABLES}
        meta |= {"best": best, "settings": self.settings, "notes": self.notes}
        write_archive(path, "study", FORMAT_VERSION, meta, arrays)


def load_study(path: str | os.PathLike[str]) -> Study:
    """Read what `Study.save` wrote. No code in the file is run."""
    meta, arrays = read_archive(path, "study", FORMAT_VERSION)
    try:
        best = {name.removeprefix("best/"): array for name, array in arrays.items()}
        names = meta["costs"]["solver"]
        return Study(
            **{name: pd.DataFrame(meta[name]) for name in TABLES},
            traces={name: Trace(*arrays[f"trace/{i}"]) for i, name in enumerate(names)},
            best=Fit.from_arrays(meta["best"], best),
            sample=arrays["sample"],
            settings=meta["settings"],
            notes=tuple(meta["notes"]),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its parts do not fit. Save it again.") from error
