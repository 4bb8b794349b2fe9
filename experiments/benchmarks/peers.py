"""Every fitter behind one interface: run n EM iterations from a start.

A maker returns a function from n to the seconds and a way to get the mean log-likelihood.
It raises `ImportError` if the library is absent, and returns None if it cannot take the shape.
"""

import copy
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import gmm_jax as gj
from experiments.benchmarks.harness import Matrix

Runner = Callable[[int], tuple[float, Callable[[], float]]]


def _timed(work: Callable[[int], Any], score: Callable[[Any], Any]) -> Runner:
    def run(n: int) -> tuple[float, Callable[[], float]]:
        start = time.perf_counter()
        result = work(n)
        return time.perf_counter() - start, lambda: float(score(result))

    return run


def ours(x: Matrix, start: gj.Params, family: str, solver: str = "em") -> Runner:
    k = len(start.weights)
    return _timed(
        lambda n: gj.fit(x, k, family=family, solver=solver, init=start, max_passes=n, tol=0),
        lambda fit: fit.log_likelihood / len(x),
    )


def sklearn_model(start: gj.Params, family: str = "full", **settings: Any) -> Any:
    from sklearn.mixture import GaussianMixture

    if family in ("full", "tied"):
        precisions = np.linalg.inv(start.covariances if family == "full" else start.covariances[0])
    else:
        precisions = (start.scales if family == "diag" else start.scales[:, 0]) ** -2
    given = {
        "weights_init": start.weights,
        "means_init": start.means,
        "precisions_init": precisions,
    }
    defaults = {"tol": 0, "reg_covar": 0, "init_params": "random_from_data"}
    return GaussianMixture(
        len(start.weights), covariance_type=family, **given, **defaults | settings
    )


def sklearn(x: Matrix, start: gj.Params, family: str, threads: int | None) -> Runner:
    from threadpoolctl import threadpool_limits

    model = sklearn_model(jax.tree.map(lambda a: a.astype(x.dtype), start), family)

    def work(n: int) -> Any:
        with threadpool_limits(threads):
            return model.set_params(max_iter=n).fit(x)

    return _timed(work, lambda fitted: fitted.score(x))


def gmmx(x: Matrix, start: gj.Params, family: str) -> Runner | None:
    import gmmx

    # It takes float32 only, and holds arrays of rows × components × columns.
    if family not in ("full", "diag") or x.itemsize != 4 or x.nbytes * len(start.weights) > 2e9:
        return None
    covariances = start.covariances if family == "full" else start.scales**2
    rows, *moments = map(jax.numpy.float32, (x, start.means, covariances, start.weights))
    model = gmmx.GaussianMixtureModelJax.from_squeezed(*moments, covariance_type=family)
    return _timed(
        lambda n: jax.block_until_ready(gmmx.EMFitter(n, tol=0.0, reg_covar=0.0).fit(rows, model)),
        lambda result: jax.nn.logsumexp(result.gmm.log_prob(rows), 1).mean(),
    )


def pomegranate(
    x: Matrix, start: gj.Params, family: str, threads: int, device: str = "cpu"
) -> Runner | None:
    import torch
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    if family not in ("full", "diag") or (device == "cuda" and not torch.cuda.is_available()):
        return None
    covariances = start.covariances if family == "full" else start.scales**2
    rows = torch.from_numpy(x).to(device)

    def work(n: int) -> Any:
        torch.set_num_threads(threads)
        means, spreads, weights = (
            torch.tensor(a, dtype=rows.dtype) for a in (start.means, covariances, start.weights)
        )
        parts = [
            Normal(*pair, family, check_data=False) for pair in zip(means, spreads, strict=True)
        ]
        model = GeneralMixtureModel(parts, weights, check_data=False).to(device)
        for _ in range(n):
            model.summarize(rows)
            model.from_summaries()
        # The copy waits for a GPU to finish.
        model.distributions[-1].means.cpu()
        return model

    return _timed(work, lambda model: model.log_probability(rows).mean())


def rscript(script: str, *arrays: np.ndarray) -> list[float]:
    """Run R with mclust loaded and ``take(n)`` reading the arrays. Returns what it prints."""
    if shutil.which("Rscript") is None:
        raise ImportError("R is absent")
    with tempfile.TemporaryDirectory() as folder:
        np.concatenate([np.ravel(a, "F") for a in arrays]).astype(float).tofile(Path(folder) / "in")
        head = (
            'suppressMessages(library(mclust)); options(digits = 15); f <- file("in", "rb"); '
            'take <- function(n) readBin(f, "double", n); '
        )
        done = subprocess.run(
            ["Rscript", "-e", head + script], cwd=folder, capture_output=True, text=True
        )
    if "no package called" in done.stderr:
        raise ImportError("mclust is absent")
    if done.returncode:
        raise RuntimeError(done.stderr.strip())
    return [float(word.replace("NA", "nan")) for word in done.stdout.split()]


def mclust(x: Matrix, start: gj.Params, family: str) -> Runner | None:
    """Always float64. It starts from responsibilities, and is timed inside R."""
    (rows, dims), k = x.shape, len(start.weights)
    if k == 1:
        # It does not iterate.
        return None
    if family in ("full", "tied") and dims > 64:
        # At 64 columns it is eight times as slow as the next peer, and wider rows take minutes.
        return None
    name = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}[family]
    z = gj.responsibilities(start, x.astype(float))

    def run(n: int) -> tuple[float, Callable[[], float]]:
        seconds, total = rscript(
            f"x <- matrix(take({rows * dims}), {rows}); z <- matrix(take({rows * k}), {rows}); "
            f"t <- system.time(m <- me{name[0] if dims == 1 else name}(x, z, "
            f"control = emControl(tol = 0, itmax = {n}), warn = FALSE)); cat(t[3], m$loglik)",
            x,
            z,
        )
        return seconds, lambda: total / rows

    return run


# A name, then what follows "/" is a setting. Each peer counts at its best setting.
PEERS: dict[str, Callable[..., Runner | None]] = {
    "scikit-learn/1": lambda *task: sklearn(*task, 1),
    "scikit-learn/all": lambda *task: sklearn(*task, None),
    "gmmx": gmmx,
    "pomegranate/1": lambda *task: pomegranate(*task, 1),
    "pomegranate/all": lambda *task: pomegranate(*task, os.cpu_count() or 1),
    "pomegranate/gpu": lambda *task: pomegranate(*task, 1, "cuda"),
    "mclust": mclust,
}


def converged_score(model: Any, x: Matrix) -> float:
    """Where a scikit-learn fit ends if it runs on. Its default tolerance stops short of that."""
    return copy.deepcopy(model).set_params(warm_start=True, tol=1e-7, max_iter=2000).fit(x).score(x)
