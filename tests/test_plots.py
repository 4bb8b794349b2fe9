"""What the plots draw, read back from their axes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from reference import log_joint
from scipy.stats import multivariate_normal, norm

import gmm_jax as gj
from gmm_jax import plots
from gmm_jax.fitting.result import Trace

WEIGHTS, MEANS = np.array([0.3, 0.7]), np.array([[2.0, 55], [4, 80]])
COVARIANCES = np.array([[[0.2, 1], [1, 40]], [[0.3, -1], [-1, 30]]])
MODEL = gj.Params.from_moments(WEIGHTS, MEANS, COVARIANCES)
X = pd.read_csv(gj.dataset("faithful")).to_numpy(float)


@pytest.fixture(scope="module")
def study():
    return gj.load_study(Path(__file__).parent / "formats" / "study-1.gmm")


@pytest.fixture
def ax():
    return Figure().subplots()


def parts(x):
    return np.exp(log_joint(MODEL, x)).T


@pytest.mark.parametrize("against", ["passes", "seconds"])
def test_curves_end_at_each_solvers_median(ax, study, against):
    assert plots.objective(ax, study, against) is ax
    for line, row in zip(ax.lines, study.summary.itertuples(), strict=True):
        x, y = line.get_data()
        assert y[-1] * len(X) == pytest.approx(row.median, abs=1e-3)
        assert x[-1] == pytest.approx(80 * (row.seconds_a_pass if against == "seconds" else 1))


def test_the_bound_lies_between_successive_likelihoods(ax, study):
    likelihood, bound = (line.get_ydata() for line in plots.bound(ax, study).lines[:2])
    assert (likelihood[:-1] < bound[1:]).all() and (bound[1:] < likelihood[1:]).all()
    with pytest.raises(ValueError, match="only EM"):
        plots.bound(ax, study.traces["adam"]._make(a[0] for a in study.traces["adam"]))


def test_the_bound_is_followed_past_a_plateau(ax):
    values = np.r_[0, np.ones(60), np.full(200, 2.0)]
    trace = Trace(np.arange(len(values)), values, values)
    assert plots.bound(ax, trace).lines[0].get_ydata()[-3:].tolist() == [1, 2, 2]


def test_a_component_of_no_weight_leaves_em_step_whole(ax):
    lone = gj.Params.from_moments([1, 0], MEANS, COVARIANCES)
    times, likelihood = plots.em_step(ax, lone, X).lines[0].get_data()
    assert np.isfinite(likelihood).all()
    best = multivariate_normal.logpdf(X, X.mean(0), np.cov(X.T, bias=True)).sum()
    assert likelihood[times == 1] == pytest.approx(best)


@pytest.mark.parametrize("plot", [plots.paired, plots.endings])
def test_bars_account_for_every_start(ax, study, plot):
    widths = [[bar.get_width() for bar in bars] for bars in plot(ax, study).containers]
    assert np.sum(widths, 0).tolist() == [8, 8, 8]


def test_the_bound_touches_the_likelihood_and_peaks_at_the_m_step(ax):
    (times, likelihood), (_, bound) = (
        line.get_data() for line in plots.em_step(ax, MODEL, X).lines[:2]
    )
    assert likelihood[times == 0] == pytest.approx(np.log(parts(X).sum(0)).sum())
    assert bound[times == 0] == pytest.approx(likelihood[times == 0])
    assert (bound[times != 0] < likelihood[times != 0]).all()
    assert times[bound.argmax()] == 1


def test_ellipses_lie_one_and_two_deviations_out_in_the_chosen_columns(ax):
    rings = [line.get_xydata()[:, ::-1] for line in plots.mixture(ax, MODEL, X, (1, 0)).lines]
    for ring, radius in zip(rings[3:5], (1, 2), strict=True):
        d = ring - MEANS[1]
        assert (d @ np.linalg.inv(COVARIANCES[1]) * d).sum(1) == pytest.approx(radius**2)


def test_one_column_shows_the_marginal_density(ax):
    x, y = plots.mixture(ax, MODEL, X, columns=1).lines[0].get_data()
    assert y == pytest.approx(0.3 * norm.pdf(x, 55, 40**0.5) + 0.7 * norm.pdf(x, 80, 30**0.5))


def test_a_projection_matches_scikit_learns_principal_components(ax):
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import scale

    x = pd.read_csv(gj.dataset("iris")).select_dtypes("number").to_numpy()
    single = gj.Params.from_moments([1.0], x.mean(0)[None], np.cov(x.T, bias=True)[None])
    points = plots.mixture(ax, single, x).collections[0].get_offsets()
    np.testing.assert_allclose(abs(points), abs(PCA(2).fit_transform(scale(x))), atol=1e-8)


def test_points_run_from_red_to_blue_with_responsibility(ax):
    red, _, blue, _ = plots.responsibilities(ax, MODEL, X).collections[0].get_facecolors().T
    first = parts(X)[0] / parts(X).sum(0)
    assert np.corrcoef(first, red - blue)[0, 1] == pytest.approx(1)


def test_contours_carry_the_density_that_they_follow(ax):
    lines = plots.contours(ax, MODEL).collections[-1]
    assert {float(text.get_text()) for text in ax.texts} == set(lines.levels)
    for level, path in zip(lines.levels, lines.get_paths(), strict=True):
        assert np.median(parts(path.vertices).sum(0)) == pytest.approx(level, rel=0.01)


def test_a_degenerate_fit_is_off_the_criterions_scale(ax, study):
    best = replace(study.best, family="full")
    fits = [
        replace(best, params=gj.Params.from_moments(*np.ones((3, k))), status=status)
        for k, status in enumerate(["converged", "converged", "degenerate"], 1)
    ]
    plots.criteria(ax, gj.Selection(fits[1], tuple(fits), "bic", {"bic": [900, 574, 403]}))
    assert ax.get_ylim()[0] > 500 and ax.lines[-1].get_xydata().tolist() == [[2, 574]]
    assert "degenerate: no candidate" in [text.get_text() for text in ax.get_legend().texts]


def test_names_are_not_read_as_mathematics_or_hidden(ax):
    names = [r"cost $\nope{$", "_x [$_$]"]
    plots.mixture(ax, MODEL, pd.DataFrame(X, columns=names))
    other = plots.profile(ax.figure.add_subplot(), pd.DataFrame([[1, 1]], [1.0], names))
    ax.figure.draw_without_rendering()
    assert [ax.get_xlabel(), ax.get_ylabel()] == names
    assert [text.get_text() for text in other.get_legend().texts] == names


@pytest.mark.parametrize("columns", ["age", 2, (0, 0), (0, 1, 1)])
def test_columns_that_cannot_be_shown_are_refused(ax, columns):
    with pytest.raises(ValueError, match="column"):
        plots.mixture(ax, MODEL, X, columns)


def test_hard_assignments_colour_each_point_by_its_nearest_centre(ax):
    k_means = gj.Params.from_moments([1.0, 1.0], MEANS, [30.0, 30.0])
    red, _, blue, _ = plots.assignments(ax, k_means, X).collections[0].get_facecolors().T
    nearest = np.linalg.norm(X[:, None] - MEANS, axis=-1).argmin(1)
    assert ((blue > red) == nearest).all() and len(set(red)) == 2


def test_paths_join_each_components_means(ax):
    steps = [gj.Params.from_moments(WEIGHTS, MEANS + move, COVARIANCES) for move in (5, 1, 0)]
    second = MEANS[1] + [[5], [1], [0]]
    np.testing.assert_allclose(plots.paths(ax, steps, X).lines[2].get_xydata(), second)
    step, mean = plots.paths(ax.figure.add_subplot(), steps, columns=1).lines[2].get_data()
    assert step.tolist() == [0, 1, 2] and mean == pytest.approx(second[:, 1])
    with pytest.raises(ValueError, match="one or more"):
        plots.paths(ax, [])


def test_paths_are_projected_as_the_points_are(ax):
    x = pd.read_csv(gj.dataset("iris")).select_dtypes("number").to_numpy()
    steps = [gj.Params.from_moments([1.0], row[None], np.cov(x.T)[None]) for row in x[::60]]
    plots.paths(ax, steps, x)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), ax.collections[0].get_offsets()[::60])


def test_weights_shape_the_histogram_and_the_likelihood(ax):
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(n=np.where(X[:, 1] < 65, 10, 1))
    bars = plots.mixture(ax, MODEL, frame, "a", weights="n").patches
    short = sum(bar.get_width() * bar.get_height() for bar in bars if bar.get_x() < 3)
    assert short == pytest.approx(np.average(X[:, 0] < 3, weights=frame["n"]), abs=0.01)
    times, heights = plots.em_step(ax, MODEL, X, weights=frame["n"]).lines[3].get_data()
    assert heights[times == 0] == pytest.approx(frame["n"] @ np.log(parts(X).sum(0)))


def test_a_constant_column_takes_no_principal_axis(ax):
    x = np.c_[np.ones(len(X)), X]
    points = plots.mixture(ax, gj.fit(x, 2), x).collections[0].get_offsets()
    np.testing.assert_allclose(points.var(0), np.linalg.eigvalsh(np.corrcoef(X.T))[::-1], 1e-3)


def test_an_argument_of_the_wrong_kind_is_named(ax, study):
    for plot, given in [(plots.finals, MODEL), (plots.mixture, study), (plots.paths, MODEL)]:
        with pytest.raises(ValueError, match=f"must be a .*, not {type(given).__name__}"):
            plot(ax, given)


def test_far_worse_families_do_not_flatten_the_criterion(ax, study):
    fits = [
        replace(study.best, family=family, params=gj.Params.from_moments(*np.ones((3, k))))
        for family in ("VVV", "EII")
        for k in (1, 2, 3)
    ]
    scores = {"bic": [700, 600, 610, 9000, 8000, 7000]}
    plots.criteria(ax, gj.Selection(fits[1], tuple(fits), "bic", scores))
    assert 700 < ax.get_ylim()[1] < 800
    assert "EII (above)" in [text.get_text() for text in ax.get_legend().texts]


def test_a_row_with_no_cells_is_not_drawn(ax):
    model = gj.Params.from_moments([0.5, 0.5], 3 * np.eye(2, 3), np.ones(2))
    plots.assignments(ax, model, [[1, 0, 0], [np.nan, 2, 0], [np.nan] * 3])
    assert ax.collections[0].get_offsets().count() == 4


def test_a_far_row_changes_neither_the_contours_nor_the_bins(ax):
    far = np.r_[X, [[3, 9999]]]
    lines = plots.contours(ax, MODEL, far).collections[-1]
    for level, path in zip(lines.levels, lines.get_paths(), strict=True):
        assert parts(path.vertices).sum(0) == pytest.approx(level, rel=0.02)
    bars = plots.mixture(ax.figure.add_subplot(), MODEL, far, 1).patches
    # Waiting times are whole minutes, so no edge may be.
    edges = np.array([bar.get_x() for bar in bars])
    assert (edges < 100).sum() > 15 and edges % 1 == pytest.approx(0.5)


def test_a_sample_of_many_rows_keeps_their_outliers(ax):
    x = np.tile(X, (200, 1))
    x[[11, 5003]] = [8, 20], [0, 120]
    points = plots.assignments(ax, MODEL, x).collections[0].get_offsets().tolist()
    assert len(points) < len(x) / 2 and [8, 20] in points and [0, 120] in points
    assert [(text.get_text(), *text.xy) for text in ax.texts] == [("0", 2, 55), ("1", 4, 80)]


def test_a_light_far_component_and_two_heaps_leave_the_rest_visible(ax):
    model = gj.Params.from_moments([0.9999, 0.0001], [[50], [999]], [900, 1e-6])
    x = np.r_[np.random.default_rng(0).normal(50, 250, 1000).clip(0, 100), 999]
    grid, density = plots.mixture(ax, model, x).lines[0].get_data()
    assert np.interp(500, grid, density) < 1e-3 * density.max() and len(ax.patches) > 30
