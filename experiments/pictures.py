"""EM in pictures."""

import jax
import numpy as np
import pandas as pd
from matplotlib.animation import FuncAnimation
from scipy import stats
from scipy.cluster.vq import kmeans2

import gmm_jax as gj
from experiments.command import Options, canvas, main
from experiments.generated import Rows, separated, three_groups


def em_path(means: Rows, x: Rows, steps: int) -> list[gj.Params]:
    """EM from identity covariances and equal weights."""
    k, dims = means.shape
    path = [gj.Params.from_moments(np.ones(k) / k, means, np.stack([np.eye(dims)] * k))]
    for _ in range(steps):
        path.append(jax.device_get(gj.m_step(gj.e_step(path[-1], x))))
    return path


def bound(options: Options, x: Rows, path: list[gj.Params]) -> None:
    figure, (left, right) = canvas(11, 3.8, 1, 2)
    gj.plots.em_step(left, path[5], x, steps=3).set_title("Each bound touches, and is climbed")
    fit = gj.fit(x, solver="em", init=path[1])
    gj.plots.bound(right, fit).set_title("The bound stays under the likelihood")
    options.figure("bound", figure)


def animation(options: Options) -> None:
    """Of twelve starts from random rows, the longest journey that ends at their best fit."""
    x, rng = three_groups(options.seed), np.random.default_rng(options.seed)
    steps = 2 if options.quick else 30
    paths = [em_path(rng.choice(x, 3, replace=False), x, steps) for _ in range(12)]
    heights = np.array([[gj.log_likelihood(params, x) for params in path] for path in paths])
    arrivals = (heights > heights.max() - 0.01).argmax(1)
    path = paths[arrivals.argmax()][: arrivals.max() + 1]
    figure, ax = canvas(5, 4.4)
    limits = np.stack([x.min(0) - 2, x.max(0) + 2], axis=1)

    def draw(step: int) -> None:
        ax.clear()
        if step < len(path):
            gj.plots.paths(ax, path[: step + 1], x)
            ax.set_title(f"Step {step}: log-likelihood {gj.log_likelihood(path[step], x):.1f}")
        else:
            gj.plots.contours(ax, path[-1], x).set_title("The fitted density")
        ax.set(xlim=limits[0], ylim=limits[1], xlabel="", ylabel="")

    frames = [*range(len(path)), *[len(path)] * (1 if options.quick else 8)]
    FuncAnimation(figure, draw, frames).save(options.out / "em.gif", "pillow", fps=3, dpi=80)


def two_components(options: Options, x: Rows, path: list[gj.Params]) -> None:
    figure, axes = canvas(11, 6, 2, 3, sharex=True, sharey=True)
    for ax, step in zip(axes.flat, (0, 1, 3, 5, 8, 15), strict=True):
        gj.plots.responsibilities(ax, path[step], x)
        title = f"Step {step}: log-likelihood {gj.log_likelihood(path[step], x):.1f}"
        ax.set(title=title, xlabel="eruption, standardised", ylabel="wait, standardised")
        ax.label_outer()
    options.figure("two_components", figure)


def one_or_two(options: Options, x: Rows, mixture: gj.Params) -> None:
    figure, axes = canvas(9, 3.6, 1, 2, sharex=True, sharey=True)
    single = gj.Params.from_moments([1.0], [x.mean(0)], [np.cov(x.T, bias=True)])
    for ax, model, name in zip(axes, (single, mixture), ("One Gaussian", "A mixture"), strict=True):
        gj.plots.contours(ax, model, x)
        title = f"{name}: log-likelihood {gj.log_likelihood(model, x):.1f}"
        ax.set(title=title, xlabel="eruption, standardised", ylabel="wait, standardised")
        ax.label_outer()
    options.figure("one_or_two", figure)


def soft_and_hard(options: Options) -> None:
    x = separated(300 if options.quick else 900, 3, 2, 2.5, 4, options.seed)
    centres, labels = kmeans2(x, 3, iter=100, minit="++", rng=options.seed)
    spread = np.mean((x - centres[labels]) ** 2)
    k_means = gj.Params.from_moments(np.ones(3), centres, np.full(3, spread))
    figure, (left, right) = canvas(9, 4, 1, 2, sharex=True, sharey=True)
    gj.plots.assignments(left, k_means, x).set_title("k-means: the nearest centre takes all")
    gj.plots.responsibilities(right, em_path(centres, x, 200)[-1], x)
    right.set_title("A mixture: components share each point")
    for ax in (left, right):
        ax.set(aspect="equal", xlabel="", ylabel="")
    options.figure("soft_and_hard", figure)


def approximation(options: Options) -> None:
    truth, ks = stats.expon(), (1, 2) if options.quick else (1, 2, 4, 8)
    x = truth.rvs(5000, random_state=options.seed)
    even, grid = truth.ppf((np.arange(20_000) + 0.5) / 20_000), np.linspace(-1.5, 5, 651)
    figure, axes = canvas(12, 3, 1, len(ks), sharey=True)
    divergences = {}
    for ax, k in zip(axes, ks, strict=True):
        fit = gj.fit(x, k, seed=options.seed)
        divergences[k] = np.mean(truth.logpdf(even) - fit.score_samples(even))
        gj.plots.mixture(ax, fit).plot(grid, truth.pdf(grid), color="#bbbbbb", lw=4, zorder=0)
        title = f"K = {k}: divergence {divergences[k]:.3f}"
        ax.set(title=title, xlabel="", xlim=grid[[0, -1]], ylim=(0, 1.25))
        ax.label_outer()
    figure.suptitle("Mixtures fitted to an exponential density (grey)")
    options.figure("approximation", figure)
    table = pd.DataFrame({"divergence": divergences}).rename_axis("K").round(4)
    options.table("approximation", "Kullback–Leibler divergence from an exponential", table)


def pictures(options: Options) -> None:
    x = stats.zscore(pd.read_csv(gj.dataset("faithful")).to_numpy(float))
    path = em_path(np.array([[-1.5, 1], [1.5, -1]]), x, 30)
    bound(options, x, path)
    two_components(options, x, path)
    one_or_two(options, x, path[-1])
    animation(options)
    soft_and_hard(options)
    approximation(options)


if __name__ == "__main__":
    main(__doc__, pictures)
