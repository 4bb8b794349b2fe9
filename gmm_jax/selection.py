"""`select`: choose the number of components and the covariance family."""

__lazy_modules__ = ["pandas"]

import numbers
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import pandas as pd

from gmm_jax.core.families import FAMILIES, family_code, family_named
from gmm_jax.data import checks, limits, sampling
from gmm_jax.data.tables import Table
from gmm_jax.engine.checkpoint import Checkpoint
from gmm_jax.engine.driver import Watch
from gmm_jax.engine.progress import Progress
from gmm_jax.engine.tasks import Budget
from gmm_jax.fitting.ground import SAMPLE_ROWS
from gmm_jax.fitting.options import Prior
from gmm_jax.fitting.result import Fit
from gmm_jax.fitting.search.choice import USUAL_KS, best_of, fit_grid
from gmm_jax.fitting.search.validation import Folds, row_scores
from gmm_jax.fitting.unseen import with_unseen_noted

CRITERIA = ("bic", "icl", "aic", "cv")


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """Every model tried, and the ``best`` sound one by ``criterion``. Lower scores are better."""

    best: Fit
    fits: tuple[Fit, ...]
    criterion: str
    scores: dict[str, list[float]]

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row a model, in the order of ``fits``."""

        def column(name: str) -> list[Any]:
            return [getattr(fit, name) for fit in self.fits]

        fields = {name: column(name) for name in ("family", "k", "log_likelihood", "parameters")}
        return pd.DataFrame(fields | self.scores | {"status": column("status")})

    def __repr__(self) -> str:
        return f"Selection of {len(self.fits)} models by {self.criterion}, best {self.best!r}"


def select(
    x: Any,
    k: int | Iterable[int] = USUAL_KS,
    *,
    families: str | Iterable[str] | None = None,
    criterion: str = "bic",
    seed: int = 0,
    max_passes: int = 2000,
    tol: float = 1e-6,
    weights: Any = None,
    prior: Prior | None = None,
    columns: Any = None,
    drop: Any = None,
    dtype: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Selection:
    """Fit each K in ``k`` in each of ``families`` (by default all 14), and choose among them.

    ``criterion`` is "bic", "icl", "aic", or "cv": −2 × the log-likelihood in five-fold
    cross-validation. A model with a collapsed component is listed, and never beats a sound one.
    Ctrl-C returns the models so far, and judges by BIC if cross-validation was not finished.
    """
    if (criterion := str(criterion).lower()) not in CRITERIA:
        raise ValueError(f"unknown criterion {criterion!r}: choose from {', '.join(CRITERIA)}")
    asked = k if isinstance(k, Iterable) and not isinstance(k, numbers.Integral) else [k]
    ks = sorted({limits.count("k", one, "components") for one in asked})
    names = (
        [families]
        if isinstance(families, str)
        else list(FAMILIES if families is None else families)
    )
    names = list({family_code(name): name for name in names}.values())
    if not ks or not names:
        raise ValueError("select needs at least one k and one family")
    budget, seed = Budget(max_passes, tol), limits.count("seed", seed, least=0)
    data = x if isinstance(x, checks.Dataset) else checks.load(x, columns, drop, weights)
    if data.values.shape[1] == 1:
        names = _one_of_each_volume(names, prior is not None)
    sample = sampling.draw(data, SAMPLE_ROWS)
    table, weight = Table(sample.x, data.table.columns), sample.counts(data)
    folds = Folds(sample, table, weight, ks[0], seed) if criterion == "cv" else None
    settings = "select", ks, names, seed, budget, prior, str(dtype)
    saved = None if checkpoint is None else Checkpoint(checkpoint, data, settings)
    grid = partial(
        fit_grid, ks=ks, families=names, budget=budget, seed=seed, prior=prior, dtype=dtype,
        lenient=criterion in ("aic", "cv"),
    )  # fmt: skip
    notes: list[str] = []
    with Progress(progress) as shown:
        fits = grid(data, watch=Watch(shown, saved))
        slots = max(fit.k for fit in fits)
        scores = {
            "bic": [fit.bic for fit in fits],
            "aic": [fit.aic for fit in fits],
            "icl": [fit.bic - 2 * weight @ row_scores(fit, table, slots)[:, 1] for fit in fits],
        }
        if folds and all(fit.status != "interrupted" for fit in fits):
            refit = partial(grid, watch=Watch(shown))
            try:
                scores["cv"], notes = folds.judge(fits, refit)
            except KeyboardInterrupt:
                fits = [replace(fit, status="interrupted") for fit in fits]
    criterion = criterion if criterion in scores else "bic"
    best = with_unseen_noted(best_of(fits, scores[criterion], criterion), data)
    if beyond := [one for one in ks if one > max(slots, len(sample.x))]:
        notes += [
            f"K of {beyond[0]} or more was not tried: there are {len(sample.x)} distinct rows."
        ]
    best = replace(best, notes=(*best.notes, *notes))
    return Selection(best, tuple(fits), criterion, scores)


def _one_of_each_volume(names: list[str], prior: bool) -> list[str]:
    """In one dimension only volume can vary, though a prior counts a shared covariance once."""
    kinds: dict[tuple[bool, bool], str] = {}
    for name in names:
        row = family_named(name)
        kinds.setdefault((bool(row.equal_volume), prior and row.layout == "shared"), name)
    return list(kinds.values())
