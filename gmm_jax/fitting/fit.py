"""`fit`: one mixture, as good as we can find."""

import os
from dataclasses import replace
from typing import Any

from gmm_jax import solvers
from gmm_jax.core.params import Params
from gmm_jax.data import limits
from gmm_jax.data.checks import Dataset, load
from gmm_jax.engine.checkpoint import Checkpoint
from gmm_jax.engine.driver import Watch
from gmm_jax.engine.progress import Progress
from gmm_jax.engine.runtime import precision
from gmm_jax.engine.tasks import Budget
from gmm_jax.fitting import starts
from gmm_jax.fitting.endings import to_fit
from gmm_jax.fitting.finishing import finish, search_and_finish
from gmm_jax.fitting.options import Prior
from gmm_jax.fitting.problem import Problem
from gmm_jax.fitting.result import Fit
from gmm_jax.fitting.search.choice import USUAL_KS, best_of, fit_grid
from gmm_jax.fitting.unseen import with_unseen_noted


def fit(
    x: Any,
    k: int | None = None,
    *,
    family: str = "full",
    solver: Any = None,
    init: Any = None,
    seeds: int = 1,
    seed: int = 0,
    max_passes: int = 2000,
    tol: float = 1e-6,
    weights: Any = None,
    labels: Any = None,
    fixed: Any = None,
    prior: Prior | None = None,
    ridge: float | None = None,
    columns: Any = None,
    drop: Any = None,
    dtype: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit a mixture of ``k`` Gaussians to an array, a data frame, a file or batches.

    Without ``k``, BIC chooses it. By default it searches past local optima. With ``init`` there
    is no search: it takes the best of plain runs, from `Params`, a list of them, or ``seeds``
    starts of the kind "kmeans++", "random-rows" or "random-responsibilities". ``tol=0`` runs all
    of ``max_passes``.
    The reference page describes every option.
    """
    budget, seed = Budget(max_passes, tol), limits.count("seed", seed, least=0)
    seeds = limits.count("seeds", seeds, "seeds")
    solver = solver if solver is not None else "em" if ridge is not None else solvers.DEFAULT
    name, solver = solvers.name_of(solver), solvers.resolve(solver)
    given = check_init(init, fixed)
    if seeds > 1 and not isinstance(init, str):
        raise ValueError("seeds= counts starts of one kind, so it needs init='kmeans++' or another")

    data = x if isinstance(x, Dataset) else load(x, columns, drop, weights, labels)
    notes: tuple[str, ...] = ()
    if k is None and given:
        k = len((init if isinstance(init, Params) else init[0]).logits)
    elif k is None:
        if ridge is not None:
            raise ValueError("ridge= cannot be combined with choosing K, so give k")
        with Progress(progress) as shown:
            fits = fit_grid(
                data, USUAL_KS, [family], Budget(), seed, Watch(shown), prior=prior, dtype=dtype
            )
        chosen = best_of(fits, [one.bic for one in fits], "bic")
        plain = init is None and name == solvers.DEFAULT and budget == Budget() and not checkpoint
        if plain or chosen.status == "interrupted":
            return with_unseen_noted(chosen, data)
        k, notes = chosen.k, chosen.notes[-1:]
    problem = Problem.of(
        data, k, family, dtype=dtype, prior=prior, fixed=fixed, ridge=ridge,
        runs=seeds if init is not None else 4, needs_starts=not given,
    )  # fmt: skip
    problem.check_solver(solver)
    settings = k, family, name, solver, init, seeds, seed, budget, fixed, prior, ridge, str(dtype)
    saved = None if checkpoint is None else Checkpoint(checkpoint, data, settings)
    usual = solver is solvers.SOLVERS[solvers.DEFAULT] and init is None and saved is None
    if usual and k == 1 and not data.absent.any():
        # It would end within its first steps, which are EM's, and EM has less to compile.
        solver = solvers.EM()
    with Progress(progress) as shown, precision():
        watch = Watch(shown, saved)
        if init is None:
            result = search_and_finish(problem, solver, name, budget, seed, watch)
        else:
            points = problem.given(init) if given else problem.starts(init, seed, range(seeds))
            outcome, repaired = finish(problem, solver, points, budget, seed, watch)
            result = to_fit(problem, outcome, 0, name, ordered=not given)
            if repaired:
                notes += (
                    "A component was empty or a duplicate, and was moved to where it is of use.",
                )
    return with_unseen_noted(replace(result, notes=result.notes + notes), data)


def check_init(init: Any, fixed: Any) -> bool:
    """Whether ``init`` gives parameters, rather than a kind of start."""
    several = init if isinstance(init, list | tuple) else [init]
    if several and all(isinstance(params, Params) for params in several):
        return True
    if not (init is None or (isinstance(init, str) and init in starts.KINDS)):
        raise ValueError(
            f"init must be Params, a list of them, or one of {', '.join(starts.KINDS)}"
        )
    if fixed is not None:
        raise ValueError("fixed= holds parameters at their starting values, so needs init=Params")
    return False
