"""`compare`: which solver wins on this data, by how much, and is the difference real?"""

__lazy_modules__ = ["gmm_jax.selection"]

import os
from pathlib import Path
from typing import Any

from gmm_jax.comparison import entrants
from gmm_jax.comparison.arena import Arena
from gmm_jax.comparison.contest import Contest
from gmm_jax.comparison.provenance import settings_of
from gmm_jax.comparison.study import Study
from gmm_jax.core.families import family_named
from gmm_jax.core.params import Params
from gmm_jax.data import limits
from gmm_jax.data.checks import Dataset, load
from gmm_jax.engine.checkpoint import Checkpoint
from gmm_jax.engine.driver import Watch
from gmm_jax.engine.progress import Progress
from gmm_jax.engine.runtime import widest
from gmm_jax.engine.tasks import Budget
from gmm_jax.fitting import options
from gmm_jax.fitting.fit import check_init
from gmm_jax.fitting.ground import check_size
from gmm_jax.fitting.problem import Problem
from gmm_jax.selection import select


def compare(
    x: Any,
    k: int | None = None,
    *,
    solvers: Any = ("em", "adam", "lbfgs"),
    seeds: int = 32,
    seed: int = 0,
    init: Any = "kmeans++",
    family: str = "full",
    max_passes: int = 2000,
    tol: float = 1e-6,
    margin: float = 1e-4,
    held_out: float = 0.25,
    weights: Any = None,
    labels: Any = None,
    fixed: Any = None,
    prior: options.Prior | None = None,
    columns: Any = None,
    drop: Any = None,
    dtype: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Study:
    """Run every solver from the same ``seeds`` starts, and test who wins.

    ``solvers`` lists names, optax optimisers, functions of a learning rate or solvers of your own,
    or maps names to them. ``init`` is a kind of start, or `Params` (one run each, whatever
    ``seeds`` is). Objectives within ``margin`` a row are level. Separate fits leave out the share
    ``held_out`` of the rows, and 0 skips them. Without ``k``, BIC chooses it. Other options are
    those of `fit`. Ctrl-C returns the runs made so far.
    """
    budget, seed = Budget(max_passes, tol), limits.count("seed", seed, least=0)
    margin = limits.number("margin", margin, strictly=True)
    if (held_out := limits.number("held_out", held_out)) >= 1:
        raise ValueError(f"held_out is a share of the rows, so it must be under 1, not {held_out}")
    named, row = entrants.named(solvers), family_named(family)
    init = "kmeans++" if init is None else [init] if isinstance(init, Params) else init
    if given := check_init(init, fixed):
        first: Any = init[0]
        seeds, k = len(init), len(first.logits) if k is None else k
    seeds = limits.count("seeds", seeds, "seeds")

    data = x if isinstance(x, Dataset) else load(x, columns, drop, weights, labels)
    # Telling ties apart takes all the precision there is.
    dtype, notes = widest() if dtype is None else dtype, []
    if k is None:
        check_size(data, 1, row, seeds * len(named), max_passes)
        chosen = select(
            data, families=[family], seed=seed, prior=prior, dtype=dtype, progress=progress
        ).best
        if chosen.status == "interrupted":
            raise KeyboardInterrupt
        k, notes = chosen.k, [f"No number of components was given. {chosen.notes[-1]}"]
    k = limits.count("k", k, "components")
    check_size(data, k, row, seeds * len(named), max_passes)
    model = {"family": family, "dtype": dtype, "prior": prior, "fixed": fixed}
    problem = Problem.of(data, k, **model)
    for solver in named.values():
        problem.check_solver(solver)

    job = k, str(model), list(named.items()), init, seeds, seed, budget, margin, held_out
    saved = None if checkpoint is None else Checkpoint(checkpoint, data, job)
    with Progress(progress) as shown:
        watch = Watch(shown, saved)
        arena = Arena(problem, problem.schedule(seeds), budget, init, seed, margin, watch)
        contest = Contest(arena, named, seeds, notes)
        contest.hold(held_out, model)
    typed = dict(columns=columns, drop=drop, weights=weights, labels=labels, fixed=fixed, init=init)
    settings = settings_of(arena, named, seeds, held_out, typed)
    # Kept so that a report is never written over its own data.
    settings["path"] = os.path.abspath(Path(x).expanduser()) if isinstance(x, str | Path) else None
    return contest.study(settings, ordered=not given)
