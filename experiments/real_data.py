"""Every full-batch solver on real data, with a performance profile."""

import numpy as np
import pandas as pd
from scipy.stats import gmean

import gmm_jax as gj
from experiments.command import Options, canvas, main

SOLVERS = [name for name, one in gj.solvers.SOLVERS.items() if not getattr(one, "batch_size", 0)]
COMPONENTS = {
    "ccpp": 10, "magic04": 5, "winequality-red": 3,
    "s1": 15, "s3": 15, "a1": 20, "a3": 50, "unbalance": 8,
}  # fmt: skip


def real_data(options: Options) -> None:
    bundled = {name: (gj.dataset(name), 3) for name in ("faithful", "iris")}
    problems, solvers = options.files(COMPONENTS) or bundled, SOLVERS
    if options.quick:
        problems, solvers = dict(list(problems.items())[:1]), SOLVERS[:4]
    studies = {
        name: options.compare(path, k, seeds=8, max_passes=1000, solvers=solvers)
        for name, (path, k) in problems.items()
    }
    runs = pd.concat({name: study.runs for name, study in studies.items()}, names=["data", "run"])
    runs.to_csv(options.out / "real_data_runs.csv")

    def by_data(column: str, how: str) -> pd.DataFrame:
        return runs.groupby(["data", "solver"])[column].agg(how).unstack().loc[[*studies], solvers]

    options.table("real_data_passes", "Median passes to stop", by_data("passes", "median"))
    reached = by_data("passes_to_target", "count")
    options.table("real_data_reached", "Starts from which it ended level with the best", reached)
    options.table("real_data_overall", "Over all starts, against EM", _overall(runs, studies))
    if not options.quick:
        fits = {name: gj.fit(path, k, seed=options.seed) for name, (path, k) in problems.items()}
        table = pd.DataFrame({name: _search(fits[name], studies[name]) for name in fits}).T
        options.table("real_data_search", "Log-likelihood a row: plain runs and gj.fit", table)

    figure, ax = canvas(8, 4.4)
    gj.plots.profile(ax, gj.performance_profile(studies))
    ax.set(xlabel="passes, as a multiple of the fewest from that start")
    ax.get_legend().set(loc="upper left", bbox_to_anchor=(1, 1))
    options.figure("real_data", figure)


def _search(fit: gj.Fit, study: gj.Study) -> dict[str, object]:
    medians = study.summary.set_index("solver")["median"]
    totals = {
        "median em": medians["em"],
        "median adam": medians["adam"],
        "best run": study.best.log_likelihood,
        "gj.fit": fit.log_likelihood,
    }
    heights = {name: round(total / fit.rows, 4) for name, total in totals.items()}
    return {"K": fit.k, "starts": study.runs["start"].nunique(), **heights, "status": fit.status}


def _overall(runs: pd.DataFrame, studies: dict[str, gj.Study]) -> pd.DataFrame:
    """Ratios are geometric means. That of passes is over starts where the two ended level."""
    wide = runs.reset_index().pivot(index=["data", "seed"], columns="solver")
    heights = wide["objective"].where(wide["sound"], -np.inf)
    lead = heights.sub(heights["em"], axis=0)
    margin = next(iter(studies.values())).settings["margin"]
    level = lead.abs() <= margin
    saved = wide["passes"].rdiv(wide["passes"]["em"], axis=0).where(level)
    costs = pd.DataFrame([s.costs.set_index("solver")["seconds_a_pass"] for s in studies.values()])
    columns = {
        "higher": (lead > margin).sum(),
        "level": level.sum(),
        "lower": (lead < -margin).sum(),
        "unsound": (~wide["sound"]).sum(),
        "out of passes": (wide["status"] == "budget").sum(),
        "times fewer passes": saved.apply(gmean, nan_policy="omit"),
        "cost of a pass": costs.div(costs["em"], axis=0).apply(gmean),
    }
    return pd.DataFrame(columns).sort_values("times fewer passes", ascending=False).round(2)


if __name__ == "__main__":
    main(__doc__, real_data, data=True)
