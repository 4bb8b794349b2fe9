"""Hosseini and Sra (2015): Riemannian L-BFGS matches or beats EM, where L-BFGS on Cholesky
factors does not."""

from itertools import product

import jax
import pandas as pd
from jax.flatten_util import ravel_pytree

import gmm_jax as gj
from experiments.command import Options, canvas, main
from experiments.generated import TINY, separated
from experiments.who_wins import against_em


class PlainCholesky(gj.solvers.LBFGS):
    """L-BFGS on the factors as they are. The package's `lbfgs` whitens them by the start."""

    name = "cholesky"

    def params(self, model: gj.Model, point: jax.Array) -> gj.Params:
        start, unravel = ravel_pytree(model.start)
        return unravel(start + point)

    def measure(
        self, model: gj.Model, point: jax.Array, stats: gj.Stats
    ) -> tuple[jax.Array, jax.Array]:
        gradient = jax.grad(lambda p: model.surrogate(self.params(model, p), stats))(point)
        return model.objective(stats), gradient


RIVALS = {"riemannian": "riemannian", "cholesky": PlainCholesky(), "lbfgs": "lbfgs"}


def hosseini_sra(options: Options) -> None:
    shape, grid = (
        (TINY, [(2.5,), (10,)]) if options.quick else ((4000, 5, 10), [(1, 2.5, 5), (1, 10)])
    )
    problems = {
        f"separation {s}, eccentricity {e}": (separated(*shape, s, e, options.seed), shape[1])
        for s, e in product(*grid)
    } | options.files({"ccpp": 10, "magic04": 5})
    rows, passes = {}, {}
    for name, (x, k) in problems.items():
        study = options.compare(x, k, seeds=12, max_passes=1500, solvers={"em": "em", **RIVALS})
        passes[name] = study.summary.set_index("solver")["passes"]
        rows[name] = {rival: against_em(study, rival)["outcome"] for rival in RIVALS}
    outcomes, costs = pd.DataFrame(rows).T, pd.DataFrame(passes).T
    table = pd.concat({"median passes to stop": costs, "against EM": outcomes}, axis=1)
    options.table("hosseini_sra", "L-BFGS in three sets of coordinates", table)

    wins, losses = (outcomes.isin(o).sum() for o in (["sooner", "higher"], ["later", "lower"]))
    for rival in RIVALS:
        print(f"{rival} beat EM on {wins[rival]} of {len(rows)} problems and lost {losses[rival]}.")
    parts = {
        "Riemannian L-BFGS matches or beats EM on most": losses["riemannian"] < len(rows) / 2,
        "it does so on all": losses["riemannian"] == 0,
        "plain Cholesky factors lose to EM more often": losses["cholesky"] > losses["riemannian"],
    }
    for part, held in parts.items():
        print(f"That {part}: {'held' if held else 'did not hold'}.")

    figure, ax = canvas(9, 4)
    for (solver, values), marker in zip(costs.items(), "o^sD", strict=True):
        ax.semilogx(values, costs.index, marker, label=solver, markersize=9, mfc="none", mew=2)
    ax.set(xlabel="median passes to stop", ylim=(len(costs) - 0.5, -0.5))
    ax.grid(color="#ececec")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    options.figure("hosseini_sra", figure)


if __name__ == "__main__":
    main(__doc__, hosseini_sra, data=True)
