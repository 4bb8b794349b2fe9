"""Many runs at once, against a loop."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import gmm_jax as gj
from experiments.benchmarks.harness import Matrix, Options, clock, clusters, race, show
from experiments.benchmarks.peers import converged_score, sklearn_model


def _from_rows(x: Matrix, k: int, seed: int) -> gj.Params:
    means = x[np.random.default_rng(seed).choice(len(x), k, replace=False)]
    return gj.Params.from_moments(np.full(k, 1 / k), means, [np.cov(x.T)] * k)


def _loop(x: Matrix, starts: list[gj.Params], passes: int) -> None:
    for start in starts:
        sklearn_model(start, max_iter=passes).fit(x)


def seeds(options: Options) -> None:
    def rows() -> Iterator[dict[str, Any]]:
        faithful = "faithful", gj.read_table(gj.dataset("faithful")).values
        cases = [(*faithful, 2, 256), (*options.table("ccpp", 9568, 5, 10), 10, 32)]
        for name, x, k, count in [(*faithful, 2, 4)] if options.quick else cases:
            starts = [_from_rows(x, k, seed) for seed in range(count)]
            ours = partial(gj.fit, x, k, solver="em", init=starts, max_passes=100, tol=0)
            yield {"data": name, "K": k, "seeds": count} | race(
                ours, partial(_loop, x, starts, 100), options
            )

    show("100 EM iterations from each of many starts, against a scikit-learn loop", rows())


def _groups(count: int, rows: int, dims: int, k: int, options: Options) -> dict[str, Any]:
    from sklearn.mixture import GaussianMixture

    sizes = np.random.default_rng(0).integers(2 * rows // 5, 8 * rows // 5, count)
    parts = [clusters(size, dims, k, seed=i)[0] for i, size in enumerate(sizes)]
    x, by, found = np.concatenate(parts), np.arange(count).repeat(sizes), {}

    def ours() -> None:
        found["ours"] = gj.fit_groups(x, k, by)

    def theirs() -> None:
        found["theirs"] = [GaussianMixture(k, random_state=0).fit(part) for part in parts]

    times = race(ours, theirs, options)
    fits = zip(found["ours"].values(), found["theirs"], parts, strict=True)
    gap = np.array([a.log_likelihood / len(part) - converged_score(b, part) for a, b, part in fits])
    ends = {"higher": int((gap > 1e-3).sum()), "lower": int((gap < -1e-3).sum())}
    once = race(partial(gj.fit_groups, x, k, by, seeds=1), theirs, options)["×"]
    return (
        {"groups": count, "mean rows": rows, "D": dims, "K": k}
        | times
        | ends
        | {"× with seeds=1": once}
    )


def groups(options: Options) -> None:
    cases = [(1000, 125, 2, 2), (1000, 188, 3, 3), (1000, 188, 6, 3), (300, 500, 10, 5)]
    cases = [(10, 125, 2, 2)] if options.quick else cases
    show(
        "One mixture for each group, against a scikit-learn loop",
        (_groups(*c, options) for c in cases),
    )


def deadlock(options: Options) -> None:
    """The shape at which batched LAPACK calls hang jaxlib 0.10.2, and one that does use LAPACK."""

    def rows() -> Iterator[dict[str, Any]]:
        for dims in (16,) if options.quick else (16, 24):
            x, count = clusters(2000, dims, 16)[0], 8 if options.quick else 512
            run = partial(
                gj.fit, x, 16, solver="em", init="random-rows", seeds=count, max_passes=5, tol=0
            )
            times = [clock(partial(run, seed=seed)) for seed in range(1 if options.quick else 10)]
            yield {
                "D": dims,
                "K": 16,
                "seeds": count,
                "finished": len(times),
                "longest s": max(times),
            }

    show("Repeated large batches", rows())
