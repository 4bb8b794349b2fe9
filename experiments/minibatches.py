"""Solvers on minibatches against those on all the rows, when only a few passes are allowed."""

import numpy as np
import pandas as pd

import gmm_jax as gj
from experiments.command import Options, canvas, main
from experiments.generated import TINY, separated

SOLVERS = ["em", "minibatch", "stepwise", "qn2"]
PASSES = [1, 3, 10, 30, 60]


def minibatches(options: Options) -> None:
    rows, k, dims = TINY if options.quick else (20_000, 8, 4)
    problems = options.files({"ccpp": 10, "magic04": 5})
    problems = problems or {"generated": (separated(rows, k, dims, 2.5, 2, options.seed), k)}
    figure, axes = canvas(5.5 * len(problems), 3.8, 1, len(problems), squeeze=False)
    gaps = {}
    for ax, (name, (x, k)) in zip(axes.flat, problems.items(), strict=True):
        study = options.compare(x, k, seeds=8, max_passes=PASSES[-1], solvers=SOLVERS)
        gj.plots.objective(ax, study, gap=True).set_title(f"{name}, K = {k}")
        top = study.runs.groupby("seed")["objective"].max().to_numpy()
        for solver, trace in study.traces.items():
            heights = [np.where(trace.passes <= n, trace.objective, -np.inf).max(1) for n in PASSES]
            gaps[name, solver] = np.median(top - heights, axis=1)
    table = pd.DataFrame(gaps, pd.Index(PASSES, name="passes")).T.round(4)
    options.table("minibatches", "Median distance a row below the start's best", table)
    options.figure("minibatches", figure)


if __name__ == "__main__":
    main(__doc__, minibatches, data=True)
