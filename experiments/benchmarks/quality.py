"""How good an answer each fitter reaches, and how soon."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.mixture import GaussianMixture

import gmm_jax as gj
from experiments.benchmarks.harness import (
    Matrix,
    Options,
    clock,
    clusters,
    geometric_mean,
    race,
    show,
)
from experiments.benchmarks.peers import converged_score, rscript, sklearn_model

LABELLED = ("s1", "s3", "a1", "a3", "unbalance", "crabs")


def _labelled(options: Options) -> Iterator[tuple[str, Matrix, np.ndarray]]:
    """The folder's sets, whose text columns are the labels, then generated ones."""
    for name in LABELLED:
        if path := options.file(name):
            frame = pd.read_csv(path)
            if not (texts := frame.select_dtypes(exclude="number").columns.tolist()):
                raise SystemExit(f"{path} needs its labels in a column of text, such as c1, c2.")
            yield name, gj.read_table(path).values, frame.groupby(texts).ngroup().to_numpy()
    rng = np.random.default_rng(2027)
    for rows, dims, k in (
        [(600, 2, 4)] if options.quick else [(6000, 2, 25), (5000, 3, 14), (5000, 8, 12)]
    ):
        labels = rng.choice(k, rows, p=rng.dirichlet(np.full(k, 4)))
        shapes = rng.normal(size=(k, dims, dims)) / dims**0.5
        centres = rng.normal(size=(k, dims)) * 2 * k ** (1 / dims)
        x = centres[labels] + np.einsum("nij,nj->ni", shapes[labels], rng.normal(size=(rows, dims)))
        yield f"generated, D = {dims}", x, labels


def _optimum(name: str, x: Matrix, labels: np.ndarray, options: Options) -> dict[str, Any]:
    k, count = int(labels.max()) + 1, 2 if options.quick else 20
    parts = [x[labels == j] for j in range(k)]
    start = gj.Params.from_moments(
        np.bincount(labels), [p.mean(0) for p in parts], [np.cov(p.T) for p in parts]
    )
    target = sklearn_model(start, tol=1e-8, max_iter=5000).fit(x).score(x) - 1e-3
    ours, theirs = [], []

    def our_fits() -> None:
        ours[:] = [gj.fit(x, k, seed=seed).log_likelihood / len(x) for seed in range(count)]

    def their_fits() -> None:
        theirs[:] = [GaussianMixture(k, n_init=10, random_state=s).fit(x) for s in range(count)]

    times = race(our_fits, their_fits, options)
    ends = ours, [converged_score(model, x) for model in theirs]
    reached = [f"{sum(score >= target for score in scores)} of {count}" for scores in ends]
    return {
        "data": name, "K": k, "gmm-jax": reached[0], "scikit-learn": reached[1],
        "gmm-jax s": times["gmm-jax s"] / count, "peer s": times["peer s"] / count, "×": times["×"],
    }  # fmt: skip


def optima(options: Options) -> None:
    title = "Seeds that reach the labels' optimum: the default fit, and scikit-learn with n_init=10"
    show(title, (_optimum(*case, options) for case in _labelled(options)))


def _small(name: str, x: Matrix, k: int, options: Options) -> dict[str, Any]:
    row: dict[str, Any] = {"data": name, "rows": len(x), "K": k}
    ours = np.mean([gj.fit(x, k, seed=seed).log_likelihood / len(x) for seed in range(10)])
    for peer, starts in ("default", 1), ("n_init=10", 10):
        models = [GaussianMixture(k, n_init=starts, random_state=seed) for seed in range(10)]
        times = race(partial(gj.fit, x, k), partial(models[0].fit, x), options)
        lead = ours - np.mean([model.fit(x).score(x) for model in models])
        row.setdefault("gmm-jax ms", 1e3 * times["gmm-jax s"])
        row |= {f"× {peer}": times["×"], f"lead on {peer}": f"{lead:+.4f}"}
    return row


def small(options: Options) -> None:
    cases = [(n, gj.read_table(gj.dataset(n)).values, k) for n, k in [("faithful", 2), ("iris", 3)]]
    shapes = {"crabs": (200, 5, 4), "winequality-red": (1599, 12, 3), "ccpp": (9568, 5, 6)}
    cases += [(*options.table(name, *shape), shape[-1]) for name, shape in shapes.items()]
    title = "The default fit on small tables, and its lead on scikit-learn in log-likelihood a row"
    show(title, (_small(*case, options) for case in cases[: 1 if options.quick else None]))


def _passes_to_settle(fit: gj.Fit, level: float) -> int:
    return max(int(fit.trace.passes[np.argmax(fit.trace.objective >= level - 1e-6)]), 1)


def _convergence(name: str, x: Matrix, k: int, options: Options) -> dict[str, Any]:
    passes, gains, same = [], [], 0
    for seed in range(1 if options.quick else 5):
        start = gj.fit(x, k, solver="em", init="kmeans++", seed=seed, max_passes=0, tol=0).params
        em, default = (gj.fit(x, k, solver=s, init=start, max_passes=20_000) for s in ("em", None))
        ends = [fit.trace.objective[-1] for fit in (em, default)]
        passes.append(
            [_passes_to_settle(fit, end) for fit, end in zip((em, default), ends, strict=True)]
        )
        same += abs(ends[0] - ends[1]) < 1e-4
        # Both are timed to the lower of the two ends. scikit-learn's steps are EM's, so it is
        # timed for 30 of them and scaled up.
        steps = [_passes_to_settle(fit, min(ends)) for fit in (em, default)]
        ours = partial(gj.fit, x, k, init=start, max_passes=steps[1], tol=0)
        times = race(ours, partial(sklearn_model(start, max_iter=30).fit, x), options)
        gains.append(times["×"] * steps[0] / 31)
    em, default = (geometric_mean(column) for column in zip(*passes, strict=True))
    return {
        "data": name, "K": k, "EM passes": em, "default passes": default, "fewer ×": em / default,
        "same optimum": f"{same} of {len(passes)}", "× scikit-learn": geometric_mean(gains),
    }  # fmt: skip


def convergence(options: Options) -> None:
    cases = [("heavy overlap", clusters(2000 if options.quick else 20_000, 4, 4, apart=0.7)[0], 4)]
    if not options.quick:
        cases += [
            (*options.table("s3", 5000, 2, 15, 4), 15),
            (*options.table("ccpp", 9568, 5, 10), 10),
        ]
    rows = show(
        "From k-means++ starts to within 1e-6 a row", (_convergence(*c, options) for c in cases)
    )
    fewer, faster = (
        geometric_mean(row[name] for row in rows) for name in ("fewer ×", "× scikit-learn")
    )
    print(f"\nGeometric means: {fewer:.1f}× fewer passes than EM, {faster:.0f}× scikit-learn.")


def _selection(name: str, x: Matrix) -> dict[str, Any]:
    first, found = clock(partial(gj.select, x)), []
    seconds = clock(lambda: found.append(gj.select(x).best))
    row = {
        "data": name,
        "rows": len(x),
        "model": f"{found[0].family}, {found[0].k}",
        "BIC": f"{found[0].bic:.2f}",
    }
    try:
        theirs, bic = rscript(
            f"x <- matrix(take({x.size}), {len(x)}); set.seed(1); "
            "t <- system.time(m <- Mclust(x, verbose = FALSE)); cat(t[3], -m$bic)",
            x,
        )
    except ImportError:
        theirs = bic = float("nan")
    times = {"first call s": first, "gmm-jax s": seconds, "mclust s": theirs, "×": theirs / seconds}
    return row | {"mclust BIC": f"{bic:.2f}".replace("nan", "absent")} | times


def selection(options: Options) -> None:
    cases = [("one column", clusters(200, 1, 2)[0])]
    if not options.quick:
        cases = [(name, gj.read_table(gj.dataset(name)).values) for name in ("faithful", "iris")]
        cases += [options.table("crabs", 200, 5, 4), options.table("ccpp", 9568, 5, 10)]
        cases += [("generated", clusters(10_000, 4, 5, apart=2)[0])]
        cases += [(f"generated, D = {d}", clusters(250, d, 3, apart=1.5)[0]) for d in (13, 20)]
    show("Choosing among 14 families and K from 1 to 9", (_selection(*case) for case in cases))
