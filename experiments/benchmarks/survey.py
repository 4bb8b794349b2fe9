"""Every public way in, beside scikit-learn where it has the feature, at two sizes."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from sklearn import mixture

import gmm_jax as gj
from experiments.benchmarks.harness import Options, Work, clock, clusters, interleave, race, show
from experiments.benchmarks.peers import sklearn_model
from gmm_jax.cli import main
from gmm_jax.estimator import GaussianMixture

Case = tuple[str, Work, Work | None]


def _fits(rows: int) -> Iterator[Case]:
    def default(name: str, x: Any, k: int, family: str = "full") -> Case:
        peer = mixture.GaussianMixture(k, covariance_type=family, random_state=0)
        return f"fit, {name}", partial(gj.fit, x, k, family=family), partial(peer.fit, x)

    x, start = clusters(rows, 7, 5, apart=1.5)
    yield default("7 columns", x, 5)
    alike = mixture.GaussianMixture(5, random_state=0, tol=1e-9, max_iter=2000)
    one = partial(gj.fit, x, 5, init="kmeans++")
    yield "fit, one start, beside the peer at our tolerance", one, partial(alike.fit, x)
    ten = mixture.GaussianMixture(5, random_state=0, n_init=10)
    yield "fit, beside the peer with n_init=10", partial(gj.fit, x, 5), partial(ten.fit, x)
    yield default("float32", x.astype("f4"), 5)
    yield default("data frame", pd.DataFrame(x).add_prefix("c"), 5)
    yield default("one column", clusters(rows, 1, 3)[0], 3)
    yield default("47 columns", clusters(rows, 47, 3, apart=0.5)[0], 3)
    yield default("K = 61", clusters(rows, 3, 61, apart=10)[0], 61)
    for family in "tied", "diag", "spherical":
        yield default(family, x, 5, family)
    yield (
        "estimator fit",
        partial(GaussianMixture(5).fit, x),
        partial(mixture.GaussianMixture(5, random_state=0).fit, x),
    )
    bayes = mixture.BayesianGaussianMixture(n_components=8, random_state=0)
    yield (
        "variational Bayes",
        partial(gj.fit, x, 8, prior=gj.Prior(variational=True)),
        partial(bayes.fit, x),
    )

    steps = partial(gj.fit, k=5, init=start, max_passes=20, tol=0)
    yield (
        "20 steps, em",
        partial(steps, x, solver="em"),
        partial(sklearn_model(start, max_iter=20).fit, x),
    )
    for solver in sorted(set(gj.solvers.SOLVERS) - {"em"}):
        yield f"20 passes, {solver}", partial(steps, x, solver=solver), None
    for family in "VEI", "VEE", "VVE", "VEV":
        yield f"20 passes, {family}", partial(steps, x, family=family), None
    gaps = np.where(np.random.default_rng(0).random(x.shape) < 0.05, np.nan, x)
    yield "20 passes, 5% of cells missing", partial(steps, gaps), None
    yield "20 passes, weights", partial(steps, x, weights=1 + np.arange(rows) % 3), None
    yield "20 passes, labels", partial(steps, x, labels=np.where(np.arange(rows) % 50, -1, 0)), None
    yield "20 passes, prior", partial(steps, x, prior=gj.Prior()), None
    yield "20 passes, fixed means", partial(steps, x, fixed="means"), None
    fit = gj.fit(x, 5)
    yield "impute", partial(fit.impute, gaps), None
    yield "bootstrap, 20 replicates", partial(gj.bootstrap, fit, x, replicates=20), None
    yield "partial_fit", partial(GaussianMixture(5).partial_fit, x), None


def _uses(rows: int) -> Iterator[Case]:
    for dims, k in (2, 3), (7, 5), (16, 32):
        x, start = clusters(rows, dims, k)
        fit = gj.fit(x[:5000], k, solver="em", init=start, max_passes=3)
        peer = sklearn_model(start, max_iter=3, reg_covar=1e-6).fit(x[:5000])
        for method in "predict", "predict_proba", "score_samples":
            yield (
                f"{method}, D = {dims}, K = {k}",
                *(partial(getattr(m, method), x) for m in (fit, peer)),
            )
    yield "sample", partial(fit.sample, rows), partial(peer.sample, rows)
    ours = GaussianMixture(k, means_init=start.means, max_iter=3).fit(x[:5000])
    yield "estimator predict", partial(ours.predict, x), partial(peer.predict, x)
    yield "log_prob", partial(gj.log_prob, fit.params, x), partial(peer.score_samples, x)
    yield "e_step and m_step", lambda: gj.m_step(gj.e_step(fit.params, x)), None
    on_device = jax.device_put((fit.params, x))
    yield (
        "gradient of log_likelihood",
        lambda: jax.block_until_ready(jax.grad(gj.log_likelihood)(*on_device)),
        None,
    )
    yield "condition", partial(gj.condition, fit.params, [0, 3], [1.0, 2.0]), None


def _commands(rows: int) -> Iterator[Case]:
    def command(*arguments: Any) -> Work:
        def run() -> None:
            with (
                contextlib.redirect_stdout(io.StringIO()),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                if main([str(a) for a in arguments]):
                    raise RuntimeError(f"gmm-jax {arguments[0]} failed")

        return run

    with tempfile.TemporaryDirectory() as folder:
        table, model, out = (Path(folder) / name for name in ("in.csv", "model.gmm", "out.csv"))
        pd.DataFrame(clusters(rows, 7, 5)[0]).add_prefix("c").to_csv(table, index=False)
        peer = mixture.GaussianMixture(5, random_state=0)

        def label() -> None:
            frame = pd.read_csv(table)
            added = np.c_[peer.predict(frame), peer.predict_proba(frame), peer.score_samples(frame)]
            frame.join(pd.DataFrame(added)).to_csv(out, index=False)

        yield "read_table", partial(gj.read_table, table), partial(pd.read_csv, table)
        yield (
            "command fit",
            command("fit", table, "-k", 5, "--save", model),
            lambda: peer.fit(pd.read_csv(table)),
        )
        yield "command predict", command("predict", model, table, "--out", out), label
        yield (
            "command sample",
            command("sample", model, "-n", rows, "--out", out),
            lambda: pd.DataFrame(peer.sample(rows)[0]).to_csv(out),
        )


def _measure(ours: Work, theirs: Work | None, options: Options, cold: bool) -> dict[str, float]:
    if cold:
        jax.clear_caches()
    if theirs is not None:
        return race(ours, theirs, options)
    return {
        "first call s": clock(ours),
        "gmm-jax s": interleave({"ours": partial(clock, ours)}, 3)["ours"],
        "×": float("inf"),
    }


def survey(options: Options) -> None:
    rows = []
    for cases, size in (
        [(_uses, 500)]
        if options.quick
        else [(_fits, 10_007), (_uses, 100_003), (_commands, 20_011)]
    ):
        small = [(name, _measure(*work, options, cold=True)) for name, *work in cases(size)]
        large = (
            small
            if options.quick
            else [(name, _measure(*work, options, cold=False)) for name, *work in cases(10 * size)]
        )
        for (name, a), (_, b) in zip(small, large, strict=True):
            times = {
                "first call s": a["first call s"],
                "later ms": 1e3 * a["gmm-jax s"],
                "× peer": a["×"],
            }
            grown = {"10× rows ms": 1e3 * b["gmm-jax s"], "× peer there": b["×"]}
            rows.append({"work": name, "rows": size} | times | grown)
    rows.sort(key=lambda row: min(row["× peer"], row["× peer there"]))
    show(
        "Survey, widest gap first",
        ({k: "–" if v == float("inf") else v for k, v in row.items()} for row in rows),
    )
