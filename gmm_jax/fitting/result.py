"""A fitted mixture: use it, save it, load it."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from gmm_jax.core import density
from gmm_jax.core.params import Params
from gmm_jax.data import limits
from gmm_jax.data.archive import read_archive, write_archive
from gmm_jax.data.tables import Table, by_name_or_place, is_frame, may_have_names, read_table
from gmm_jax.fitting.scoring import draw, score

FORMAT_VERSION = 2


class Trace(NamedTuple):
    """A run step by step: passes spent, the objective a row, and for EM its lower bound."""

    passes: Float[np.ndarray, "*runs steps"]
    objective: Float[np.ndarray, "*runs steps"]
    bound: Float[np.ndarray, "*runs steps"]


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """``log_likelihood`` is the plain total for ``params``, in the data's units.

    ``status`` is converged, budget, degenerate, non_finite or interrupted. ``passes`` and
    ``trace`` are those of the final run, after any search. ``rows`` counts the rows used and
    ``weight`` is their total weight. ``effective_rows`` is N in the criteria: how many rows of
    equal weight they are worth. ``notes`` says what was left out, or what went wrong.
    """

    params: Params
    log_likelihood: float
    status: str
    passes: int | float
    family: str
    solver: str
    parameters: int
    columns: tuple[str, ...]
    named: bool
    rows: int
    weight: float
    effective_rows: float
    notes: tuple[str, ...]
    trace: Trace
    collapsed: bool = False

    @property
    def k(self) -> int:
        return len(self.params.logits)

    @property
    def sound(self) -> bool:
        """Whether it is finite, with no collapsed component. It may not have converged."""
        return not self.collapsed and self.status != "non_finite"

    @property
    def deviance(self) -> float:
        """−2ℓ, with the weights scaled to add up to ``effective_rows``."""
        return -2 * self.log_likelihood * (self.effective_rows / self.weight)

    @property
    def bic(self) -> float:
        """``deviance`` + parameters × log N. Lower is better."""
        return self.deviance + self.parameters * math.log(self.effective_rows)

    @property
    def aic(self) -> float:
        return self.deviance + 2 * self.parameters

    def __repr__(self) -> str:
        head = (
            f"Fit(k={self.k}, family={self.family!r}, status={self.status!r}, rows={self.rows}, "
            f"columns={list(self.columns)}, log_likelihood={self.log_likelihood:.3f})"
        )
        return "\n".join([head, *self.notes])

    def table(self, x: Any) -> Table:
        """The model's columns of ``x``: by name if both have names, otherwise by position."""
        if self.named and may_have_names(x):
            table = by_name_or_place(lambda names: read_table(x, columns=names), self.columns)
        else:
            table = read_table(x)
        self._check_order(table, framed=is_frame(x))
        return table

    def _check_order(self, table: Table, framed: bool) -> None:
        """Columns that are matched by position must be as many, and not known to be reordered."""
        count, picked = len(self.columns), " ".join(self.columns[:10])
        way_out = (
            f"pick them with --columns {picked}{' ...' * (count > 10)}, or "
            "read_table(x, columns=fit.columns)."
        )
        if len(table.columns) != count:
            hint = "" if self.named else f" If the fit left some out, {way_out}"
            raise ValueError(
                f"the model has {count} columns, but the data has {len(table.columns)}. "
                f"A single row needs shape (1, {count}).{hint}"
            )

        def places(names: tuple[str, ...]) -> list[str]:
            # A frame calls its unnamed columns 0, 1, 2, where we say x1, x2, x3.
            return [f"x{int(name) + 1}" if framed and name.isdecimal() else name for name in names]

        ours, theirs = places(self.columns), places(table.columns)
        if (framed or not self.named) and ours != theirs and set(ours) == set(theirs):
            raise ValueError(
                "these columns have no names, and may be in another order than the model's. "
                f"If they are as in the fit's data, {way_out}"
            )

    def predict(self, x: Any) -> Int[np.ndarray, " rows"]:
        """Each row's most probable component."""
        return score(density.labels, self.params, self.table(x))

    def predict_proba(self, x: Any) -> Float[np.ndarray, "rows components"]:
        return score(density.probabilities, self.params, self.table(x))

    def score_samples(self, x: Any) -> Float[np.ndarray, " rows"]:
        """Each row's log-density, over the cells that it has."""
        return score(density.log_density, self.params, self.table(x))

    def impute(self, x: Any) -> Float[np.ndarray, "rows dims"]:
        """The model's columns, with each missing cell replaced by its conditional mean."""
        return score(density.expected_cells, self.params, self.table(x))

    def sample(
        self, n: int, seed: int = 0
    ) -> tuple[Float[np.ndarray, "n dims"], Int[np.ndarray, " n"]]:
        """``n`` points and their components."""
        return draw(
            self.params, limits.count("n", n, "samples"), limits.count("seed", seed, least=0)
        )

    def to_arrays(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """What `save` writes: JSON values and arrays."""
        meta = {
            f.name: getattr(self, f.name) for f in fields(self) if f.name not in ("params", "trace")
        }
        arrays = {name: getattr(self.params, name) for name in ("logits", "means", "scales")}
        return meta, arrays | {"trace": np.stack(self.trace)}

    @classmethod
    def from_arrays(cls, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> "Fit":
        with suppress(KeyError, TypeError):
            # Format 1 lacks this field, and its criteria used this count.
            meta = {"effective_rows": max(meta["weight"], meta["rows"])} | meta
            params = Params(arrays["logits"], arrays["means"], arrays["scales"], meta["family"])
            values = {
                f.name: meta[f.name] for f in fields(cls) if f.name not in ("params", "trace")
            }
            values |= {name: tuple(values[name]) for name in ("columns", "notes")}
            k, dims = len(params.logits), len(values["columns"])
            layouts = [(k, dims), (k, dims, dims), (1, dims, dims)]
            if params.means.shape == (k, dims) and params.scales.shape in layouts:
                return cls(params=params, trace=Trace(*arrays["trace"]), **values)
        raise ValueError("the saved model is damaged: its parts do not fit together")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write arrays and JSON, whole or not at all."""
        write_archive(path, "model", FORMAT_VERSION, *self.to_arrays())


def load(path: str | os.PathLike[str]) -> Fit:
    """Read what `Fit.save` wrote. No code in the file is run."""
    return Fit.from_arrays(*read_archive(path, "model", FORMAT_VERSION))
