"""Salakhutdinov, Roweis and Ghahramani (2003): EM is fast on separated clusters and slow on
overlapping ones, where conjugate gradient overtakes it."""

import pandas as pd

import gmm_jax as gj
from experiments.command import Options, canvas, main
from experiments.generated import TINY, separated
from experiments.who_wins import against_em


def salakhutdinov(options: Options) -> None:
    shape, separations = (
        (TINY, (1, 6)) if options.quick else ((3000, 2, 2), (1, 1.5, 2, 3, 4, 6, 8))
    )
    # The claim is about the rate of convergence, so it is judged close to the top.
    settings = {"init": "random-rows", "margin": 1e-6, "seeds": 16, "max_passes": 5000}
    studies, rows = {}, {}
    for separation in separations:
        x = separated(*shape, separation, 1, options.seed)
        studies[separation] = study = options.compare(
            x, shape[1], solvers=["em", "ecg"], **settings
        )
        passes = study.summary.set_index("solver")["passes"]
        rows[separation] = {**passes, **against_em(study, "ecg")}
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("separation")
    options.table("salakhutdinov", "Median passes to stop, and ecg against EM", table.round(2))

    close, far = table.iloc[0], table.iloc[-1]
    parts = {
        "EM needs ten times the passes on overlapping clusters": close.em >= 10 * far.em,
        "EM beats conjugate gradient on separated ones": far.outcome in ("later", "lower"),
        "conjugate gradient beats EM on overlapping ones": close.outcome in ("sooner", "higher"),
    }
    for part, held in parts.items():
        print(f"That {part}: {'held' if held else 'did not hold'}.")

    figure, (left, *others) = canvas(12, 3.6, 1, 3)
    table[["em", "ecg"]].plot(ax=left, logy=True, style=["o-", "s--"], color=["#0072b2", "#d55e00"])
    left.set_ylabel("median passes to converge")
    left.spines[["top", "right"]].set_visible(False)
    for ax, separation in zip(others, (separations[0], separations[-1]), strict=True):
        gj.plots.objective(ax, studies[separation], gap=True).set_title(f"Separation {separation}")
    options.figure("salakhutdinov", figure)


if __name__ == "__main__":
    main(__doc__, salakhutdinov)
