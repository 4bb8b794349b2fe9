"""Fit a grid of models, over K and families, in few programs.

Components are padded to the largest K, and families that share an estimator share a batch, so
all 14 families at every K compile four programs.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gmm_jax.core.families import family_named
from gmm_jax.data.checks import Dataset
from gmm_jax.engine.driver import Watch
from gmm_jax.engine.runtime import precision, widest
from gmm_jax.engine.tasks import Budget
from gmm_jax.fitting.ground import check_size
from gmm_jax.fitting.problem import Problem
from gmm_jax.fitting.result import Fit
from gmm_jax.fitting.search.grid import Grid

USUAL_KS = range(1, 10)


def _problems(
    data: Dataset, ks: Sequence[int], families: Sequence[str], **options: Any
) -> list[Problem]:
    """A problem for each family and each K that the distinct rows allow."""
    grounds: dict[Any, Problem] = {}
    problems = []
    for name in families:
        row = family_named(name)
        check_size(data, max(ks), row, runs=4 * len(ks))
        if (
            key := (row.layout == "diagonal", row.scales_columns, bool(row.spherical))
        ) not in grounds:
            grounds[key] = Problem.of(data, min(ks), name, **options)
        most = len(grounds[key].ground.sample.x) if options["prior"] is None else max(ks)
        possible = [k for k in ks if k <= most]
        # A prior counts a shared covariance once, so the tied family then keeps its own layout.
        general = len(families) > 1 and options["prior"] is None
        base = replace(grounds[key], family_name=name, slots=max(possible), general=general)
        problems += [replace(base, k=k) for k in possible]
    return problems


@precision()
def fit_grid(
    data: Dataset, ks: Sequence[int], families: Sequence[str], budget: Budget, seed: int,
    watch: Watch, *, prior: Any = None, dtype: Any = None, lenient: bool = False,
) -> list[Fit]:  # fmt: skip
    """The best fit found for each family and K, in that order.

    The search favours models that could win by BIC, or by AIC if ``lenient``.
    """
    if data.labels is not None:
        raise ValueError("known labels fix what each component is, so give k with them")
    if getattr(prior, "variational", False):
        raise ValueError("variational Bayes chooses its own components: give it a generous k")
    # Criteria differ by a few nats in all, which float32 cannot resolve on many rows.
    dtype = widest() if dtype is None else dtype
    problems = _problems(data, sorted(ks), families, prior=prior, dtype=dtype)
    grid = Grid(problems, seed, watch, lenient)
    grid.compile()
    watch.progress.stage = "trying models"
    try:
        grid.begin()
        for _ in range(2):
            grid.borrow()
            grid.contend()
        grid.outgrow()
        grid.revive()
        watch.progress.stage = "converging models"
        return grid.converge(budget)
    except KeyboardInterrupt:
        if grid.interrupted or not any(grid.best):
            raise
        grid.interrupted = True
        return grid.converge(budget)


def best_of(fits: Sequence[Fit], scores: Sequence[float], criterion: str) -> Fit:
    """The sound fit with the lowest score, with a note on how it was chosen."""
    unusable = [not (fit.sound and np.isfinite(s)) for fit, s in zip(fits, scores, strict=True)]
    # Rounded, so that among equivalent models the first listed wins.
    best = fits[np.lexsort((np.round(scores, 4), np.array(unusable)))[0]]
    ks = [fit.k for fit in fits]
    note = f"Chose K = {best.k} ({best.family}) by {criterion.upper()}"
    note += f", from K = {min(ks)} to {max(ks)}."
    if best.k == max(ks) > min(ks):
        note += " That is the largest tried, so a larger K may be better."
    larger = [fit for fit in fits if fit.family == best.family and fit.k > best.k]
    if best.sound and larger and larger[0].status == "degenerate":
        note += f" K = {larger[0].k} was ruled out, and may be the better. {larger[0].notes[-1]}"
    alike = [fit for fit in fits if fit.k == best.k]
    lost = [fit for fit in alike if fit.status == "degenerate"]
    if best.sound and 2 * len(lost) >= len(alike) and lost[-1].notes[-1] not in note:
        note += (
            f" At this K, {len(lost)} of {len(alike)} families were ruled out. {lost[-1].notes[-1]}"
        )
    if any(fit.status == "interrupted" for fit in fits):
        best, note = replace(best, status="interrupted"), f"{note} Not every model was finished."
    return replace(best, notes=(*best.notes, note))
