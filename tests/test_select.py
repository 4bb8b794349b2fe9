import itertools
from functools import partial

import jax
import numpy as np
import pytest
from reference import FAITHFUL, IRIS, groups, log_density, posterior

import gmm_jax as gj
from gmm_jax.fitting.search import grid

X = groups(np.random.default_rng(0), [[0, 0], [7, 0], [0, 7]], 90)[0]


@pytest.fixture(scope="module")
def iris():
    return gj.select(IRIS)


def test_iris_gets_a_sound_model_as_good_as_mclusts(iris):
    assert len(iris.table) == 9 * 14
    assert (iris.best.family, iris.best.k, iris.best.status) == ("VEV", 2, "converged")
    assert iris.best.bic == pytest.approx(561.728, abs=1e-2)  # mclust 6.0.0


def test_every_row_of_the_table_describes_its_own_model(iris):
    for fit, row in zip(iris.fits, iris.table.itertuples(), strict=True):
        if fit.sound:
            total = log_density(fit.params, IRIS).sum()
            assert fit.params.means.shape == (row.k, 4)
            assert row.bic == pytest.approx(-2 * total + row.parameters * np.log(150))
            assert row.aic == pytest.approx(-2 * total + 2 * row.parameters)
            assert row.icl == pytest.approx(
                row.bic - 2 * np.log(posterior(fit.params, IRIS).max(1)).sum()
            )
    tied = next(fit for fit in iris.fits if (fit.family, fit.k) == ("EEE", 3))
    np.testing.assert_allclose(tied.params.covariances[0], tied.params.covariances[2])
    assert tied.log_likelihood == pytest.approx(-256.354, abs=1e-3)  # mclust 6.0.0


@pytest.mark.parametrize("criterion", ["icl", "cv"])
def test_other_criteria_find_three_clear_clusters(criterion):
    chosen = gj.select(X, range(1, 4), families="full", criterion=criterion)
    assert chosen.best.k == 3
    assert chosen.table[criterion].is_monotonic_decreasing
    assert (chosen.table[criterion] > -2 * chosen.table["log_likelihood"]).all()
    assert "largest tried" in chosen.best.notes[-1]


def test_fit_without_k_chooses_it_and_says_so():
    fit = gj.fit(FAITHFUL)
    assert fit.log_likelihood == pytest.approx(-1130.264, abs=1e-3)
    assert fit.notes[-1].startswith("Chose K = 2 (full) by BIC")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"criterion": "r2"}, "unknown criterion"),
        ({"k": []}, "at least one"),
        ({"families": ["VVV", "XYZ"]}, "unknown family"),
        ({"prior": gj.Prior(variational=True)}, "variational"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        gj.select(X, **options)


def interrupt_on_call(monkeypatch, number):
    calls, search = itertools.count(1), grid.run_searches

    def interrupted(*arguments):
        if next(calls) == number:
            raise KeyboardInterrupt
        return search(*arguments)

    monkeypatch.setattr(grid, "run_searches", interrupted)


def test_a_checkpoint_resumes_after_ctrl_c(monkeypatch, tmp_path):
    interrupt_on_call(monkeypatch, 2)
    select = partial(gj.select, X, [2, 3], families=["full", "diag"], checkpoint=tmp_path)
    assert select().best.status == "interrupted"
    assert (select().best.status, select().best.k) == ("converged", 3)


@pytest.mark.parametrize("call", [2, 9])
def test_ctrl_c_in_cross_validation_keeps_the_models_so_far(monkeypatch, call):
    interrupt_on_call(monkeypatch, call)
    chosen = gj.select(X, [2, 3], families=["full", "diag"], criterion="cv")
    assert (chosen.best.status, chosen.best.k, chosen.criterion) == ("interrupted", 3, "bic")


def test_one_column_with_a_prior_keeps_the_family_that_counts_it_once():
    assert gj.select(X[:, 0], 2).table["family"].tolist() == ["EII", "VII"]
    assert gj.select(X[:, 0], 2, prior=gj.Prior()).table["family"].tolist() == ["EII", "VII", "EEE"]


def test_compare_does_not_go_on_from_an_interrupted_choice_of_k(monkeypatch):
    interrupt_on_call(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        gj.compare(X, solvers=["em"], seeds=2)


def test_a_shared_covariance_can_grow_from_one_component():
    fit = gj.fit(gj.dataset("faithful"), family="tied")
    assert (fit.k, round(fit.bic, 1)) == (3, 2314.3)  # As in mclust.


@pytest.mark.parametrize("far", [100, 1e5])
def test_one_outlier_does_not_decide_cross_validation(far):
    x = groups(np.random.default_rng(0), 8 * np.eye(3, 2), 200)[0]
    select = partial(gj.select, k=[1, 2, 3], families="full", criterion="cv")
    clean = select(x)
    x[0] = far, -far
    spoilt = select(x)
    assert spoilt.best.k == 3 and spoilt.scores["cv"] == pytest.approx(clean.scores["cv"], rel=0.01)
    assert "left out 1 outlier" in spoilt.best.notes[-1] and "left" not in clean.best.notes[-1]


def test_cross_validation_holds_out_the_copies_of_a_row_apart():
    x = np.r_[np.random.default_rng(0).normal(size=(200, 2)), np.full((9, 2), -9999)]
    assert gj.select(x, [1, 2], families="tied", criterion="cv").best.k == 2


def test_cross_validation_refuses_a_column_that_one_fold_would_leave_constant():
    x = np.c_[np.random.default_rng(0).normal(size=60), np.arange(60) == 5]
    with pytest.raises(ValueError, match='one fold of cross-validation, column "x2"'):
        gj.select(x, criterion="cv")


def test_a_k_that_cannot_be_fitted_is_named():
    best = gj.select(np.random.default_rng(0).normal(size=12), [2, 50], families="full").best
    assert best.notes[-1] == "K of 50 or more was not tried: there are 12 distinct rows."


def test_no_leader_is_left_untried_with_one_more_component(monkeypatch):
    fresh = grid.Grid.fresh

    def stuck_at_three(self, problem):
        copies = jax.tree.map(lambda a: a.repeat(3, 1), fresh(self, self.problems[0]))
        return copies if problem.k == 3 else fresh(self, problem)

    monkeypatch.setattr(grid.Grid, "fresh", stuck_at_three)
    for step in "borrow", "contend":
        monkeypatch.setattr(grid.Grid, step, lambda self: None)
    assert gj.select(X, [1, 2, 3], families="full").best.k == 3
