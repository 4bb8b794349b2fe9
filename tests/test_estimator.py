import importlib
import inspect
import multiprocessing
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from reference import FAITHFUL
from scipy.stats import norm
from sklearn import config_context, mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import gmm_jax as gj
from gmm_jax.estimator import GaussianMixture
from gmm_jax.fitting import online

FRAME = pd.read_csv(gj.dataset("faithful"))
X, OPTIMUM = FRAME.to_numpy(), -1130.264
PRECISIONS = {
    "full": [np.diag([1, 0.01])] * 2,
    "tied": np.diag([1, 0.01]),
    "diag": [[1, 0.01]] * 2,
    "spherical": [0.1, 0.02],
}
START = {"weights_init": [0.3, 0.7], "means_init": [[4, 85], [3, 60]]}
ARRAYS = "weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_"


@pytest.mark.filterwarnings("ignore")
def test_it_passes_scikit_learns_checks():
    check_estimator(GaussianMixture())


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("family", PRECISIONS)
def test_explicit_settings_give_scikit_learns_results(family):
    settings = START | {"covariance_type": family, "precisions_init": PRECISIONS[family]}
    settings |= {"reg_covar": 0.05, "tol": 0, "max_iter": 2, "warm_start": True}
    ours, theirs = (
        kind(2, **settings).fit(FRAME).fit(FRAME)
        for kind in (GaussianMixture, mixture.GaussianMixture)
    )
    assert inspect.signature(GaussianMixture).parameters.keys() == theirs.get_params().keys()
    assert {name for name in vars(theirs) if name.endswith("_")} <= vars(ours).keys()
    for name in (*ARRAYS, "n_iter_", "converged_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-6, strict=True)
    for method in "predict_proba", "score", "bic", "aic":
        got, expected = (getattr(model, method)(FRAME) for model in (ours, theirs))
        np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_tol_is_the_gain_of_one_step_as_in_scikit_learn():
    settings = START | {"precisions_init": PRECISIONS["full"], "reg_covar": 1e-6}
    for tol in 1e-2, 1e-8:
        ours, theirs = (
            kind(2, tol=tol, **settings).fit(X)
            for kind in (GaussianMixture, mixture.GaussianMixture)
        )
        assert ours.converged_ and 0 <= ours.n_iter_ - theirs.n_iter_ <= 2


@pytest.mark.parametrize(
    "settings",
    [{}, {"init_params": "random_from_data"}, {"means_init": START["means_init"]}],
    ids=str,
)
def test_defaults_reach_the_published_optimum_in_any_units(settings):
    settings = {k: np.multiply(v, 1e-5) if k == "means_init" else v for k, v in settings.items()}
    model = pickle.loads(pickle.dumps(GaussianMixture(2, random_state=0, **settings).fit(X * 1e-5)))
    assert 272 * (model.score(X * 1e-5) + 2 * np.log(1e-5)) == pytest.approx(OPTIMUM, abs=1e-3)
    assert model.converged_ and model.lower_bound_ == pytest.approx(model.lower_bounds_[-1])
    assert (model.means_[0, 0] > model.means_[1, 0]) == ("means_init" in settings)


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
def test_a_constant_column_shares_the_one_variance_of_a_spherical_component():
    x, settings = np.c_[X[:, 0], np.ones(272)], {"covariance_type": "spherical", "random_state": 0}
    theirs = mixture.GaussianMixture(2, tol=1e-10, reg_covar=0, **settings).fit(x)
    ours = GaussianMixture(2, n_init=1, **settings).fit(x)
    np.testing.assert_allclose(ours.covariances_, np.sort(theirs.covariances_), rtol=1e-3)


def test_a_grid_search_over_a_pipeline_finds_two_components():
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(random_state=0))
    search = GridSearchCV(pipeline, {"gaussianmixture__n_components": [1, 2]}, cv=2).fit(FRAME)
    assert ((search.predict(FRAME) == 1) == (X[:, 0] > 3)).mean() > 0.99


def test_weights_and_missing_cells_give_the_closed_form():
    x, counts = X.copy(), np.arange(272) % 3
    x[::5, 1] = np.nan
    model = GaussianMixture(covariance_type="EEI").fit(x, sample_weight=counts)
    repeated = x.repeat(counts, 0)
    np.testing.assert_allclose(model.covariances_, [np.nanvar(repeated, 0)], rtol=1e-4)
    logs = norm(np.nanmean(repeated, 0), np.nanstd(repeated, 0)).logpdf(repeated)
    assert model.score(x, sample_weight=counts) == pytest.approx(np.nansum(logs, 1).mean())


@pytest.mark.parametrize("name", ARRAYS[2:])
@pytest.mark.parametrize("fitted", [False, True])
def test_parameters_set_by_hand_are_the_ones_used(name, fitted):
    theirs, ours = mixture.GaussianMixture(2, random_state=0).fit(-X), GaussianMixture(2)
    if fitted:
        getattr(ours.fit(2 * X), name)[:] = getattr(theirs, name)
    else:
        setattr(ours, name, getattr(theirs, name))
    ours.weights_, ours.means_ = theirs.weights_, theirs.means_
    np.testing.assert_allclose(ours.score_samples(-X), theirs.score_samples(-X))
    points, labels = ours.set_params(random_state=0).sample(20000)
    np.testing.assert_allclose(np.cov(points.T), np.cov(X.T), rtol=0.03)
    assert (np.diff(labels) >= 0).all()


def test_an_unconverged_or_degenerate_fit_warns():
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        assert not GaussianMixture(2, max_iter=1, reg_covar=0, **START).fit(X).converged_
    with pytest.warns(ConvergenceWarning, match='"long"'):
        long = (FRAME["eruptions"] > 3).rename("long")
        GaussianMixture(2, n_init=1, random_state=0).fit(
            pd.concat([FRAME["eruptions"], long], axis=1)
        )


def test_partial_fit_nears_the_optimum_with_one_program_for_all_batch_sizes(monkeypatch):
    traces, sweep, rng = [], online.sweep, np.random.default_rng(0)
    monkeypatch.setattr(online, "sweep", lambda *args: traces.append(1) or sweep(*args))
    model = GaussianMixture(2, random_state=0).partial_fit(X[:12])
    assert 272 * model.score(X) < OPTIMUM - 20
    model.partial_fit(X[:50])
    traces.clear()
    for size in rng.integers(1, 400, 150):
        model.partial_fit(X[rng.integers(272, size=size)])
    assert 272 * model.score(X) == pytest.approx(OPTIMUM, abs=0.5) and not traces


def test_partial_fit_adds_reg_covar_once():
    model = GaussianMixture(2, reg_covar=0.5, random_state=0).fit(X)
    expected = model.covariances_
    for _ in range(20):
        model.partial_fit(X)
    np.testing.assert_allclose(model.covariances_, expected, rtol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [{"init_params": "best"}, {"n_init": 0}, {"reg_covar": -1}, {"weights_init": [1, 1]},
     {"precisions_init": np.zeros((2, 2, 2))}, {"means_init": [1, 2]}],
    ids=lambda settings: next(iter(settings)),
)  # fmt: skip
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        GaussianMixture(2, **settings).fit(X)


def test_without_scikit_learn_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "gmm_jax.estimator")
    with pytest.raises(ImportError, match="pip install scikit-learn"):
        importlib.import_module("gmm_jax.estimator")


def test_partial_fit_keeps_the_digits_of_timestamps():
    rng, model = np.random.default_rng(0), GaussianMixture(2, covariance_type="diag")
    for _ in range(10):
        model.partial_fit(rng.normal(size=(400, 2)) + 10 * rng.integers(2, size=(400, 1)) + 1.7e9)
    np.testing.assert_allclose(model.means_ - 1.7e9, [[0, 0], [10, 10]], atol=0.2)
    np.testing.assert_allclose(model.covariances_, 1, atol=0.25)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_loop_of_single_warm_steps_comes_to_an_end():
    model = GaussianMixture(2, warm_start=True, max_iter=1, tol=1e-3, n_init=1, random_state=0)
    assert any(model.fit(X).converged_ for _ in range(6))
    assert model.score(X) * 272 == pytest.approx(-1130.264, abs=0.3)


def test_masked_cells_are_missing():
    x = np.ma.masked_equal(np.r_[X, [[-999, -999]]], -999)
    np.testing.assert_allclose(GaussianMixture().fit(x).means_[0], X.mean(0))


def test_a_weighted_batch_counts_as_its_repeated_rows(capsys):
    counts = 1 + np.arange(len(FAITHFUL)) % 3
    weighted, repeated = (GaussianMixture(2, random_state=0, verbose=1).fit(FAITHFUL) for _ in "ab")
    assert "status='converged'" in capsys.readouterr().out
    weighted.partial_fit(FAITHFUL, sample_weight=counts)
    repeated.partial_fit(FAITHFUL.repeat(counts, 0))
    np.testing.assert_allclose(weighted.covariances_, repeated.covariances_, rtol=1e-9)


def test_metadata_routing_passes_weights_unasked():
    weights = 1 + np.arange(272) % 3
    with config_context(enable_metadata_routing=True):
        routed = make_pipeline(GaussianMixture(2, random_state=0)).fit(X, sample_weight=weights)
    assert routed[0].n_samples_seen_ == weights.sum()


def test_partial_fit_recovers_from_one_wild_row():
    rng, model = np.random.default_rng(0), GaussianMixture(2, random_state=0).fit(X)
    model.partial_fit(np.r_[X[:99], [[1e4, 1e6]]])
    for _ in range(400):
        model.partial_fit(X[rng.integers(272, size=100)])
    assert 272 * model.score(X) == pytest.approx(OPTIMUM, abs=1)


def test_partial_fit_bounds_a_collapse_and_says_so():
    x = np.c_[X[:, 1], X[:, 0] > 3]
    model = GaussianMixture(2, random_state=0).partial_fit(x)
    with pytest.warns(ConvergenceWarning, match="collapsed in column 1"):
        for _ in range(600):
            model.partial_fit(x)
    assert model.covariances_[:, 1, 1].min() > 1e-15


def test_a_warning_names_only_settings_that_the_estimator_has():
    with pytest.warns(ConvergenceWarning, match='"x2", which has only 2 .* Leave it out, or'):
        GaussianMixture(2, n_init=1, random_state=0).fit(np.c_[X[:, 1], X[:, 0] > 3])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_refused_and_does_not_hang():
    model = GaussianMixture(2, random_state=0).fit(X)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        answer = pool.apply_async(model.score, (X,))
        with pytest.raises(RuntimeError, match="spawn"):
            answer.get(60)


def test_partial_fit_keeps_a_faded_component_for_the_return_of_its_rows():
    rng, model = np.random.default_rng(0), GaussianMixture(2, random_state=0).fit(X)
    for _ in range(200):
        model.partial_fit(X[X[:, 0] > 3] + [0, 40] * rng.integers(2, size=(175, 1)))
    assert model.weights_[0] < 1e-8 and model.means_[0, 0] == pytest.approx(2.04, abs=0.3)


def test_the_guard_of_partial_fit_follows_the_rows_down_from_a_wide_start():
    model = GaussianMixture(2, random_state=0).fit(X * 1e6).partial_fit(X * 1e6)
    plain = GaussianMixture(2, random_state=0).fit(X)
    model.means_, model.covariances_ = plain.means_, plain.covariances_
    np.testing.assert_allclose(model.partial_fit(X).covariances_, plain.covariances_, rtol=1e-4)
