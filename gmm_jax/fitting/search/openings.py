"""The starts that a search tries."""

from collections.abc import Sequence

import numpy as np

from gmm_jax.core.params import Params
from gmm_jax.engine.runtime import pick, stack
from gmm_jax.fitting.problem import Problem

# Starts that settle soon, and those that find what k-means cannot but take longer.
QUICK, BOLD = ("kmeans++", "kmeans++"), ("sphered", "random-rows")
# Rows tried for each centre. A poor start costs far more than a careful one.
SEEDING_TRIES = 8
# Starts in each round.
CARELESS = 8


def fresh_starts(problem: Problem, seed: int, kinds: Sequence[str], first: int = 0) -> Params:
    """A start of each of ``kinds``, from the random streams that begin at ``first``."""
    kinds, dims = list(kinds), problem.dims
    if problem.ground.sample.labels is not None or dims > 256:
        kinds = [kind.replace("sphered", "random-rows") for kind in kinds]
    if "sphered" in kinds and dims > problem.k + 3 and problem.family.layout != "diagonal":
        kinds[kinds.index("sphered")] = "pursuit"
    made = []
    for kind in dict.fromkeys(kinds):
        runs = range(first, first := first + kinds.count(kind))
        # After whitening, k-means finds the telling direction only by degrees.
        rounds = int(np.clip(dims // 2, 2, 30)) if kind in ("sphered", "pursuit") else 2
        # Kurtosis stands out from chance only among about D² rows.
        rows = int(np.clip(2 * dims**2 * (kind == "pursuit"), 2048, 2**14))
        made.append(problem.starts(kind, seed, runs, rows, rounds, SEEDING_TRIES))
    return stack(made)


def careless_starts(problem: Problem, seed: int, round_: int) -> Params:
    """For more clusters than components. Which of them should share one is then a puzzle that no
    single move solves, and careful seeding gives the same answer every time."""
    first = 1000 + CARELESS * round_
    return problem.starts("kmeans++", seed, range(first, first + CARELESS), 2048, 2, tries=1)


def best_start(problem: Problem, seed: int) -> Params:
    """The best of three k-means starts, by the likelihood that their own groups would have."""
    points = fresh_starts(problem, seed, QUICK[:1] * (3 if problem.k > 1 else 1))
    heights = points.weights * (points.log_weights - np.log(points.widths).sum(-1))
    return pick(points, [heights.sum(-1).argmax()])
